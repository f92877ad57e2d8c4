"""The gamma and error function families, computed in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from engine.graph import series
from engine.lower.rules.helpers import HALF_DTYPES, INF, NAN, Promotion, loop, pointwise, promote, rule
from engine.lower.rules.transcendental import from_series

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""The even-numbered Bernoulli numbers, from the second."""
_SHIFT = 10
"""The asymptotic series are exact to float64 from here on, and recurrences bring smaller arguments up to it."""
_PI_IN_PIECES = (float(np.float32(math.pi)), math.pi - float(np.float32(math.pi)), math.sin(math.pi))
"""These sum to pi to 32 digits, and a small integer multiple of each is exact."""
_MAX_TERMS = 1_000_000
_SMALL_SHAPE = 1e-4
_APERY = 1.2020569031595942
"""The zeta function at 3."""


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    return from_series(partial(series.polynomial, coefficients=coefficients), x)


def _off_integer(x: Tensor) -> Tensor:
    """Pi times the distance to the nearest integer, which keeps its digits where pi * x would not."""
    return math.pi * (x - x.round())


@pointwise("lgamma", to_float=True)
def lgamma(x: Tensor) -> Tensor:
    x = x.double()
    positive = torch.where(x < 0, 1 - x, x)
    z = torch.where(positive < _SHIFT, positive + _SHIFT, positive)
    tail = polynomial(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    rising = reduce(torch.mul, (positive + k for k in range(_SHIFT)))
    stirling = (z - 0.5) * z.log() - z + 0.5 * math.log(2 * math.pi) + tail
    result = stirling - torch.where(positive < _SHIFT, rising.abs().log(), 0)
    result = torch.where(x < 0, (math.pi / _off_integer(x).sin().abs()).log() - result, result)
    return torch.where(x.isinf(), INF, torch.where((x == 1) | (x == 2), 0, result))


@pointwise("digamma", to_float=True)
def digamma(x: Tensor) -> Tensor:
    x = x.double()
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    tail = polynomial(1 / (z * z), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    result = z.log() - 0.5 / z - tail - reduce(torch.add, (1 / (positive + k) for k in range(_SHIFT)))
    return torch.where(x < 0, torch.where(x == x.floor(), NAN, result - math.pi / _off_integer(x).tan()), result)


@pointwise("special_zeta", "special_zeta.self_scalar", "special_zeta.other_scalar", operands=2, to_float=True)
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Sums terms directly until the offset is large, then applies the Euler-Maclaurin formula."""
    s, q = torch.broadcast_tensors(s.double(), q.double())
    pole, undefined = (q <= 0) & (q == q.floor()), (s < 1) | ((q <= 0) & (s != s.floor()))
    enough = torch.where(pole | undefined | s.isnan(), -INF, _SHIFT + s.clamp(max=100))

    def add_term(_: Tensor, total: Tensor, offset: Tensor) -> Sequence[Tensor]:
        more = offset < enough
        return torch.where(more, total + offset**-s, total), torch.where(more, offset + 1, offset)

    total, z = loop(2**62, add_term, torch.zeros_like(q), q, until=lambda _, offset: ~(offset < enough).any())
    factor, tail = s / z, z / (s - 1) + 0.5
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (bernoulli / math.factorial(2 * k))
        factor = factor * (s + 2 * k - 1) * (s + 2 * k) / (z * z)
    result = torch.where(undefined, NAN, total + z**-s * tail)
    result = torch.where((s == INF) & ~undefined, torch.where(q > 1, NAN, q**-s), result)
    return torch.where((s == 1) | (pole & ~(s < 1)), INF, result)


@rule("polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    x = x.to(promote(x, kind=Promotion.INT_TO_FLOAT))
    if order == 0:
        return x.digamma()
    wide = x.double()
    if order > 1:
        return (torch.special.zeta(order + 1, wide) * float((-1) ** (order + 1) * math.factorial(order))).to(x.dtype)  # type: ignore[no-any-return]
    # PyTorch reflects with a rounded pi * x, which is why its poles are finite.
    reflected = torch.special.zeta(2, torch.where(x < 0.5, 1 - wide, wide))
    angle, turns = ((x.float() if x.dtype in HALF_DTYPES else x) * math.pi).double(), wide.round()
    sine = reduce(lambda rest, piece: rest - turns * piece, _PI_IN_PIECES, angle).sin()
    return torch.where(x < 0.5, (math.pi / sine) ** 2 - reflected, torch.where(x == INF, 0, reflected)).to(x.dtype)


def _upper_for_small_shape(a: Tensor, x: Tensor) -> Tensor:
    """The upper function for x up to about 1, via the logarithm of the lower one, which is too near 1 to subtract."""

    def add_term(n: Tensor, total: Tensor, term: Tensor) -> Sequence[Tensor]:
        term = term * -x / (n + 1)
        return total + term / (a + n + 1), term

    total, _ = loop(18, add_term, torch.zeros_like(x), torch.ones_like(x))
    b = (1 + a) - 1  # PyTorch takes lgamma of the rounded 1 + a
    log_factorial = b * (b * (math.pi**2 / 12 - b * (_APERY / 3)) - np.euler_gamma)
    return -(a * x.log() - log_factorial + (a * total).log1p()).expm1()


def _incomplete_gamma(upper: bool, a: Tensor, x: Tensor) -> Tensor:
    """The power series below the mean, and Lentz's continued fraction above it."""
    a, x = torch.broadcast_tensors(a.double(), x.double())
    low = x < a + 1

    def refine(n: Tensor, total: Tensor, term: Tensor, fraction: Tensor, c: Tensor, d: Tensor) -> Sequence[Tensor]:
        n = n + 1
        term = term * x / (a + n)
        numerator, denominator = n * (a - n), x + 2 * n + 1 - a
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        return total + term, term, fraction * c * d, c, d

    def settled(total: Tensor, term: Tensor, _: Tensor, c: Tensor, d: Tensor) -> Tensor:
        return ~((torch.where(low, term / total, c * d - 1).abs() > 1e-15) & (a > 0) & (x > 0)).any()

    first = 1 / (x + 1 - a)
    total, _, fraction, *_ = loop(
        _MAX_TERMS, refine, 1 / a, 1 / a, first, torch.full_like(a, 1e300), first, until=settled
    )
    part = (a * x.log() - x - a.lgamma()).exp() * torch.where(low, total, fraction)
    result = torch.where(low == upper, 1 - part, part)
    if upper:
        result = torch.where(low & (a < _SMALL_SHAPE), _upper_for_small_shape(a, x), result)
    none, whole = (x == 0) | (a == INF), (a == 0) | (x == INF)
    result = torch.where(none, float(upper), torch.where(whole, float(not upper), result))
    return torch.where((a < 0) | (x < 0) | ((a == 0) & (x == 0)) | (a.isinf() & x.isinf()), NAN, result)


pointwise("igamma", operands=2, to_float=True)(partial(_incomplete_gamma, False))
pointwise("igammac", operands=2, to_float=True)(partial(_incomplete_gamma, True))


@pointwise("special_erfcx", to_float=True)
def erfcx(x: Tensor) -> Tensor:
    x = x.double()
    positive = from_series(series.erfcx, x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - positive, positive)


@pointwise("erfc", to_float=True)
def erfc(x: Tensor) -> Tensor:
    x = x.double()
    positive = (-x * x).exp() * from_series(series.erfcx, x.abs())
    return torch.where(x < 0, 2 - positive, positive)


@pointwise("special_log_ndtr", to_float=True)
def log_ndtr(x: Tensor) -> Tensor:
    t = x.double() * math.sqrt(0.5)
    return torch.where(x < -1, (from_series(series.erfcx, t.abs()) / 2).log() - t * t, (t.erfc() / -2).log1p())


def _inverse_erfc(p: Tensor, complement: Tensor) -> Tensor:
    """Newton's method on log(erfc), for p from 0 to 1. `complement` is 1 - p at full precision."""

    def improve(_: Tensor, t: Tensor) -> Sequence[Tensor]:
        scaled = from_series(series.erfcx, t)
        return [t + (scaled.log() - t * t - p.log()) * scaled * (math.sqrt(math.pi) / 2)]

    (t,) = loop(5, improve, (-(p * (2 - p)).log()).sqrt() * 0.92)
    near_zero = complement * math.sqrt(math.pi) / 2 * (1 + complement * complement * (math.pi / 12))
    return torch.where(p == 0, INF, torch.where(complement < 1e-4, near_zero, t))


@pointwise("erfinv", to_float=True)
def erfinv(x: Tensor) -> Tensor:
    size = x.double().abs()
    return _inverse_erfc(1 - size, size).copysign(x)


@pointwise("special_ndtri", to_float=True)
def ndtri(p: Tensor) -> Tensor:
    p = p.double()
    return (_inverse_erfc(2 * torch.minimum(p, 1 - p), (2 * p - 1).abs()) * math.sqrt(2)).copysign(p - 0.5)
