"""Reading elements by index or mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    Scalar,
    Size,
    UnsupportedError,
    checked_index,
    is_filled,
    known,
    like,
    new_size,
    op,
    primitive,
    rule,
    same_size,
    static,
    widened,
    wrap,
)
from engine.lower.rules.index_bounds import note_enumeration, stays_within
from engine.lower.rules.joining import runs_ended
from engine.lower.rules.views import take as take_along
from engine.lower.rules.views import take_range
from engine.lower.tracing.tracer import current


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


@rule("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    result = take_along(at_least_1d(x), dim, checked_index(index.reshape(-1), at_least_1d(x).shape[dim]))
    return result if x.ndim else result.reshape(())


@rule("embedding")
def embedding(weight: Tensor, index: Tensor, *_: Any) -> Tensor:
    return take_along(weight, 0, checked_index(index, weight.shape[0]))


@rule("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return take_along(x.reshape(-1), 0, checked_index(index, math.prod(x.shape), negative=True))


@primitive
def pick(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`gather`, for positions that are known to be in range."""
    return like(op.GatherElements(x, index, axis=dim), index)


@rule("gather")
def gather(x: Tensor, dim: int, index: Tensor, _sparse: bool) -> Tensor:
    if known(math.prod(index.shape) == 0):
        return x.new_zeros(index.shape)
    x = at_least_1d(x)
    return pick(x, dim, checked_index(at_least_1d(index), x.shape[dim])).reshape(index.shape)


@rule("nonzero")
def nonzero(x: Tensor) -> Tensor:
    found = wrap(op.NonZero(at_least_1d(x).bool()), [max(x.ndim, 1), _count_of(x)]).t()
    return found if x.ndim else found[:, :0]


def _count_of(mask: Tensor) -> Size:
    """The symbol for the number of non-zero elements. Every use of the same mask gets the same symbol."""
    tracer = current()
    value = op.NonZero(at_least_1d(mask).bool())
    return tracer.shapes[value][1] if value in tracer.shapes else new_size()


@rule("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return take_along(x.reshape(-1), 0, mask.reshape(-1).nonzero()[:, 0])


def unpack_rows(data: Tensor, present: Tensor, filler: Scalar) -> Tensor:
    """Undoes `keep_rows`."""
    rows = torch.cat([data.new_full([1, *data.shape[1:]], filler), data])
    return take_along(rows, 0, torch.where(present, present.flatten().cumsum(0).reshape(present.shape), 0))


@primitive
def keep_rows(x: Tensor, present: Tensor, count: Size) -> Tensor:
    """Selects the `count` positions of the first two axes where `present` is true."""
    return wrap(op.Compress(x.flatten(0, 1), present.flatten(), axis=0), [count, *x.shape[2:]])


class AdvancedIndex:
    """Reduces advanced indexing to one index, `position`, into `joined`: `x` with the indexed axes merged into one."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        found: dict[int, Tensor] = {}
        axis = 0
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                if index.ndim == 0:
                    raise UnsupportedError("a 0-d mask as an index")
                for size, column in zip(index.shape, index.nonzero().t(), strict=True):
                    same_size(size, x.shape[axis])
                    found[axis], axis = column, axis + 1
                continue
            if index is not None:
                note_enumeration(index, x.shape[axis])
                index = checked_index(index, x.shape[axis], negative=True)  # noqa: PLW2901
                is_natural = is_filled(index >= 0, True) or stays_within(index, x.shape[axis])
                found[axis] = index if is_natural else torch.where(index < 0, index + x.shape[axis], index)
            axis += 1
        self.axes = list(found)
        self.others = [axis for axis in range(x.ndim) if axis not in found]
        self.position = reduce(
            lambda total, axis: total * x.shape[axis] + found[axis], self.axes[1:], found[self.axes[0]]
        )
        adjacent = self.axes[-1] - self.axes[0] == len(self.axes) - 1
        self.dim = self.axes[0] if adjacent else 0
        """The merged axis of `joined`, which is also where the index's own axes go in the result."""
        self.order = [*self.others[: self.dim], *self.axes, *self.others[self.dim :]]
        self.joined = x.permute(self.order).flatten(self.dim, self.dim + len(self.axes) - 1)


@rule("index.Tensor", "_unsafe_index.Tensor")
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    selection = AdvancedIndex(x, indices)
    return take_along(selection.joined, selection.dim, selection.position)


@rule("one_hot")
def one_hot(index: Tensor, classes: Size) -> Tensor:
    positions = wrap(op.Range(0, index.max() + 1, 1), [new_size()]) if known(classes == -1) else torch.arange(classes)
    return (checked_index(index, positions.shape[0]).unsqueeze(-1) == positions).long()


@rule("_embedding_bag", "_embedding_bag_forward_only", "embedding_bag", "embedding_bag.padding_idx")
@widened
def embedding_bag(
    weight: Tensor, ids: Tensor, offsets: Tensor, _scale: bool, mode: int, _sparse: bool, factors: Tensor | None,
    has_last_offset: bool, padding: int | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Only the first result is meaningful. PyTorch uses the others only in its backward pass."""
    if current().calls[-1].name().startswith("aten::embedding_bag") and padding is not None:
        padding %= static(weight.shape[0])
    count = offsets.shape[0] - has_last_offset
    bag = runs_ended(checked_index(offsets, ids.shape[0] + 1), ids.shape[0]) - 1
    # Padding, and whatever follows the last offset, goes to a spare bag that is then dropped.
    bag = torch.where((bag < 0) | (ids == (-1 if padding is None else padding)), count, bag)
    rows = embedding(weight, ids)
    rows = rows if factors is None else rows * factors[:, None]
    empty = weight.new_zeros(count + 1, weight.shape[1])
    spread = bag[:, None].expand(rows.shape)
    result = empty.scatter_reduce(0, spread, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return take_range(result, 0, 0, count), *[offsets.new_zeros(0)] * 3


@rule("embedding_renorm")
def embedding_renorm(weight: Tensor, ids: Tensor, limit: float, order: float) -> Tensor:
    used = torch.zeros(weight.shape[0], 1, dtype=torch.bool).index_fill(0, ids.reshape(-1).long(), True)
    norms = torch.linalg.vector_norm(weight, order, 1, keepdim=True)
    return torch.where(used & (norms > limit), weight * (limit / (norms + 1e-7)), weight)


@rule("_unsafe_masked_index")
def masked_index(x: Tensor, mask: Tensor, indices: list[Tensor | None], filler: Scalar) -> Tensor:
    clamped = [None if i is None else i.clamp(-size, size - 1) for i, size in zip(indices, x.shape, strict=False)]
    return index(x, clamped).masked_fill(~mask, filler)
