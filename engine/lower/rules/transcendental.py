"""Roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engine.graph import series
from engine.lower.rules.helpers import Value, as_tensor, like, op, pointwise, rule
from engine.lower.tracing.tracer import current


def _direct(op_type: str, x: Tensor) -> Value:
    return op.node(op_type, 1, x)[0]


for _op_type in (
    "Sqrt", "Exp", "Log", "Reciprocal", "Erf", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan",
    "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh",
):  # fmt: skip
    pointwise(_op_type.lower(), to_float=True, exact=True)(partial(_direct, _op_type))


def from_series(function: Callable[..., Value], x: Tensor) -> Tensor:
    return like(function(current().builder, current().value(x)), x)


@pointwise("rsqrt", to_float=True)
def rsqrt(x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@pointwise("log2", to_float=True)
def log2(x: Tensor) -> Tensor:
    return _logarithm(x, 2)


@pointwise("log10", to_float=True)
def log10(x: Tensor) -> Tensor:
    return _logarithm(x, 10)


def _logarithm(x: Tensor, base: int) -> Tensor:
    """Exact at powers of the base, since models take the floor of it."""
    result = x.double().log() / math.log(base)
    if x.dtype != torch.float64:
        return result
    return torch.where(float(base) ** result.round() == x, result.round(), result)


@pointwise("exp2", to_float=True)
def exp2(x: Tensor) -> Value:
    return op.Pow(as_tensor(2, x.dtype), x)


@pointwise("log1p", to_float=True)
def log1p(x: Tensor) -> Tensor:
    return from_series(series.log1p, x)


@pointwise("expm1", to_float=True)
def expm1(x: Tensor) -> Tensor:
    return from_series(series.expm1, x)


@pointwise("atan2", operands=2, to_float=True)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    slope = torch.where(y == 0, 0, torch.where(y.isinf() & x.isinf(), 1, (y / x).abs()))
    angle = torch.where(x.signbit(), math.pi - slope.atan(), slope.atan())
    return torch.where(x.isnan(), x, angle.copysign(y))


@rule("frexp.Tensor")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.double()
    regular = wide.isfinite() & (wide != 0)
    exponent = torch.where(regular, wide.abs().log2().floor(), 0)
    exponent = exponent + (regular & (wide.abs() >= 2**exponent)).double()  # log2 may round up to the next power
    half = (exponent / 2).floor()  # in two steps, since 2 ** 1024 overflows
    return (wide / 2**half / 2 ** (exponent - half)).to(x.dtype), exponent.int()


@pointwise("nextafter", operands=2, exact=True)
def nextafter(x: Tensor, target: Tensor) -> Tensor:
    limits, wide = torch.finfo(x.dtype), x.double()
    mantissa, exponent = frexp(wide)
    inward = (target < x) != (x < 0)
    gap = 2 ** (exponent - 1 - (inward & (mantissa.abs() == 0.5)).int()).double() * limits.eps
    gap = torch.where(x == 0, 0, gap).clamp(min=limits.smallest_normal * limits.eps)
    moved = torch.where(x.isinf(), wide.sign() * limits.max, torch.where(target > x, wide + gap, wide - gap))
    return torch.where((x == target) | target.isnan(), target.double(), moved)
