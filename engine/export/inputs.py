"""Works out what a TorchScript model takes, from the file, the examples and the signature."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.errors import Code, GraphferryError, summarise
from engine.export.script import Argument, Script
from engine.options import Declared
from engine.tensors.files import read_arguments
from engine.tensors.json_in import by_name, convert, read_tensor
from engine.tensors.ports import Axis, Port, check_shapes, invalid_input, show_shape
from engine.tensors.torch_arrays import TORCH_DTYPES, dtype_name, to_array, to_tensor

PYTORCH_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, torch.jit.Error)
_MAX_MADE_UP_ELEMENTS = 1 << 28
_GUESSED_SIZES = (2, 8, 32, 64, 224)
_GUESSED_BOUNDS = ((0, 50), (0, 2), (1, 2), (0, 1))
"""Integers may be ids, masks or lengths, and floats may be probabilities, so narrower ranges are tried in turn."""


@dataclass(frozen=True)
class Input:
    name: str
    position: int
    axes: tuple[Axis, ...] | None
    """As the signature gives them; None where it is silent."""


@dataclass
class Interface:
    script: Script
    inputs: list[Input]
    examples: list[list[Tensor]]
    made_up: bool
    """Whether the first example's values are ours."""
    warnings: list[dict[str, str]] = field(default_factory=list)

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        """All of `forward`'s arguments: these inputs, and the defaults of the rest."""
        arguments = [argument.default for argument in self.script.arguments]
        for entry, tensor in zip(self.inputs, tensors, strict=True):
            arguments[entry.position] = tensor
        return arguments

    def run(self, tensors: Sequence[Tensor]) -> Any:
        return self.script.run(self.arguments(tensors))

    def failure(self, tensors: Sequence[Tensor]) -> str | None:
        """Why PyTorch does not take these inputs, or None if it does."""
        try:
            self.run(tensors)
        except PYTORCH_ERRORS as error:
            return summarise(error)
        return None


def discover(script: Script, signature: Sequence[Declared], example_files: Sequence[bytes]) -> Interface:
    arguments = script.arguments
    if len(signature) > len(arguments):
        raise invalid_input(f"'signature' has {len(signature)} entries, but the model takes {_show(arguments)}.")
    declared = [*signature, *[Declared()] * (len(arguments) - len(signature))]
    _refuse_other_types(arguments)
    ports = [
        Port(
            entry.name or argument.name,
            entry.dtype or _recorded_dtype(argument),
            entry.shape,
            optional=argument.has_default,
        )
        for argument, entry in zip(arguments, declared, strict=True)
    ]
    if len({port.name for port in ports}) < len(ports):
        raise invalid_input("'signature' gives an input the name of another argument. Name them all, or none.")
    given = [_read_example(content, ports, arguments, number) for number, content in enumerate(example_files, 1)]

    inputs, warnings = [], []
    for position, (argument, port) in enumerate(zip(arguments, ports, strict=True)):
        mentioned = port.name in given[0] if given else port.shape is not None or argument.shape is not None
        if argument.is_tensor and (mentioned or not argument.has_default):
            inputs.append(Input(port.name, position, port.shape))
        else:
            detail = f"Argument {argument.name!r} is fixed at its default, {argument.default!r:.60}."
            remedy = " Put it in the example or the signature to make it an input." if argument.is_tensor else ""
            warnings.append({"code": "argument_fixed", "detail": detail + remedy})

    interface = Interface(script, inputs, [], made_up=not given, warnings=warnings)
    for number, tensors in enumerate(given, 1):
        example = [tensors[entry.name] for entry in inputs if entry.name in tensors]
        if _ranks(tensors) != _ranks(given[0]):
            raise invalid_input(f"Example {number} has {_kinds(tensors)}, but the first has {_kinds(given[0])}.")
        interface.examples.append(
            _runnable(interface, example, [not ports[entry.position].dtype for entry in inputs], number)
        )
    if not given:
        interface.examples.append(_make_up(interface, ports))
    return interface


def _recorded_dtype(argument: Argument) -> str:
    return dtype_name(argument.dtype) if argument.dtype else ""


def _show(arguments: Sequence[Argument]) -> str:
    return "forward(" + ", ".join(f"{argument.name}: {argument.type}" for argument in arguments) + ")"


def _ranks(tensors: dict[str, Tensor]) -> dict[str, int]:
    return {name: tensor.ndim for name, tensor in tensors.items()}


def _kinds(tensors: dict[str, Tensor]) -> str:
    return ", ".join(
        f"{name!r} {dtype_name(tensor.dtype)} {show_shape(tensor.shape)}" for name, tensor in tensors.items()
    )


def _runnable(interface: Interface, example: list[Tensor], open_dtypes: list[bool], number: int) -> list[Tensor]:
    """The example, as float32 where no dtype is fixed and PyTorch refuses NumPy's float64 or JSON's integers."""
    if interface.examples:
        first = zip(interface.inputs, example, interface.examples[0], strict=True)
        example = [to_tensor(convert(entry.name, to_array(new), dtype_name(old.dtype))) for entry, new, old in first]
    reason = interface.failure(example)
    if reason is None:
        return example
    for loose in () if interface.examples else ((torch.float64,), (torch.float64, torch.int64)):
        other = [
            t.float() if is_open and t.dtype in loose else t for t, is_open in zip(example, open_dtypes, strict=True)
        ]
        if interface.failure(other) is None:
            return other
    shown = _kinds({entry.name: tensor for entry, tensor in zip(interface.inputs, example, strict=True)})
    raise invalid_input(
        f"PyTorch itself cannot run the model on example {number} ({shown}): {reason}. "
        "Send an example that the model takes."
    )


