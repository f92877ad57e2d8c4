"""Generates the probes for a lowered model. Most wrong conversions match PyTorch on the example itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.importer.interface.axes import DynamicAxis, optional_and_list_inputs, resize_axis
from engine.importer.interface.interface import InputValues, Interface
from engine.importer.interface.outputs import as_tensor
from engine.lower.lowering import Lowering
from engine.lower.rules.helpers import HALF_DTYPES
from engine.lower.symbolic.shape_env import Symbols
from engine.torch_private import tree_leaves, tree_map
from engine.verify.probes.budget import Sizes, work_of
from engine.verify.probes.influence import Influence
from engine.verify.probes.sizes import ProbeSizes
from engine.verify.probes.values import VALUE_PROBES, AppliesTo, Change, flat, fresh, sprinkle

_MAX_CHANGED_ALONE = 4
"""At most this many inputs are also changed one at a time."""
_SIZE_TRIES = 4
_STREAM_LENGTH = 4
_MAX_BRANCH_PROBES = 16
_COSTLY = 5e10
"""Above this much work for one run at sizes that cannot be reduced, the budget may leave out any value probe."""


@dataclass(frozen=True)
class Probe:
    """One test case. `candidates` are alternative sets of inputs, of which the first that PyTorch accepts is run."""

    name: str
    candidates: Iterator[InputValues]
    is_example: bool = False
    other_sizes: bool = False
    must_run: bool = False
    """Whether it is a failure if one of the graph's run-time checks rejects the inputs."""
    variant_work: float = 0
    """The work charged to the budget. It is nonzero only for optional variants of an earlier probe."""


def _changeable(interface: Interface, inputs: InputValues, *, floats: bool) -> list[int]:
    def accepts(tensor: Any) -> bool:
        is_kind = tensor is not None and tensor.is_floating_point() == floats
        return bool(is_kind and tensor.numel() and (tensor.dtype.is_signed or tensor.itemsize == 1))

    tensors = (i for i, entry in enumerate(interface.inputs) if entry.kind in ("tensor", "sequence"))
    return [i for i in tensors if all(map(accepts, tree_leaves(inputs[i])))]


def _changed(inputs: InputValues, chosen: Sequence[int], change: Change, seed: int) -> Iterator[InputValues]:
    """Applies `change` to all the chosen inputs and then, in case PyTorch rejects that, to each one alone."""
    generator = torch.Generator().manual_seed(seed)
    for group in [chosen, *([i] for i in chosen[:_MAX_CHANGED_ALONE] if len(chosen) > 1)] if chosen else []:
        yield [
            tree_map(lambda t: change(t, generator), datum) if i in group else datum for i, datum in enumerate(inputs)
        ]


def _with_noise(interface: Interface, inputs: InputValues, seed: int) -> Iterator[InputValues]:
    """Adds noise to the float inputs, because resizing repeats rows, which would hide rows that are mixed up."""
    floats = _changeable(interface, inputs, floats=True)
    yield from itertools.islice(_changed(inputs, floats, lambda t, g: t + fresh(t, g) * 0.1, seed), 1)
    yield inputs


def _replaced(inputs: InputValues, position: int, datum: Any) -> InputValues:
    return [*inputs[:position], datum, *inputs[position + 1 :]]


def _with_length(items: Any, length: int) -> Any:
    return (
        resize_axis(items, 0, length) if isinstance(items, Tensor) else [items[i % len(items)] for i in range(length)]
    )


def _other_arguments(interface: Interface, fixed: Collection[str], *, is_costly: bool) -> Iterator[Probe]:
    """Probes that omit optional inputs, change scalar arguments, or change the lengths of lists."""
    example = interface.examples[0]
    if any(entry.optional for entry in interface.inputs):
        bare = [None if entry.optional else datum for entry, datum in zip(interface.inputs, example, strict=True)]
        yield Probe("no optional inputs", iter([bare]))
    for position, entry in enumerate(interface.inputs):
        sample = interface.sample(position)
        others: list[Any] = [None if example[position] is not None else sample] if entry.optional else []
        if entry.is_list and len(sample):
            lengths = {0, 1, len(sample) + (1 if is_costly else 2)} - {len(sample)}
            others += [_with_length(sample, length) for length in lengths]
        elif entry.kind == "bool":
            others += [torch.tensor(True), torch.tensor(False)]
        elif entry.kind in ("int", "float"):
            n = {"int": int, "float": float}[entry.kind](2 if sample is None else sample)
            others += [as_tensor(type(n)(other)) for other in sorted({0, 1, -1, n + 1, n - 1, n / 2, n * 3} - {n})]
        for other in others if entry.name not in fixed else ():
            yield Probe(f"another value of {entry.name!r}", iter([_replaced(example, position, other)]))
    loose = optional_and_list_inputs(interface)
    axes = range(max((tensor.ndim for i in loose for tensor in tree_leaves(example[i])), default=0))
    for axis in axes[-1:] if is_costly else axes:

        def grow(tensor: Tensor, axis: int = axis) -> Tensor:
            return resize_axis(tensor, axis, tensor.shape[axis] + 2) if axis < tensor.ndim else tensor

        grown = [tree_map(grow, datum) if i in loose else datum for i, datum in enumerate(example)]
        yield Probe("other sizes", _with_noise(interface, grown, axis))


def next_calls(interface: Interface) -> Iterator[Probe]:
    """For a stateful model: a sequence of calls with inputs like the example."""
    for seed in range(_STREAM_LENGTH):
        yield Probe(f"call {seed + 2} of a stream", _with_noise(interface, interface.examples[0], seed), must_run=True)


