"""Inputs beyond the example. Most wrong conversions match PyTorch on the example itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.export.axes import FreeAxis, loose_inputs, resize, stretch
from engine.export.interface import Given, Interface
from engine.export.results import as_tensor
from engine.lower.facts import Symbols
from engine.lower.free_axes import allows, free_axes, variations
from engine.lower.trace import Trace
from engine.torch_private import tree_leaves, tree_map

Change = Callable[[Tensor, torch.Generator], Tensor]
_MOST_SINGLE_AXES = 4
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


def _sprinkle(*values: float) -> Change:
    def change(tensor: Tensor, generator: torch.Generator) -> Tensor:
        flat = tensor.flatten().clone()
        places = torch.randperm(flat.numel(), generator=generator)[: min(max(len(values), flat.numel() // 8), 64)]
        flat[places] = torch.tensor(values, dtype=tensor.dtype)[torch.arange(len(places)) % len(values)]
        return flat.reshape(tensor.shape)

    return change


def _shuffled(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].reshape(tensor.shape)


def _fresh(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator).to(tensor.dtype)


def _first_row(value: float) -> Change:
    def change(tensor: Tensor, _: torch.Generator) -> Tensor:
        rows = tensor.clone(memory_format=torch.contiguous_format)
        rows.view(-1)[: tensor.shape[-1] if tensor.ndim else 1] = value
        return rows

    return change


def _repeated(tensor: Tensor, _: torch.Generator) -> Tensor:
    return tensor.flatten()[torch.arange(tensor.numel()) // 2 * 2].reshape(tensor.shape)


_ON_FLOATS: dict[str, Change] = {
    "fresh values": _fresh,
    "opposite signs": lambda tensor, _: -tensor,
    "large values": lambda tensor, generator: _fresh(tensor, generator) * 30,
    "ties": lambda tensor, generator: (_fresh(tensor, generator) * 2).round() / 2 + 0.0,
    "zeros": lambda tensor, _: torch.zeros_like(tensor),
    "NaN": _sprinkle(math.nan),
    "infinities": _sprinkle(math.inf, -math.inf),
    "a row of minus infinity": _first_row(-math.inf),
}
_ON_OTHERS: dict[str, Change] = {
    "shuffled integers and masks": _shuffled,
    "repeated indices": _repeated,
    "a closed mask row": _first_row(0),
    "negative integers and opposite masks": lambda tensor, _: ~tensor if tensor.dtype == torch.bool else 0 - tensor,
    "mixed signs": lambda tensor, g: (
        tensor
        if tensor.dtype == torch.bool
        else tensor * (torch.randint(2, tensor.shape, generator=g) * 2 - 1).to(tensor.dtype)
    ),
}


def _changed(interface: Interface, given: Given, change: Change, floats: bool, seed: int) -> Iterator[Given]:
    """The change on every tensor input of its kind and then, in case PyTorch refuses that, on each alone."""
    generator = torch.Generator().manual_seed(seed)

    def takes(tensor: Any) -> bool:
        is_kind = tensor is not None and tensor.is_floating_point() == floats
        return bool(is_kind and tensor.numel() and (tensor.dtype.is_signed or tensor.itemsize == 1))

    tensors = (i for i, entry in enumerate(interface.inputs) if entry.kind in ("tensor", "sequence"))
    chosen = [i for i in tensors if all(map(takes, tree_leaves(given[i])))]
    for group in [chosen, *([i] for i in chosen[:4] if len(chosen) > 1)] if chosen else []:
        yield [
            tree_map(lambda t: change(t, generator), datum) if i in group else datum for i, datum in enumerate(given)
        ]


def _shaken(interface: Interface, given: Given, seed: int) -> Iterator[Given]:
    """Repeated rows would hide a mix-up of rows."""
    yield from list(_changed(interface, given, lambda t, g: t + _fresh(t, g) * 0.1, True, seed))[:1]
    yield given


def _sized(trace: Trace, choices: Iterator[dict[FreeAxis, int]]) -> Iterator[Given]:
    for attempt, sizes in zip(range(_SIZE_TRIES), choices, strict=False):
        places = {place: sizes.get(axis, axis.size) for axis in trace.axes for place in axis.places}
        yield from _shaken(trace.interface, resize(trace.interface, places), attempt)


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
    for axis in range(_MOST_SINGLE_AXES if loose else 0):

        def grow(tensor: Tensor, axis: int = axis) -> Tensor:
            return stretch(tensor, axis, tensor.shape[axis] + 2) if axis < tensor.ndim else tensor

        if any(axis < tensor.ndim for position in loose for tensor in tree_leaves(example[position])):
            grown = [tree_map(grow, datum) if i in loose else datum for i, datum in enumerate(example)]
            yield Probe("other sizes", _shaken(interface, grown, axis))


def _other_side(trace: Trace, values: Symbols) -> Iterator[Given]:
    """Sizes and numbers that send a branch the other way. Another size may have to change along with them."""
    interface = trace.interface
    sizes = {axis: int(values[trace.size_of(axis)]) for axis in trace.axes if trace.size_of(axis) in values}
    rest = [axis for axis in _distinct_axes(trace) if axis not in sizes]
    for extra in [{}, *({axis: max(int(axis.size * by), 1)} for axis in rest for by in (0.5, 2))]:
        for given in _sized(trace, iter([sizes | extra])):
            for symbol, entry in trace.arguments.symbols.items():
                if symbol in values:
                    position = interface.inputs.index(entry)
                    sample = interface.sample(position)
                    number = float(values[symbol]) if entry.kind == "float" else int(values[symbol])
                    given[position] = (
                        _with_length(sample, int(number)) if entry.is_list else torch.tensor(number, dtype=sample.dtype)
                    )
            yield given


def next_calls(interface: Interface) -> Iterator[Probe]:
    """For a model with state: a stream of inputs like the example."""
    for seed in range(_STREAM_LENGTH):
        yield Probe(f"call {seed + 2} of a stream", _shaken(interface, interface.examples[0], seed), must_run=True)


def _all_changed(trace: Trace) -> Iterator[dict[FreeAxis, int]]:
    for factor, more in ((1, 3), (1, 32), (2, 0)):
        if allows(trace, sizes := {axis: axis.size * factor + more for axis in free_axes(trace)}):
            yield sizes


def _at_size(trace: Trace, axis: FreeAxis, size: int) -> Iterator[dict[FreeAxis, int]]:
    free = free_axes(trace)
    for group in (
        [a for a in free if trace.size_of(a) == trace.size_of(axis)],
        [a for a in free if a.size == axis.size],
    ):
        if allows(trace, sizes := dict.fromkeys(group, size)):
            yield sizes


def _distinct_axes(trace: Trace) -> list[FreeAxis]:
    return list({trace.size_of(axis): axis for axis in reversed(free_axes(trace))}.values())[::-1][:_MOST_SINGLE_AXES]


def probes(trace: Trace) -> Iterator[Probe]:
    """The most telling first, since a slow model gets through only some."""
    interface = trace.interface
    for number, example in enumerate(interface.examples, 1):
        yield Probe("made-up inputs" if interface.made_up else f"example {number}", iter([example]), is_example=True)
    if free_axes(trace):
        yield Probe("other sizes", _sized(trace, _all_changed(trace)), other_sizes=True)
    for values in list({str(values): values for values in trace.facts.other_sides}.values())[:_MOST_OTHER_SIDES]:
        yield Probe("the other side of a branch", _other_side(trace, values))
    yield from _other_arguments(interface, trace.arguments.fixed)
    for floats, changes in ((True, _ON_FLOATS), (False, _ON_OTHERS)):
        for seed, (name, change) in enumerate(changes.items()):
            yield Probe(name, _changed(interface, interface.examples[0], change, floats, seed))
    for axis in _distinct_axes(trace):
        yield Probe("another size", _sized(trace, variations(trace, axis, slight=True)), other_sizes=True)


def small_probes(trace: Trace, size: int) -> Iterator[tuple[FreeAxis, Probe]]:
    for axis in _distinct_axes(trace):
        yield axis, Probe(f"size {size}", _sized(trace, _at_size(trace, axis, size)), other_sizes=True)
