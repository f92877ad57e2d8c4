"""Bessel functions of order 0 and 1, and Airy's, in float64: a power series near zero, and Hankel's series beyond."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.lower.rules.gamma import polynomial
from engine.lower.rules.helpers import INF, NAN, pointwise, warn


def _power_series(order: int, x: Tensor, sign: int, terms: int, *, second_kind: bool = False) -> Tensor:
    """`sign` is 1 for the modified functions and -1 for the others."""

    def coefficient(k: int) -> float:
        digammas = sum(1 / n for n in (*range(1, k + 1), *range(1, k + order + 1))) - 2 * float(np.euler_gamma)
        return math.pow(sign, k) * (digammas if second_kind else 1) / (math.factorial(k) * math.factorial(k + order))

    total = polynomial(x * x / 4, [coefficient(k) for k in range(terms)])
    return total * x / 2 if order else total


def _hankel(order: float, terms: int) -> list[float]:
    return [math.prod((4 * order**2 - (2 * n - 1) ** 2) / (8 * n) for n in range(1, k + 1)) for k in range(terms)]


def _modified_first(order: int, scaled: bool, x: Tensor) -> Tensor:
    size = x.double().abs()
    near = _power_series(order, size, 1, 40)
    far = polynomial(-1 / size, _hankel(order, 16)) / (2 * math.pi * size).sqrt()
    # PyTorch multiplies by exp(x) in the input's precision, so it overflows where that does.
    result = torch.where(size < 20, near * (-size).exp(), far) * (1 if scaled else x.abs().exp())
    return result.copysign(x) if order else result


def _modified_second(order: int, scaled: bool, x: Tensor) -> Tensor:
    x = x.double()
    near = _power_series(order, x, 1, 30, second_kind=True) / 2 - (x / 2).log() * _power_series(order, x, 1, 30)
    near = 1 / x - near if order else near
    far = polynomial(1 / x, _hankel(order, 18)) * (math.pi / (2 * x)).sqrt()
    result = torch.where(x < 9, near * x.exp(), far) if scaled else torch.where(x < 9, near, far * (-x).exp())
    return torch.where(x == 0, INF, result)


def _asymptotic(order: float, x: Tensor) -> tuple[Tensor, Tensor]:
    """The asymptotic expansions of J and Y, for large x."""
    coefficients, phase = _hankel(order, 24), x - (2 * order + 1) * math.pi / 4
    p, q = polynomial(-1 / (x * x), coefficients[::2]), polynomial(-1 / (x * x), coefficients[1::2]) / x
    height = (2 / (math.pi * x)).sqrt()
    return height * (p * phase.cos() - q * phase.sin()), height * (p * phase.sin() + q * phase.cos())


def _note_precision(x: Tensor, subject: str = "The Bessel functions J and Y agree") -> None:
    if x.dtype == torch.float64:  # PyTorch's own approximations are off by up to 3e-6
        warn("precision_reduced", f"{subject} with PyTorch's to about six digits.")


def _first(order: int, x: Tensor) -> Tensor:
    _note_precision(x)
    size = x.double().abs()
    result = torch.where(size < 12, _power_series(order, size, -1, 32), _asymptotic(order, size)[0])
    return torch.where(x < 0, -result, result) if order else result


def _second(order: int, x: Tensor) -> Tensor:
    _note_precision(x)
    x = x.double()
    near = 2 * (x / 2).log() * _power_series(order, x, -1, 32) - _power_series(order, x, -1, 32, second_kind=True)
    near = (near - 2 / x if order else near) / math.pi
    return torch.where(x == 0, -INF, torch.where(x < 12, near, _asymptotic(order, x)[1]))


for _order in (0, 1):
    _plain = "special_i1" if _order else "i0"
    pointwise(_plain, f"special_modified_bessel_i{_order}", to_float=True)(partial(_modified_first, _order, False))
    pointwise(f"special_i{_order}e", to_float=True)(partial(_modified_first, _order, True))
    pointwise(f"special_modified_bessel_k{_order}", to_float=True)(partial(_modified_second, _order, False))
    pointwise(f"special_scaled_modified_bessel_k{_order}", to_float=True)(partial(_modified_second, _order, True))
    pointwise(f"special_bessel_j{_order}", to_float=True)(partial(_first, _order))
    pointwise(f"special_bessel_y{_order}", to_float=True)(partial(_second, _order))


@pointwise("special_spherical_bessel_j0", to_float=True)
def spherical_j0(x: Tensor) -> Tensor:
    return torch.where(x.isinf(), 0, torch.where(x == 0, 1, x.double().sin() / x))


@pointwise("special_airy_ai", to_float=True)
def airy(x: Tensor) -> Tensor:
    """Far from zero, it is made of Bessel functions of order 1/3."""
    _note_precision(x, "Airy's function agrees")
    x = x.double()

    def series(shift: int) -> Tensor:
        return polynomial(x**3, [1 / math.prod(3 * n * (3 * n + shift) for n in range(1, k + 1)) for k in range(34)])

    near = series(-1) / (3 ** (2 / 3) * math.gamma(2 / 3)) - x * series(1) / (3 ** (1 / 3) * math.gamma(1 / 3))
    root = x.abs().sqrt()
    phase = 2 / 3 * x.abs() * root
    decaying = polynomial(1 / phase, _hankel(1 / 3, 19)) * (-phase).exp() / (4 * math.pi * root).sqrt()
    first, second = _asymptotic(1 / 3, phase)
    result = torch.where(x > 5.7, decaying, torch.where(x < -7.5, root / 2 * (first - second / math.sqrt(3)), near))
    return torch.where(x.isinf(), NAN, result)
