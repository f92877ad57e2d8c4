"""Which input axes to trace as free, and at which sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.export.inputs import Interface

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


def resize(tensors: Sequence[Tensor], sizes: Mapping[Place, int]) -> list[Tensor]:
    """The tensors cut or repeated to new sizes, so that ids and masks stay valid."""
    resized = list(tensors)
    for (position, axis), size in sizes.items():
        tensor = resized[position]
        if tensor.shape[axis] == 0:
            resized[position] = tensor.new_zeros([size if i == axis else n for i, n in enumerate(tensor.shape)])
        elif tensor.shape[axis] != size:
            resized[position] = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return resized


def candidates(interface: Interface) -> list[FreeAxis]:
    """Every axis that the signature leaves open. Tracing then finds those that the model fixes."""
    axes: dict[object, FreeAxis] = {}
    for position, (entry, tensor) in enumerate(zip(interface.inputs, interface.examples[0], strict=True)):
        for axis, size in enumerate(tensor.shape):
            declared = None if entry.axes is None else entry.axes[axis]
            if not isinstance(declared, int):
                key = declared or (position, axis)
                places = (*axes[key].places, (position, axis)) if key in axes else ((position, axis),)
                axes[key] = FreeAxis(places, size, asked=entry.axes is not None, name=declared)
    return _grow_small(interface, list(axes.values()))


def _grow_small(interface: Interface, axes: list[FreeAxis]) -> list[FreeAxis]:
    """At size 1 an axis might be broadcast or squeezed. It is traced larger, wherever PyTorch takes that."""
    example = interface.examples[0]
    taken = {size for tensor in example for size in tensor.shape}
    unused = (size for size in itertools.count(2) if size not in taken)
    small = [axis for axis in axes if axis.size < 2]
    grown = {axis: axis for axis in axes if axis.size >= 2}

    def index(axis: FreeAxis) -> int:
        return axis.places[0][1]

    together = [list(group) for _, group in itertools.groupby(sorted(small, key=index), index)]
    larger = next(unused)
    for group in [*together, *([axis] for axis in small), small]:
        trial = {axis: replace(axis, size=larger) for axis in group if axis not in grown}
        if trial and interface.failure(resize(example, sizes_of([*grown.values(), *trial.values()]))) is None:
            grown |= trial
            larger = next(unused)
    return [grown.get(axis, axis) for axis in axes if axis in grown or axis.asked]
