"""Reductions along axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    HALF_DTYPES,
    INF,
    Promotion,
    Scalar,
    Size,
    as_tensor,
    like,
    op,
    per_axis,
    promote,
    require,
    rule,
    widened,
    wrap,
)
from engine.torch_private import hint

Dims = list[int] | int | None


def axes_of(x: Tensor, dims: Dims) -> list[int]:
    """The axes to reduce. None and an empty list both mean all."""
    if dims is None or dims == [] or x.ndim == 0:
        return list(range(x.ndim))
    return sorted(int(dim) % x.ndim for dim in per_axis(dims, 1))


def _reduced_shape(x: Tensor, axes: list[int], keep: bool) -> list[Size]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]


def _reduce(op_type: str, x: Tensor, dims: Dims, keep: bool) -> Tensor:
    axes = axes_of(x, dims)
    return wrap(op.node(op_type, 1, x, axes, keepdims=keep)[0], _reduced_shape(x, axes, keep)) if axes else x


def _count(x: Tensor, dims: Dims) -> Size:
    return math.prod(x.shape[axis] for axis in axes_of(x, dims))


def accumulator(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`x` in the dtype of its sum or product."""
    return x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))


@rule("sum.dim_IntList")
def sum_along(x: Tensor, dims: Dims, keep: bool, dtype: torch.dtype | None) -> Tensor:
    return _reduce("ReduceSum", accumulator(x, dtype), dims, keep)


@rule("sum")
def sum_all(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return sum_along(x, None, False, dtype)


@rule("mean.dim")
def mean_along(x: Tensor, dims: Dims, keep: bool, dtype: torch.dtype | None) -> Tensor:
    return _reduce("ReduceMean", x.to(dtype or x.dtype), dims, keep)


@rule("mean")
def mean_all(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return mean_along(x, None, False, dtype)


@rule("prod.dim_int")
def prod_along(x: Tensor, dims: Dims, keep: bool, dtype: torch.dtype | None) -> Tensor:
    return _reduce("ReduceProd", accumulator(x, dtype), dims, keep)


@rule("prod")
def prod_all(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return prod_along(x, None, False, dtype)


@rule("any", "any.dim", "any.dims", "_is_any_true")
def any_along(x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    found = x.bool() if dims == [] else _reduce("ReduceMax", x.bool().to(torch.uint8), dims, keep).bool()
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


@rule("all", "all.dim", "all.dims", "_is_all_true")
def all_along(x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    found = ~any_along(~x.bool(), dims, keep)
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


def _extreme(name: str, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    if hint(_count(x, dims)) is None:
        require(_count(x, dims) > 0, f"the {name.lower()} of an empty tensor is undefined")
    return _reduce(f"Reduce{name}", x, dims, keep)


def position_of(name: str, x: Tensor, dim: int | None, keep: bool, *, last_nan: bool = False) -> Tensor:
    """The index of the first maximum or minimum (`name` is `Max` or `Min`). A NaN beats every number."""
    if dim is None or x.ndim == 0:
        return position_of(name, x.reshape(-1), 0, False).reshape([1] * x.ndim if keep else [])
    shape = _reduced_shape(x, [dim % x.ndim], keep)
    position = wrap(op.node(f"Arg{name}", 1, x, axis=dim % x.ndim, keepdims=keep)[0], shape)
    if not x.is_floating_point() or not last_nan:
        return position
    nan = op.ArgMax(x.isnan().to(torch.uint8), axis=dim % x.ndim, keepdims=keep, select_last_index=1)
    return torch.where(x.isnan().any(dim, keep), wrap(nan, shape), position)


def _extreme_with_position(name: str, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    return _extreme(name, x, dim, keep), position_of(name, x, dim, keep)


for _name in ("Max", "Min"):
    rule(_name.lower(), f"a{_name.lower()}")(partial(_extreme, _name))
    rule(f"arg{_name.lower()}")(partial(position_of, _name))
    rule(f"{_name.lower()}.dim")(partial(_extreme_with_position, _name))


@rule("var_mean.correction")
@widened
def var_mean(x: Tensor, dims: Dims, correction: Scalar | None, keep: bool) -> tuple[Tensor, Tensor]:
    centred = x - mean_along(x, dims, True, None)
    # Subtracting the mean's rounding error gives equal values a variance of exactly 0, as in PyTorch.
    centred = centred - sum_along(centred, dims, True, None) / _count(x, dims)
    degrees = as_tensor(_count(x, dims), x.dtype) - (1 if correction is None else correction)
    return sum_along(centred * centred, dims, keep, None) / degrees.clamp(min=0), mean_along(x, dims, keep, None)


@rule("var.correction")
def var(x: Tensor, *params: Any) -> Tensor:
    return var_mean(x, *params)[0]


@rule("std_mean.correction")
@widened
def std_mean(x: Tensor, *params: Any) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(x, *params)
    return variance.sqrt(), mean


@rule("std.correction")
def std(x: Tensor, *params: Any) -> Tensor:
    return std_mean(x, *params)[0]


@rule("logsumexp")
@widened
def logsumexp(x: Tensor, dims: Dims, keep: bool) -> Tensor:
    x = x.to(promote(x, kind=Promotion.INT_TO_FLOAT))
    peak = _reduce("ReduceMax", x, dims, True)
    peak = torch.where(peak.isinf(), 0, peak)
    total = sum_along((x - peak).exp(), dims, True, None).log() + peak
    return total.reshape(_reduced_shape(x, axes_of(x, dims), keep))


@rule("linalg_vector_norm")
def vector_norm(x: Tensor, order: Scalar, dims: Dims, keep: bool, dtype: torch.dtype | None) -> Tensor:
    return _norm(x.to(dtype or x.dtype), order, dims, keep)


@widened
def _norm(x: Tensor, order: Scalar, dims: Dims, keep: bool) -> Tensor:
    if order in (INF, -INF):
        return _extreme("Max" if order > 0 else "Min", x.abs(), dims, keep)
    if order == 0:
        return sum_along((x != 0).to(x.dtype), dims, keep, None)
    if order in (1, 2) and x.ndim:
        return _reduce(f"ReduceL{int(order)}", x, dims, keep)
    return sum_along(x.abs() ** order, dims, keep, None) ** (1 / order)  # type: ignore[no-any-return]


@rule("cumsum")
def cumsum(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    x = accumulator(x, dtype)
    # PyTorch keeps the running total of float32 in float64.
    wide = x.to({torch.float32: torch.float64}.get(x.dtype, torch.float32 if x.dtype in HALF_DTYPES else x.dtype))
    return like(op.CumSum(wide, dim), x).to(x.dtype) if x.ndim else x
