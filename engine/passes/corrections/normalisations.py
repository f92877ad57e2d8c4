"""Expands normalisations over many elements, or in float64, into reductions that can be corrected."""

from __future__ import annotations

from functools import reduce

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.corrections.ranges import element_count
from engine.passes.corrections.registry import Values, corrects
from engine.passes.corrections.sums import SHORT_SIMD_SUM, SHORT_SUM
from engine.passes.nodes import FLOATS, HALF_DTYPES, SHORT_FLOATS, along, inputs_of, padded, rank_of, sliced

_T = ir.DataType
_SHORT_MEAN = 64
"""The kernel is kept up to this many elements. If all are equal, its mean's error is divided by sqrt(epsilon)."""
_SHORT_LAYER = 4 * SHORT_SIMD_SUM


def _widened(b: Builder, x: ir.Value) -> ir.Value:
    return b.cast(x, _T.FLOAT) if x.dtype in HALF_DTYPES else x


def _mean(b: Builder, x: ir.Value, axes: list[int]) -> ir.Value:
    assert x.dtype is not None
    return b.cast(along(b, "ReduceMean", b.cast(x, _T.DOUBLE), axes, keepdims=1), x.dtype)


def _inverse_root(b: Builder, x: ir.Value, axes: list[int], node: ir.Node) -> ir.Value:
    """1 / sqrt(mean(x * x) + epsilon)"""
    return b.Reciprocal(b.Sqrt(b.Add(_mean(b, b.Mul(x, x), axes), node.attributes.get_float("epsilon", 1e-5))))


def _standardised(b: Builder, x: ir.Value, axes: list[int], node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """`x` minus its mean, and the factor that scales that to a variance of 1."""
    centred = b.Sub(x, _mean(b, x, axes))
    if x.dtype == _T.DOUBLE:  # there is no wider dtype for the sum, so a second pass removes its rounding error
        centred = b.Sub(centred, _mean(b, centred, axes))
    return centred, _inverse_root(b, centred, axes, node)


@corrects("InstanceNormalization", dtypes=FLOATS)
def instance_norm(b: Builder, node: ir.Node) -> Values:
    x, scale, bias = inputs_of(node, 3)
    axes = list(range(2, len(x.shape or ())))
    if axes and element_count(x, axes) <= _SHORT_MEAN and x.dtype != _T.DOUBLE:
        return []
    wide = _widened(b, x if axes else b.Reshape(x, [0, 0, -1]))
    scale, bias = (b.Reshape(_widened(b, each), [-1] + [1] * (len(axes) or 1)) for each in (scale, bias))

    def mean(of: ir.Value) -> ir.Value:
        if len(axes) != 2 or x.dtype == _T.DOUBLE:
            return _mean(b, of, axes or [2])
        of.shape = x.shape
        return b.GlobalAveragePool(of)  # its correction is much quicker than ReduceMean's

    # The mean of the centred values is the rounding error of the first mean.
    centred = b.Sub(wide, mean(wide))
    rest = mean(centred)
    variance = b.Max(b.Sub(mean(b.Mul(centred, centred)), b.Mul(rest, rest)), 0)
    factor = b.Div(scale, b.Sqrt(b.Add(variance, node.attributes.get_float("epsilon", 1e-5))))
    result = b.cast(b.Add(b.Mul(centred, factor), b.Sub(bias, b.Mul(rest, factor))), x.dtype)
    return [result if axes else b.Reshape(result, b.Shape(x))]


@corrects("GroupNormalization", dtypes=FLOATS)
def group_norm(b: Builder, node: ir.Node) -> Values:
    """ONNX Runtime runs the standard's function body, whose variance cancels where the mean is large."""
    x, scale, bias = inputs_of(node, 3)
    groups = b.Reshape(_widened(b, x), [0, node.attributes.get_int("num_groups"), -1])
    result = b.Mul(*_standardised(b, groups, [2], node))
    if b.opset >= 21:  # from opset 21 the scale is per channel, and before that per group
        result = b.Reshape(result, b.Concat(b.Shape(x, end=2), [-1], axis=0))
    scale, bias = (b.Reshape(_widened(b, each), [-1, 1]) for each in (scale, bias))
    return [b.cast(b.Reshape(b.Add(b.Mul(result, scale), bias), b.Shape(x)), x.dtype)]


@corrects("LayerNormalization", "RMSNormalization", dtypes=SHORT_FLOATS)
def layer_norm(b: Builder, node: ir.Node) -> Values:
    x, scale, bias = inputs_of(node, 3)
    first = node.attributes.get_int("axis", -1)
    axes = list(range(first, len(x.shape or ()) if first >= 0 else 0))
    # A scale that is not broadcast has as many elements as are normalised.
    counts = [element_count(x, axes), *(count for count in [element_count(scale, None)] if count > 1)]
    if not axes or min(counts) <= _SHORT_LAYER:
        return []
    wide = _widened(b, x)
    if node.op_type == "RMSNormalization":
        return [b.Mul(b.cast(b.Mul(wide, _inverse_root(b, wide, axes, node)), scale.dtype), scale)]
    centred, factor = _standardised(b, wide, axes, node)
    result = b.Mul(b.cast(b.Mul(centred, factor), x.dtype), scale)
    return [result if bias is None else b.Add(result, bias), _mean(b, wide, axes), factor][: len(node.outputs)]


@corrects("MeanVarianceNormalization", dtypes=FLOATS)
def mean_variance_norm(b: Builder, node: ir.Node) -> Values:
    x, axes = inputs_of(node, 1)[0], list(node.attributes.get_ints("axes", [0, 2, 3]))
    if b.opset < 9 or (element_count(x, axes) <= _SHORT_MEAN and x.dtype != _T.DOUBLE):
        return []
    centred = b.Sub(wide := _widened(b, x), _mean(b, wide, axes))
    return [b.cast(b.Div(centred, b.Add(b.Sqrt(_mean(b, b.Mul(centred, centred), axes)), 1e-9)), x.dtype)]


@corrects("LpNormalization", dtypes=SHORT_FLOATS)
def lp_norm(b: Builder, node: ir.Node) -> Values:
    x, axes = inputs_of(node, 1)[0], [node.attributes.get_int("axis", -1)]
    if element_count(x, axes) <= SHORT_SUM:
        return []
    norm = along(b, f"ReduceL{node.attributes.get_int('p', 2)}", wide := _widened(b, x), axes, keepdims=1)
    return [b.cast(b.Div(wide, b.Where(b.Equal(norm, 0), 1, norm)), x.dtype)]


@corrects("LRN", dtypes=FLOATS)
def local_response_norm(b: Builder, node: ir.Node) -> Values:
    """The kernel keeps a running sum along the channels, so a large value or a NaN corrupts all later channels."""
    x, size = inputs_of(node, 1)[0], node.attributes.get_int("size", 1)
    rest = [0] * (rank_of(x) - 2 if x.shape is not None else 2)
    wide = _widened(b, x)
    squares = padded(b, b.Mul(wide, wide), [0, (size - 1) // 2, *rest, 0, size // 2, *rest])
    total = reduce(b.Add, (sliced(b, squares, 1, at, at - size + 1 or None) for at in range(size)))
    gain, bias = node.attributes.get_float("alpha", 1e-4) / size, node.attributes.get_float("bias", 1.0)
    power = b.Mul(b.Log(b.Add(b.Mul(total, gain), bias)), -node.attributes.get_float("beta", 0.75))
    return [b.cast(b.Mul(wide, b.Exp(power)), x.dtype)]