def _refuse_other_types(arguments: Sequence[Argument]) -> None:
    if others := [argument for argument in arguments if not argument.is_tensor and not argument.has_default]:
        raise GraphferryError(
            Code.UNSUPPORTED_OP,
            f"Only tensor arguments are converted, but the model takes {_show(arguments)}. Give the others "
            "a default, or wrap the model in a module whose forward takes only tensors.",
            unsupported=[
                {"op": f"argument {a.name}: {a.type}", "count": 1, "module": "", "source": ""} for a in others
            ],
        )


def _read_example(
    content: bytes, ports: Sequence[Port], arguments: Sequence[Argument], number: int
) -> dict[str, Tensor]:
    given = by_name(ports, read_arguments(content, [port.name for port in ports], f"Example {number}"))
    tensors = {}
    for port, argument in zip(ports, arguments, strict=True):
        value = given.get(port.name)
        if value is None and port.optional:
            continue
        if not argument.is_tensor:
            raise invalid_input(f"Argument {port.name!r} ({argument.type}) can only keep its default; leave it out.")
        array = read_tensor(port.name, value, port.dtype or None)
        tensors[port.name] = _checked(port.name, array.dtype.name, array)
    check_shapes(ports, tensors)
    return tensors


def _torch_dtype(name: str, dtype: str) -> torch.dtype:
    if dtype not in TORCH_DTYPES or TORCH_DTYPES[dtype].is_complex:
        raise invalid_input(
            f"Input {name!r} must be a bool, integer or floating-point tensor, not {dtype}. "
            "For complex numbers, take torch.view_as_real's form and convert it inside the model."
        )
    return TORCH_DTYPES[dtype]


def _checked(name: str, dtype: str, array: Any) -> Tensor:
    _torch_dtype(name, dtype)
    return to_tensor(array)


def _make_up(interface: Interface, ports: Sequence[Port]) -> list[Tensor]:
    """An example that PyTorch takes, from the recorded or declared shapes."""
    arguments = interface.script.arguments
    chosen = [(ports[entry.position], arguments[entry.position]) for entry in interface.inputs]
    if any(port.shape is None and argument.shape is None for port, argument in chosen):
        raise _inputs_required(interface, "This file does not record the shapes of its inputs")
    dtypes = [_torch_dtype(port.name, port.dtype or "float32") for port, _ in chosen]
    generator = torch.Generator().manual_seed(0)
    reason, tried = None, []
    for guess in _GUESSED_SIZES:
        named: dict[str, int] = {}
        shapes = [_shape(port.shape, argument.shape, guess, named) for port, argument in chosen]
        if shapes in tried:
            continue
        tried.append(shapes)
        if sum(math.prod(max(size, 1) for size in shape) for shape in shapes) > _MAX_MADE_UP_ELEMENTS:
            reason = reason or f"they hold more than {_MAX_MADE_UP_ELEMENTS} elements"
            break
        for bounds in _GUESSED_BOUNDS:
            tensors = [
                _values(port.name, shape, dtype, bounds, generator)
                for shape, dtype, (port, _) in zip(shapes, dtypes, chosen, strict=True)
            ]
            if (failure := interface.failure(tensors)) is None:
                return tensors
            reason = reason or failure
    shown = ", ".join(f"{dtype_name(dtype)} {show_shape(shape)}" for dtype, shape in zip(dtypes, tried[0], strict=True))
    raise _inputs_required(interface, f"PyTorch cannot run the model on made-up inputs ({shown}): {reason}")


def _values(
    name: str, shape: list[int], dtype: torch.dtype, bounds: tuple[int, int], generator: torch.Generator
) -> Tensor:
    low, high = bounds
    if dtype.is_floating_point:
        return (torch.randn if high > 2 else torch.rand)(shape, generator=generator).to(dtype)
    is_mask = dtype == torch.bool or "mask" in name
    return torch.randint(low, min(high, 2) if is_mask else high, shape, generator=generator).to(dtype)


def _shape(
    declared: Sequence[Axis] | None, recorded: Sequence[int] | None, guess: int, named: dict[str, int]
) -> list[int]:
    if declared is None:
        return list(recorded or ())
    if recorded is None or len(recorded) != len(declared):
        recorded = [
            2 if axis == 0 and len(declared) > 1 else guess + (guess == 2) * axis for axis in range(len(declared))
        ]
    return [
        axis if isinstance(axis, int) else size if axis is None else named.setdefault(axis, size)
        for axis, size in zip(declared, recorded, strict=True)
    ]


def _inputs_required(interface: Interface, cause: str) -> GraphferryError:
    arguments = interface.script.arguments
    template = [
        {
            "name": entry.name,
            "dtype": _recorded_dtype(argument) or "float32",
            "shape": list(argument.shape or ["batch", "..."]),
        }
        for entry in interface.inputs
        for argument in [arguments[entry.position]]
    ]
    return GraphferryError(
        Code.INPUTS_REQUIRED,
        f"{cause}. It takes {_show(arguments)}. Send real arguments as an 'example' file (.npz, .npy or JSON), "
        f"or fill in this 'signature': {json.dumps(template)}",
        arguments=[{"name": a.name, "type": a.type, "optional": a.has_default} for a in arguments],
        signature=template,
    )
