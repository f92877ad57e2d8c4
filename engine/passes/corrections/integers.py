"""Corrects integer kernels that compare values beyond 32 bits wrongly, or that compute in float64."""

from __future__ import annotations

from functools import partial, reduce

import onnx_ir as ir

from engine.graph.builder import Builder, dtype_of
from engine.passes.corrections.ranges import holds_sizes, is_single, magnitude
from engine.passes.corrections.registry import Values, corrects, final
from engine.passes.nodes import (
    NoExactFormError,
    along,
    axes_of,
    constant_array,
    count_along,
    inputs_of,
    rank_of,
    reduce_like,
)
from engine.passes.rewriter import attributes_of

_T = ir.DataType
_INT64, _WIDE = (_T.INT64,), (_T.INT32, _T.INT64)
_LIMB = 2**22
"""float64 holds the sum of 2^31 numbers of this size exactly."""
_EXPONENT_BITS = 6


def _is_safe(node: ir.Node) -> bool:
    """The bug is in the vectorised comparison of the low 32 bits, so single elements and small values are safe."""
    operands = [value for value in node.inputs if value is not None]
    return all(map(is_single, operands)) or max(map(magnitude, operands)) < 2**31


def _extreme(b: Builder, op_type: str, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Where(b.Less(x, y) if op_type == "Max" else b.Less(y, x), y, x)


@corrects("Max", "Min", dtypes=_INT64)
def extreme(b: Builder, node: ir.Node) -> Values:
    (result,) = node.outputs
    only_measured = not result.is_graph_output() and all(user.op_type == "Shape" for user in result.consumers())
    if len(node.inputs) < 2 or only_measured or _is_safe(node):
        return []
    return [reduce(partial(_extreme, b, node.op_type), inputs_of(node, len(node.inputs)))]


@corrects("Clip", dtypes=_INT64)
def clip(b: Builder, node: ir.Node) -> Values:
    x, low, high = inputs_of(node, 3)
    if low is not None and high is not None and _is_safe(node):
        return []
    x = x if low is None else _extreme(b, "Max", x, low)
    return [b.Identity(x) if high is None else _extreme(b, "Min", x, high)]


@corrects("Sign", dtypes=_INT64)
def sign(b: Builder, node: ir.Node) -> Values:
    (x,) = node.inputs
    return [] if _is_safe(node) else [b.Sub(b.cast(b.Greater(x, 0), _T.INT64), b.cast(b.Less(x, 0), _T.INT64))]


@corrects("ReduceMax", "ReduceMin", dtypes=_INT64)
def reduce_extreme(b: Builder, node: ir.Node) -> Values:
    """Reduces the high 32 bits first, and then the low 32 bits of the elements whose high bits won."""
    x = inputs_of(node, 1)[0]
    if magnitude(x) < 2**31 or axes_of(node) == []:
        return []
    rest = b.Mod(x, 2**32)
    high, low = b.cast(b.Div(b.Sub(x, rest), 2**32), _T.INT32), b.cast(b.Sub(rest, 2**31), _T.INT32)
    is_best = b.Equal(high, reduce_like(b, node, node.op_type, high, keep=True))
    low = b.Where(is_best, low, _T.INT32.min if node.op_type == "ReduceMax" else _T.INT32.max)
    high, low = (b.cast(reduce_like(b, node, node.op_type, half), _T.INT64) for half in (high, low))
    return [b.Add(b.Mul(high, 2**32), b.Add(low, 2**31))]


@corrects("ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK", "Unique", dtypes=(_T.UINT64,))
def order_unsigned(b: Builder, node: ir.Node) -> Values:
    """These have no uint64 kernel. Flipping the top bit maps uint64 to int64 and keeps the order."""
    x, *rest = inputs_of(node, len(node.inputs))
    signed = b.Add(b.cast(x, _T.INT64), _T.INT64.min)
    first, *others = b.node(node.op_type, [signed, *rest], attributes_of(node), len(node.outputs))
    return [first if node.op_type.startswith("Arg") else b.cast(b.Add(first, _T.INT64.min), _T.UINT64), *others]


@corrects("ReduceSum", dtypes=_WIDE)
def sum_in_limbs(b: Builder, node: ir.Node) -> Values:
    """The kernel rounds above 2^53, and saturates where a sum should wrap. So limbs of 22 bits are summed apart."""
    x = inputs_of(node, 1)[0]
    if magnitude(x) <= (_LIMB if x.dtype == _T.INT64 else 1) or axes_of(node) == []:
        return []
    rest, size, totals = b.cast(x, _T.INT64), magnitude(x), []
    while size > _LIMB:
        quotient = b.Div(rest, _LIMB)
        totals.append(final(reduce_like(b, node, "ReduceSum", b.Sub(rest, b.Mul(quotient, _LIMB)))))
        rest, size = quotient, size / _LIMB
    total = final(reduce_like(b, node, "ReduceSum", rest))
    for lower in reversed(totals):
        total = b.Add(b.Mul(total, _LIMB), lower)
    return [b.cast(total, x.dtype)]


@corrects("ReduceL1", "ReduceSumSquare", dtypes=_WIDE)
def sum_of_magnitudes(b: Builder, node: ir.Node) -> Values:
    x = inputs_of(node, 1)[0]
    terms = b.Abs(x) if node.op_type == "ReduceL1" else b.Mul(x, x)
    return [terms if axes_of(node) == [] else reduce_like(b, node, "ReduceSum", terms)]


@corrects("ReduceMean", dtypes=_INT64)
def integer_mean(b: Builder, node: ir.Node) -> Values:
    """Sums quotients and remainders separately, so that nothing overflows. The mean is rounded towards zero."""
    x, axes = inputs_of(node, 1)[0], axes_of(node)
    if magnitude(x) <= _LIMB or axes == []:
        return []
    count = count_along(b, x, axes)
    count = b.Where(b.Less(count, 1), 1, count)
    parts = b.Div(x, count)
    rests = reduce_like(b, node, "ReduceSum", b.Sub(x, b.Mul(parts, count)))
    left = b.Mod(rests, count)
    floor = b.Add(reduce_like(b, node, "ReduceSum", parts), b.Div(b.Sub(rests, left), count))
    return [b.Add(floor, b.cast(b.And(b.Less(floor, 0), b.Greater(left, 0)), _T.INT64))]


@corrects("ReduceProd", dtypes=_WIDE)
def product_by_scattering(b: Builder, node: ir.Node) -> Values:
    """The kernel multiplies in float64 and loses low digits. ScatterElements multiplies in the tensor's dtype."""
    x, axes = inputs_of(node, 1)[0], axes_of(node)
    if magnitude(x) <= 1 or holds_sizes(x) or axes == []:
        return []
    if isinstance(axes, ir.Value):
        raise NoExactFormError("it loses the low digits of integers, and its axes are not constant")
    if b.opset < 16:
        raise NoExactFormError("it loses the low digits of integers, which only opset 16 or later can mend")
    for axis in (chosen := range(rank_of(x)) if axes is None else axes):
        ones = b.Expand(b.constant(1, x.dtype), b.Shape(final(along(b, "ReduceSum", x, [axis], keepdims=1))))
        x = b.ScatterElements(ones, b.Expand(b.constant(0, _T.INT64), b.Shape(x)), x, axis=axis, reduction="mul")
    is_kept = node.attributes.get_int("keepdims", 1) or not chosen
    return [b.Identity(x) if is_kept else along(b, "Squeeze", x, list(chosen))]


@corrects("Pow", dtypes=_WIDE)
def integer_power(b: Builder, node: ir.Node) -> Values:
    """Exponentiation by squaring. Above an exponent of 63, only -1, 0 and 1 do not overflow; the kernel does those."""
    base, exponent = inputs_of(node, 2)
    known = constant_array(exponent)
    is_whole = known is not None and bool((known == known.astype(int)).all())
    if exponent.dtype is None or not (exponent.dtype.is_integer() or is_whole):
        return []
    if known is not None and known.ndim == 0 and 1 <= known < 2**_EXPONENT_BITS:
        result = b.Identity(base)
        for bit in f"{int(known):b}"[1:]:
            result = b.Mul(b.Mul(result, result), base) if bit == "1" else b.Mul(result, result)
        return [result]
    times = b.cast(exponent, _T.INT64)
    result, factor = b.constant(1, dtype_of(base)), base
    for position in range(_EXPONENT_BITS):
        result = b.Where(b.Equal(b.Mod(b.Div(times, 2**position), 2), 1), b.Mul(result, factor), result)
        factor = b.Mul(factor, factor)
    is_covered = b.And(b.Greater(times, -1), b.Less(times, 2**_EXPONENT_BITS))
    return [b.Where(is_covered, result, final(b.Pow(base, exponent)))]
