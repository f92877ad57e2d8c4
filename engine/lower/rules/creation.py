"""New tensors, copies, casts, and reading a number out of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    NUMBER_DTYPES,
    Scalar,
    Size,
    as_tensor,
    check,
    expect_not_negative,
    known,
    like,
    number_kind,
    number_of,
    op,
    promote,
    rule,
    wrap,
)
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import current
from engine.tensors.torch_arrays import onnx_dtype


@rule("clone", "lift_fresh_copy")
def clone(x: Tensor, *_: Any) -> Tensor:
    return x


@rule("_to_copy", "prims::convert_element_type")
def to_copy(x: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    if dtype is None or dtype == x.dtype:
        return x
    if x.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
        x = x.long()  # PyTorch wraps a float that is out of range; a direct cast is undefined
    return like(op.Cast(x, to=dtype), x)


@rule("copy")
def copy(x: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    while source.ndim > x.ndim:
        source = source.squeeze(0)
    return source.to(x.dtype).expand(x.shape)


@rule("scalar_tensor")
def scalar_tensor(number: Scalar, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return wrap(current().builder.cast(current().operand(number), onnx_dtype(dtype or torch.float32)), [])


@rule("_local_scalar_dense", "item")
def item(x: Tensor) -> Scalar:
    if (number := binding_of(x).content.number) is not None:
        return number
    kind = number_kind(x.dtype)
    return number_of(current().value(x.reshape(()).to(NUMBER_DTYPES[kind])), kind)


@rule("full")
def full(shape: Sequence[Size], value: Scalar, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return as_tensor(value, dtype or promote(value)).expand(shape).clone()


def _filled(value: int, shape: Sequence[Size], dtype: torch.dtype | None, *_: Any) -> Tensor:
    return full(shape, value, dtype or torch.float32)


def _filled_like(value: int, x: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return full(x.shape, value, dtype or x.dtype)


def _new_filled(value: int, x: Tensor, shape: list[Size], dtype: torch.dtype | None, *_: Any) -> Tensor:
    return full(shape, value, dtype or x.dtype)


# Uninitialised memory becomes zeros, so that a conversion never depends on what was in memory.
for _value, _plain, _like, _new in (
    (0, "zeros", "zeros_like", "new_zeros"),
    (1, "ones", "ones_like", "new_ones"),
    (0, "empty.memory_format", "empty_like", "new_empty"),
):
    rule(_plain, fold=False)(partial(_filled, _value))
    rule(_like, fold=False)(partial(_filled_like, _value))
    rule(_new, fold=False)(partial(_new_filled, _value))


rule("_efficientzerotensor", fold=False)(partial(_filled, 0))  # some of autograd's derivatives call it


@rule("empty_strided", "empty_permuted", fold=False)
def empty_strided(shape: list[Size], _strides: list[Size], dtype: torch.dtype | None, *_: Any) -> Tensor:
    return _filled(0, shape, dtype)


@rule("full_like", "fill.Scalar", "fill.Tensor", "zero")
def full_like(x: Tensor, value: Tensor | Scalar = 0, dtype: torch.dtype | None = None, *_: Any) -> Tensor:
    return full(x.shape, value, dtype or x.dtype)


@rule("new_full")
def new_full(x: Tensor, shape: list[Size], value: Scalar, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return full(shape, value, dtype or x.dtype)


@rule("arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar, dtype: torch.dtype | None, *_: Any) -> Tensor:
    dtype = dtype or promote(start, end, step)
    distance = end - start if known(step > 0) else start - end if known(step < 0) else (end - start) * step
    expect_not_negative(distance, "a range ends before it starts, or a count is negative")
    if promote(start, end, step) != torch.int64:
        steps = torch.arange(math.ceil((end - start) / step), dtype=torch.float64)
        return torch.add(steps * step, start).to(dtype)
    count = (end - start + step - 1) // step if step > 0 else (start - end - step - 1) // -step
    return wrap(op.Range(start, end, step), [count if known(count >= 0) else torch.sym_max(0, count)]).to(dtype)


@rule("arange.start")
def arange_start(start: Scalar, end: Scalar, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return arange(start, end, 1, dtype)


@rule("arange")
def arange_end(end: Scalar, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return arange(0, end, 1, dtype)


@rule("eye.m")
def eye_rectangular(rows: Size, columns: Size, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return (torch.arange(rows)[:, None] == torch.arange(columns)).to(dtype or torch.float32)


@rule("eye")
def eye(size: Size, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return eye_rectangular(size, size, dtype)


@rule("linspace", "linspace.Tensor_Tensor", "linspace.Tensor_Scalar", "linspace.Scalar_Tensor")
def linspace(start: Tensor | Scalar, end: Tensor | Scalar, steps: Size, dtype: torch.dtype | None, *_: Any) -> Tensor:
    dtype = dtype or torch.float32
    first, last = as_tensor(start, dtype).double(), as_tensor(end, dtype).double()
    index = torch.arange(steps)
    step = (last - first) / torch.sym_max(steps - 1, 1)
    # Each half is counted from its own end, so that both ends are exact.
    early = (index < steps // 2) | (index == 0)
    return torch.where(early, first + step * index, last - step * (steps - 1 - index)).to(dtype)


@rule("_shape_as_tensor")
def shape_as_tensor(x: Tensor) -> Tensor:
    return torch.stack([as_tensor(size, torch.int64) for size in x.shape])


@rule("_assert_async", "_assert_async.msg")
def assert_async(condition: Tensor, message: str = "an assertion failed") -> None:
    check(condition.bool(), message)


@rule("_assert_scalar")
def assert_scalar(condition: Scalar, message: str) -> None:
    current().checks.assert_number(condition, message)


@rule("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size", fold=False)
def hints_for_the_compiler(*_: Any) -> None:
    return None
