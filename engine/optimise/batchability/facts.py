"""The abstract values of the analysis: what is known about a tensor, at every batch size and for all data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import sympy

from engine.tensors.dtypes import Array

Size: TypeAlias = Any
"""A sympy expression."""

BATCH = sympy.Symbol("batch size", integer=True, positive=True)
ROW = sympy.Symbol("row number", integer=True, nonnegative=True)
ZERO, ONE = sympy.S.Zero, sympy.S.One
_ROWS_AFTER = sympy.Symbol("rows after", integer=True, nonnegative=True)
_Broadcast: Any = sympy.Function("broadcast", integer=True, nonnegative=True)
MAX_TRACKED = 16
"""Integer tensors up to this size are tracked element by element, since they may be shapes."""


class NotIndependentError(Exception):
    """The message is a predicate that follows the node's name, as in "<the node> works across the batch axis"."""


ACROSS = "works across the batch axis, so one request's rows would change another's answer"
AS_VALUE = "computes with the batch size, which merging requests would change"
BY_POSITION = "uses a row's position in the batch, which merging requests would change"
UNPROVEN = "is not known to keep the rows of a batch apart"


def unknown_size() -> Size:
    """A new symbol for a size that is unknown, but the same whether a request runs alone or merged."""
    return sympy.Dummy(integer=True, nonnegative=True)


def broadcast_size(sizes: Iterable[Size]) -> Size:
    distinct = {part for size in sizes for part in _parts(size)} - {ONE}
    distinct = {size for size in distinct if size.is_Integer} or distinct or {ONE}
    return distinct.pop() if len(distinct) == 1 else _Broadcast(*sympy.ordered(distinct))


def broadcasts_to(size: Size, target: Size) -> bool:
    """Whether broadcasting `size` with `target` gives `target`, whenever it succeeds."""
    return bool(broadcast_size([size, sympy.S(target)]) == target)


def _parts(size: Size) -> Iterable[Size]:
    return size.args if isinstance(size, _Broadcast) else [size]


def product(sizes: Iterable[Size]) -> Size:
    return sympy.Mul(*sizes)


def never_negative(number: Size) -> bool:
    return bool(sympy.expand(number.subs(BATCH, ROW + 1 + _ROWS_AFTER)).is_nonnegative)


@dataclass(frozen=True)
class Interval:
    """Each element is `shift` plus a number from `low` to `high`. Only the shift changes when requests are merged."""

    low: Size
    high: Size
    shift: Size = ZERO

    @classmethod
    def exactly(cls, number: Size) -> Interval:
        return cls(ZERO, ZERO, number) if number.has(BATCH, ROW) else cls(number, number)

    @property
    def only(self) -> Size | None:
        return self.shift + self.low if self.low == self.high else None


@dataclass(frozen=True, eq=False)
class Fact:
    """What is known about a tensor.

    If `axis` is None, all requests share the tensor, except as `values`, `interval` or `condition` say. Otherwise that
    axis holds the batch, flattened as [`outer`, batch, rest], and each row's slice depends only on that row.
    """

    shape: tuple[Size, ...]
    axis: int | None = None
    outer: Size = ONE
    integral: bool = False
    values: Array | None = None
    """The elements of a small integer or bool tensor, as sympy expressions."""
    interval: Interval | None = None
    has_row_index: bool = False
    """Whether entry 0 along the last axis is the row's number, as in an index for GatherND."""
    condition: BatchCondition | None = None
    is_empty: bool = False
    """Whether this is an empty sequence. The fact about any other sequence describes each of its items."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def elements(self) -> Array | None:
        """`values`, with a symbol for each one that is not known."""
        if self.values is not None:
            return self.values
        is_static = all(size.is_Integer for size in self.shape)
        if self.axis is not None or self.condition or not self.integral or not is_static:
            return None
        shape, interval = [int(size) for size in self.shape], self.interval
        if (count := math.prod(shape)) > MAX_TRACKED or (interval and interval.only is None and interval.shift):
            return None
        only = interval.only if interval else None
        return np.array([sympy.Dummy(integer=True) if only is None else only for _ in range(count)]).reshape(shape)

    @cached_property
    def bounds(self) -> Interval | None:
        if self.values is None or not self.values.size:
            return self.interval
        distinct = set(self.values.flat)
        if len(distinct) == 1:
            return Interval.exactly(distinct.pop())
        return Interval(min(distinct), max(distinct)) if all(number.is_Integer for number in distinct) else None

    @property
    def violation(self) -> str | None:
        """Why merging requests changes these elements, so that an ordinary operator cannot take them. Else None."""
        if self.condition:
            return "depends on all the rows at once, so one request would change another's answer"
        if self.has_row_index or (self.interval and self.interval.shift.has(ROW)):
            return BY_POSITION
        has_batch_size = self.values is not None and any(n.has(BATCH) for n in self.values.flat)
        return AS_VALUE if has_batch_size or (self.interval and self.interval.shift) else None


@dataclass(frozen=True)
class BatchCondition:
    """A boolean reduced over the whole batch: `all` of the requests' own values if `every`, and otherwise `any`."""

    every: bool
    as_shape: bool = False
    """Whether it has been turned into the shape that makes an assert's Reshape succeed or fail."""


def known(values: Any) -> Fact:
    array = np.asarray(values, dtype=object)
    exact = np.array([sympy.Integer(int(n)) if isinstance(n, int | np.generic) else n for n in array.flat], object)
    return Fact(tuple(map(sympy.Integer, array.shape)), integral=True, values=exact.reshape(array.shape))


def join(a: Fact, b: Fact, unknowns: set[Size] | None = None) -> Fact:
    """What is true of both. `unknowns` collects the unknown sizes made here, which need no further widening."""
    if violation := a.violation or b.violation:
        raise NotIndependentError(violation)
    if a.is_empty or b.is_empty:
        other = b if a.is_empty else a
        return Fact(other.shape, other.axis, other.outer, is_empty=other.is_empty)
    if (a.rank, a.axis, a.outer) != (b.rank, b.axis, b.outer) or (
        a.axis is not None and a.shape[a.axis] != b.shape[a.axis]
    ):
        raise NotIndependentError(UNPROVEN)
    unknowns = set() if unknowns is None else unknowns
    shape = tuple(x if x == y or x in unknowns else unknown_size() for x, y in zip(a.shape, b.shape, strict=True))
    unknowns.update(set(shape) - set(a.shape))
    return Fact(shape, a.axis, a.outer)
