"""What is known of a value, at every batch size and for all data."""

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
MOST_ELEMENTS = 16
"""Integer tensors up to this size are followed element by element, since they may be shapes."""


class NotIndependentError(Exception):
    """Its text says what a node does, as in "<the node> works across the batch axis"."""


ACROSS = "works across the batch axis, so one request's rows would change another's answer"
AS_VALUE = "computes with the batch size, which merging requests would change"
BY_POSITION = "uses a row's position in the batch, which merging requests would change"
UNPROVEN = "is not known to keep the rows of a batch apart"


def unknown_size() -> Size:
    """One that is the same alone and merged."""
    return sympy.Dummy(integer=True, nonnegative=True)


def broadcast_size(sizes: Iterable[Size]) -> Size:
    distinct = {part for size in sizes for part in _parts(size)} - {ONE}
    distinct = {size for size in distinct if size.is_Integer} or distinct or {ONE}
    return distinct.pop() if len(distinct) == 1 else _Broadcast(*sympy.ordered(distinct))


def stretches_to(size: Size, target: Size) -> bool:
    """Whether broadcasting the two, where it can be done at all, gives `target`."""
    return bool(broadcast_size([size, sympy.S(target)]) == target)


def _parts(size: Size) -> Iterable[Size]:
    return size.args if isinstance(size, _Broadcast) else [size]


def product(sizes: Iterable[Size]) -> Size:
    return sympy.Mul(*sizes)


def never_negative(number: Size) -> bool:
    return bool(sympy.expand(number.subs(BATCH, ROW + 1 + _ROWS_AFTER)).is_nonnegative)


@dataclass(frozen=True)
class Span:
    """Each element is `shift` plus a number from `low` to `high`. Only the shift changes when requests are merged."""

    low: Size
    high: Size
    shift: Size = ZERO

    @classmethod
    def exactly(cls, number: Size) -> Span:
        return cls(ZERO, ZERO, number) if number.has(BATCH, ROW) else cls(number, number)

    @property
    def only(self) -> Size | None:
        return self.shift + self.low if self.low == self.high else None


@dataclass(frozen=True, eq=False)
class Fact:
    """With no `axis` the tensor is the same for all requests, except as `values`, `span` or `vote` say.

    With one, it holds each row's own part there: that axis is `outer` x the batch x whatever is left, flattened.
    """

    shape: tuple[Size, ...]
    axis: int | None = None
    outer: Size = ONE
    integral: bool = False
    values: Array | None = None
    """Of a small integer or bool tensor, as an array of sympy expressions."""
    span: Span | None = None
    numbered: bool = False
    """Whether entry 0 along the last axis is the row's number, as in an index for GatherND."""
    vote: Vote | None = None
    no_items: bool = False
    """For an empty sequence. The fact about any other sequence holds for each of its items."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def elements(self) -> Array | None:
        """`values`, with a symbol for each one that is not known."""
        if self.values is not None:
            return self.values
        if self.axis is not None or self.vote or not self.integral or not all(size.is_Integer for size in self.shape):
            return None
        shape = [int(size) for size in self.shape]
        if (count := math.prod(shape)) > MOST_ELEMENTS or (self.span and self.span.only is None and self.span.shift):
            return None
        only = self.span.only if self.span else None
        return np.array([sympy.Dummy(integer=True) if only is None else only for _ in range(count)]).reshape(shape)

    @cached_property
    def bounds(self) -> Span | None:
        if self.values is None or not self.values.size:
            return self.span
        distinct = set(self.values.flat)
        if len(distinct) == 1:
            return Span.exactly(distinct.pop())
        return Span(min(distinct), max(distinct)) if all(number.is_Integer for number in distinct) else None

    @property
    def objection(self) -> str | None:
        """Why an ordinary operator cannot take it, where merging changes its elements."""
        if self.vote:
            return "depends on all the rows at once, so one request would change another's answer"
        if self.numbered or (self.span and self.span.shift.has(ROW)):
            return BY_POSITION
        if (self.span and self.span.shift) or (self.values is not None and any(n.has(BATCH) for n in self.values.flat)):
            return AS_VALUE
        return None


@dataclass(frozen=True)
class Vote:
    """A truth value taken over the whole batch: true if it is so for `every` request, or else for some request."""

    every: bool
    as_shape: bool = False
    """Whether it has become the shape that a check's Reshape is given."""


def known(values: Any) -> Fact:
    array = np.asarray(values, dtype=object)
    exact = np.array([sympy.Integer(int(n)) if isinstance(n, int | np.generic) else n for n in array.flat], object)
    return Fact(tuple(map(sympy.Integer, array.shape)), integral=True, values=exact.reshape(array.shape))


def either(a: Fact, b: Fact, loosened: set[Size] | None = None) -> Fact:
    """What holds of both. `loosened` collects the sizes made here, which already stand for any size."""
    if objection := a.objection or b.objection:
        raise NotIndependentError(objection)
    if a.no_items or b.no_items:
        other = b if a.no_items else a
        return Fact(other.shape, other.axis, other.outer, no_items=other.no_items)
    if (a.rank, a.axis, a.outer) != (b.rank, b.axis, b.outer) or (
        a.axis is not None and a.shape[a.axis] != b.shape[a.axis]
    ):
        raise NotIndependentError(UNPROVEN)
    loosened = set() if loosened is None else loosened
    shape = tuple(x if x == y or x in loosened else unknown_size() for x, y in zip(a.shape, b.shape, strict=True))
    loosened.update(set(shape) - set(a.shape))
    return Fact(shape, a.axis, a.outer)
