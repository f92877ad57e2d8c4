"""Which input axes to trace as free, and at which sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.importer.interface.interface import Given, Interface
from engine.torch_private import tree_map

Place = tuple[int, int]
"""An input's position, and one of its axes."""


@dataclass(frozen=True)
class FreeAxis:
    """One size that may vary, and the places that have it."""

    places: tuple[Place, ...]
    size: int
    """The size to trace with."""
    asked: bool
    name: str | None = None


def sizes_of(axes: Iterable[FreeAxis]) -> dict[Place, int]:
    return {place: axis.size for axis in axes for place in axis.places}


def stretch(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cut or repeated to a new size, so that ids and masks stay valid."""
    if tensor.shape[axis] == 0:
        return tensor.new_zeros([size if i == axis else n for i, n in enumerate(tensor.shape)])
    return tensor if tensor.shape[axis] == size else tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def resize(interface: Interface, sizes: Mapping[Place, int]) -> Given:
    """The first example at other sizes. Optional tensors and those in lists follow where they had the same size."""
    example = interface.examples[0]
    resized = list(example)
    for (position, axis), size in sizes.items():
        resized[position] = stretch(resized[position], axis, size)
    changes = [(axis, example[position].shape[axis], size) for (position, axis), size in sizes.items()]

    def follow(tensor: Tensor) -> Tensor:
        for own, old in enumerate(tensor.shape):
            alike = [(axis != own, new) for axis, was, new in changes if was == old and (old > 1 or axis == own)]
            tensor = stretch(tensor, own, min(alike)[1]) if alike else tensor
        return tensor

    return [
        tree_map(follow, datum)
        if position in loose_inputs(interface) and all(position != p for p, _ in sizes)
        else datum
        for position, datum in enumerate(resized)
    ]


def loose_inputs(interface: Interface) -> list[int]:
    """The positions of the first example's optional tensors and lists of tensors."""
    pairs = enumerate(zip(interface.inputs, interface.examples[0], strict=True))
    return [
        i
        for i, (e, datum) in pairs
        if datum is not None and (e.kind == "sequence" or (e.kind == "tensor" and e.optional))
    ]


def with_axes(interface: Interface, *, optional: bool) -> dict[int, Tensor]:
    """The first example's tensors whose axes are traced as symbols, by position."""
    pairs = enumerate(zip(interface.inputs, interface.examples[0], strict=True))
    return {
        i: t for i, (entry, t) in pairs if entry.kind == "tensor" and t is not None and (optional or not entry.optional)
    }


def candidates(interface: Interface, *, optional: bool) -> list[FreeAxis]:
    """Every axis that the signature leaves open. Tracing then finds those that the model fixes."""
    axes: dict[object, FreeAxis] = {}
    for position, tensor in with_axes(interface, optional=optional).items():
        entry = interface.inputs[position]
        for axis, size in enumerate(tensor.shape):
            declared = None if entry.axes is None else entry.axes[axis]
            if not isinstance(declared, int):
                key = declared or (position, axis)
                places = (*axes[key].places, (position, axis)) if key in axes else ((position, axis),)
                axes[key] = FreeAxis(places, size, asked=entry.axes is not None, name=declared)
    return _grow_small(interface, list(axes.values()))


def _grow_small(interface: Interface, axes: list[FreeAxis]) -> list[FreeAxis]:
    """At size 1 an axis might be broadcast or squeezed. It is traced larger, wherever PyTorch takes that."""
    taken = {size for tensor in with_axes(interface, optional=True).values() for size in tensor.shape}
    unused = (size for size in itertools.count(2) if size not in taken)
    small = [axis for axis in axes if axis.size < 2]
    grown = {axis: axis for axis in axes if axis.size >= 2}

    def index(axis: FreeAxis) -> int:
        return axis.places[0][1]

    together = [list(group) for _, group in itertools.groupby(sorted(small, key=index), index)]
    larger = next(unused)
    for group in [*together, *([axis] for axis in small), small]:
        trial = {axis: replace(axis, size=larger) for axis in group if axis not in grown}
        if trial and interface.failure(resize(interface, sizes_of([*grown.values(), *trial.values()]))) is None:
            grown |= trial
            larger = next(unused)
    return [grown.get(axis, axis) for axis in axes if axis in grown or axis.asked]
