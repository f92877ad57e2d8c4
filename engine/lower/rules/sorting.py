"""Sorting, and the statistics that come from it. NaN sorts after every number, and ties keep their order."""

from __future__ import annotations

from functools import cache, partial

import torch
from torch import Tensor

from engine.lower.rules.helpers import INF, Size, as_tensor, check, op, require, rule, wrap
from engine.lower.rules.indexing import at_least_1d, pick
from engine.lower.rules.reductions import position_of
from engine.lower.rules.views import take_range
from engine.lower.tracing.tracer import current
from engine.torch_private import untraced


def _top(key: Tensor, dim: int, count: Size, descending: bool) -> Tensor:
    shape = list(key.shape)
    shape[dim] = count
    return wrap(op.node("TopK", 2, key, [count], axis=dim, largest=descending)[1], shape)


def order(x: Tensor, dim: int, descending: bool = False, count: Size | None = None) -> Tensor:
    """The indices of the first `count` elements in sorted order. ONNX's TopK is stable, but does not order NaN."""
    count = x.shape[dim] if count is None else count
    if not x.is_floating_point():
        return _top(x, dim, count, descending)
    if x.dtype != torch.float64:  # float64 has room above float32's infinity
        return _top(torch.where(x.isnan(), INF, x.double().clamp(max=1e300)), dim, count, descending)
    numbers = _top(torch.where(x.isnan(), 0, x), dim, x.shape[dim], descending)
    return pick(numbers, dim, _top(pick(x, dim, numbers).isnan().long(), dim, count, descending))


def _first(x: Tensor, dim: int, descending: bool, count: Size | None = None) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        return x, torch.tensor(0)
    positions = order(x, dim, descending, count)
    return pick(x, dim, positions), positions


@rule("sort")
def sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return _first(x, dim, descending)


@rule("sort.stable")
def sort_stable(x: Tensor, _stable: bool, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return _first(x, dim, descending)


@rule("topk")
def topk(x: Tensor, count: Size, dim: int, largest: bool, _sorted: bool) -> tuple[Tensor, Tensor]:
    require(count <= at_least_1d(x).shape[dim], current().locate("k must not exceed the size of its axis"))
    return _first(x, dim, largest, count)


def _at(x: Tensor, dim: int, keep: bool, position: Tensor) -> tuple[Tensor, Tensor]:
    """The values at `position`, and `position` itself, which arrives with `dim` kept."""
    results = pick(at_least_1d(x), dim, position), position
    return results if keep and x.ndim else (results[0].select(dim, 0), results[1].select(dim, 0))


@rule("kthvalue")
def kthvalue(x: Tensor, rank: Size, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    return _at(x, dim, keep, take_range(order(at_least_1d(x), dim, count=rank), dim, rank - 1, 1))


@rule("nanmedian.dim")
def nanmedian_along(x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    rows = at_least_1d(x)
    middle = ((~rows.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    return _at(x, dim, keep, pick(order(rows, dim), dim, middle))


@rule("median.dim")
def median_along(x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    rows = at_least_1d(x)
    middle = take_range(order(rows, dim), dim, (rows.shape[dim] - 1) // 2, 1)
    position = torch.where(rows.isnan().any(dim, True), position_of("Max", rows.isnan(), dim, True), middle)
    return _at(x, dim, keep, position)


@rule("median")
def median(x: Tensor) -> Tensor:
    return median_along(x.reshape(-1), 0, False)[0]


@rule("nanmedian")
def nanmedian(x: Tensor) -> Tensor:
    return nanmedian_along(x.reshape(-1), 0, False)[0]


def run_starts(values: Tensor) -> Tensor:
    """Along the last axis, whether each element differs from the one before."""
    length = values.shape[-1]
    before = pick(values, -1, (torch.arange(length) - 1).clamp(min=0).expand(values.shape))
    return (values != before) | (torch.arange(length) == 0)


@rule("mode")
def mode(x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    values, positions = _first(at_least_1d(x).transpose(dim, -1), -1, False)
    steps = torch.arange(values.shape[-1])
    run_length = steps - torch.where(run_starts(values), steps, 0).cummax(-1).values
    if x.is_floating_point():  # PyTorch's order for NaN is undefined here, so any row that has one may return it
        run_length = torch.where(values.isnan(), values.shape[-1], run_length)
    return _at(x, dim, keep, pick(positions, -1, position_of("Max", run_length, -1, True)).transpose(dim, -1))


@cache
def _ranks_are_float64() -> bool:
    """Later releases of PyTorch compute a quantile's rank in float64, where float32's 0.6 times 5 is over 3."""
    with untraced():
        return torch.arange(6.0).quantile(0.6, interpolation="higher").item() == 4


def _quantile(skip_nan: bool, x: Tensor, q: Tensor | float, dim: int | None, keep: bool, method: str) -> Tensor:
    kept = [1 if dim is None or axis == dim % x.ndim else size for axis, size in enumerate(x.shape)]
    shape = kept if keep else [] if dim is None else [size for axis, size in enumerate(x.shape) if axis != dim % x.ndim]
    rows = _first(x.reshape(-1) if dim is None else at_least_1d(x).movedim(dim, -1), -1, False)[0]
    q = as_tensor(q, x.dtype)
    check((q >= 0) & (q <= 1), "a quantile must be from 0 to 1")
    last = (~rows.isnan()).sum(-1, keepdim=True) - 1
    ranks = ((q.double() if _ranks_are_float64() else q).reshape(-1) * last).clamp(min=0)
    if not skip_nan:  # a NaN is at the end
        ranks = torch.where(last < rows.shape[-1] - 1, rows.shape[-1] - 1, ranks)
    rounded = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}.get(method)
    result = pick(rows, -1, (rounded or torch.floor)(ranks).long())
    if rounded is None:
        share = ranks - ranks.floor() if method == "linear" else torch.full_like(ranks, 0.5)
        result = result.lerp(pick(rows, -1, ranks.ceil().long()), share.to(x.dtype))
    return result.movedim(-1, 0).reshape([*q.shape, *shape])


rule("quantile", "quantile.scalar")(partial(_quantile, False))
rule("nanquantile", "nanquantile.scalar")(partial(_quantile, True))
