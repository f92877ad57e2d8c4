"""Element-wise arithmetic and rounding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    HALF_DTYPES,
    INF,
    Scalar,
    Value,
    as_tensor,
    broadcast,
    check,
    is_filled,
    is_static,
    known,
    like,
    loop,
    op,
    pointwise,
    promote,
    rule,
    widened,
    wrap,
)


@pointwise("add.Tensor", "add.Scalar", operands=2, exact=True)
def add(a: Tensor, b: Tensor, alpha: Scalar) -> Value | Tensor:
    if a.dtype == torch.bool:
        return a | b if alpha else a
    if not known(alpha == 1):
        return torch.add(a.float(), b.float() * alpha) if a.dtype in HALF_DTYPES else torch.add(a, b * alpha)
    return op.Add(a, b)


@pointwise("sub.Tensor", "sub.Scalar", operands=2, exact=True)
def sub(a: Tensor, b: Tensor, alpha: Scalar) -> Value | Tensor:
    return op.Sub(a, b) if known(alpha == 1) else torch.add(a, -b, alpha=alpha)


@pointwise("rsub.Tensor", "rsub.Scalar", operands=2, exact=True)
def rsub(a: Tensor, b: Tensor, alpha: Scalar) -> Tensor:
    return torch.sub(b, a, alpha=alpha)


@pointwise("mul.Tensor", "mul.Scalar", operands=2)
def mul(a: Tensor, b: Tensor) -> Value:
    return op.And(a, b) if a.dtype == torch.bool else op.Mul(a, b)


@pointwise("div.Tensor", "div.Scalar", operands=2, to_float=True)
def div(a: Tensor, b: Tensor) -> Value:
    return op.Div(a, b)


@rule("div.Tensor_mode", "div.Scalar_mode")
def div_rounded(a: Tensor, b: Tensor | Scalar, mode: str | None) -> Tensor:
    if mode is None:
        return a / b
    if mode == "floor":
        return torch.floor_divide(a, b)
    dtype = promote(a, b)
    return (a / b).trunc() if dtype.is_floating_point else _quotient(a.to(dtype), as_tensor(b, dtype))


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """Integer division towards zero. Dividing the lowest integer by -1 would crash, so -1 negates instead."""
    shape = broadcast(a.shape, b.shape)
    if not a.dtype.is_signed or is_filled(b > 0, True):
        return wrap(op.Div(a, b), shape)
    check(b != 0, "integer division by zero")
    return torch.where(b == -1, -a, wrap(op.Div(a, torch.where((b == -1) | (b == 0), 1, b)), shape))


@pointwise("fmod.Tensor", "fmod.Scalar", operands=2)
def fmod(a: Tensor, b: Tensor) -> Value | Tensor:
    # ONNX Runtime's integer fmod goes through floats, which loses digits.
    return op.Mod(a, b, fmod=1) if a.is_floating_point() else a - _quotient(a, b) * b


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@pointwise("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor", operands=2)
def remainder(a: Tensor, b: Tensor) -> Value | Tensor:
    if not a.is_floating_point() and is_filled(b > 0, True):
        return op.Mod(a, b)
    rest = a.fmod(b)
    return torch.where(_signs_differ(rest, b), rest + b, rest)


@pointwise("floor_divide", "floor_divide.Scalar", operands=2)
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    rest = a.fmod(b)
    below = _signs_differ(rest, b).to(a.dtype)
    if not a.is_floating_point():
        return _quotient(a, b) - below
    # Python's algorithm. floor(a / b) would be one too high where the quotient rounds up to an integer.
    nearly = (a - rest) / b - below
    floor = nearly.floor()
    floor = floor + (nearly - floor > 0.5).to(a.dtype)
    return torch.where(b == 0, a / b, torch.where(nearly != 0, floor, (a / b) * 0))


@pointwise("pow.Tensor_Tensor", "pow.Scalar", operands=2)
def power(base: Tensor, exponent: Tensor) -> Value | Tensor:
    if base.is_floating_point():
        return op.Pow(base, exponent)
    if base.dtype == torch.bool:
        return base | ~exponent

    # ONNX Runtime's integer Pow goes through floats, so it neither keeps every digit nor wraps.
    def square_and_multiply(_: Tensor, result: Tensor, factor: Tensor, left: Tensor) -> Sequence[Tensor]:
        return torch.where(left % 2 == 1, result * factor, result), factor * factor, like(op.Div(left, 2), left)

    base, exponent = torch.broadcast_tensors(base, exponent)
    left = torch.where(exponent < 0, exponent % 2, exponent)
    result, *_ = loop(
        64, square_and_multiply, torch.ones_like(base), base, left, until=lambda _r, _f, n: (n == 0).all()
    )
    return torch.where((exponent < 0) & (base.abs() != 1), 0, result)


@rule("pow.Tensor_Scalar")
@widened
def power_of_scalar(x: Tensor, exponent: Scalar) -> Tensor:
    x = x.to(promote(x, exponent))
    if not is_static(exponent) or x.dtype == torch.bool:
        return x ** as_tensor(exponent, x.dtype)
    if not x.is_floating_point():
        result = torch.ones_like(x)
        for bit in f"{exponent:b}":
            result = result * result * x if bit == "1" else result * result
        return result
    if exponent in (0.5, -0.5):  # PyTorch takes the root, which differs from pow at minus infinity
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return like(op.Pow(x, as_tensor(exponent, x.dtype)), x)


@pointwise("neg", exact=True)
def neg(x: Tensor) -> Value:
    return op.Neg(x) if x.dtype.is_signed else op.Sub(0, x)


@pointwise("abs", exact=True)
def absolute(x: Tensor) -> Value | Tensor:
    return op.Abs(x) if x.dtype.is_signed else x


@pointwise("sign", "sgn", exact=True)
def sign(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)  # 0 for NaN, unlike ONNX's Sign


@pointwise("signbit")
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@pointwise("copysign.Tensor", "copysign.Scalar", operands=2, to_float=True)
def copysign(a: Tensor, b: Tensor) -> Tensor:
    return a.abs() * torch.where(b.signbit(), -1, 1).to(a.dtype)


def _rounded(op_type: str, x: Tensor) -> Value | Tensor:
    return getattr(op, op_type)(x) if x.is_floating_point() else x


for _name in ("Floor", "Ceil", "Round"):
    pointwise(_name.lower(), exact=True)(partial(_rounded, _name))


@pointwise("trunc", exact=True)
def trunc(x: Tensor) -> Tensor:
    return torch.where(x > 0, x.floor(), x.ceil())  # ONNX Runtime's Where keeps -0.0 only in this position


@pointwise("frac")
def frac(x: Tensor) -> Tensor:
    return x - x.trunc()


@pointwise("round.decimals")
def round_decimals(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@pointwise("maximum", operands=2, exact=True)
def maximum(a: Tensor, b: Tensor) -> Value:
    return op.Or(a, b) if a.dtype == torch.bool else op.Max(a, b)


@pointwise("minimum", operands=2, exact=True)
def minimum(a: Tensor, b: Tensor) -> Value:
    return op.And(a, b) if a.dtype == torch.bool else op.Min(a, b)


@pointwise("fmax", operands=2, exact=True)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a > b), a, b)


@pointwise("fmin", operands=2, exact=True)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a < b), a, b)


@pointwise("clamp", "clamp.Tensor", operands=3, exact=True)
def clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Value | Tensor:
    limits = [limit for limit in (low, high) if limit is not None]
    has_scalar_limits = len(limits) == 2 and all(t.ndim == 0 for t in limits)
    if has_scalar_limits and x.is_floating_point() and is_filled(limits[0] <= limits[1], True):
        return op.Clip(x, low, high)  # with one limit, Clip would turn the other side's infinity into a finite number
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


@rule("clamp_min", "clamp_min.Tensor")
def clamp_min(x: Tensor, low: Tensor | Scalar) -> Tensor:
    return x.clamp(min=low)


@rule("clamp_max", "clamp_max.Tensor")
def clamp_max(x: Tensor, high: Tensor | Scalar) -> Tensor:
    return x.clamp(max=high)


@pointwise("hypot", operands=2, to_float=True)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    ratio = small / torch.where(large == 0, 1, large)
    return torch.where(a.isinf() | b.isinf(), INF, large * (1 + ratio * ratio).sqrt())


@pointwise("gcd", operands=2)
def gcd(a: Tensor, b: Tensor) -> Tensor:
    def euclid(_: Tensor, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        rest = like(op.Mod(x, torch.where(y == 0, 1, y)), x)
        return torch.where(y == 0, x, y), rest

    return loop(128, euclid, *torch.broadcast_tensors(a.abs(), b.abs()), until=lambda _, y: (y == 0).all())[0]
