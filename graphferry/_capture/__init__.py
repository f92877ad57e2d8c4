"""Saves a PyTorch object as a file that the server converts.

A live module is scripted if it can be, which keeps its branches and loops. Otherwise it is traced, with a check for
each value that tracing makes a constant, and as a last resort exported. Each file is compared with the eager module
before it is used. The server then verifies the conversion against the file.
"""

from __future__ import annotations

import copy
import inspect
import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from typing import IO, Any, NamedTuple

import torch
from torch import nn
from torch.jit import TopLevelTracedModule, optimized_execution  # type: ignore[attr-defined]
from torch.jit._script import script  # PyTorch 2.16 no longer exports these from torch.jit
from torch.jit._serialization import load, save

from graphferry._capture.calls import Call, Flattened, copy_of
from graphferry._capture.probes import Axes, MismatchError, compare, summarise
from graphferry._capture.tracing import TAKES_A_BRANCH, trace_with_checks
from graphferry.errors import InvalidInputError, VerificationError, invalid_input

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_DEPEND_ON_MODE = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


class Capture(NamedTuple):
    """What to send with the file."""

    examples: Sequence[Any]
    fields: Mapping[str, Any]


def captures(model: Any, examples: Sequence[Any], fields: Mapping[str, Any], file: IO[bytes]) -> Iterator[Capture]:
    """Writes `file` anew before each yield. There is at least one."""
    if isinstance(model, torch.export.ExportedProgram):
        torch.export.save(model, file)
        yield Capture(examples, fields)
    elif isinstance(model, torch.jit.ScriptModule):
        # A trace's mode is settled, and a copy would lose its recorded inputs.
        is_training = getattr(model, "training", False) and not isinstance(model, TopLevelTracedModule)
        with _isolated():
            save(copy.deepcopy(model).eval() if is_training else model, file)
        schema = getattr(getattr(model, fields.get("method", "forward"), None), "schema", None)
        names = [argument.name for argument in schema.arguments[1:]] if schema and "signature" not in fields else []
        yield Capture([_named(example, names) for example in examples], fields)
    else:
        yield from _LiveModule(model, examples, fields, file).captures()


def _named(example: Any, names: Sequence[str]) -> Any:
    """By name, since the position of a part of a dict says nothing."""
    is_positional = isinstance(example, tuple) and len(example) <= len(names)
    return dict(zip(names, example, strict=False)) if is_positional else example


