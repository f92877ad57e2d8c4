"""Pooling and interpolation of quantised tensors. Averages of integers often tie, so the rounding rule matters."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import Size, along, as_tensor, aten, known, per_axis, static
from engine.lower.rules.quantised.steps import dequantize, on_grid, quantise, quantised_of, round_to
from engine.lower.tracing.registry import quantised_rule

_VECTOR_WIDTH = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""How many channels PyTorch's channels-last kernel vectorises. The remaining channels are rounded differently."""


def _nearest(x: Tensor, means: Tensor) -> Tensor:
    content = quantised_of(x)
    zero_point = content.grid.zero_point
    steps = (means + zero_point).round() - zero_point if zero_point else means.round()
    return on_grid(steps, content.grid, content.channels_last)


def _reciprocal(count: Tensor | Size) -> Tensor:
    """PyTorch multiplies by this instead of dividing, which changes how some ties round."""
    return 1 / as_tensor(count, torch.float32)


def _avg_pool(
    rank: int, x: Tensor, kernel: list[Size], stride: list[Size], padding: list[Size], ceil: bool, count_padding: bool,
    divisor: int | None,
) -> Tensor:  # fmt: skip
    content, pool = quantised_of(x), getattr(aten, f"avg_pool{rank}d")
    means = pool(content.steps, kernel, stride, padding, ceil, count_padding, divisor)
    if divisor or (not ceil and (count_padding or all(known(pad == 0) for pad in padding))):
        count = divisor or math.prod(per_axis(kernel, rank))
        means = (means * count).round() * _reciprocal(count)
    steps = quantised_of(_nearest(x, means)).steps
    if content.grid.zero_point and (content.channels_last or rank == 3):
        channels = static(x.shape[-rank - 1])
        vectorised = along(torch.arange(channels) < channels - channels % _VECTOR_WIDTH, -rank - 1, x.ndim)
        steps = torch.where(vectorised, means.round(), steps)
    return on_grid(steps.clamp(content.grid.lowest, content.grid.highest), content.grid, content.channels_last)


def _adaptive_avg_pool(rank: int, x: Tensor, sizes: list[Size]) -> Tensor:
    content, sizes = quantised_of(x), per_axis(sizes, rank)
    means = getattr(aten, f"adaptive_avg_pool{rank}d")(content.steps, sizes)
    count = torch.ones(())
    for size, windows in zip(x.shape[-rank:], sizes, strict=True):
        starts = torch.arange(windows) * size
        count = count.unsqueeze(-1) * ((starts + size + windows - 1) // windows - starts // windows)
    totals, zero_point = (means * count).round(), content.grid.zero_point
    if content.channels_last:
        steps = round_to(content.grid, totals, _reciprocal(count))
    else:
        steps = ((totals + zero_point * count) * _reciprocal(count)).round() - zero_point
    return on_grid(steps, content.grid, content.channels_last)


for _rank in (2, 3):
    quantised_rule(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    quantised_rule(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))


@quantised_rule("upsample_bilinear2d", "upsample_bilinear2d.vec")
def bilinear(x: Tensor, *params: Any) -> Tensor:
    return _nearest(x, aten.upsample_bilinear2d(quantised_of(x).steps, *params))


@quantised_rule("mean.dim", "mean")
def mean(x: Tensor, dims: list[int] | None, keep: bool = False, *_: Any) -> Tensor:
    axes = sorted(dim % x.ndim for dim in dims or range(x.ndim))
    if quantised_of(x).channels_last or axes != list(range(x.ndim - len(axes), x.ndim)):
        return quantise(dequantize(x).mean(axes, keep), quantised_of(x).grid)
    return _nearest(x, quantised_of(x).steps.mean(axes, keep))
