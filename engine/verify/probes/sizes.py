"""The sizes at which to probe a model, within bounds on work and memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import sympy

from engine.importer.interface.axes import FreeAxis, resize
from engine.importer.interface.interface import Given
from engine.lower.dynamic_axes import allows, example_size, free_axes, variations
from engine.lower.lowering import Lowering
from engine.verify.probes.budget import Cost, Factors, Sizes, Workload

_HEAVY = 2e9
"""Past this work for one run, most probes are run at smaller sizes than the example's."""
_GROWTH = 3
_ANY_MODEL = Cost(work=4e9, largest=1 << 22)
"""A probe may cost this much, or `_GROWTH` times as much as the usual one."""
_FOR_A_BRANCH = Cost(work=1e11, largest=1 << 25)
_FOR_A_LONG_AXIS = Cost(work=5e8, largest=1 << 22)
_LONG, _SHORTEST_LONG = 1 << 17, 1 << 15
"""Numbers of terms. In a shorter sum, float32 loses nothing that the tolerance would show."""
_MOST_CANDIDATES = 16


class Sizing:
    """Each choice of sizes has one for every axis of the trace."""

    def __init__(self, trace: Lowering) -> None:
        self._trace, self._workload = trace, Workload(trace)
        self._free, self.cost = free_axes(trace), self._workload.at
        self.axes = list({trace.size_of(axis): axis for axis in reversed(self._free)}.values())[::-1]
        """The free axes, without those that must have the size of an earlier one."""
        self.example = {axis: example_size(trace.interface, axis) for axis in trace.axes}
        self.usual = self._shrunk()
        """For the probes of values."""
        usual = self.cost(self.usual)
        self._bound = Cost(*(max(least, _GROWTH * own) for least, own in zip(_ANY_MODEL, usual, strict=True)))
        self.traced = {axis: axis.size for axis in trace.axes}
        # An axis of size 1 was traced larger, where it hides fewer faults.
        self._start = self.traced if self.cost(self.traced).work <= _HEAVY and self._fits(self.traced) else self.usual

    def inputs(self, sizes: Sizes) -> Given:
        return resize(self._trace.interface, {place: size for axis, size in sizes.items() for place in axis.places})

    def _fits(self, sizes: Sizes, bound: Cost | None = None) -> bool:
        return all(own <= limit for own, limit in zip(self.cost(sizes), bound or self._bound, strict=True))

    def _shrunk(self) -> Sizes:
        sizes: Sizes = self.example
        if not self._trace.program.follows_example:  # another size may take another course
            return sizes
        while (work := self.cost(sizes).work) > _HEAVY:
            halved = (
                {**sizes, **{other: (sizes[other] + 1) // 2 for other in group}}
                for axis in sorted(self.axes, key=lambda axis: (axis.places[0][1] > 0, -sizes[axis]))
                for group in self._groups(axis, sizes)
                if sizes[axis] > 2
            )
            lighter = next((less for less in halved if allows(self._trace, less) and self.cost(less).work < work), None)
            if lighter is None:
                break
            sizes = lighter
        is_taken = sizes == self.example or self._trace.interface.failure(self.inputs(sizes)) is None
        return sizes if is_taken else self.example

    def _groups(self, axis: FreeAxis, sizes: Sizes) -> Iterator[list[FreeAxis]]:
        """`axis` with those that must have its size, and then with all that happen to."""
        yield [other for other in self._free if self._trace.size_of(other) == self._trace.size_of(axis)]
        yield [other for other in self._free if sizes[other] == sizes[axis]]

    def all_changed(self) -> Iterator[Sizes]:
        for factor, more in ((1, 3), (1, 32), (2, 0), (1, 2), (1, 1)) if self._free else ():
            sizes = {**self._start, **{axis: self._start[axis] * factor + more for axis in self._free}}
            if allows(self._trace, sizes) and self._fits(sizes):
                yield sizes

    def one_changed(self, axis: FreeAxis) -> Iterator[Sizes]:
        """Where no size is within the bounds, the cheapest is taken, so that every free axis is tried."""
        costly = []
        for changed in itertools.islice(
            variations(self._trace, axis, slight=True, start=self._start), _MOST_CANDIDATES
        ):
            if self._fits(sizes := {**self._start, **changed}):
                yield sizes
            else:
                costly.append(sizes)
        yield from sorted(costly, key=self.cost)[:1]

    def at_size(self, axis: FreeAxis, size: int) -> Iterator[Sizes]:
        for group in self._groups(axis, self._start):
            if allows(self._trace, sizes := {**self._start, **dict.fromkeys(group, size)}):
                yield sizes

    def for_a_branch(self, wanted: Sizes) -> Iterator[Sizes]:
        """Another size may have to change along with the wanted ones."""
        rest = [axis for axis in self.axes if axis not in wanted]
        bound = Cost(*map(max, self._bound, _FOR_A_BRANCH))
        for extra in [{}, *({axis: max(int(axis.size * by), 1)} for axis in rest for by in (0.5, 2))]:
            if self._fits(sizes := {**self.traced, **wanted, **extra}, bound):
                yield sizes

    def long_axes(self) -> Iterator[Sizes]:
        """For each set of free axes that a sum runs over, sizes that make it long, if the bounds allow any."""
        symbols = {self._trace.symbols[axis] for axis in self._free}
        sums: dict[frozenset[sympy.Basic], Factors] = {}
        for terms in self._workload.sums:
            over = frozenset(symbol for n in terms if not isinstance(n, int) for symbol in n.free_symbols)
            if over and over <= symbols:
                sums.setdefault(over, terms)
        for over, terms in sums.items():
            choices = (sizes for others in (2, math.inf) for sizes in self._lengthened(over, terms, others))
            fitting = (sizes for sizes in choices if self._fits(sizes, _FOR_A_LONG_AXIS) and allows(self._trace, sizes))
            yield from itertools.islice(fitting, 1)

    def _lengthened(self, over: frozenset[sympy.Basic], terms: Factors, others: float) -> list[Sizes]:
        """Longest first, with the other axes cut to `others`. Doubling keeps any divisor that an axis must have."""
        trace, length = self._trace, sympy.Mul(*terms)
        values = {
            symbol: sympy.Integer(max(size, 1) if symbol in over else int(min(size, others)))
            for axis, size in self._start.items()
            for symbol in [trace.symbols[axis]]
        }
        growing, found = [symbol for symbol in values if symbol in over], []
        for _ in range(2 * _LONG.bit_length()):
            count = trace.facts.likely(length, values) or 0
            if count >= _SHORTEST_LONG:
                found.append(self._following(values))
            if count >= _LONG:
                break
            values[min(growing, key=values.__getitem__)] *= 2
        return found[:-4:-1]

    def _following(self, values: Mapping[sympy.Basic, sympy.Integer]) -> Sizes:
        trace = self._trace
        return {axis: int(trace.facts.likely(trace.size_of(axis), dict(values)) or axis.size) for axis in trace.axes}
