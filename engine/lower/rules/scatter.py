"""Writing elements by index or mask. Repeated indices are applied in order."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.helpers import (
    HALF_DTYPES,
    Scalar,
    Size,
    along,
    as_tensor,
    checked_index,
    known,
    like,
    op,
    primitive,
    rule,
    widened,
)
from engine.lower.rules.indexing import AdvancedIndex, at_least_1d
from engine.lower.rules.views import take, take_range

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


@primitive
def put(x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str | None = None) -> Tensor:
    """`scatter`, for positions that are known to be in range and a source of the index's shape."""
    if x.dtype == torch.bool and reduction:
        return put(x.long(), dim, index, source.long(), reduction).bool()
    if x.dtype in HALF_DTYPES and reduction:
        return put(x.float(), dim, index, source.float(), reduction).to(x.dtype)
    return like(op.ScatterElements(x, index, source, axis=dim, reduction=reduction), x)


def _source(given: Tensor | Scalar, dtype: torch.dtype, index: Tensor) -> Tensor:
    source = as_tensor(given, dtype)
    if source.ndim == 0:
        source = source.expand(index.shape)
    for axis, size in enumerate(index.shape):  # the source may be larger than the index
        source = take_range(source, axis, 0, size)
    return source


def _operands(x: Tensor, dim: int, index: Tensor, source: Tensor | Scalar) -> tuple[Tensor, int, Tensor, Tensor]:
    x, index = at_least_1d(x), at_least_1d(index)
    return x, dim, checked_index(index, x.shape[dim]), _source(source, x.dtype, index)


@rule("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | Scalar, reduction: str | None = None) -> Tensor:
    if known(math.prod(index.shape) == 0):
        return x
    return put(*_operands(x, dim, index, source), reduction and _REDUCTIONS[reduction]).reshape(x.shape)


@rule("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(x, dim, index, source, "add")


@rule("scatter_reduce.two")
@widened
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str, include_self: bool) -> Tensor:
    if known(math.prod(index.shape) == 0):
        return x
    result, dim, index, source = _operands(x, dim, index, source)
    if not include_self:  # a max or min can start from any one of the new values
        start = source if reduction in ("amax", "amin") else torch.full_like(source, reduction == "prod")
        result = put(result, dim, index, start)
    result = put(result, dim, index, source, _REDUCTIONS[reduction])
    if reduction == "mean":
        counts = put(torch.full_like(result, include_self), dim, index, torch.ones_like(source), "add").clamp(min=1)
        result = result / counts if x.is_floating_point() else result // counts
    return result.reshape(x.shape)


def _spread(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Expands a vector of positions along `dim` into an index for `scatter`."""
    x = at_least_1d(x)
    shape = list(x.shape)
    shape[dim] = math.prod(index.shape)
    return along(index.reshape(-1), dim, x.ndim).expand(shape)


def _put_rows(x: Tensor, dim: int, index: Tensor, source: Tensor | Scalar, reduction: str | None = None) -> Tensor:
    """`put`, for whole rows along `dim`."""
    if known(math.prod((spread := _spread(x, dim, index)).shape) == 0):
        return x
    return put(at_least_1d(x), dim, spread, _source(source, x.dtype, spread), reduction).reshape(x.shape)


@rule("index_copy")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor | Scalar) -> Tensor:
    return _put_rows(x, dim, checked_index(index, at_least_1d(x).shape[dim]), source)


@rule("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | Scalar) -> Tensor:
    return index_copy(x, dim, torch.where(index < 0, index + at_least_1d(x).shape[dim], index), value)


@rule("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar) -> Tensor:
    source = source if known(alpha == 1) else source * as_tensor(alpha, x.dtype)
    return _put_rows(x, dim, checked_index(index, at_least_1d(x).shape[dim]), source, "add")


@rule("index_reduce")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str, include_self: bool) -> Tensor:
    return scatter_reduce(x, dim, _spread(x, dim, index), source, reduction, include_self)


@rule("put")
def put_flat(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, *_: Any) -> Tensor:
    values = values.to(x.dtype)
    (mask, *rest) = indices
    if not rest and mask is not None and mask.dtype == torch.bool and known(values.numel() == 1) and not accumulate:
        return torch.where(mask.reshape([*mask.shape, *[1] * (x.ndim - mask.ndim)]), values.reshape(()), x)
    selection = AdvancedIndex(x, indices)
    joined, dim, position = selection.joined, selection.dim, selection.position
    shape = [*joined.shape[:dim], *position.shape, *joined.shape[dim + 1 :]]
    while values.ndim > len(shape):
        values = values.squeeze(0)
    spread = _spread(joined, dim, position)
    result = put(joined, dim, spread, values.expand(shape).reshape(spread.shape), "add" if accumulate else None)
    restored = result.reshape([x.shape[axis] for axis in selection.order])
    return restored.permute([selection.order.index(axis) for axis in range(x.ndim)])


@rule("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    order = mask.reshape(-1).cumsum(0).reshape(x.shape)
    padded = F.pad(source.reshape(-1), (1, 0))
    return torch.where(mask, take(padded, 0, checked_index(order, padded.shape[0])), x)


@rule("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, source: Tensor, shape: list[Size], strides: list[Size], offset: Size | None
) -> Tensor:
    positions = torch.arange(math.prod(x.shape)).as_strided(shape, strides, offset or 0)
    return put_flat(x, positions, source, False)
