"""Corrects long float32 sums. The kernels add term by term, so the relative error grows by 1e-8 with each term."""

from __future__ import annotations

import math

import onnx_ir as ir

from engine.graph.builder import Builder, dtype_of
from engine.passes.corrections.ranges import element_count, is_quantised_next, size_of
from engine.passes.corrections.registry import Values, corrects, final
from engine.passes.nodes import (
    FLOATS,
    MOVES,
    SHORT_FLOATS,
    along,
    axes_of,
    constant_array,
    count_along,
    inputs_of,
    producer_if,
    reduce_like,
)
from engine.passes.optimiser_guards.patterns import made_by, scalar
from engine.passes.rewriter import attributes_of

_T = ir.DataType
SHORT_SUM = 1024
"""A sum of up to this many terms has an error of at most 1e-5, and is left alone."""
SHORT_SIMD_SUM = 8 * SHORT_SUM
"""The limit along the last axis, where a vectorised kernel keeps several partial sums."""
_SHORT_PRODUCT = 64 * SHORT_SUM
"""The limit for matrix products and softmax, whose errors grow more slowly still."""
_BLOCK = 8
_IN_BLOCKS = {
    "kernel_shape": (_BLOCK, _BLOCK), "strides": (_BLOCK, _BLOCK), "pads": (0, 0, _BLOCK - 1, _BLOCK - 1),
    "count_include_pad": 1,
}  # fmt: skip
_BEFORE_A_PRODUCT = MOVES | {"Cast", "Dropout", "Mul", "Where"}


def _is_short(node: ir.Node) -> bool:
    x, axes = inputs_of(node, 1)[0], axes_of(node)
    vectorised = node.op_type in ("ReduceSum", "ReduceMean") and axes in ([-1], [len(x.shape or ()) - 1])
    return element_count(x, axes) <= (SHORT_SIMD_SUM if vectorised else SHORT_SUM) or is_quantised_next(node.outputs[0])


@corrects("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", dtypes=SHORT_FLOATS)
def sum_in_float64(b: Builder, node: ir.Node) -> Values:
    x = inputs_of(node, 1)[0]
    return [] if _is_short(node) else [b.cast(reduce_like(b, node, node.op_type, b.cast(x, _T.DOUBLE)), x.dtype)]


@corrects("ReduceMean", dtypes=FLOATS)
def mean(b: Builder, node: ir.Node) -> Values:
    """Sums in float64. The kernel also returns 0 for the mean of no elements, which should be NaN."""
    x, axes = inputs_of(node, 1)[0], axes_of(node)
    count = element_count(x, axes)
    if count and (_is_short(node) or (x.dtype == _T.DOUBLE and count < math.inf)):
        return []
    total = reduce_like(b, node, "ReduceSum", b.cast(x, _T.DOUBLE))
    if isinstance(axes, ir.Value):
        divisor = b.Div(b.cast(b.Size(x), _T.DOUBLE), b.cast(b.Size(total), _T.DOUBLE))
    else:
        divisor = b.cast(count_along(b, x, axes), _T.DOUBLE)
    return [b.cast(b.Div(total, divisor), x.dtype)]


@corrects("GlobalAveragePool", dtypes=SHORT_FLOATS)
def global_average(b: Builder, node: ir.Node) -> Values:
    """Averages an image in blocks first, which keeps the convolutions' memory layout and is no slower."""
    x = inputs_of(node, 1)[0]
    if is_quantised_next(node.outputs[0]):
        return []
    if x.shape is None:
        flat = along(b, "ReduceMean", b.Reshape(x, [0, 0, -1]), [2], keepdims=1)
        return [b.Reshape(flat, b.Shape(final(b.GlobalAveragePool(x))))]
    axes = list(range(2, len(x.shape)))
    if element_count(x, axes) <= SHORT_SUM:
        return []
    if len(axes) != 2:
        return [along(b, "ReduceMean", x, axes, keepdims=1)]
    blocks = b.AveragePool(x, **_IN_BLOCKS)
    share = b.Div(_BLOCK**2, b.cast(count_along(b, x, axes), _T.DOUBLE))
    return [b.cast(b.Mul(along(b, "ReduceSum", b.cast(blocks, _T.DOUBLE), axes, keepdims=1), share), x.dtype)]


def block_averaged(value: ir.Value) -> ir.Value | None:
    """If `value` is the result of `global_average`'s correction, the image that it averages."""
    product = producer_if(cast.inputs[0], "Mul") if (cast := producer_if(value, "Cast")) else None
    if not product or not (total := producer_if(product.inputs[0], "ReduceSum")) or axes_of(total) != [2, 3]:
        return None
    blocks, share = made_by(total.inputs[0], "AveragePool", past=["Cast"]), made_by(product.inputs[1], "Div")
    if not blocks or not share or scalar(share.inputs[0]) != _BLOCK**2 or attributes_of(blocks) != _IN_BLOCKS:
        return None
    return blocks.inputs[0]


@corrects("GlobalLpPool", dtypes=FLOATS)
def global_norm(b: Builder, node: ir.Node) -> Values:
    x, power = inputs_of(node, 1)[0], node.attributes.get_int("p", 2)
    axes = list(range(2, len(x.shape or ())))
    if not axes or (element_count(x, axes) <= SHORT_SUM and x.dtype != _T.DOUBLE):
        return []
    return [
        b.Pow(along(b, "ReduceSum", b.Pow(b.Abs(x), float(power)), axes, keepdims=1), b.constant(1 / power, x.dtype))
    ]


