"""Searching sorted data, unique values, and histograms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.helpers import (
    INF,
    Scalar,
    Size,
    along,
    as_tensor,
    aten,
    check,
    known,
    like,
    loop,
    new_size,
    op,
    promote,
    rule,
    same_size,
    static,
    widened,
    wrap,
)
from engine.lower.rules.indexing import pick
from engine.lower.rules.scatter import put
from engine.lower.rules.sorting import order, run_starts
from engine.lower.rules.views import take

_MAX_LINEAR_SEARCH = 16


@rule("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    edges: Tensor, values: Tensor | Scalar, int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    """A binary search of all values at once, with PyTorch's own comparisons."""
    dtype = promote(edges, values)
    edges = (edges if sorter is None else edges.gather(-1, sorter)).to(dtype)
    sought = as_tensor(values, dtype)
    length = edges.shape[-1]
    padded = F.pad(edges, (0, 1))

    def halve(_: Tensor, low: Tensor, high: Tensor) -> Sequence[Tensor]:
        middle = like(op.Div(low + high, 2), low)
        edge = take(padded, 0, middle) if edges.ndim == 1 else pick(padded, -1, middle)
        stay = (edge > sought if right or side == "right" else edge >= sought) | (low == high)
        return torch.where(stay, low, middle + 1), torch.where(stay, middle, high)

    start = torch.zeros_like(sought, dtype=torch.int64)
    found, _ = loop(64, halve, start, start + length, until=lambda low, high: (low == high).all())
    return found.int() if int32 else found


