"""Orthogonal polynomials, by their three-term recurrences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from engine.lower.rules.helpers import NAN, loop, pointwise

Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes x, a degree k, and the polynomials of degree k and k - 1. Returns the one of degree k + 1."""


def _evaluate(first: Callable[[Tensor], Tensor], step: Recurrence, x: Tensor, degree: Tensor) -> Tensor:
    x, degree = torch.broadcast_tensors(x, degree)
    degree = torch.where(degree.isfinite(), degree, -1).long()

    def next_degree(k: Tensor, _: Tensor, now: Tensor, before: Tensor) -> Sequence[Tensor]:
        more = (k + 1 < degree) & ~now.isnan()
        return more.any(), torch.where(more, step(x, (k + 1).to(x.dtype), now, before), now), now

    _, result, _ = loop(
        2**62, next_degree, torch.tensor(True), first(x), torch.ones_like(x), until=lambda more, *_: ~more
    )
    return torch.where(degree < 0, 0, torch.where(degree == 0, 1, result))


def _register(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    overloads = (f"special_{name}{overload}" for overload in ("", ".x_scalar", ".n_scalar"))
    pointwise(*overloads, operands=2, to_float=True)(function)


def _chebyshev(first: Callable[[Tensor], Tensor], shifted: bool, x: Tensor, degree: Tensor) -> Tensor:
    return _evaluate(first, lambda x, _, now, before: 2 * x * now - before, 2 * x - 1 if shifted else x, degree)


def _hermite(factor: int, x: Tensor, degree: Tensor) -> Tensor:
    highest = 512 if x.dtype == torch.float64 else 128  # beyond it, PyTorch gives NaN
    result = _evaluate(
        lambda x: factor * x, lambda x, k, now, before: factor * x * now - factor * k * before, x, degree
    )
    return torch.where(degree.isfinite() & (degree >= highest + 1), NAN, result)


def _laguerre(x: Tensor, degree: Tensor) -> Tensor:
    return _evaluate(
        lambda x: 1 - x, lambda x, k, now, before: ((2 * k + (1 - x)) * now - k * before) / (k + 1), x, degree
    )


def _legendre(x: Tensor, degree: Tensor) -> Tensor:
    return _evaluate(lambda x: x, lambda x, k, now, before: ((2 * k + 1) * x * now - k * before) / (k + 1), x, degree)


_CHEBYSHEV_DEGREE_1 = {"t": lambda x: x, "u": lambda x: 2 * x, "v": lambda x: 2 * x - 1, "w": lambda x: 2 * x + 1}
for _kind, _first in _CHEBYSHEV_DEGREE_1.items():
    _register(f"chebyshev_polynomial_{_kind}", partial(_chebyshev, _first, False))
    _register(f"shifted_chebyshev_polynomial_{_kind}", partial(_chebyshev, _first, True))
_register("hermite_polynomial_h", partial(_hermite, 2))
_register("hermite_polynomial_he", partial(_hermite, 1))
_register("laguerre_polynomial_l", _laguerre)
_register("legendre_polynomial_p", _legendre)
