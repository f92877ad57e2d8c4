"""Index and size arithmetic as linear combinations, so that nested views simplify to plain strides."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.codegen.ir.expressions import Expression


@dataclass(frozen=True)
class Atom:
    """An integer from `low` to `high`: the variable named `kind`, or `operand <kind> by` if there is an operand."""

    kind: str
    low: int
    high: int
    operand: Expression | None = None
    by: int | str = 0


@dataclass(frozen=True)
class Linear:
    """`offset` plus a sum of atoms, each times an integer factor."""

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, atom: Atom) -> Linear:
        return cls(offset=atom.low) if atom.low == atom.high else cls(((atom, 1),))

    @property
    def low(self) -> int:
        return self.offset + sum(factor * (atom.low if factor > 0 else atom.high) for atom, factor in self.terms)

    @property
    def high(self) -> int:
        return -(self * -1).low

    def factor(self, atom: Atom) -> int:
        return dict(self.terms).get(atom, 0)

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.offset + other)
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = factors.get(atom, 0) + factor
        return Linear(tuple(term for term in factors.items() if term[1]), self.offset + other.offset)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __mul__(self, number: int) -> Linear:
        return Linear(tuple((atom, factor * number) for atom, factor in self.terms if number), self.offset * number)

    def _split(self, divisor: int) -> tuple[Linear, Linear]:
        """`whole` and `rest` such that this is `whole * divisor + rest`, and `rest` is never negative."""
        terms = tuple((atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0)
        whole = Linear(terms, self.offset // divisor)
        rest = self - whole * divisor
        return (whole, rest) if rest.low >= 0 else (ZERO, self)

    def __floordiv__(self, divisor: int) -> Linear:
        """Valid only for non-negative numbers, for which C++ and Python agree. The same holds for `%`."""
        whole, rest = self._split(divisor)
        low, high = max(rest.low, 0) // divisor, rest.high // divisor
        match rest:
            case Linear(((Atom("/", operand=Linear() as inner, by=int(first)), 1),), 0):
                return whole + inner // (first * divisor)
        return whole + Linear.of(Atom("/", low, high, rest, divisor))

    def __mod__(self, divisor: int) -> Linear:
        rest = self._split(divisor)[1]
        return rest if rest.high < divisor else Linear.of(Atom("%", 0, divisor - 1, rest, divisor))

    def rejoined(self) -> Linear:
        """Simplifies each `x / n * n + x % n` to `x`."""
        for atom, factor in self.terms:
            if atom.kind == "%" and isinstance(x := atom.operand, Linear) and isinstance(atom.by, int):
                joined = self + (x - x // atom.by * atom.by - Linear.of(atom)) * factor
                if joined._divisions() < self._divisions():
                    return joined.rejoined()
        return self

    def _divisions(self) -> int:
        return sum(1 + atom.operand._divisions() for atom, _ in self.terms if isinstance(atom.operand, Linear))


ZERO = Linear()
BATCH, ROW = Atom("batch", 0, 2**40), Atom("row", 0, 2**40)
Index = tuple[Linear, ...]


def counter(name: str, size: int) -> Atom:
    return Atom(name, 0, size - 1)


def times_batch(number: Linear) -> Linear:
    if not number.terms:
        return Linear.of(BATCH) * number.offset
    return Linear.of(Atom("*", 0, number.high * BATCH.high, number, BATCH.kind))


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flatten(index: Iterable[Linear], shape: Sequence[int]) -> Linear:
    return sum((part * stride for part, stride in zip(index, strides_of(shape), strict=True)), ZERO).rejoined()


def unflatten(position: Linear, shape: Sequence[int]) -> Index:
    return tuple(position // stride % size for stride, size in zip(strides_of(shape), shape, strict=True))
