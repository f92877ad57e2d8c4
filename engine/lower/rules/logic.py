"""Comparisons, selection and bit operations."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import Scalar, Value, as_tensor, aten, broadcast, op, pointwise, promote, rule, wrap


def _compare(op_type: str, a: Tensor, b: Tensor | Scalar) -> Tensor:
    dtype = promote(a, b)
    a, b = as_tensor(a, dtype), as_tensor(b, dtype)
    return wrap(getattr(op, op_type)(a, b), broadcast(a.shape, b.shape))


_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
for _name, _op_type in _COMPARISONS.items():
    rule(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _op_type))


@rule("ne.Tensor", "ne.Scalar")
def not_equal(a: Tensor, b: Tensor | Scalar) -> Tensor:
    return ~(a == b)


@rule("equal")
def equal(a: Tensor, b: Tensor) -> Scalar:
    return list(a.shape) == list(b.shape) and aten.item((a == b).all())


@rule("allclose")
def allclose(a: Tensor, b: Tensor, *tolerances: Any) -> Scalar:
    return aten.item(aten.isclose(a, b, *tolerances).all())


@pointwise("isnan", exact=True)
def isnan(x: Tensor) -> Value | Tensor:
    return op.IsNaN(x) if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@pointwise("isinf")
def isinf(x: Tensor) -> Value | Tensor:
    return op.IsInf(x) if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(condition: Tensor, a: Tensor | Scalar, b: Tensor | Scalar) -> Tensor:
    dtype = promote(a, b)
    a, b = as_tensor(a, dtype), as_tensor(b, dtype)
    shape = broadcast(condition.shape, a.shape, b.shape)
    if dtype == torch.bool:
        return (condition.bool() & a) | (~condition.bool() & b)
    return wrap(op.Where(condition.bool(), a, b), shape)


@rule("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | Scalar) -> Tensor:
    return torch.where(mask, as_tensor(value, x.dtype), x)


@pointwise("bitwise_not")
def bitwise_not(x: Tensor) -> Value:
    return op.Not(x) if x.dtype == torch.bool else op.BitwiseNot(x)


@rule("logical_not")
def logical_not(x: Tensor) -> Tensor:
    return ~x.bool()


def _bitwise(op_type: str, a: Tensor, b: Tensor) -> Value:
    return op.node(op_type if a.dtype == torch.bool else f"Bitwise{op_type}", 1, a, b)[0]


def _logical(op_type: str, a: Tensor, b: Tensor) -> Tensor:
    return wrap(_bitwise(op_type, a.bool(), b.bool()), broadcast(a.shape, b.shape))


def _overloads(name: str, scalar: str = "Scalar") -> list[str]:
    return [f"{name}.Tensor", f"{name}.{scalar}", f"{name}.Scalar_Tensor"]


for _op_type in ("And", "Or", "Xor"):
    pointwise(*_overloads(f"bitwise_{_op_type.lower()}"), operands=2)(partial(_bitwise, _op_type))
    rule(f"logical_{_op_type.lower()}")(partial(_logical, _op_type))


def _shift(x: Tensor, count: Tensor, direction: str) -> Tensor:
    """ONNX shifts only unsigned integers. A count that is negative or too large shifts everything out."""
    valid = (count >= 0) & (count < torch.iinfo(x.dtype).bits)
    bits = op.Cast(torch.where(valid, count, 0), to=torch.uint64)
    shifted = op.Cast(op.BitShift(op.Cast(x, to=torch.uint64), bits, direction=direction), to=x.dtype)
    return torch.where(valid, wrap(shifted, broadcast(x.shape, count.shape)), 0)


@pointwise(*_overloads("bitwise_left_shift", "Tensor_Scalar"), "__lshift__.Tensor", "__lshift__.Scalar", operands=2)
def left_shift(x: Tensor, count: Tensor) -> Tensor:
    return _shift(x, count, "LEFT")


@pointwise(*_overloads("bitwise_right_shift", "Tensor_Scalar"), "__rshift__.Tensor", "__rshift__.Scalar", operands=2)
def right_shift(x: Tensor, count: Tensor) -> Tensor:
    sign = -(x < 0).to(x.dtype)  # all ones for a negative number, whose shift fills with ones
    return _shift(x ^ sign, count, "RIGHT") ^ sign
