"""Chooses the axis sizes for probes, within limits on work and memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import sympy

from engine.importer.interface.axes import DynamicAxis, resize
from engine.importer.interface.interface import InputValues
from engine.lower.dynamic_axes import allows, example_size, remaining_axes, variations
from engine.lower.lowering import Lowering
from engine.verify.probes.budget import Cost, CostModel, Factors, Sizes

_MAX_WORK = 2e9
"""If one run takes more work than this, most probes use smaller sizes than the example's."""
_GROWTH = 3
_BASE_LIMIT = Cost(work=4e9, largest=1 << 22)
"""A probe may cost the larger of this and `_GROWTH` times the cost at the usual sizes."""
_BRANCH_LIMIT = Cost(work=1e11, largest=1 << 25)
_LONG_LIMIT = Cost(work=5e8, largest=1 << 22)
_LONG, _MIN_LONG = 1 << 17, 1 << 15
"""Numbers of terms in a sum. In a shorter sum, float32's rounding error stays within the tolerance."""
_MAX_CANDIDATES = 16
_SMALL = 16


class ProbeSizes:
    """Generates choices of sizes. Each choice gives a size for every axis of the lowering."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._cost_model = lowering, CostModel(lowering)
        self._free, self.cost = remaining_axes(lowering), self._cost_model.at
        self.axes = list({lowering.size_of(axis): axis for axis in reversed(self._free)}.values())[::-1]
        """The free axes, except those that must equal an earlier one."""
        self.example = {axis: example_size(lowering.interface, axis) for axis in lowering.axes}
        self.usual = self._shrunk()
        """The sizes for value probes: the example's, reduced if the model is expensive."""
        usual = self.cost(self.usual)
        self._bound = Cost(*(max(base, _GROWTH * own) for base, own in zip(_BASE_LIMIT, usual, strict=True)))
        self.traced = {axis: axis.size for axis in lowering.axes}
        # An axis of size 1 was traced at a larger size, which hides fewer bugs.
        self._start = (
            self.traced if self.cost(self.traced).work <= _MAX_WORK and self._fits(self.traced) else self.usual
        )

    def inputs(self, sizes: Sizes) -> InputValues:
        return resize(self._lowering.interface, {place: size for axis, size in sizes.items() for place in axis.members})

    def _fits(self, sizes: Sizes, bound: Cost | None = None) -> bool:
        return all(own <= limit for own, limit in zip(self.cost(sizes), bound or self._bound, strict=True))

    def _shrunk(self) -> Sizes:
        sizes: Sizes = self.example
        if not self._lowering.interpreter.follows_example:  # another size may take another execution path
            return sizes
        while (work := self.cost(sizes).work) > _MAX_WORK:
            halved = (
                {**sizes, **{other: (sizes[other] + 1) // 2 for other in group}}
                for axis in sorted(self.axes, key=lambda axis: (axis.members[0][1] > 0, -sizes[axis]))
                for group in self._groups(axis, sizes)
                if sizes[axis] > 2
            )
            lighter = next(
                (less for less in halved if allows(self._lowering, less) and self.cost(less).work < work), None
            )
            if lighter is None:
                break
            sizes = lighter
        is_taken = sizes == self.example or self._lowering.interface.failure(self.inputs(sizes)) is None
        return sizes if is_taken else self.example

    def _groups(self, axis: DynamicAxis, sizes: Sizes) -> Iterator[list[DynamicAxis]]:
        """Yields `axis` with the axes that must equal it, and then with all the axes that have the same size."""
        yield [other for other in self._free if self._lowering.size_of(other) == self._lowering.size_of(axis)]
        yield [other for other in self._free if sizes[other] == sizes[axis]]

    def all_changed(self) -> Iterator[Sizes]:
        for factor, more in ((1, 3), (1, 32), (2, 0), (1, 2), (1, 1)) if self._free else ():
            sizes = {**self._start, **{axis: self._start[axis] * factor + more for axis in self._free}}
            if allows(self._lowering, sizes) and self._fits(sizes):
                yield sizes

    def one_changed(self, axis: DynamicAxis) -> Iterator[Sizes]:
        """If no size fits the limits, the cheapest is used, so that every free axis is tested."""
        costly = []
        for changed in itertools.islice(
            variations(self._lowering, axis, slight=True, start=self._start), _MAX_CANDIDATES
        ):
            if self._fits(sizes := {**self._start, **changed}):
                yield sizes
            else:
                costly.append(sizes)
        yield from sorted(costly, key=self.cost)[:1]

    def at_size(self, axis: DynamicAxis, size: int) -> Iterator[Sizes]:
        # A model that resizes by the shorter side would make the longer one huge.
        small = {other: min(n, _SMALL) if other in self._free else n for other, n in self._start.items()}
        for start in [self._start] if self._lowering.interpreter.follows_example else [small, self._start]:
            for group in self._groups(axis, self._start):
                if allows(self._lowering, sizes := {**start, **dict.fromkeys(group, size)}):
                    yield sizes

    def for_a_branch(self, wanted: Sizes) -> Iterator[Sizes]:
        """Yields the wanted sizes, and then those with one other axis halved or doubled, in case that is needed."""
        rest = [axis for axis in self.axes if axis not in wanted]
        bound = Cost(*map(max, self._bound, _BRANCH_LIMIT))
        for extra in [{}, *({axis: max(int(axis.size * by), 1)} for axis in rest for by in (0.5, 2))]:
            if self._fits(sizes := {**self.traced, **wanted, **extra}, bound):
                yield sizes

    def long_axes(self) -> Iterator[Sizes]:
        """For each set of free axes that a sum runs over, yields sizes that make the sum long, if the limits allow."""
        symbols = {self._lowering.symbols[axis] for axis in self._free}
        sums: dict[frozenset[sympy.Basic], Factors] = {}
        for terms in self._cost_model.sums:
            over = frozenset(symbol for n in terms if not isinstance(n, int) for symbol in n.free_symbols)
            if over and over <= symbols:
                sums.setdefault(over, terms)
        for over, terms in sums.items():
            choices = (sizes for others in (2, math.inf) for sizes in self._lengthened(over, terms, others))
            fitting = (sizes for sizes in choices if self._fits(sizes, _LONG_LIMIT) and allows(self._lowering, sizes))
            yield from itertools.islice(fitting, 1)

    def _lengthened(self, over: frozenset[sympy.Basic], terms: Factors, others: float) -> Sequence[Sizes]:
        """Up to three choices, longest first, with the other axes capped at `others`.

        Axes grow by doubling, which preserves any divisibility that they need.
        """
        lowering, length = self._lowering, sympy.Mul(*terms)
        values = {
            symbol: sympy.Integer(max(size, 1) if symbol in over else int(min(size, others)))
            for axis, size in self._start.items()
            for symbol in [lowering.symbols[axis]]
        }
        growing, found = [symbol for symbol in values if symbol in over], []
        for _ in range(2 * _LONG.bit_length()):
            count = lowering.shape_env.likely(length, values) or 0
            if count >= _MIN_LONG:
                sizes = {
                    axis: lowering.shape_env.likely(lowering.size_of(axis), dict(values)) for axis in lowering.axes
                }
                found.append({axis: int(size or axis.size) for axis, size in sizes.items()})
            if count >= _LONG:
                break
            values[min(growing, key=values.__getitem__)] *= 2
        return found[:-4:-1]