@rule("bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Tensor | Scalar, edges: Tensor, int32: bool, right: bool) -> Tensor:
    return searchsorted(edges, values, int32, right, None, None)


@rule("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def isin(values: Tensor | Scalar, candidates: Tensor | Scalar, _unique: bool, invert: bool) -> Tensor:
    dtype = promote(values, candidates)
    sought, choices = as_tensor(values, dtype), as_tensor(candidates, dtype).reshape(-1)
    if known(choices.shape[0] <= _MAX_LINEAR_SEARCH):
        found = (sought.unsqueeze(-1) == choices).any(-1)
    else:
        choices = take(choices, 0, order(choices, 0))
        indices = torch.searchsorted(
            torch.where(choices.isnan(), INF, choices) if dtype.is_floating_point else choices, sought
        )
        found = (take(F.pad(choices, (0, 1)), 0, indices) == sought) & (indices < choices.shape[0])
    return ~found if invert else found


def _runs(rows: Tensor, starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first row of each run, each row's run, and each run's length."""
    firsts = starts.nonzero()[:, 0]
    runs = starts.cumsum(0) - 1
    return take(rows, 0, firsts), runs, put(torch.zeros_like(firsts), 0, runs, torch.ones_like(runs), "add")


def _results(
    values: Tensor, inverse: Tensor, counts: Tensor, with_inverse: bool, with_counts: bool
) -> tuple[Tensor, ...]:
    nothing = torch.zeros(0, dtype=torch.int64)
    return values, inverse if with_inverse else nothing, counts if with_counts else nothing


@rule("_unique2")
def unique(x: Tensor, _sorted: bool, with_inverse: bool, with_counts: bool) -> tuple[Tensor, ...]:
    positions = order(x.reshape(-1), 0)
    ordered = take(x.reshape(-1), 0, positions)
    values, runs, counts = _runs(ordered, run_starts(ordered))
    return _results(values, put(runs, 0, positions, runs).reshape(x.shape), counts, with_inverse, with_counts)


@rule("_unique")
def unique_without_counts(x: Tensor, is_sorted: bool, with_inverse: bool) -> tuple[Tensor, ...]:
    return unique(x, is_sorted, with_inverse, False)[:2]


@rule("unique_dim")
def unique_along(x: Tensor, dim: int, *_: Any) -> tuple[Tensor, ...]:
    check(~x.isnan(), "the order of slices that hold NaN is undefined")
    values, _firsts, indices, counts = op.node("Unique", 4, x, axis=dim)
    shape = list(x.shape)
    shape[dim] = new_size()
    return wrap(values, shape), wrap(indices, [x.shape[dim]]), wrap(counts, [shape[dim]])


@rule("unique_consecutive")
def unique_consecutive(x: Tensor, with_inverse: bool, with_counts: bool, dim: int | None) -> tuple[Tensor, ...]:
    if dim is None or x.ndim == 0:
        values, runs, counts = _runs(x.reshape(-1), run_starts(x.reshape(-1)))
        return _results(values, runs.reshape(x.shape), counts, with_inverse, with_counts)
    starts = run_starts(x.movedim(dim, -1).unsqueeze(0).flatten(0, -2)).any(0)
    values, runs, counts = _runs(x.movedim(dim, 0), starts)
    return values.movedim(0, dim), runs, counts


@rule("bincount")
def bincount(x: Tensor, weights: Tensor | None, at_least: Size) -> Tensor:
    length = (F.pad(x.long(), (0, 1), value=-1).max() + 1).clamp(min=at_least)
    bins = wrap(op.Range(0, length, 1), [new_size()])
    if weights is None:
        return torch.zeros_like(bins).scatter_add(0, x.long(), torch.ones_like(x, dtype=torch.int64))
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return torch.zeros_like(bins, dtype=weights.dtype).scatter_add(0, x.long(), weights)


def _count(x: Tensor, bin_of: Tensor, inside: Tensor, bins: Size, weights: Tensor | None) -> Tensor:
    amounts = torch.ones_like(x) if weights is None else weights.reshape(-1)
    return put(x.new_zeros(bins + 1), 0, torch.where(inside, bin_of.clamp(max=bins - 1), bins), amounts, "add")[:bins]


def _data_range(x: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    low, high = x.min(), x.max()
    check(low.isfinite() & high.isfinite(), "the range of a histogram must be finite")
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


@rule("histc")
@widened
def histc(x: Tensor, bins: int, low: Scalar, high: Scalar) -> Tensor:
    x = x.reshape(-1)
    first, last = _data_range(x, 1) if low == high else (as_tensor(low, x.dtype), as_tensor(high, x.dtype))
    return _count(x, ((x - first) * bins / (last - first)).long(), (x >= first) & (x <= last), bins, None)


@rule("_histogramdd_from_bin_tensors")
def joint_counts(points: Tensor, edges: Sequence[Tensor], weights: Tensor | None, density: bool) -> Tensor:
    columns = points.reshape(-1, same_size(points.shape[-1], len(edges))).unbind(1)
    shape = [own.shape[0] - 1 for own in edges]
    bin_of, inside = torch.tensor(0), torch.tensor(True)
    for x, own, bins in zip(columns, edges, shape, strict=True):
        bin_of = bin_of * bins + (torch.bucketize(x, own, right=True) - 1).clamp(max=bins - 1)
        inside = inside & (x >= own[0]) & (x <= own[-1])
    counts = _count(columns[0], bin_of, inside, math.prod(shape), weights).reshape(shape)
    widths = (along(own.diff(), dim, len(edges)) for dim, own in enumerate(edges))
    return reduce(torch.div, widths, counts / counts.sum()) if density else counts


@rule("_histogramdd_bin_edges")
def even_edges(points: Tensor, bins: Sequence[int], limits: list[float] | None, *_: Any) -> list[Tensor]:
    spans = points if limits is None else torch.tensor(limits, dtype=points.dtype).reshape(-1, 2).t()
    ranges = (_data_range(spans.select(-1, dim), 0.5) for dim in range(len(bins)))
    return [aten.linspace(*ends, count + 1, dtype=points.dtype) for ends, count in zip(ranges, bins, strict=True)]


@rule("_histogramdd_from_bin_cts")
def even_counts(points: Tensor, bins: list[int], limits: list[float] | None, *rest: Any) -> Tensor:
    return joint_counts(points, even_edges(points, bins, limits), *rest)


@rule("histogramdd", "histogramdd.int_bins", "histogramdd.TensorList_bins")
def histogramdd(points: Tensor, bins: Any, limits: list[float] | None, *rest: Any) -> tuple[Tensor, list[Tensor]]:
    bins = bins if isinstance(bins, list) else [bins] * static(points.shape[-1])
    edges = bins if isinstance(bins[0], Tensor) else even_edges(points, bins, limits)
    return joint_counts(points, edges, *rest), edges


@rule("histogram.bins_tensor")
def histogram(x: Tensor, edges: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return joint_counts(x.unsqueeze(-1), [edges], *rest), edges


@rule("histogram.bin_ct")
def histogram_of_count(x: Tensor, bins: int, limits: list[float] | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return histogram(x, even_edges(x.unsqueeze(-1), [bins], limits)[0], *rest)


@rule("nonzero_static")
def nonzero_static(x: Tensor, size: Size, filler: int) -> Tensor:
    found = torch.cat([x.nonzero(), torch.full([size, x.ndim], filler)])
    return take(found, 0, torch.arange(size))
