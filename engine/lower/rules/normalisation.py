"""Batch, instance, group, layer and RMS normalisation."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    HALF_DTYPES,
    Size,
    along,
    as_tensor,
    is_taped,
    known,
    like,
    op,
    rule,
    same_size,
    warn,
    widened,
)


def _standardise(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt(), mean, variance


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Scales and shifts each channel."""
    for factor in (weight, bias):
        if factor is not None:
            same_size(x.shape[1], factor.shape[0])
    x = x if weight is None else x * along(weight, 1, x.ndim)
    return x if bias is None else x + along(bias, 1, x.ndim)


def _update(running: Tensor | None, observed: Tensor, momentum: float) -> None:
    if running is not None:
        running.copy_(running * (1 - momentum) + observed.reshape(-1, running.shape[0]).mean(0) * momentum)


def _from_input(
    x: Tensor, axes: list[int], weight: Tensor | None, bias: Tensor | None, means: Tensor | None,
    variances: Tensor | None, momentum: float, eps: float,
) -> Tensor:  # fmt: skip
    result, mean, variance = _standardise(x.float() if x.dtype in HALF_DTYPES else x, axes, eps)
    count = as_tensor(math.prod(x.shape[axis] for axis in axes), result.dtype)
    _update(means, mean, momentum)
    _update(variances, variance * count / (count - 1), momentum)
    return _affine(result, weight, bias).to(x.dtype)


@rule("batch_norm", fold=False)
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None,
    training: bool, momentum: float, eps: float, *_: Any,
) -> Tensor:  # fmt: skip
    if training or mean is None or variance is None:
        if mean is not None:
            warn(
                "training_mode",
                "Batch norm is in training mode, so each result depends on the rest of its batch. "
                "Call model.eval() before tracing or saving.",
            )
        return _from_input(x, [0, *range(2, x.ndim)], weight, bias, mean, variance, momentum, eps)
    same_size(x.shape[1], mean.shape[0])
    if x.dtype == torch.float64 or is_taped():  # ONNX's epsilon is a float32
        return _affine(_affine(x, None, -mean) * along((variance + eps).rsqrt(), 1, x.ndim), weight, bias).to(x.dtype)
    factors = [torch.ones_like(mean) if weight is None else weight, torch.zeros_like(mean) if bias is None else bias]
    wide = x.to(torch.promote_types(x.dtype, mean.dtype))
    return like(op.BatchNormalization(wide, *factors, mean, variance, epsilon=float(eps)), x).to(x.dtype)


@rule("_native_batch_norm_legit", fold=False)
def _native_batch_norm_legit(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, training: bool,
    momentum: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Its schema declares writes to the statistics even in eval mode, which would turn them into state."""
    if training:
        return NotImplemented  # type: ignore[no-any-return]
    result = torch.batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)
    return result, x.new_zeros(0), x.new_zeros(0)


@rule("instance_norm", fold=False)
def instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None,
    from_input: bool, momentum: float, eps: float, *_: Any,
) -> Tensor:  # fmt: skip
    if not from_input:
        return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    if x.dtype != torch.float32 or mean is not None or is_taped():
        return _from_input(x, list(range(2, x.ndim)), weight, bias, mean, variance, momentum, eps)
    scale = x.new_ones(x.shape[1]) if weight is None else weight
    shift = x.new_zeros(x.shape[1]) if bias is None else bias
    same_size(x.shape[1], scale.shape[0])
    return like(op.InstanceNormalization(x, scale, shift, epsilon=float(eps)), x)


@rule("group_norm")
@widened
def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any) -> Tensor:
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    return _affine(instance_norm(grouped, None, None, None, None, True, 0, eps).reshape(x.shape), weight, bias)


@rule("layer_norm")
def layer_norm(x: Tensor, shape: list[Size], weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any) -> Tensor:
    shape = list(map(same_size, shape, x.shape[x.ndim - len(shape) :]))
    mixed = any(factor is not None and factor.dtype != x.dtype for factor in (weight, bias))
    if x.dtype == torch.float64 or mixed or known(math.prod(shape) == 0):
        return NotImplemented  # type: ignore[no-any-return]
    scale = x.new_ones(shape) if weight is None else weight
    return like(op.LayerNormalization(x, scale, bias, axis=-len(shape), epsilon=float(eps)), x)


@rule("rms_norm")
@widened
def rms_norm(x: Tensor, shape: list[Size], weight: Tensor | None, eps: float | None) -> Tensor:
    shape = list(map(same_size, shape, x.shape[x.ndim - len(shape) :]))
    power = (x**2).mean(list(range(-len(shape), 0)), keepdim=True)
    result = x / (power + (torch.finfo(x.dtype).eps if eps is None else eps)).sqrt()
    return result if weight is None else result * weight
