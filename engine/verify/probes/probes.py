"""Inputs beyond the example. Most wrong conversions match PyTorch on the example itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.importer.interface.axes import FreeAxis, loose_inputs, stretch
from engine.importer.interface.interface import Given, Interface
from engine.importer.interface.outputs import as_tensor
from engine.lower.lowering import Lowering
from engine.lower.rules.helpers import HALF_DTYPES
from engine.lower.symbolic.shape_env import Symbols
from engine.torch_private import tree_leaves, tree_map
from engine.verify.probes.budget import Sizes
from engine.verify.probes.influence import Influence
from engine.verify.probes.sizes import Sizing
from engine.verify.probes.values import KINDS, Change, Inputs, flat, fresh, sprinkle

_MOST_ALONE = 4
"""How many inputs are changed one at a time."""
_SIZE_TRIES = 4
_STREAM_LENGTH = 4
_MOST_OTHER_SIDES = 16


@dataclass(frozen=True)
class Probe:
    """One idea to try. Only the first set of `tries` that PyTorch takes is run."""

    name: str
    tries: Iterator[Given]
    is_example: bool = False
    other_sizes: bool = False
    must_run: bool = False
    """Whether even a refusal by one of the graph's checks is a fault."""
    variant_work: float = 0
    """For a further variant of an earlier probe, what it takes from the budget."""


def _changeable(interface: Interface, given: Given, *, floats: bool) -> list[int]:
    def takes(tensor: Any) -> bool:
        is_kind = tensor is not None and tensor.is_floating_point() == floats
        return bool(is_kind and tensor.numel() and (tensor.dtype.is_signed or tensor.itemsize == 1))

    tensors = (i for i, entry in enumerate(interface.inputs) if entry.kind in ("tensor", "sequence"))
    return [i for i in tensors if all(map(takes, tree_leaves(given[i])))]


def _changed(given: Given, chosen: Sequence[int], change: Change, seed: int) -> Iterator[Given]:
    """The change on all the chosen inputs and then, in case PyTorch refuses that, on each alone."""
    generator = torch.Generator().manual_seed(seed)
    for group in [chosen, *([i] for i in chosen[:_MOST_ALONE] if len(chosen) > 1)] if chosen else []:
        yield [
            tree_map(lambda t: change(t, generator), datum) if i in group else datum for i, datum in enumerate(given)
        ]


def _shaken(interface: Interface, given: Given, seed: int) -> Iterator[Given]:
    """Repeated rows would hide a mix-up of rows."""
    floats = _changeable(interface, given, floats=True)
    yield from itertools.islice(_changed(given, floats, lambda t, g: t + fresh(t, g) * 0.1, seed), 1)
    yield given


def _replaced(given: Given, position: int, datum: Any) -> Given:
    return [*given[:position], datum, *given[position + 1 :]]


def _with_length(items: Any, length: int) -> Any:
    return stretch(items, 0, length) if isinstance(items, Tensor) else [items[i % len(items)] for i in range(length)]


def _other_arguments(interface: Interface, fixed: Collection[str]) -> Iterator[Probe]:
    """Optional inputs left out, other numbers, and lists of other lengths."""
    example = interface.examples[0]
    if any(entry.optional for entry in interface.inputs):
        bare = [None if entry.optional else datum for entry, datum in zip(interface.inputs, example, strict=True)]
        yield Probe("no optional inputs", iter([bare]))
    for position, entry in enumerate(interface.inputs):
        sample = interface.sample(position)
        others: list[Any] = [None if example[position] is not None else sample] if entry.optional else []
        if entry.is_list and len(sample):
            others += [_with_length(sample, length) for length in {0, 1, len(sample) + 2} - {len(sample)}]
        elif entry.kind == "bool":
            others += [torch.tensor(True), torch.tensor(False)]
        elif entry.kind in ("int", "float"):
            n = {"int": int, "float": float}[entry.kind](2 if sample is None else sample)
            others += [as_tensor(type(n)(other)) for other in sorted({0, 1, -1, n + 1, n - 1, n / 2, n * 3} - {n})]
        for other in others if entry.name not in fixed else ():
            yield Probe(f"another value of {entry.name!r}", iter([_replaced(example, position, other)]))
    loose = loose_inputs(interface)
    for axis in range(max((tensor.ndim for i in loose for tensor in tree_leaves(example[i])), default=0)):

        def grow(tensor: Tensor, axis: int = axis) -> Tensor:
            return stretch(tensor, axis, tensor.shape[axis] + 2) if axis < tensor.ndim else tensor

        grown = [tree_map(grow, datum) if i in loose else datum for i, datum in enumerate(example)]
        yield Probe("other sizes", _shaken(interface, grown, axis))


def next_calls(interface: Interface) -> Iterator[Probe]:
    """For a model with state: a stream of inputs like the example."""
    for seed in range(_STREAM_LENGTH):
        yield Probe(f"call {seed + 2} of a stream", _shaken(interface, interface.examples[0], seed), must_run=True)


