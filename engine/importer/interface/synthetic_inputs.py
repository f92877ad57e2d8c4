"""Generates an example for a model that comes without one."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.errors import Code, GraphferryError
from engine.importer.interface.inference.search import infer_inputs
from engine.importer.interface.interface import InputSpec, InputValues, Interface
from engine.importer.interface.outputs import as_tensor
from engine.importer.interface.pytree import NUMBERS, TEXTS
from engine.importer.ir.arguments import show_call
from engine.tensors.ports import Axis, TensorSpec, invalid_input, show_shape
from engine.tensors.torch_arrays import TORCH_DTYPES, dtype_name
from engine.torch_private import tree_leaves, tree_map

_MAX_ELEMENTS = 1 << 28
_GUESSED_SIZES = (2, 8, 32, 64, 224)
_GUESSED_BOUNDS = ((0, 50), (0, 2), (1, 2), (0, 1))
"""Integers may be ids, masks or lengths, and floats may be probabilities, so narrower ranges are tried in turn."""
_SEQUENCE_LENGTH = 3


def torch_dtype(name: str, dtype: str) -> torch.dtype:
    if dtype not in TORCH_DTYPES or TORCH_DTYPES[dtype].is_complex:
        raise invalid_input(
            f"Input {name!r} must be a bool, integer or floating-point tensor, not {dtype}. "
            "For complex numbers, take torch.view_as_real's form and convert it inside the model."
        )
    return TORCH_DTYPES[dtype]


def synthetic_example(interface: Interface, specs: Sequence[TensorSpec], known: Mapping[str, Any]) -> InputValues:
    """Generates inputs that PyTorch accepts. `known` has the shapes that the file records, and arguments' defaults."""
    entries = list(zip(interface.inputs, specs, strict=True))
    is_open = any(not tree.parts and tree.kind in ("list", "dict") for tree in interface.input_trees)
    unknown = [i for i, (entry, spec) in enumerate(entries) if entry.name not in known and _is_unknown(entry, spec)]
    if not is_open and not unknown:
        return _generated(interface, specs, known)
    if not is_open and all(interface.inputs[i].kind in ("tensor", "sequence") for i in unknown):
        with suppress(GraphferryError):
            if example := _inferred(interface, specs, known, unknown):
                return example
    cause = "This file does not record the shapes of its inputs, and they could not be inferred from its layers"
    raise inputs_required(interface, specs, known, cause)


def _inferred(
    interface: Interface, specs: Sequence[TensorSpec], known: Mapping[str, Any], unknown: Sequence[int]
) -> InputValues | None:
    """Generates inputs with the dtypes and shapes that the model's layers suggest, and adds a warning that says so."""
    generator, named = torch.Generator().manual_seed(0), dict[str, int]()
    pairs = zip(interface.inputs, specs, strict=True)
    placeholders = [_placeholder(entry, spec, known.get(entry.name), _GUESSED_SIZES[1], named) for entry, spec in pairs]
    if _elements(placeholders) > _MAX_ELEMENTS:
        return None
    given = [_filled(spec, each, (1, 2), generator) for spec, each in zip(specs, placeholders, strict=True)]
    dtypes = {i: torch_dtype(specs[i].name, specs[i].dtype) if specs[i].dtype else None for i in unknown}
    if not (found := infer_inputs(interface, given, dtypes)):
        return None
    firsts = {i: tree_leaves(value)[0] for i, value in found.items()}
    typed = [replace(spec, dtype=dtype_name(firsts[i].dtype)) if i in found else spec for i, spec in enumerate(specs)]
    shapes = {specs[i].name: tree_map(lambda tensor: tensor.to("meta"), value) for i, value in found.items()}
    example = _generated(interface, typed, {**known, **shapes})
    assumed = ", ".join(
        f"{specs[i].name!r} as {'a list of ' * isinstance(found[i], list)}{typed[i].dtype} {show_shape(tensor.shape)}"
        for i, tensor in firsts.items()
    )
    detail = (
        f"The file does not record its inputs, so they were inferred from its layers, and tried with random values: "
        f"{assumed}. Axes are free where the model allows it. Where its layers fit several ranks, dtypes or sizes, the "
        "most usual is assumed, such as a batch of square images. If yours differ, send an 'example' or a 'signature'."
    )
    interface.warnings.append({"code": "inputs_inferred", "detail": detail})
    return example


