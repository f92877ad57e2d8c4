"""Runs the probes through PyTorch and through ONNX Runtime, and decides."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import Code, GraphferryError
from engine.export.axes import FreeAxis
from engine.export.builtins import BUILTINS, ModelRaisedError
from engine.export.inputs import PYTORCH_ERRORS
from engine.export.replay import Origin, flatten_results
from engine.lower.assemble import Lowered, Trace
from engine.lower.finish import serialise
from engine.lower.free_axes import axis_names
from engine.runtimes.failures import CheckFailedError
from engine.runtimes.onnx_runtime import OnnxFiles, Session
from engine.tensors.ports import show_shape
from engine.tensors.torch_arrays import to_array, to_tensor
from engine.verify.compare import Difference, difference, largest_error
from engine.verify.locate import DivergedError, Follower, Jittered, within_rounding
from engine.verify.probes import Probe, probes, small_probes

BUDGET_SECONDS = 30.0
"""No further probe starts after this long. The examples always run."""


class OtherSizeFailedError(GraphferryError):
    """The graph is right for the examples, but not at another size that PyTorch takes."""


@dataclass(frozen=True)
class Verdict:
    report: dict[str, Any]
    warnings: list[dict[str, str]]
    least_sizes: dict[FreeAxis, int]
    """The graph must refuse anything smaller."""


class Verifier:
    def __init__(self, trace: Trace, lowered: Lowered, model: OnnxFiles) -> None:
        self._trace, self._lowered, self._interface = trace, lowered, trace.interface
        self._narrowed = any(warning["code"] == "precision_reduced" for warning in lowered.warnings)
        self._runs, self._error = 0, 0.0
        self._nan_dropped: Origin | None = None
        self._deadline = time.monotonic() + BUDGET_SECONDS
        try:
            self._session = Session(model)
        except GraphferryError as error:
            raise GraphferryError(
                Code.VERIFICATION_FAILED, f"The converted model is unusable. {error.detail} {_REMEDY}"
            ) from None

    def verify(self) -> Verdict:
        """A mismatch raises."""
        gaps = []
        for probe in probes(self._trace):
            if not probe.is_example and time.monotonic() > self._deadline:
                gaps.append(f"The {BUDGET_SECONDS:.0f} s for verification ran out before every probe was tried.")
                break
            try:
                self._try(probe)
            except GraphferryError as error:
                if probe.other_sizes:
                    raise OtherSizeFailedError(error.code, error.detail, **error.extra) from None
                raise
        least_sizes = self._least_sizes()
        if self._lowered.random_outputs:
            names = ", ".join(map(repr, sorted(self._lowered.random_outputs)))
            gaps.append(f"Random results ({names}) were checked step by step, taking the random draws as given.")
        report = {"status": "partial" if gaps else "passed", "runs": self._runs, "max_abs_error": self._error}
        warnings = []
        if self._nan_dropped:
            detail = (
                f"Where NaN or an infinity reaches {self._nan_dropped}, ONNX Runtime and "
                "PyTorch spread it differently. "
                "Finite inputs agree."
            )
            warnings.append({"code": "nan_differs", "detail": detail})
        return Verdict(report | ({"detail": " ".join(gaps)} if gaps else {}), warnings, least_sizes)

    def _least_sizes(self) -> dict[FreeAxis, int]:
        """The axes for which size 1 or 0 gives a wrong answer or a crash, with the least size that the graph may take.

        Kernels on both sides have special cases and faults there. Refusing that size keeps the axis free above it.
        """
        least = {}
        for axis, probe in small_probes(self._trace, 1):
            try:
                if time.monotonic() < self._deadline:
                    self._try(probe)
            except GraphferryError:
                if any(example[i].shape[j] == 1 for example in self._interface.examples for i, j in axis.places):
                    raise
                least[axis] = 2
        for axis, probe in small_probes(self._trace, 0):
            if (accepted := self._first_accepted(probe)) and not _survives(partial(self._agrees_or_refuses, *accepted)):
                least.setdefault(axis, 1)
        return least

    def _agrees_or_refuses(self, tensors: list[Tensor], theirs: list[Tensor]) -> bool:
        try:
            return not any(map(difference, self._run(self._session, tensors).values(), theirs))
        except GraphferryError:
            return True

    def _first_accepted(self, probe: Probe) -> tuple[list[Tensor], list[Tensor]] | None:
        for tensors in probe.tries:
            try:
                return tensors, _as_tensors(self._interface.run(tensors))
            except PYTORCH_ERRORS:
                continue
        return None

    def _run(self, session: Session, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        feed = {entry.name: to_array(tensor) for entry, tensor in zip(self._interface.inputs, tensors, strict=True)}
        return {name: to_tensor(np.asarray(value)) for name, value in session.run(feed).items()}

    def _try(self, probe: Probe) -> None:
        accepted = self._first_accepted(probe)
        if accepted is None:
            return
        tensors, theirs = accepted
        shown = f"{probe.name} ({', '.join(show_shape(tensor.shape) for tensor in tensors)})"
        try:
            ours = self._run(self._session, tensors)
        except GraphferryError as error:
            if isinstance(error, CheckFailedError) and not probe.is_example:
                return  # a refusal with its cause is no wrong answer
            detail = f"PyTorch runs the model on {shown}, but the converted model does not. {error.detail}"
            raise GraphferryError(Code.VERIFICATION_FAILED, detail, probe=probe.name) from None
        self._runs += 1
        if len(ours) != len(theirs):
            raise _mismatch(probe, shown, None, "the number of results", Difference(len(theirs), len(ours)))
        for (name, got), expected in zip(ours.items(), theirs, strict=True):
            if found := difference(got, expected, narrowed=self._narrowed):
                self._investigate(probe, shown, tensors, ours, theirs, (f"output {name!r}", found))
                return
        if probe.is_example or probe.other_sizes:
            self._error = max(self._error, *map(largest_error, ours.values(), theirs))

    @cached_property
    def _tapped(self) -> tuple[Session, Mapping[tuple[int, int], str]]:
        trace = Trace(self._interface, self._trace.axes, self._trace.target, taps=True)
        lowered = trace.build(axis_names(trace))
        return Session(serialise(lowered.model), optimise=False), lowered.taps

    def _investigate(
        self, probe: Probe, shown: str, tensors: list[Tensor], ours: dict[str, Tensor], theirs: list[Tensor],
        symptom: tuple[str, Difference],
    ) -> None:  # fmt: skip
        """Returns only if the difference is an open result, a dropped NaN, or PyTorch's own rounding."""
        script, generator = self._interface.script, torch.Generator().manual_seed(0)

        def arguments() -> list[Any]:
            return self._interface.arguments([tensor.clone() for tensor in tensors])

        try:
            session, taps = self._tapped
            values = self._run(session, tensors)
            follower = Follower(script, {key: values[name] for key, name in taps.items()}, self._narrowed)
            with torch.no_grad():
                followed = _as_tensors(follower.run(arguments()))
        except DivergedError as diverged:
            raise _mismatch(probe, shown, diverged.origin, "its result", diverged.difference) from None
        except (GraphferryError, ModelRaisedError, *PYTORCH_ERRORS):
            raise _mismatch(probe, shown, None, *symptom) from None
        if any(
            difference(values[name], tensor, narrowed=self._narrowed)
            for name, tensor in zip(ours, followed, strict=True)
        ):
            raise _mismatch(probe, shown, None, *symptom)  # every step is right, but a write went astray between them
        self._nan_dropped = self._nan_dropped or follower.nan_dropped
        if follower.open_result or follower.nan_dropped:
            return

        def rerun() -> list[Tensor]:
            with torch.no_grad():
                return _as_tensors(Jittered(script, generator).run(arguments()))

        if not within_rounding(list(ours.values()), theirs, rerun, self._narrowed):
            raise _mismatch(probe, shown, follower.least_accurate[1], *symptom)
        if probe.is_example or probe.other_sizes:
            self._error = max(self._error, *map(largest_error, ours.values(), theirs))