class Probes:
    """All the probes for one lowering. Create it before `assemble` rewrites the nodes."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._interface = lowering, lowering.interface
        self._sizing, self._influence = ProbeSizes(lowering), Influence(lowering)
        interface, follows_example = self._interface, lowering.interpreter.follows_example
        recorded = 0 if follows_example else work_of(interface.execution_path(interface.examples[0]))
        self.work = max(self._sizing.cost(self._sizing.usual).work, 2 * recorded)  # PyTorch runs such a probe twice
        """The work of one run of a value probe."""
        self.is_costly = recorded > _COSTLY

    def __iter__(self) -> Iterator[Probe]:
        interface, sizing = self._interface, self._sizing
        for number, example in enumerate(interface.examples, 1):
            name = "made-up inputs" if interface.is_synthetic else f"example {number}"
            yield Probe(name, iter([example]), is_example=True)
        yield Probe("other sizes", self._sized(sizing.all_changed()), other_sizes=True)
        if sizing.usual != sizing.example:
            yield Probe("smaller sizes", self._sized([sizing.usual]), other_sizes=True)
        other_sides = {str(values): values for values in self._lowering.shape_env.other_branch_values}
        for values in itertools.islice(other_sides.values(), _MAX_BRANCH_PROBES):
            yield Probe("the other side of a branch", self._other_side(values))
        yield from _other_arguments(interface, self._lowering.arguments.fixed, is_costly=self.is_costly)
        yield from self.value_probes()
        for axis in sizing.axes:
            yield Probe("another size", self._sized(sizing.one_changed(axis)), other_sizes=True)
        leaves = tree_leaves(interface.examples[0])
        has_half = any(isinstance(leaf, Tensor) and leaf.dtype in HALF_DTYPES for leaf in leaves)
        for number, sizes in enumerate(() if has_half else sizing.long_axes()):  # PyTorch's long half sums fail too
            work = sizing.cost(sizes).work if number else 0
            yield Probe("a long axis of flat values", self._flat(sizes), other_sizes=True, variant_work=work)

    def value_probes(self) -> Iterator[Probe]:
        usual, work, seeds = self._sizing.inputs(self._sizing.usual), self.work, itertools.count()
        for selection, changes in VALUE_PROBES:
            chosen = self._chosen(selection, usual)
            for number, (name, change) in enumerate(changes.items() if chosen else ()):
                inputs = self._interface.examples[0] if change is flat else usual  # flat values need the longest sums
                charged = work if number or self.is_costly else 0
                yield Probe(name, _changed(inputs, chosen, change, next(seeds)), variant_work=charged)
        floats = self._chosen(AppliesTo.FLOATS, usual)
        # A NaN in one input can hide that another's NaN is lost.
        for position in floats[:_MAX_CHANGED_ALONE] if len(floats) > 1 else ():
            name = f"NaN in {self._interface.inputs[position].name!r}"
            yield Probe(name, _changed(usual, [position], sprinkle(math.nan), position), variant_work=work)

    def at_size(self, size: int) -> Iterator[tuple[DynamicAxis, Probe]]:
        sizing = self._sizing
        for axis in sizing.axes:
            untried = (sizes for sizes in sizing.at_size(axis, size) if sizes != sizing.example)
            yield axis, Probe(f"size {size}", self._sized(untried), other_sizes=True)

    def _chosen(self, selection: AppliesTo, inputs: InputValues) -> list[int]:
        floats = selection not in (AppliesTo.INTEGERS_AND_MASKS, AppliesTo.UNBOUNDED_INTEGERS)
        chosen, influence = _changeable(self._interface, inputs, floats=floats), self._influence

        def having(*dtypes: torch.dtype) -> set[int]:
            return {i for i in chosen if all(tensor.dtype in dtypes for tensor in tree_leaves(inputs[i]))}

        match selection:
            case AppliesTo.NONLINEAR_FLOATS:
                return sorted(influence.nonlinear & having(torch.float32) | having(torch.float64))
            case AppliesTo.UNBOUNDED_DOUBLES:
                return sorted(having(torch.float64) - influence.bounded)
            case AppliesTo.UNBOUNDED_INTEGERS:
                return sorted(having(torch.int32, torch.int64) - influence.bounded)
        return chosen

    def _sized(self, choices: Iterable[Sizes]) -> Iterator[InputValues]:
        for attempt, sizes in zip(range(_SIZE_TRIES), choices, strict=False):
            yield from _with_noise(self._interface, self._sizing.inputs(sizes), attempt)

    def _flat(self, sizes: Sizes) -> Iterator[InputValues]:
        inputs = self._sizing.inputs(sizes)
        yield from _changed(inputs, _changeable(self._interface, inputs, floats=True), flat, 0)
        yield inputs

    def _other_side(self, values: Symbols) -> Iterator[InputValues]:
        """Inputs whose sizes and scalar arguments make a branch take its other side."""
        lowering, interface = self._lowering, self._interface
        wanted = {axis: int(values[size]) for axis in lowering.axes if (size := lowering.size_of(axis)) in values}
        for sizes in self._sizing.for_a_branch(wanted):
            for inputs in self._sized([sizes]):
                for symbol, entry in lowering.arguments.symbols.items():
                    if symbol in values:
                        position = interface.inputs.index(entry)
                        sample = interface.sample(position)
                        number = float(values[symbol]) if entry.kind == "float" else int(values[symbol])
                        inputs[position] = (
                            _with_length(sample, int(number))
                            if entry.is_list
                            else torch.tensor(number, dtype=sample.dtype)
                        )
                yield inputs