def _generated(interface: Interface, specs: Sequence[TensorSpec], known: Mapping[str, Any]) -> InputValues:
    entries = list(zip(interface.inputs, specs, strict=True))
    generator = torch.Generator().manual_seed(0)
    reason, tried = None, []
    for guess in _GUESSED_SIZES:
        named: dict[str, int] = {}
        placeholders = [_placeholder(entry, spec, known.get(entry.name), guess, named) for entry, spec in entries]
        tensors = [leaf for leaf in tree_leaves(placeholders) if isinstance(leaf, Tensor)]
        if (shown := ", ".join(f"{dtype_name(t.dtype)} {show_shape(t.shape)}" for t in tensors)) in tried:
            continue
        tried.append(shown)
        if _elements(tensors) > _MAX_ELEMENTS:
            reason = reason or f"they hold more than {_MAX_ELEMENTS} elements"
            break
        for bounds in _GUESSED_BOUNDS:
            given = [_filled(spec, each, bounds, generator) for spec, each in zip(specs, placeholders, strict=True)]
            if (failure := interface.failure(given)) is None:
                return given
            reason = reason or failure
    cause = f"PyTorch cannot run the model on made-up inputs ({tried[0]}): {reason}"
    raise inputs_required(interface, specs, known, cause)


def _elements(values: Sequence[Any]) -> int:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return sum(math.prod(max(size, 1) for size in tensor.shape) for tensor in tensors)


def _is_unknown(entry: InputSpec, spec: TensorSpec) -> bool:
    return not entry.optional if entry.kind in TEXTS else entry.kind not in NUMBERS and spec.shape is None


def _placeholder(entry: InputSpec, spec: TensorSpec, known: Any, guess: int, named: dict[str, int]) -> Any:
    """The input, with meta tensors in place of the values that have yet to be generated."""
    if entry.kind in TEXTS or (entry.kind in (*NUMBERS, "numbers") and (known is not None or entry.optional)):
        return known if known is None or entry.kind in TEXTS else as_tensor(known)
    dtype = torch_dtype(spec.name, spec.dtype or "float32")
    if entry.kind in NUMBERS:
        return torch.tensor(2, dtype=dtype)

    def placeholder(recorded: Tensor | None) -> Tensor:
        shape = _shape(spec.shape, None if recorded is None else recorded.shape, guess, named)
        if recorded is not None and (list(recorded.shape), recorded.dtype) == (shape, dtype):
            return recorded  # a .pt2 file has the values too
        if math.prod(shape) > _MAX_ELEMENTS:  # even a meta tensor's size can overflow
            shape = [_MAX_ELEMENTS + 1]
        return torch.empty(shape, dtype=dtype, device="meta")

    if entry.kind == "sequence":
        return list(map(placeholder, known or [None] * _SEQUENCE_LENGTH))
    return placeholder(known)


def _filled(spec: TensorSpec, placeholder: Any, bounds: tuple[int, int], generator: torch.Generator) -> Any:
    low, high = bounds

    def fill(like: Any) -> Any:
        if not isinstance(like, Tensor) or not like.is_meta:
            return like
        if like.is_floating_point():
            return (torch.randn if high > 2 else torch.rand)(like.shape, generator=generator).to(like.dtype)
        is_mask = like.dtype == torch.bool or "mask" in spec.name
        return torch.randint(low, min(high, 2) if is_mask else high, like.shape, generator=generator).to(like.dtype)

    return tree_map(fill, placeholder)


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


def inputs_required(
    interface: Interface, specs: Sequence[TensorSpec], known: Mapping[str, Any], cause: str
) -> GraphferryError:
    def shape(entry: InputSpec) -> list[Axis]:
        if isinstance(recorded := known.get(entry.name), Tensor):
            return list(recorded.shape)
        return [] if entry.kind in (*NUMBERS, "str") else ["batch", "..."]

    script = interface.script
    template = [
        {"name": entry.name, "dtype": spec.dtype or "float32", "shape": shape(entry)}
        for entry, spec in zip(interface.inputs, specs, strict=True)
    ]
    return GraphferryError(
        Code.INPUTS_REQUIRED,
        f"{cause}. It takes {show_call(script.method, script.arguments)}. Send real arguments as an 'example' file "
        f"(.npz, .npy or JSON), or fill in this 'signature': {json.dumps(template)}",
        arguments=[{"name": a.name, "type": a.type.text, "optional": a.has_default} for a in script.arguments],
        signature=template,
    )