_REMEDY = "This is a fault in the conversion: please report it."


def _survives(test: Callable[[], bool]) -> bool:
    """Runs `test` in a forked process, since some of ONNX Runtime's kernels abort on an empty tensor."""
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(int(BUDGET_SECONDS) + 1)
            faulthandler.disable()
            os.close(2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            torch.set_num_threads(1)  # the parent's threads do not exist here
            os._exit(0 if test() else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _as_tensors(result: Any) -> list[Tensor]:
    leaves = [leaf for _, leaf in flatten_results(result)]
    return [leaf.detach() if isinstance(leaf, Tensor) else BUILTINS["prim::NumToTensor"](leaf) for leaf in leaves]


def _mismatch(probe: Probe, shown: str, origin: Origin | None, what: str, found: Difference) -> GraphferryError:
    culprit = f"The first to diverge is {origin}: in" if origin else "In"
    remedy = f"Replace {origin.op} in the model to convert it now. " if origin else ""
    fields = {"op": origin.op, "module": origin.module, "source": origin.source} if origin else {}
    return GraphferryError(
        Code.VERIFICATION_FAILED,
        f"The converted model differs from PyTorch on {shown}. {culprit} {what}, {found}. {remedy}{_REMEDY}",
        mismatch={
            **fields,
            "probe": probe.name,
            "index": found.index,
            "expected": str(found.expected),
            "got": str(found.got),
        },
    )
