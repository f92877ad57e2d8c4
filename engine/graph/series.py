"""Functions that ONNX lacks, or ONNX Runtime lacks for float64, built from the nodes that exist."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from engine.graph.builder import Builder


def polynomial(build: Builder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """Evaluates a polynomial by Horner's rule. `coefficients` starts with the constant term."""
    result = build.Mul(x, coefficients[-1])
    for coefficient in reversed(coefficients[1:-1]):
        result = build.Mul(build.Add(result, coefficient), x)
    return build.Add(result, coefficients[0])


def fit(function: Callable[[float], float], degree: int) -> list[float]:
    """The coefficients of the polynomial that interpolates `function` at the Chebyshev points of [-1, 1]."""
    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(function), degree)
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series)]


def log1p(build: Builder, x: ir.Value) -> ir.Value:
    # The rounding of 1 + x cancels in log(1 + x) * x / ((1 + x) - 1).
    rounded = build.Add(x, 1)
    logarithm = build.Log(rounded)
    corrected = build.Mul(logarithm, build.Div(x, build.Sub(rounded, 1)))
    near = build.Where(build.Not(build.Equal(rounded, 1)), corrected, x)
    return build.Where(build.Greater(x, 1), logarithm, near)


def expm1(build: Builder, x: ir.Value) -> ir.Value:
    terms = 15 if x.dtype == ir.DataType.DOUBLE else 8
    near = build.Mul(x, polynomial(build, x, [1 / math.factorial(n + 1) for n in range(terms)]))
    return build.Where(build.Greater(build.Abs(x), 0.5), build.Sub(build.Exp(x), 1), near)


@cache
def _erfcx_coefficients() -> list[float]:
    def scaled(y: float) -> float:
        x = 4 * (1 + y) / (1 - y)
        if x < 3:
            return math.erfc(x) * math.exp(x * x) * (1 + x)
        fraction = x  # Laplace's continued fraction
        for n in range(200, 0, -1):
            fraction = x + n / 2 / fraction
        return (1 + x) / (fraction * math.sqrt(math.pi))

    return fit(scaled, 24)


def erfcx(build: Builder, x: ir.Value) -> ir.Value:
    """exp(x * x) * erfc(x) for x >= 0, with a relative error of about 1e-14."""
    y = build.Sub(1, build.Div(8, build.Add(x, 4)))
    return build.Div(polynomial(build, y, _erfcx_coefficients()), build.Add(x, 1))


def erf(build: Builder, x: ir.Value) -> ir.Value:
    square, size = build.Mul(x, x), build.Abs(x)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    far = build.Sub(1, build.Mul(build.Exp(build.Neg(square)), erfcx(build, size)))
    return build.Where(
        build.Greater(size, 0.5), build.Mul(far, build.Sign(x)), build.Mul(x, polynomial(build, square, taylor))
    )


def atan(build: Builder, x: ir.Value) -> ir.Value:
    """Computes atan in float32 and adds the tangent of the remaining error, which is good for about 21 digits."""
    x = build.Clip(x, -1e30, 1e30)
    guess = build.cast(build.Atan(build.cast(x, ir.DataType.FLOAT)), ir.DataType.DOUBLE)
    sine, cosine = build.Sin(guess), build.Cos(guess)
    return build.Add(guess, build.Div(build.Sub(build.Mul(x, cosine), sine), build.Add(cosine, build.Mul(x, sine))))