@corrects("AveragePool", "LpPool", dtypes=SHORT_FLOATS)
def pool_axis_by_axis(b: Builder, node: ir.Node) -> Values:
    attrs, x = attributes_of(node), inputs_of(node, 1)[0]
    kernel = attrs["kernel_shape"]
    if math.prod(kernel) <= max(SHORT_SUM, *kernel) or is_quantised_next(node.outputs[0]):
        return []
    for axis in range(len(kernel)):
        own = {
            name: [size if at % len(kernel) == axis else noop for at, size in enumerate(attrs[name])]
            for name, noop in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0))
            if name in attrs
        }
        x = b.single(node.op_type, x, **attrs | own)
    return [x]


@corrects("CumSum", dtypes=SHORT_FLOATS)
def running_sum(b: Builder, node: ir.Node) -> Values:
    x, axis = inputs_of(node, 2)
    if (known := constant_array(axis)) is not None and element_count(x, [int(known.item())]) <= SHORT_SUM:
        return []
    return [b.cast(b.CumSum(b.cast(x, _T.DOUBLE), axis, **attributes_of(node)), x.dtype)]


@corrects("Range", dtypes=(_T.FLOAT,))
def range_by_multiplying(b: Builder, node: ir.Node) -> Values:
    """The kernel adds the step repeatedly, which is exact only for whole numbers."""
    start, _, step = inputs_of(node, 3)
    if all((known := constant_array(each)) is not None and known % 1 == 0 for each in (start, step)):
        return []
    count = b.cast(b.Size(final(b.Range(*node.inputs))), _T.DOUBLE)
    steps = b.Mul(b.Range(0, count, 1), b.cast(step, _T.DOUBLE))
    return [b.cast(b.Add(steps, b.cast(start, _T.DOUBLE)), _T.FLOAT)]


@corrects("MatMul", "Gemm", dtypes=SHORT_FLOATS)
def product_with_a_vector(b: Builder, node: ir.Node) -> Values:
    """Multiplies by a long vector in float64. The kernel sums in blocks, with a small error, only for two matrices."""
    left, right = inputs_of(node, 2)
    inner = [-2 if node.attributes.get_int("transA") else -1, -1 if node.attributes.get_int("transB") else -2]
    lengths, has_vector = [], False
    for operand, axis in zip((left, right), inner, strict=True):
        rank = len(operand.shape or ())
        lengths.append(size_of(operand, -1 if rank == 1 else axis))
        has_vector |= rank == 1 or (rank == 2 and size_of(operand, -3 - axis) == 1)
    if not has_vector or any(length is not None and length <= _SHORT_PRODUCT for length in lengths):
        return []
    wide = [each and b.cast(each, _T.DOUBLE) for each in node.inputs]
    return [b.cast(b.single(node.op_type, *wide, **attributes_of(node)), left.dtype)]


@corrects("Einsum", dtypes=(*SHORT_FLOATS, _T.INT32, _T.INT64))
def einsum_with_its_own_sums(b: Builder, node: ir.Node) -> Values:
    """Moves the sum over an axis that only one operand has into a ReduceSum node, so that it can be corrected."""
    left, arrow, right = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    operands, terms = inputs_of(node, len(node.inputs)), left.split(",")
    lone = {label for label in left if arrow and label.isalpha() and left.count(label) == 1 and label not in right}
    if not lone:
        return []
    for position, term in enumerate(terms):
        before, _, after = term.partition("...")
        if axes := [axis for axis, label in (*enumerate(before), *enumerate(after, -len(after))) if label in lone]:
            operands[position] = along(b, "ReduceSum", operands[position], axes, keepdims=0)
    rest = "".join(label for label in left if label not in lone)
    return [b.Identity(*operands) if rest == right else b.Einsum(*operands, equation=f"{rest}->{right}")]


def _feeds_a_product(value: ir.Value, depth: int = 4) -> bool:
    return any(
        user.op_type in ("MatMul", "Einsum")
        or (depth > 0 and user.op_type in _BEFORE_A_PRODUCT and _feeds_a_product(user.outputs[0], depth - 1))
        for user in value.consumers()
    )


@corrects("Softmax", "LogSoftmax", dtypes=FLOATS)
def softmax_normalised_again(b: Builder, node: ir.Node) -> Values:
    """Normalises again in float64: the kernel's sum is off by 1e-3 at a million terms. float64 LogSoftmax loses NaN.

    The softmax of attention is left alone, since it has far fewer terms and must stay fusable.
    """
    x, axis = inputs_of(node, 1)[0], node.attributes.get_int("axis", -1 if b.opset >= 13 else 1)
    axes = [axis] if b.opset >= 13 or axis == -1 else list(range(axis, len(x.shape or ()) if axis >= 0 else 0))
    is_logarithm, (old,) = node.op_type == "LogSoftmax", node.outputs
    if x.dtype == _T.DOUBLE:
        is_right = not is_logarithm
    else:
        is_right = element_count(x, axes) <= _SHORT_PRODUCT or _feeds_a_product(old) or is_quantised_next(old)
    if is_right or not axes:
        return []
    result = final(b.single(node.op_type, x, **attributes_of(node)))
    total = along(b, "ReduceSum", b.cast(b.Exp(result) if is_logarithm else result, _T.DOUBLE), axes, keepdims=1)
    dtype = dtype_of(x)
    return [b.Sub(result, b.cast(b.Log(total), dtype)) if is_logarithm else b.Div(result, b.cast(total, dtype))]
