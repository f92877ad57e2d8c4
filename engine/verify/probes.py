"""Inputs beyond the example. Most wrong conversions match PyTorch on the example itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.export.axes import FreeAxis, resize
from engine.lower.assemble import Trace
from engine.lower.free_axes import allows, free_axes, variations

Change = Callable[[Tensor, torch.Generator], Tensor]
_MOST_SINGLE_AXES = 4
_SIZE_TRIES = 4


@dataclass(frozen=True)
class Probe:
    """One idea to try. Only the first set of `tries` that PyTorch takes is run."""

    name: str
    tries: Iterator[list[Tensor]]
    is_example: bool = False
    other_sizes: bool = False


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


def _changed(tensors: Sequence[Tensor], change: Change, floats: bool, seed: int) -> Iterator[list[Tensor]]:
    """The change on every input of its kind and then, in case PyTorch refuses that, on each alone."""
    generator = torch.Generator().manual_seed(seed)
    chosen = [
        i
        for i, t in enumerate(tensors)
        if t.is_floating_point() == floats and t.numel() and (t.dtype.is_signed or t.itemsize == 1)
    ]
    for group in [chosen, *([i] for i in chosen[:4] if len(chosen) > 1)] if chosen else []:
        yield [change(tensor, generator) if i in group else tensor for i, tensor in enumerate(tensors)]


def _sized(trace: Trace, choices: Iterator[dict[FreeAxis, int]]) -> Iterator[list[Tensor]]:
    for attempt, sizes in zip(range(_SIZE_TRIES), choices, strict=False):
        places = {place: sizes.get(axis, axis.size) for axis in trace.axes for place in axis.places}
        tensors = resize(trace.interface.examples[0], places)
        # Repeated rows would hide a mix-up of rows.
        yield from list(_changed(tensors, lambda t, g: t + _fresh(t, g) * 0.1, True, attempt))[:1]
        yield tensors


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
    for floats, changes in ((True, _ON_FLOATS), (False, _ON_OTHERS)):
        for seed, (name, change) in enumerate(changes.items()):
            yield Probe(name, _changed(interface.examples[0], change, floats, seed))
    for axis in _distinct_axes(trace):
        yield Probe("another size", _sized(trace, variations(trace, axis, slight=True)), other_sizes=True)


def small_probes(trace: Trace, size: int) -> Iterator[tuple[FreeAxis, Probe]]:
    for axis in _distinct_axes(trace):
        yield axis, Probe(f"size {size}", _sized(trace, _at_size(trace, axis, size)), other_sizes=True)
