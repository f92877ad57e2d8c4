"""Reading and writing nodes in a way that suits every opset."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir

from engine.graph.builder import Builder, schema_of
from engine.tensors.dtypes import Array

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
SHORT_FLOATS = (ir.DataType.FLOAT, *HALVES)
FLOATS = (*SHORT_FLOATS, ir.DataType.DOUBLE)
RESHAPES = frozenset(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"))
MOVES = RESHAPES | {"Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress"}
"""Each element of their results is one of their first input's."""
Axes = Sequence[int] | ir.Value | None
"""None is all of them. A value has axes that only the running graph knows."""


class NoExactFormError(Exception):
    """The node cannot be written so that ONNX Runtime computes it rightly. The message says why."""


def inputs_of(node: ir.Node, count: int) -> list[Any]:
    """With None for those that are left out."""
    return [*node.inputs, *[None] * count][:count]


def is_on_tensors(node: ir.Node) -> bool:
    """False for the nodes that have a body, or work on sequences or optionals."""
    name = node.op_type.removeprefix("ReverseSequence")
    return name not in ("If", "Loop", "Scan") and "Sequence" not in name and not name.startswith("Optional")


def maker(value: ir.Value) -> tuple[str, Sequence[Any]]:
    """The standard operator that makes `value`, and its inputs. The name is empty where there is none."""
    node = value.producer()
    return ("", ()) if node is None or node.domain else (node.op_type, node.inputs)


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def constant_array(value: ir.Value | None) -> Array | None:
    """None too for an upload's large tensors, which are set aside while its graph is rewritten."""
    tensor = constant_tensor(value)
    return None if tensor is None or isinstance(tensor, ir.ExternalTensor) else tensor.numpy()


def rank_of(value: ir.Value) -> int:
    if value.shape is None:
        raise NoExactFormError("the file does not give its input's rank")
    return len(value.shape)


def axes_of(node: ir.Node) -> Axes:
    """Of a reduction. An empty list is none."""
    given = inputs_of(node, 2)[1]
    if given is not None and (array := constant_array(given)) is None:
        return given  # type: ignore[no-any-return]
    axes = list(node.attributes.get_ints("axes", ())) if given is None else array.ravel().tolist()  # type: ignore[union-attr]
    return axes if axes or node.attributes.get_int("noop_with_empty_axes") else None


def along(b: Builder, op_type: str, x: ir.Value, axes: Axes, **attributes: Any) -> ir.Value:
    """For the operators whose `axes` was an attribute before it became an input."""
    if "axes" in schema_of(op_type, b.opset).attributes:
        if isinstance(axes, ir.Value):
            raise NoExactFormError("its axes are not constant")
        return b.single(op_type, x, axes=axes, **attributes)
    return b.single(op_type, x, axes, **attributes)


def reduce_like(b: Builder, node: ir.Node, op_type: str, x: ir.Value, *, keep: bool = False) -> ir.Value:
    """Another reduction, over the axes of `node`. With `keep` they stay, with size 1, whatever `node` does."""
    axes, keepdims = axes_of(node), int(keep) or node.attributes.get_int("keepdims", 1)
    idle = node.attributes.get_int("noop_with_empty_axes") if isinstance(axes, ir.Value) else None
    return along(b, op_type, x, axes, keepdims=keepdims, noop_with_empty_axes=idle or None)


def count_along(b: Builder, x: ir.Value, axes: Axes) -> ir.Value:
    """How many elements each result of a reduction stands for, as an int64 scalar."""
    if axes is None:
        return b.Size(x)
    if isinstance(axes, ir.Value):
        return b.ReduceProd(b.Gather(b.Shape(x), axes), keepdims=0)
    return reduce(b.Mul, (b.Gather(b.Shape(x), axis) for axis in axes))


def sliced(b: Builder, x: ir.Value, axis: int, start: int, end: int | None) -> ir.Value:
    limits = {"starts": [start], "ends": [2**63 - 1 if end is None else end], "axes": [axis]}
    return b.Slice(x, **limits) if b.opset < 10 else b.Slice(x, *limits.values())


def padded(b: Builder, x: ir.Value, pads: Sequence[int], value: float = 0.0) -> ir.Value:
    return b.Pad(x, pads=list(pads), value=value) if b.opset < 11 else b.Pad(x, list(pads), value)