class Probes:
    """Those for one trace. Make it before `assemble`, which rewrites the nodes."""

    def __init__(self, trace: Lowering) -> None:
        self._trace, self._interface = trace, trace.interface
        self._sizing, self._influence = Sizing(trace), Influence(trace)
        self.work = self._sizing.cost(self._sizing.usual).work
        """Of one run on a probe of values."""

    def __iter__(self) -> Iterator[Probe]:
        interface, sizing = self._interface, self._sizing
        for number, example in enumerate(interface.examples, 1):
            name = "made-up inputs" if interface.made_up else f"example {number}"
            yield Probe(name, iter([example]), is_example=True)
        yield Probe("other sizes", self._sized(sizing.all_changed()), other_sizes=True)
        if sizing.usual != sizing.example:
            yield Probe("smaller sizes", self._sized([sizing.usual]), other_sizes=True)
        for values in list({str(values): values for values in self._trace.facts.other_sides}.values())[
            :_MOST_OTHER_SIDES
        ]:
            yield Probe("the other side of a branch", self._other_side(values))
        yield from _other_arguments(interface, self._trace.arguments.fixed)
        yield from self.of_values()
        for axis in sizing.axes:
            yield Probe("another size", self._sized(sizing.one_changed(axis)), other_sizes=True)
        leaves = tree_leaves(interface.examples[0])
        has_halves = any(isinstance(leaf, Tensor) and leaf.dtype in HALF_DTYPES for leaf in leaves)
        for number, sizes in enumerate(() if has_halves else sizing.long_axes()):  # in those, PyTorch's own sums fail
            work = sizing.cost(sizes).work if number else 0
            yield Probe("a long axis of flat values", self._flat(sizes), other_sizes=True, variant_work=work)

    def of_values(self) -> Iterator[Probe]:
        usual, work, seeds = self._sizing.inputs(self._sizing.usual), self.work, itertools.count()
        for kind in KINDS:
            chosen = self._chosen(kind.inputs, usual)
            for number, (name, change) in enumerate(kind.changes.items() if chosen else ()):
                given = self._interface.examples[0] if change is flat else usual  # it tells most on the longest sums
                yield Probe(name, _changed(given, chosen, change, next(seeds)), variant_work=work if number else 0)
        floats = self._chosen(Inputs.FLOATS, usual)
        for position in floats[:_MOST_ALONE] if len(floats) > 1 else ():  # one input's NaN hides the loss of another's
            name = f"NaN in {self._interface.inputs[position].name!r}"
            yield Probe(name, _changed(usual, [position], sprinkle(math.nan), position), variant_work=work)

    def at_size(self, size: int) -> Iterator[tuple[FreeAxis, Probe]]:
        sizing = self._sizing
        for axis in sizing.axes:
            untried = (sizes for sizes in sizing.at_size(axis, size) if sizes != sizing.example)
            yield axis, Probe(f"size {size}", self._sized(untried), other_sizes=True)

    def _chosen(self, inputs: Inputs, given: Given) -> list[int]:
        floats = inputs not in (Inputs.INTEGERS_AND_MASKS, Inputs.UNBOUNDED_INTEGERS)
        chosen, influence = _changeable(self._interface, given, floats=floats), self._influence

        def having(*dtypes: torch.dtype) -> set[int]:
            return {i for i in chosen if all(tensor.dtype in dtypes for tensor in tree_leaves(given[i]))}

        match inputs:
            case Inputs.CURVED_FLOATS:
                return sorted(influence.curved & having(torch.float32) | having(torch.float64))
            case Inputs.UNBOUNDED_DOUBLES:
                return sorted(having(torch.float64) - influence.bounded)
            case Inputs.UNBOUNDED_INTEGERS:
                return sorted(having(torch.int32, torch.int64) - influence.bounded)
        return chosen

    def _sized(self, choices: Iterable[Sizes]) -> Iterator[Given]:
        for attempt, sizes in zip(range(_SIZE_TRIES), choices, strict=False):
            yield from _shaken(self._interface, self._sizing.inputs(sizes), attempt)

    def _flat(self, sizes: Sizes) -> Iterator[Given]:
        given = self._sizing.inputs(sizes)
        yield from _changed(given, _changeable(self._interface, given, floats=True), flat, 0)
        yield given

    def _other_side(self, values: Symbols) -> Iterator[Given]:
        """Sizes and numbers that send a branch the other way."""
        trace, interface = self._trace, self._interface
        wanted = {axis: int(values[trace.size_of(axis)]) for axis in trace.axes if trace.size_of(axis) in values}
        for sizes in self._sizing.for_a_branch(wanted):
            for given in self._sized([sizes]):
                for symbol, entry in trace.arguments.symbols.items():
                    if symbol in values:
                        position = interface.inputs.index(entry)
                        sample = interface.sample(position)
                        number = float(values[symbol]) if entry.kind == "float" else int(values[symbol])
                        given[position] = (
                            _with_length(sample, int(number))
                            if entry.is_list
                            else torch.tensor(number, dtype=sample.dtype)
                        )
                yield given
