"""Corrects kernels that return a finite number where the result should be NaN or infinite."""

from __future__ import annotations

import math

import onnx_ir as ir

from engine.graph.builder import Builder, schema_of
from engine.passes.corrections.ranges import is_finite, is_never_negative
from engine.passes.corrections.registry import Values, corrects, final
from engine.passes.nodes import (
    FLOATS,
    HALF_DTYPES,
    along,
    axes_of,
    defining_op,
    inputs_of,
    producer_if,
    rank_of,
    reduce_like,
)
from engine.passes.rewriter import attributes_of

_T = ir.DataType
_NAN_OR_ZERO = {"alpha": -1.0, "beta": -1.0}
"""This HardSigmoid is 0 for every number that is not negative. OpenVINO miscomputes one whose beta is 0."""


def _flags(b: Builder, x: ir.Value) -> ir.Value:
    """1.0 where `x` is NaN, and 0.0 elsewhere."""
    return b.cast(b.IsNaN(x), _T.FLOAT)


@corrects("ReduceMax", "ReduceMin", dtypes=FLOATS)
def reduce_extreme(b: Builder, node: ir.Node) -> Values:
    """Propagates NaN by subtracting min(sum(|x|), 0), which is NaN if any element is NaN and 0 otherwise."""
    x = inputs_of(node, 1)[0]
    if is_finite(x) or axes_of(node) == []:
        return []
    nan_or_zero = b.Min(final(reduce_like(b, node, "ReduceL1", x)), 0)
    return [b.Sub(final(reduce_like(b, node, node.op_type, x)), nan_or_zero)]


@corrects("ArgMax", "ArgMin", dtypes=FLOATS)
def position_of_extreme(b: Builder, node: ir.Node) -> Values:
    """Returns the index of a NaN if there is one, as PyTorch and NumPy do."""
    x, attrs = inputs_of(node, 1)[0], attributes_of(node)
    if is_finite(x):
        return []
    total = final(along(b, "ReduceL1", x, [attrs.get("axis", 0)], keepdims=attrs.get("keepdims", 1)))
    return [b.Where(b.IsNaN(total), final(b.ArgMax(_flags(b, x), **attrs)), final(b.single(node.op_type, x, **attrs)))]


@corrects("MaxPool", "GlobalMaxPool", dtypes=FLOATS)
def max_pool(b: Builder, node: ir.Node) -> Values:
    """The kernel ignores NaN, and returns the lowest float32 for a window that holds only -inf."""
    x, attrs = inputs_of(node, 1)[0], attributes_of(node)
    if node.op_type == "GlobalMaxPool" and x.dtype == _T.DOUBLE:  # it has no kernel
        return [along(b, "ReduceMax", x, list(range(2, rank_of(x))), keepdims=1)]
    if is_finite(x):
        return []
    if x.dtype == _T.DOUBLE or len(node.outputs) > 1 or max(attrs.get("dilations", [1])) > 1:
        return _max_pool_by_flags(b, node)
    # These operators keep the blocked memory layout of the convolutions around them. The input is halved and the
    # result doubled, so that the kernel's lowest float32 overflows to -inf.
    is_rectified = is_never_negative(x)
    x = x if is_rectified or x.dtype == _T.FLOAT16 else b.Mul(x, 0.5)
    largest = final(b.single(node.op_type, x, **attrs))
    window = {name: value for name, value in attrs.items() if name not in ("dilations", "storage_order")}
    counting = {"count_include_pad": 1} if window else {}
    total = b.single(node.op_type.replace("Max", "Average"), x if is_rectified else b.Relu(x), **window, **counting)
    nan_or_zero = b.HardSigmoid(final(total), **_NAN_OR_ZERO)
    return [b.Add(largest if x is node.inputs[0] else b.Add(largest, largest), nan_or_zero)]


def without_nan_term(node: ir.Node) -> ir.Value | None:
    """If `node` is the last one of `max_pool`'s correction, the maximum to which it adds NaN or 0."""
    term = producer_if(inputs_of(node, 2)[1], "HardSigmoid") if node.op_type == "Add" else None
    if term is None or attributes_of(term) != _NAN_OR_ZERO:
        return None
    op_type, inputs = defining_op(term.inputs[0])
    return node.inputs[0] if op_type.endswith("AveragePool") and is_never_negative(inputs[0]) else None


def _max_pool_by_flags(b: Builder, node: ir.Node) -> Values:
    """Pools the NaN flags as well. The kernel for float64, indices or dilations already keeps -inf."""
    x, attrs, count = inputs_of(node, 1)[0], attributes_of(node), len(node.outputs)
    (largest, *positions), (flags, *of_nan) = (b.node("MaxPool", [each], attrs, count) for each in (x, _flags(b, x)))
    has_nan = b.Greater(final(flags), 0)
    result = b.Where(has_nan, math.nan, final(largest))
    return [result, *(b.Where(has_nan, *pair) for pair in zip(of_nan, positions, strict=True))]


@corrects("ScatterElements", "ScatterND", dtypes=FLOATS)
def scatter_extreme(b: Builder, node: ir.Node) -> Values:
    (x, indices, updates), attrs = inputs_of(node, 3), attributes_of(node)
    if attrs.get("reduction") not in ("max", "min") or is_finite(updates):
        return []
    flags = final(b.single(node.op_type, _flags(b, x), indices, _flags(b, updates), **attrs | {"reduction": "max"}))
    return [b.Where(b.Greater(flags, 0), math.nan, final(b.single(node.op_type, *node.inputs, **attrs)))]


@corrects("Sign", dtypes=HALF_DTYPES)
def half_precision_sign(b: Builder, node: ir.Node) -> Values:
    x = inputs_of(node, 1)[0]
    return [b.cast(b.Sign(b.cast(x, _T.FLOAT)), x.dtype)]


@corrects("Clip", dtypes=FLOATS)
def clip_with_one_limit(b: Builder, node: ir.Node) -> Values:
    """The kernel takes an omitted limit to be the largest finite number, and so clips infinities."""
    x, low, high = inputs_of(node, 3)
    if "min" in schema_of("Clip", b.opset).attributes:
        attrs = attributes_of(node)
        return [] if {"min", "max"} <= attrs.keys() else [b.Clip(x, **{"min": -math.inf, "max": math.inf} | attrs)]
    return [] if low and high else [b.Clip(x, low or -math.inf, high or math.inf)]
