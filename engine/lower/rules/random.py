"""Random numbers, drawn afresh on each call."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.helpers import Size, as_tensor, aten, check, known, like, op, promote, require, rule, warn
from engine.lower.rules.sorting import order
from engine.lower.tracing.tracer import current


def _uniform_like(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return like(op.RandomUniformLike(x.to(dtype), low=float(low), high=float(high), dtype=dtype), x)


def _normal_like(x: Tensor) -> Tensor:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return like(op.RandomNormalLike(x.to(dtype), dtype=dtype), x)


@rule("rrelu")
def rrelu(x: Tensor, lower: float, upper: float, training: bool, _generator: Any) -> Tensor:
    if not training:
        return F.leaky_relu(x, (lower + upper) / 2)
    warn("training_mode", "RReLU is in training mode, so its slopes are random. Call model.eval() before saving.")
    return aten._prelu_kernel(x, _uniform_like(x.detach(), lower, upper).to(x.dtype))  # type: ignore[no-any-return]


@rule("rrelu_with_noise", "rrelu_with_noise_", "rrelu_with_noise_functional")
def rrelu_with_noise(x: Tensor, noise: Tensor, *rest: Any) -> Tensor | tuple[Tensor, Tensor]:
    result = rrelu(x, *rest)
    if current().calls[-1] is aten.rrelu_with_noise_functional.default:
        return result, noise  # only PyTorch's own backward kernel reads the noise
    return x.copy_(result) if current().calls[-1] is aten.rrelu_with_noise_.default else result


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", fold=False)
def dropout(_x: Tensor, probability: float, training: bool) -> Any:
    if training and probability > 0:
        warn("training_mode", "Dropout is in training mode, so results are random. Call model.eval() before saving.")
    return NotImplemented


@rule("native_dropout")
def native_dropout(x: Tensor, probability: float, training: bool | None) -> tuple[Tensor, Tensor]:
    if training is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    keep = _uniform_like(x) >= probability
    return x * keep * (0 if probability == 1 else 1 / (1 - probability)), keep


@rule("bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: Tensor, probability: Tensor | float, _generator: Any) -> Tensor:
    return (_uniform_like(x) < probability).to(x.dtype)


@rule("bernoulli")
def bernoulli_of_self(x: Tensor, _generator: Any) -> Tensor:
    return bernoulli(x, x, None)


@rule("uniform")
def uniform(x: Tensor, low: float, high: float, _generator: Any) -> Tensor:
    return _uniform_like(x, low, high).to(x.dtype)


@rule("normal_functional")
def normal(x: Tensor, mean: float, deviation: float, _generator: Any) -> Tensor:
    return (_normal_like(x) * deviation + mean).to(x.dtype)


@rule("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
def normal_of(mean: Tensor | float, deviation: Tensor | float, _generator: Any) -> Tensor:
    zeros = torch.zeros_like(aten.add(as_tensor(mean, promote(mean, deviation)), deviation))
    return torch.randn_like(zeros) * deviation + mean


@rule("rand_like")
def rand_like(x: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return _uniform_like(x).to(dtype or x.dtype)


@rule("randn_like")
def randn_like(x: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return _normal_like(x).to(dtype or x.dtype)


@rule("rand")
def rand(shape: list[Size], dtype: torch.dtype | None, *_: Any) -> Tensor:
    return rand_like(torch.zeros(shape, dtype=dtype), None)


@rule("randn")
def randn(shape: list[Size], dtype: torch.dtype | None, *_: Any) -> Tensor:
    return randn_like(torch.zeros(shape, dtype=dtype), None)


@rule("randint.low")
def randint_between(low: Size, high: Size, shape: list[Size], dtype: torch.dtype | None, *_: Any) -> Tensor:
    drawn = (rand(shape, torch.float64) * (high - low)).long().clamp(max=high - low - 1)
    return (drawn + low).to(dtype or torch.int64)


@rule("randint")
def randint(high: Size, shape: list[Size], dtype: torch.dtype | None, *_: Any) -> Tensor:
    return randint_between(0, high, shape, dtype)


@rule("randint_like", "randint_like.low_dtype")
def randint_like(x: Tensor, *args: Any) -> Tensor:
    given: list[Any] = [0, *args]
    low, high, dtype = given[-7:-4]  # `low` may be left out, and four more options follow
    return randint_between(low, high, list(x.shape), dtype or x.dtype)


@rule("randperm")
def randperm(count: Size, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return rand([count], torch.float64).argsort().to(dtype or torch.int64)


def _open_uniform(x: Tensor) -> Tensor:
    """In float64, and never 0 or 1, so that its logarithm is finite and negative."""
    return rand(list(x.shape), torch.float64).clamp(2**-60, 1 - 2**-50)


@rule("exponential")
def exponential(x: Tensor, rate: float, _generator: Any) -> Tensor:
    return (-_open_uniform(x).log() / rate).to(x.dtype)


@rule("geometric")
def geometric(x: Tensor, probability: float, _generator: Any) -> Tensor:
    return (_open_uniform(x).log() / as_tensor(-probability, torch.float64).log1p()).ceil().to(x.dtype)


@rule("cauchy")
def cauchy(x: Tensor, median: float, scale: float, _generator: Any) -> Tensor:
    return ((math.pi * (_open_uniform(x) - 0.5)).tan() * scale + median).to(x.dtype)


@rule("log_normal")
def log_normal(x: Tensor, mean: float, deviation: float, _generator: Any) -> Tensor:
    return normal(x, mean, deviation, None).exp()


@rule("multinomial")
def multinomial(weights: Tensor, count: Size, replacement: bool, _generator: Any) -> Tensor:
    weights = weights.detach().double()
    is_valid = (weights.isfinite() & (weights >= 0)).all(-1) & (weights > 0).any(-1)
    check(is_valid, "the weights of a draw must be finite and not negative, and must not all be zero")
    if replacement and not known(count == 1):
        ends = weights.cumsum(-1)
        shares = _open_uniform(weights.new_zeros(*weights.shape[:-1], count))
        return torch.searchsorted(ends, shares * ends[..., -1:], right=True).clamp(max=weights.shape[-1] - 1)
    require(count <= weights.shape[-1], current().locate("more items are drawn than there are"))
    # Each item arrives after an exponential time at its own rate, and the order of arrival is that of the draws.
    speeds = weights / -_open_uniform(weights).log()
    return speeds.argmax(-1, keepdim=True) if known(count == 1) else order(speeds, -1, True, count)
