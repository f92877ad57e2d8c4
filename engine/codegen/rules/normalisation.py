"""Normalisations, as reductions and element-wise chains."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from engine.codegen.ir.kernels import stored
from engine.codegen.ir.operations import apply, reduce
from engine.codegen.ir.tensors import LazyTensor, constant, filled, reshape, squeeze, unsqueeze
from engine.codegen.refusals import NoCppFormError
from engine.codegen.rules.context import CodegenContext, rule
from engine.codegen.rules.layout import padded
from engine.codegen.rules.reductions import mean


def _epsilon(ctx: CodegenContext) -> float:
    return float(ctx.attribute("epsilon", 1e-5))


def _standardise(x: LazyTensor, axes: Sequence[int], epsilon: float) -> list[LazyTensor]:
    """The standardised `x`, its mean, and the reciprocal of its standard deviation."""
    centre = stored(mean(stored(x), axes))
    centred = apply("Sub", stored(x), centre)
    factor = _reciprocal_root(mean(apply("Mul", centred, centred), axes), epsilon)
    return [apply("Mul", centred, factor), centre, factor]


def _reciprocal_root(variance: LazyTensor, epsilon: float) -> LazyTensor:
    return apply("Div", 1, apply("Sqrt", apply("Add", variance, epsilon)))


def per_channel(values: LazyTensor, x: LazyTensor) -> LazyTensor:
    return unsqueeze(values, range(values.rank, x.rank - 1))


def _affine(x: LazyTensor, scale: LazyTensor, bias: LazyTensor) -> LazyTensor:
    return apply("Add", apply("Mul", x, per_channel(scale, x)), per_channel(bias, x))


@rule("BatchNormalization")
def batch_norm(ctx: CodegenContext) -> LazyTensor:
    x, scale, bias, centre, variance = ctx.tensors
    if ctx.attribute("training_mode") or len(ctx.node.outputs) > 1:
        raise NoCppFormError("is in training mode")
    if scale.array is not None and variance.array is not None:
        factor = constant(scale.array / np.sqrt(variance.array + _epsilon(ctx)).astype(scale.dtype))
    else:
        factor = apply("Mul", scale, _reciprocal_root(variance, _epsilon(ctx)))
    return _affine(apply("Sub", x, per_channel(centre, x)), factor, bias)


@rule("InstanceNormalization")
def instance_norm(ctx: CodegenContext) -> LazyTensor:
    x, scale, bias = ctx.tensors
    return _affine(_standardise(x, range(2, x.rank), _epsilon(ctx))[0], scale, bias)


@rule("GroupNormalization")
def group_norm(ctx: CodegenContext) -> LazyTensor:
    x, scale, bias = ctx.tensors
    x.require_not_batch(*range(1, x.rank))
    groups, batch_axis = ctx.attribute("num_groups"), x.rows and 0
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]], batch_axis)
    result = _standardise(grouped, range(2, grouped.rank), _epsilon(ctx))[0]
    if ctx.opset < 21:  # before opset 21 the scale is per group
        return reshape(_affine(result, scale, bias), x.shape, batch_axis)
    return _affine(reshape(result, x.shape, batch_axis), scale, bias)


@rule("LayerNormalization")
def layer_norm(ctx: CodegenContext) -> list[LazyTensor]:
    result, *statistics = _standardise(ctx[0], range(ctx.axis(-1), ctx[0].rank), _epsilon(ctx))
    result = apply("Mul", result, ctx[1])
    return [apply("Add", result, bias) if (bias := ctx.optional(2)) else result, *statistics]


@rule("RMSNormalization")
def rms_norm(ctx: CodegenContext) -> LazyTensor:
    x = stored(ctx[0])
    factor = _reciprocal_root(mean(apply("Mul", x, x), range(ctx.axis(-1), x.rank)), _epsilon(ctx))
    return apply("Mul", apply("Mul", x, factor), ctx[1])


@rule("MeanVarianceNormalization")
def mean_variance_norm(ctx: CodegenContext) -> LazyTensor:
    x, axes = stored(ctx[0]), ctx.axes(1, ctx[0].rank) or [0, 2, 3]
    return _standardise(x, axes, 1e-18)[0]  # the standard adds 1e-9 to the root of the variance


@rule("LpNormalization")
def lp_norm(ctx: CodegenContext) -> LazyTensor:
    x, axes = stored(ctx[0]), [ctx.axis(-1)]
    if ctx.attribute("p", 2) == 1:
        norm = reduce("Add", apply("Abs", x), axes)
    else:
        norm = stored(apply("Sqrt", reduce("Add", apply("Mul", x, x), axes)))
    return apply("Where", apply("Equal", norm, 0), 0, apply("Div", x, norm))


@rule("LRN")
def local_response_norm(ctx: CodegenContext) -> LazyTensor:
    x, size = stored(ctx[0]), ctx.attribute("size")
    squares = padded(apply("Mul", x, x), {1: ((size - 1) // 2, size // 2)}, filled((), 0, x.dtype))
    windows = stored(squares).view((*x.shape, size), lambda at: (at[0], at[1] + at[-1], *at[2:-1]), x.rows)
    total = squeeze(reduce("Add", windows, [x.rank]), [x.rank])
    base = apply("Add", apply("Mul", total, ctx.attribute("alpha", 1e-4) / size), ctx.attribute("bias", 1.0))
    return apply("Mul", x, apply("Pow", base, -ctx.attribute("beta", 0.75)))
