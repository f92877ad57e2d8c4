"""Arithmetic on 0-d tensors that hold sizes, kept symbolic so that later shapes stay known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter.builtins import SYMBOLIC, rounded_once
from engine.importer.interpreter.operators import base_name
from engine.lower.symbolic.sizes import maybe_static
from engine.lower.tracing.aliasing import binding_of
from engine.torch_private import Op, expression, untraced

_EXACT = (torch.int64, torch.float64)


def _divide(a: Any, b: Any, mode: str | None = None) -> Any:
    if mode is None:
        return a / b
    if _is_float(a) or _is_float(b):
        return None
    return a // b if mode == "floor" or expression(a * b).is_nonnegative else torch.sym_int(a / b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha: a + b * alpha,
    "aten::sub": lambda a, b, alpha: a - b * alpha,
    "aten::rsub": lambda a, b, alpha: b - a * alpha,
    "aten::mul": operator.mul,
    "aten::neg": operator.neg,
    "aten::div": _divide,
    "aten::floor_divide": lambda a, b: _divide(a, b, "floor"),
    "aten::remainder": lambda a, b: None if _is_float(a) or _is_float(b) else a % b,
    "aten::maximum": torch.sym_max,
    "aten::minimum": torch.sym_min,
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {"aten::floor": math.floor, "aten::ceil": math.ceil}


def compute_number(op: Op, args: list[Any]) -> tuple[Any, torch.dtype] | None:
    """The symbolic result and its dtype, or None for a call that is not such arithmetic."""
    name = base_name(op)
    if name == "aten::scalar_tensor":
        return _converted(args[0], args[1]) if isinstance(args[0], SYMBOLIC) else None
    if name not in _ARITHMETIC and name not in _ROUNDINGS and name != "aten::_to_copy":
        return None
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if any(tensor.ndim for tensor in tensors) or all(binding_of(t).content.number is None for t in tensors):
        return None
    numbers = [_number(arg) if isinstance(arg, Tensor) else arg for arg in args]
    if name == "aten::_to_copy":
        return _converted(numbers[0], args[1])
    if name in _ROUNDINGS:
        return (torch.sym_float(_ROUNDINGS[name](numbers[0])), args[0].dtype) if _is_float(numbers[0]) else None
    # Python computes in float64. A single operation on sizes, halves or quarters rounds to the same integer in
    # float32, but a chain of operations, or a factor such as 0.7, may not.
    if any(tensor.dtype not in _EXACT or _number(tensor) is None for tensor in tensors):
        return None
    result = _ARITHMETIC[name](*numbers)
    floats = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    few_bits = all(float(number * 64).is_integer() for number in numbers if isinstance(number, float))
    if result is None or (_is_float(result) and floats == torch.float32 and not few_bits):
        return None
    return rounded_once(result), floats if _is_float(result) else torch.int64


def _converted(number: Any, dtype: torch.dtype | None) -> tuple[Any, torch.dtype] | None:
    if isinstance(number, torch.SymBool):
        return None
    if dtype == torch.int64:
        return torch.sym_int(number), dtype
    return (torch.sym_float(number), dtype) if dtype == torch.float64 else None


def _number(tensor: Tensor) -> Any:
    content = binding_of(tensor).content
    if content.constant is None:
        return maybe_static(content.number)
    with untraced():
        return content.constant.item()


def _is_float(number: Any) -> bool:
    return isinstance(number, float | torch.SymFloat)
