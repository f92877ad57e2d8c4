"""Applies a request's `signature` to an ONNX graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from engine.errors import Code, GraphferryError
from engine.graph.describe import tensor_spec
from engine.options import Declared
from engine.tensors.ports import Axis, TensorSpec, invalid_input, show_shape

_PLACEHOLDER_AXES = ("None", "", "?", "-1", "N/A")


def apply_signature(graph: ir.Graph, signature: Sequence[Declared]) -> None:
    """Gives every free axis a name. The signature may rename inputs and axes, and fix free axes."""
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    if len(signature) > len(inputs):
        raise invalid_input(f"'signature' has {len(signature)} entries, but the model has {len(inputs)} inputs.")
    values = [*inputs, *(value for node in graph for value in node.outputs)]
    renamed: dict[Axis, Axis] = dict.fromkeys(_PLACEHOLDER_AXES) | {-1: None}
    for value, entry in zip(inputs, [*signature, *[Declared()] * len(inputs)], strict=False):
        own = tensor_spec(value)
        if entry.name not in (None, own.name) and entry.name in {*graph.initializers, *(v.name for v in values)}:
            raise invalid_input(f"'signature' names an input {entry.name!r}, but the model already uses that name.")
        value.name = entry.name or own.name
        other_rank = entry.shape is not None and own.shape is not None and len(entry.shape) != len(own.shape)
        if entry.dtype not in (None, own.dtype) or other_rank:
            given = f"{entry.dtype or own.dtype} {show_shape(entry.shape or ())}"
            raise invalid_input(f"'signature' gives {given} for input {own}.")
        if own.shape is not None and own.kind == "tensor":
            axes: list[Axis] = [
                f"{value.name}_{i}" if str(n) in _PLACEHOLDER_AXES else n for i, n in enumerate(own.shape)
            ]
            value.shape = ir.Shape(axes)
            renamed |= _renamed_axes(own, axes, entry.shape or ())
    for value in values:
        if (shape := tensor_spec(value).shape) is not None:
            value.shape = ir.Shape([renamed.get(axis, axis) for axis in shape])


def _renamed_axes(own: TensorSpec, axes: Sequence[Axis], wanted: Sequence[Axis]) -> dict[Axis, Axis]:
    for index, (have, want) in enumerate(zip(axes, wanted, strict=False)):
        if isinstance(have, int) and want != have:
            raise GraphferryError(
                Code.INVALID_INPUT if isinstance(want, int) else Code.SHAPE_NOT_DYNAMIC,
                f"The file fixes axis {index} of input {own} at {have}, but 'signature' gives "
                f"{want or 'a free axis'}. Export the model again with that axis free.",
            )
    return {have: want for have, want in zip(axes, wanted, strict=False) if str(want) not in _PLACEHOLDER_AXES}
