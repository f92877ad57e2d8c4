"""Helpers that read and build nodes in any opset."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir

from engine.graph.builder import Builder, schema_of
from engine.tensors.dtypes import Array

HALF_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
SHORT_FLOATS = (ir.DataType.FLOAT, *HALF_DTYPES)
FLOATS = (*SHORT_FLOATS, ir.DataType.DOUBLE)
RESHAPES = frozenset(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"))
MOVES = RESHAPES | {"Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress"}
"""Operators that only move data: each element of their output is an element of their first input."""
Axes = Sequence[int] | ir.Value | None
"""None means all axes. An `ir.Value` holds axes that are known only at run time."""


class NoExactFormError(Exception):
    """The node has no rewrite that ONNX Runtime computes correctly. The message says why."""


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def inputs_of(node: ir.Node, count: int) -> list[Any]:
    """The node's first `count` inputs, with None for those that are omitted."""
    return [*node.inputs, *[None] * count][:count]


def is_on_tensors(node: ir.Node) -> bool:
    """False for the nodes that have a body, or work on sequences or optionals."""
    name = node.op_type.removeprefix("ReverseSequence")
    return name not in ("If", "Loop", "Scan") and "Sequence" not in name and not name.startswith("Optional")


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [entry.as_graph() for entry in node.attributes.values() if entry.type == ir.AttributeType.GRAPH]


def producer_if(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that produces `value`, if it is the standard operator `op_type`."""
    node = value.producer() if value else None
    return node if node and node.op_identifier() == ("", op_type, "") else None


def defining_op(value: ir.Value | None) -> tuple[str, Sequence[Any]]:
    """The op type and inputs of the standard node that produces `value`, or `("", ())` if there is no such node."""
    node = value.producer() if value else None
    return ("", ()) if node is None or node.domain else (node.op_type, node.inputs)


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def constant_array(value: ir.Value | None) -> Array | None:
    """A constant's data. None for other values, and for an upload's large tensors, which are not loaded here."""
    tensor = constant_tensor(value)
    return None if tensor is None or isinstance(tensor, ir.ExternalTensor) else tensor.numpy()


def rank_of(value: ir.Value) -> int:
    if value.shape is None:
        raise NoExactFormError("the file does not give its input's rank")
    return len(value.shape)


def axes_of(node: ir.Node) -> Axes:
    """The axes of a reduction. An empty list means that it reduces nothing."""
    given = inputs_of(node, 2)[1]
    if given is not None and (array := constant_array(given)) is None:
        return given  # type: ignore[no-any-return]
    axes = list(node.attributes.get_ints("axes", ())) if given is None else array.ravel().tolist()  # type: ignore[union-attr]
    return axes if axes or node.attributes.get_int("noop_with_empty_axes") else None


def along(b: Builder, op_type: str, x: ir.Value, axes: Axes, **attributes: Any) -> ir.Value:
    """Builds an operator whose `axes` is an attribute in older opsets and an input in newer ones."""
    if "axes" in schema_of(op_type, b.opset).attributes:
        if isinstance(axes, ir.Value):
            raise NoExactFormError("its axes are not constant")
        return b.single(op_type, x, axes=axes, **attributes)
    return b.single(op_type, x, axes, **attributes)


def reduce_like(b: Builder, node: ir.Node, op_type: str, x: ir.Value, *, keep: bool = False) -> ir.Value:
    """Builds the reduction `op_type` over the same axes as `node`. `keep` forces `keepdims=1`."""
    axes, keepdims = axes_of(node), int(keep) or node.attributes.get_int("keepdims", 1)
    noop = node.attributes.get_int("noop_with_empty_axes") if isinstance(axes, ir.Value) else None
    return along(b, op_type, x, axes, keepdims=keepdims, noop_with_empty_axes=noop or None)


def count_along(b: Builder, x: ir.Value, axes: Axes) -> ir.Value:
    """The number of elements that a reduction over `axes` combines into each result, as an int64 scalar."""
    if axes is None:
        return b.Size(x)
    if isinstance(axes, ir.Value):
        return b.ReduceProd(b.Gather(b.Shape(x), axes), keepdims=0)
    return reduce(b.Mul, (b.Gather(b.Shape(x), axis) for axis in axes))


def zero_if(b: Builder, holds: ir.Value, name: str) -> ir.Value:
    """An int64 scalar zero, whose computation fails at a node called `name` unless the bool scalar `holds` is true."""
    # The Reshape's target is constant: OpenVINO cannot compile a Reshape of a constant to a computed shape.
    zero = b.Reshape(b.Expand([0], b.Where(holds, [1], [2])), [1])
    node = zero.producer()
    assert node is not None
    node.name = name
    return b.Gather(zero, 0)  # not Squeeze: ONNX Runtime would fuse it with the Reshape and drop the check


def sliced(b: Builder, x: ir.Value, axis: int, start: int, end: int | None) -> ir.Value:
    limits = {"starts": [start], "ends": [2**63 - 1 if end is None else end], "axes": [axis]}
    return b.Slice(x, **limits) if b.opset < 10 else b.Slice(x, *limits.values())


def padded(b: Builder, x: ir.Value, pads: Sequence[int], value: float = 0.0) -> ir.Value:
    return b.Pad(x, pads=list(pads), value=value) if b.opset < 11 else b.Pad(x, list(pads), value)
