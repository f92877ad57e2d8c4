"""Lazy tensors. Each is a function from an index to an expression, so views and element-wise chains cost no memory.

A tensor with a batch axis stands for one row of the batch: its shape is what it would be at batch 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from engine.codegen.ir.expressions import (
    INT64,
    Buffer,
    CppOp,
    Dtype,
    Expression,
    Role,
    literal,
    load,
    type_name,
    value_of,
)
from engine.codegen.ir.indices import BATCH, ROW, ZERO, Index, Linear, flatten, times_batch, unflatten
from engine.codegen.refusals import AcrossBatchError, NoCppFormError
from engine.tensors.dtypes import Array

MAX_LISTED = 32
"""Tensors up to this size that come from sizes are tracked element by element, since they may be shapes."""
_REGROUPING_DEPTH = 10
"""A reshape counts as this many operators, since each may multiply the length of an index's text."""


class Rows(NamedTuple):
    """The position of the batch: `axis` is [`outer`, batch, rest], flattened."""

    axis: int
    outer: int = 1


@dataclass(eq=False)
class LazyTensor:
    dtype: Dtype
    shape: tuple[int, ...]
    at: Callable[[Index], Expression]
    rows: Rows | None = None
    array: Array | None = None
    known: bool = False
    """Whether it comes from constants and sizes alone."""
    pending: tuple[str, ...] = ()
    """The operators that are not stored yet, and so are computed on each read of an element."""
    depth: int = 0
    """The length of the longest chain of operators and views since a buffer."""

    def __post_init__(self) -> None:
        self.at = cache(self.at) if self.size else lambda _: literal(0, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> list[Linear]:
        """The shape at any batch size."""
        return [Linear.of(BATCH) * size if self.is_batch(axis) else ZERO + size for axis, size in enumerate(self.shape)]

    def is_batch(self, axis: int) -> bool:
        return self.rows is not None and self.rows.axis == axis

    def require_not_batch(self, *axes: int) -> None:
        if any(map(self.is_batch, axes)):
            raise AcrossBatchError

    def elements(self) -> list[Expression]:
        return [self.at(unflatten(ZERO + position, self.shape)) for position in range(self.size)]

    def view(self, shape: Sequence[int], source: Callable[[Index], Sequence[Linear]], rows: Rows | None) -> LazyTensor:
        def at(index: Index) -> Expression:
            return self.at(tuple(source(index)))

        return LazyTensor(self.dtype, tuple(shape), at, rows, pending=self.pending, depth=self.depth + 1)

    def with_rows(self, rows: Rows | None) -> LazyTensor:
        return replace(self, rows=rows, array=None, known=False) if rows != self.rows else self


def in_buffer(buffer: Buffer, shape: Sequence[int], rows: Rows | None = None) -> LazyTensor:
    return LazyTensor(buffer.dtype, tuple(shape), lambda index: load(buffer, flatten(index, shape)), rows)


def constant(array: Array) -> LazyTensor:
    if array.size and array.dtype.kind in "fiub" and array.tobytes() == array.flat[0].tobytes() * array.size:
        tensor = filled(array.shape, array.flat[0], array.dtype)
    else:
        tensor = in_buffer(Buffer(Role.WEIGHT, array.dtype, array.size, array), array.shape)
    tensor.array, tensor.known = array, True
    return tensor


def filled(shape: Sequence[int], value: Any, dtype: Dtype, rows: Rows | None = None) -> LazyTensor:
    return LazyTensor(dtype, tuple(shape), lambda _: literal(value, dtype), rows)


def listed(elements: Sequence[Expression], shape: Sequence[int], dtype: Dtype = INT64) -> LazyTensor:
    """A small tensor with an explicit expression for each element, such as a shape."""
    if all(value is not None for value in map(value_of, elements)):
        return constant(np.array(list(map(value_of, elements)), dtype).reshape(shape))

    def at(index: Index) -> Expression:
        position = flatten(index, shape)
        if not position.terms:
            return elements[position.offset]
        choices = ", ".join(f"{{{number + 1}}}" for number in range(len(elements)))
        return CppOp(f"one_of<{type_name(dtype)}>({{0}}, {choices})", dtype, (position, *elements))

    return LazyTensor(dtype, tuple(shape), at, known=True)


def positions(x: LazyTensor, axis: int) -> LazyTensor:
    """Each element's index along `axis`, counted over the whole batch."""

    def at(index: Index) -> Linear:
        if x.rows is None or x.rows.axis != axis:
            return index[axis]
        inner = x.shape[axis] // x.rows.outer
        return (times_batch(index[axis] // inner) + Linear.of(ROW)) * inner + index[axis] % inner

    return LazyTensor(INT64, x.shape, at, x.rows)


def split_sizes(sizes: Sequence[Linear]) -> tuple[list[int], Rows | None]:
    """Splits a symbolic shape into the shape at batch size 1 and the position of the batch."""
    axes = [axis for axis, size in enumerate(sizes) if size.terms]
    if len(axes) > 1 or any(sizes[axis] != Linear.of(BATCH) * sizes[axis].factor(BATCH) for axis in axes):
        raise AcrossBatchError
    return [size.offset + size.factor(BATCH) for size in sizes], Rows(axes[0]) if axes else None


def reshape(x: LazyTensor, shape: Sequence[int], batch_axis: int | None = None) -> LazyTensor:
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        raise NoCppFormError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    if (x.rows is None) != (batch_axis is None):
        raise AcrossBatchError
    if x.array is not None:
        return constant(x.array.reshape(shape))
    rows = None
    if x.rows and batch_axis is not None:
        before = math.prod(x.shape[: x.rows.axis]) * x.rows.outer
        outer, rest = divmod(before, math.prod(shape[:batch_axis])) if x.size else (1, 0)
        if rest or shape[batch_axis] % outer:
            raise AcrossBatchError
        rows = Rows(batch_axis, outer)
    if tuple(shape) == x.shape:
        return x.with_rows(rows)
    result = x.view(shape, lambda index: unflatten(flatten(index, shape), x.shape), rows)
    if [size for size in shape if size != 1] != [size for size in x.shape if size != 1]:
        result.depth += _REGROUPING_DEPTH
    return result


def transpose(x: LazyTensor, order: Sequence[int]) -> LazyTensor:
    if x.array is not None:
        return constant(x.array.transpose(order))
    rows = x.rows and Rows(order.index(x.rows.axis), x.rows.outer)
    return x.view([x.shape[axis] for axis in order], lambda at: [at[order.index(a)] for a in range(x.rank)], rows)


def unsqueeze(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    kept = [axis for axis in range(x.rank + len(axes)) if axis not in axes]
    shape = [x.shape[kept.index(axis)] if axis in kept else 1 for axis in range(x.rank + len(axes))]
    return reshape(x, shape, x.rows and kept[x.rows.axis])


def squeeze(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    x.require_not_batch(*axes)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return reshape(x, [x.shape[axis] for axis in kept], x.rows and kept.index(x.rows.axis))


def sliced(x: LazyTensor, ranges: dict[int, range]) -> LazyTensor:
    x.require_not_batch(*ranges)
    spans = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    if x.array is not None:
        return constant(x.array[np.ix_(*spans)]) if ranges else x

    def source(index: Index) -> list[Linear]:
        return [part * span.step + span.start for part, span in zip(index, spans, strict=True)]

    return x.view(list(map(len, spans)), source, x.rows)


def common_shape(tensors: Sequence[LazyTensor]) -> tuple[tuple[int, ...], Rows | None]:
    """The shape that the tensors broadcast to. Along the batch axis, each must hold the batch or have size 1."""
    rank = max(x.rank for x in tensors)
    places = {(Rows(x.rows.axis + rank - x.rank, x.rows.outer), x.shape[x.rows.axis]) for x in tensors if x.rows}
    if len(places) > 1:
        raise AcrossBatchError
    rows = places.pop()[0] if places else None
    if rows and any(not x.rows and (*[1] * rank, *x.shape)[rows.axis - rank] != 1 for x in tensors):
        raise AcrossBatchError
    try:
        return np.broadcast_shapes(*(x.shape for x in tensors)), rows
    except ValueError:
        raise NoCppFormError(f"cannot broadcast {' with '.join(str(list(x.shape)) for x in tensors)}") from None


def broadcast(x: LazyTensor, shape: Sequence[int], rows: Rows | None) -> LazyTensor:
    """An axis of size 1 gets a stride of 0, so nothing is repeated in memory."""
    if tuple(shape) == x.shape:
        return x.with_rows(rows)
    return x.view(shape, lambda index: within(x.shape, index), rows)


def within(shape: Sequence[int], index: Index) -> Index:
    """The index, in a tensor of `shape`, of the element that is broadcast to `index`."""
    return tuple(
        ZERO if size == 1 else part for part, size in zip(index[len(index) - len(shape) :], shape, strict=True)
    )
