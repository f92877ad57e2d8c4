"""Cumulative maxima, minima and products, in a logarithmic number of iterations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from engine.lower.rules.helpers import along, loop, rule
from engine.lower.rules.reductions import accumulator
from engine.lower.rules.views import take


def scan(
    combine: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]], dim: int, *items: Tensor
) -> list[Tensor]:
    """A Hillis-Steele scan of the associative `combine(earlier, later)`: each iteration doubles the distance."""
    if items[0].ndim == 0:
        return list(items)
    length = items[0].shape[dim]
    positions = torch.arange(length)

    def reach_back(_: Tensor, distance: Tensor, *later: Tensor) -> list[Tensor]:
        earlier = [take(item, dim, (positions - distance).clamp(min=0)) for item in later]
        reached = along(positions >= distance, dim, later[0].ndim)
        doubled, pairs = distance * 2, zip(combine(earlier, later), later, strict=True)
        return [doubled, *(torch.where(reached, new, old) for new, old in pairs)]

    return loop(63, reach_back, torch.tensor(1), *items, until=lambda distance, *_: distance >= length)[1:]


@rule("cumprod")
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    x = accumulator(x, dtype)
    return scan(lambda a, b: [a[0] * b[0]], dim, x.double() if x.is_floating_point() else x)[0].to(x.dtype)


@rule("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return scan(lambda a, b: [torch.logaddexp(a[0], b[0])], dim, x.double())[0].to(x.dtype)


def _running(beats: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> tuple[Tensor, ...]:
    def keep_best(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        wins = later[0].isnan() | beats(later[0], earlier[0])  # the last of equals, and the last NaN
        return [torch.where(wins, new, old) for new, old in zip(later, earlier, strict=True)]

    positions = along(torch.arange(x.shape[dim]), dim, x.ndim).expand(x.shape) if x.ndim else torch.tensor(0)
    return tuple(scan(keep_best, dim, x, positions))


rule("cummax")(partial(_running, torch.ge))
rule("cummin")(partial(_running, torch.le))
