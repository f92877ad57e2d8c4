"""Rewrites operators and attributes that a lower opset lacks in terms of those that it has."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from engine.convert.onnx_import.errors import rank_of
from engine.graph import series
from engine.graph.builder import Builder, dtype_of, schema_of
from engine.passes.legalise.functions import inline_definitions
from engine.passes.rewriter import Rewrites, attributes_of, by_operator, infer_shapes, replace_nodes

_T = ir.DataType
_SINCE: defaultdict[int, Rewrites] = defaultdict(Rewrites)
"""By the opset that introduced the change. Each rewrite produces nodes that mean the same before and after it."""
Values = Sequence[ir.Value]


def rewrite_for_older_opset(model: ir.Model, opset: int) -> None:
    """Leaves only nodes that onnx's version converter can take down to `opset`. The model's own opset is unchanged."""
    own = model.opset_imports[""]
    inline_definitions(model, lambda node: not node.domain and _is_newer(node, own, opset))
    for since, rewrites in sorted(_SINCE.items(), reverse=True):
        if opset < since <= own and replace_nodes(model, by_operator(rewrites)):
            infer_shapes(model)


def _is_newer(node: ir.Node, own: int, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset):
        return True
    old, new = schema_of(node.op_type, opset), schema_of(node.op_type, own)
    if old.since_version == new.since_version:
        return False
    if node.op_type == "Gemm":  # since opset 29 its first input may have any rank
        return node.inputs[0] is None or len(node.inputs[0].shape or ()) != 2
    return not fits_schema(node, old, new) or node.op_type in (
        "HammingWindow",
        "MeanVarianceNormalization",
    )  # new defaults


def fits_schema(node: ir.Node, old: onnx.defs.OpSchema, new: onnx.defs.OpSchema) -> bool:
    """Whether the node uses only inputs, dtypes and attributes that the older schema has too."""
    if len(node.inputs) > old.max_input or len(node.outputs) > old.max_output or old.deprecated:
        return False
    for position, value in enumerate(node.inputs):
        allowed = old.inputs[min(position, len(old.inputs) - 1)].types
        if value and isinstance(value.type, ir.TensorType) and f"tensor({dtype_of(value).name.lower()})" not in allowed:
            return False
    return all(
        name in old.attributes or (name in new.attributes and _is_default(attribute, new.attributes[name]))
        for name, attribute in node.attributes.items()
    )


def _is_default(attribute: ir.Attr, schema: onnx.defs.OpSchema.Attribute) -> bool:
    return bool(
        schema.default_value.type and ir.serde.deserialize_attribute(schema.default_value).value == attribute.value
    )


@_SINCE[29].of("Log1p", "Expm1")
def near_zero(b: Builder, node: ir.Node) -> Values:
    x: Any = node.inputs[0]
    if x.dtype is None:
        return []
    wide = b.cast(x, _T.DOUBLE if x.dtype == _T.DOUBLE else _T.FLOAT)
    return [b.cast((series.log1p if node.op_type == "Log1p" else series.expm1)(b, wide), x.dtype)]


@_SINCE[29].of("ScatterElements", "ScatterND")
def scatter_mean(b: Builder, node: ir.Node) -> Values:
    """The original value counts as one member of each group, and integer means round down."""
    data, indices, updates = (value for value in node.inputs if value)
    if node.attributes.get_string("reduction") != "mean" or data.dtype is None:
        return []
    attributes = attributes_of(node) | {"reduction": "add"}
    wide = _T.DOUBLE if data.dtype.is_floating_point() else _T.INT64
    total = b.single(node.op_type, b.cast(data, wide), indices, b.cast(updates, wide), **attributes)
    start, ones = (b.Expand(b.constant(1, wide), b.Shape(value)) for value in (data, updates))
    count = b.single(node.op_type, start, indices, ones, **attributes)
    return [b.cast(b.Div(b.Sub(total, b.Mod(total, count)) if wide == _T.INT64 else total, count), data.dtype)]


@_SINCE[18].of("Split")
def split_by_count(b: Builder, node: ir.Node) -> Values:
    """Every part but the last has the size rounded up."""
    x, count = node.inputs[0], node.attributes.get_int("num_outputs")
    if not count:
        return []
    axis = node.attributes.get_int("axis", 0)
    size = b.Gather(b.Shape(x), [axis])
    part = b.Div(b.Add(size, count - 1), count)
    sizes = b.Concat(*[part] * (count - 1), b.Sub(size, b.Mul(part, count - 1)), axis=0)
    return b.node("Split", [x, sizes], {"axis": axis}, count)


@_SINCE[15].of("Shape")
def part_of_shape(b: Builder, node: ir.Node) -> Values:
    if not node.attributes:
        return []
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**62)
    return [b.Slice(b.Shape(*node.inputs), [start], [end])]


@_SINCE[13].of("Softmax", "LogSoftmax", "Hardmax")
def along_last_axis(b: Builder, node: ir.Node) -> Values:
    """Before opset 13, these work on all axes from `axis` onwards together. onnx's version converter overlooks that."""
    rank = rank_of(node, 0)
    last = rank - 1
    axis = node.attributes.get_int("axis", -1) % rank
    if axis == last and node.attributes.get_int("axis") == last:
        return []
    if axis == last:
        return [b.single(node.op_type, *node.inputs, axis=last)]
    swap = [{axis: last, last: axis}.get(index, index) for index in range(rank)]
    swapped = b.Transpose(*node.inputs, perm=swap)
    swapped.shape = ir.Shape([None] * rank)
    return [b.Transpose(b.single(node.op_type, swapped, axis=last), perm=swap)]