class _LiveModule:
    def __init__(self, module: nn.Module, examples: Sequence[Any], fields: Mapping[str, Any], file: IO[bytes]) -> None:
        module = getattr(module, "_orig_mod", module)  # inside torch.compile's wrapper
        self._module = module.module if isinstance(module, _PARALLEL) else module
        self._fields, self._file, self._method = fields, file, fields.get("method", "forward")
        self._limits: list[str] = []
        if not callable(method := getattr(self._module, self._method, None)):
            raise invalid_input(f"{type(self._module).__name__} has no method {self._method!r}.")
        with torch.inference_mode(False):
            self._calls = [Call.of(inspect.signature(method), example) for example in examples]

    def captures(self) -> Iterator[Capture]:
        if any(each.training and isinstance(each, _DEPEND_ON_MODE) for each in self._module.modules()):
            warnings.warn("The module is in training mode. It is converted as it behaves after .eval().", stacklevel=1)
        failures: dict[str, Exception] = {}
        if scripted := self._attempt("Scripting", self._script, failures):
            yield scripted
        if not self._calls and not scripted:
            reason = summarise(failures["Scripting"])
            detail = f"The module cannot be scripted ({reason}), so it needs an example: convert(net, example=(x,))."
            raise InvalidInputError("inputs_required", detail)
        if self._calls and (traced := self._attempt("Tracing", self._trace, failures)):
            for limit in self._limits:
                warnings.warn(f"{limit}. Other sizes are refused, unless you make it scriptable.", stacklevel=1)
            yield traced
        elif not scripted:
            # Exporting is slow, and cannot keep a branch on data either.
            is_branch = TAKES_A_BRANCH in str(failures["Tracing"])
            if is_branch or not (exported := self._attempt("Exporting", self._export, failures)):
                raise _not_captured(failures) from failures["Tracing"]
            yield exported

    def _attempt(self, way: str, capture: Callable[[], Capture], failures: dict[str, Exception]) -> Capture | None:
        try:
            with _isolated():
                return capture()
        except InvalidInputError:
            raise
        except Exception as error:  # PyTorch raises many kinds, and so may the module
            failures[way] = error
            return None

    def _script(self) -> Capture:
        save(script(copy_of(self._module)), self._emptied())
        if not self._calls:
            if self._module._forward_hooks or self._module._forward_pre_hooks:
                raise TypeError("scripting would leave its hooks out")
            return Capture([], self._fields)
        method = getattr(self._loaded(), self._method)
        compare(self._eager(), lambda call: call.run(method), self._calls, fixed=set(), vary_values=False)
        examples = [call.named() for call in self._calls]
        if any(entry.get("name") not in (None, *examples[0], *self._calls[0].names) for entry in self._declared()):
            return Capture([tuple(example.values()) for example in examples], self._fields)  # the inputs are renamed
        return Capture(examples, self._fields)

    def _trace(self) -> Capture:
        self._eager()(self._calls[0])  # a faulty example is reported as that
        with suppress(MismatchError):
            return self._traced(trust_size_one=True)
        return self._traced(trust_size_one=False)

    def _traced(self, *, trust_size_one: bool) -> Capture:
        traced = trace_with_checks(self._flattened(), self._calls[0].copied().tensors, trust_size_one=trust_size_one)
        save(traced, self._emptied())
        return self._compared(self._loaded())

    def _export(self) -> Capture:
        tensors = self._calls[0].copied().tensors
        # Exporting fixes a size of 0 or 1 in any case.
        shapes = tuple({axis: torch.export.Dim.AUTO for axis, n in enumerate(t.shape) if n > 1} for t in tensors)
        with redirect_stderr(io.StringIO()):  # a failure prints the unfinished graph
            program = torch.export.export(self._flattened(), tensors, dynamic_shapes=(shapes,), strict=False)
        torch.export.save(program, self._emptied())
        return self._compared(program.module())

    def _compared(self, flat: Callable[..., Any]) -> Capture:
        """For a capture of `Flattened`, whose inputs get their names from the signature."""
        first, names, declared = self._calls[0], self._calls[0].names, self._declared()
        if len(declared) > len(names):
            raise invalid_input(f"'signature' has {len(declared)} entries, but the example has {', '.join(names)}.")
        by_name = {entry.get("name"): entry for entry in declared}
        entries = by_name if by_name.keys() <= {*names} else dict(zip(names, declared, strict=False))
        signature: list[dict[str, Any]] = [{"name": name, **entries.get(name, {})} for name in names]
        fixed: Axes = {
            (position, axis)
            for position, entry in enumerate(signature)
            for axis, size in enumerate(entry.get("shape") or ())
            if isinstance(size, int) and size >= 0
        }
        self._limits = compare(
            self._eager(),
            lambda call: flat(*call.copied().tensors_like(first)),
            self._calls,
            fixed=fixed,
            vary_values=True,
        )
        fields = {name: value for name, value in self._fields.items() if name != "method"}
        return Capture([call.tensors_like(first) for call in self._calls], fields | {"signature": signature})

    def _declared(self) -> list[Mapping[str, Any]]:
        return list(self._fields.get("signature", ()))

    def _flattened(self) -> Flattened:
        return Flattened(copy_of(self._module), self._method, self._calls[0])

    def _emptied(self) -> IO[bytes]:
        self._file.seek(0)
        self._file.truncate()
        return self._file

    def _loaded(self) -> Any:
        self._file.seek(0)
        return load(self._file)

    def _eager(self) -> Callable[[Call], Any]:
        """Runs a fresh copy, since a module may have state."""
        module = copy_of(self._module)

        def run(call: Call) -> Any:
            try:
                return call.run(module if self._method == "forward" else getattr(module, self._method))
            except Exception as error:
                detail = f"PyTorch itself cannot run the module on the example ({call}): {summarise(error)}."
                raise invalid_input(detail) from error

        return run


def _not_captured(failures: Mapping[str, Exception]) -> VerificationError:
    reasons = " ".join(f"{way}: {summarise(error)}." for way, error in failures.items())
    return VerificationError(
        "verification_failed",
        f"The module cannot be captured so that it gives its own answers. {reasons} Change it so that scripting works, "
        "or write a branch on values with torch.cond. If it is only wrong at other sizes, fix those axes with "
        "`signature`.",
    )


_lock = threading.RLock()


@contextmanager
def _isolated() -> Iterator[None]:
    """Keeps the caller's random numbers and warning filters, and sets its gradient modes aside."""
    with (
        _lock,
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        optimized_execution(False),
    ):
        yield


def _renew_lock() -> None:
    """Another thread may have held it at the fork."""
    global _lock  # noqa: PLW0603
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
