"""Normalisations, as reductions and element-wise chains."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from engine.codegen.ir.kernels import stored
from engine.codegen.ir.operations import apply, reduce
from engine.codegen.ir.tensors import Tensor, constant, filled, reshape, squeeze, unsqueeze
from engine.codegen.refusals import UnsupportedError
from engine.codegen.rules.layout import padded
from engine.codegen.rules.reductions import mean
from engine.codegen.rules.step import Step, rule


def _epsilon(step: Step) -> float:
    return float(step.attribute("epsilon", 1e-5))


def _standardise(x: Tensor, axes: Sequence[int], epsilon: float) -> list[Tensor]:
    """With the mean, and the reciprocal of the standard deviation."""
    centre = stored(mean(stored(x), axes))
    centred = apply("Sub", stored(x), centre)
    factor = _reciprocal_root(mean(apply("Mul", centred, centred), axes), epsilon)
    return [apply("Mul", centred, factor), centre, factor]


def _reciprocal_root(variance: Tensor, epsilon: float) -> Tensor:
    return apply("Div", 1, apply("Sqrt", apply("Add", variance, epsilon)))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return unsqueeze(values, range(values.rank, x.rank - 1))


def _affine(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return apply("Add", apply("Mul", x, per_channel(scale, x)), per_channel(bias, x))


@rule("BatchNormalization")
def batch_norm(step: Step) -> Tensor:
    x, scale, bias, centre, variance = step.tensors
    if step.attribute("training_mode") or len(step.node.outputs) > 1:
        raise UnsupportedError("is in training mode")
    if scale.array is not None and variance.array is not None:
        factor = constant(scale.array / np.sqrt(variance.array + _epsilon(step)).astype(scale.dtype))
    else:
        factor = apply("Mul", scale, _reciprocal_root(variance, _epsilon(step)))
    return _affine(apply("Sub", x, per_channel(centre, x)), factor, bias)


@rule("InstanceNormalization")
def instance_norm(step: Step) -> Tensor:
    x, scale, bias = step.tensors
    return _affine(_standardise(x, range(2, x.rank), _epsilon(step))[0], scale, bias)


@rule("GroupNormalization")
def group_norm(step: Step) -> Tensor:
    x, scale, bias = step.tensors
    x.keep_rows_apart(*range(1, x.rank))
    groups, batch_axis = step.attribute("num_groups"), x.rows and 0
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]], batch_axis)
    result = _standardise(grouped, range(2, grouped.rank), _epsilon(step))[0]
    if step.opset < 21:  # then there was one scale for each group
        return reshape(_affine(result, scale, bias), x.shape, batch_axis)
    return _affine(reshape(result, x.shape, batch_axis), scale, bias)


@rule("LayerNormalization")
def layer_norm(step: Step) -> list[Tensor]:
    result, *statistics = _standardise(step[0], range(step.axis(-1), step[0].rank), _epsilon(step))
    result = apply("Mul", result, step[1])
    return [apply("Add", result, bias) if (bias := step.optional(2)) else result, *statistics]


@rule("RMSNormalization")
def rms_norm(step: Step) -> Tensor:
    x = stored(step[0])
    factor = _reciprocal_root(mean(apply("Mul", x, x), range(step.axis(-1), x.rank)), _epsilon(step))
    return apply("Mul", apply("Mul", x, factor), step[1])


@rule("MeanVarianceNormalization")
def mean_variance_norm(step: Step) -> Tensor:
    x, axes = stored(step[0]), step.axes(1, step[0].rank) or [0, 2, 3]
    return _standardise(x, axes, 1e-18)[0]  # the standard adds 1e-9 to the root of the variance


@rule("LpNormalization")
def lp_norm(step: Step) -> Tensor:
    x, axes = stored(step[0]), [step.axis(-1)]
    if step.attribute("p", 2) == 1:
        norm = reduce("Add", apply("Abs", x), axes)
    else:
        norm = stored(apply("Sqrt", reduce("Add", apply("Mul", x, x), axes)))
    return apply("Where", apply("Equal", norm, 0), 0, apply("Div", x, norm))


@rule("LRN")
def local_response_norm(step: Step) -> Tensor:
    x, size = stored(step[0]), step.attribute("size")
    squares = padded(apply("Mul", x, x), {1: ((size - 1) // 2, size // 2)}, filled((), 0, x.dtype))
    windows = stored(squares).view((*x.shape, size), lambda at: (at[0], at[1] + at[-1], *at[2:-1]), x.rows)
    total = squeeze(reduce("Add", windows, [x.rank]), [x.rank])
    base = apply("Add", apply("Mul", total, step.attribute("alpha", 1e-4) / size), step.attribute("bias", 1.0))
    return apply("Mul", x, apply("Pow", base, -step.attribute("beta", 0.75)))
