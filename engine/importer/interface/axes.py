"""Chooses which input axes to trace as dynamic, and at which sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.importer.interface.interface import InputValues, Interface
from engine.torch_private import tree_map

InputAxis = tuple[int, int]
"""An input's position, and the index of one of its axes."""


@dataclass(frozen=True)
class DynamicAxis:
    """One size that may vary, and the input axes that share it."""

    members: tuple[InputAxis, ...]
    size: int
    """The size to trace with."""
    requested: bool
    """Whether the signature declares it dynamic."""
    name: str | None = None


def sizes_of(axes: Iterable[DynamicAxis]) -> dict[InputAxis, int]:
    return {member: axis.size for axis in axes for member in axis.members}


def resize_axis(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Truncates or repeats `tensor` along `axis`, so that ids and masks stay valid."""
    if tensor.shape[axis] == 0:
        return tensor.new_zeros([size if i == axis else n for i, n in enumerate(tensor.shape)])
    return tensor if tensor.shape[axis] == size else tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def resize(interface: Interface, sizes: Mapping[InputAxis, int]) -> InputValues:
    """The first example at other sizes. Matching axes of optional tensors and of tensors in lists are resized too."""
    example = interface.examples[0]
    resized = list(example)
    for (position, axis), size in sizes.items():
        resized[position] = resize_axis(resized[position], axis, size)
    changes = [(axis, example[position].shape[axis], size) for (position, axis), size in sizes.items()]

    def follow(tensor: Tensor) -> Tensor:
        for own, old in enumerate(tensor.shape):
            alike = [(axis != own, new) for axis, was, new in changes if was == old and (old > 1 or axis == own)]
            tensor = resize_axis(tensor, own, min(alike)[1]) if alike else tensor
        return tensor

    following = set(optional_and_list_inputs(interface)) - {position for position, _ in sizes}
    return [tree_map(follow, datum) if position in following else datum for position, datum in enumerate(resized)]


def optional_and_list_inputs(interface: Interface) -> list[int]:
    """The positions of the first example's optional tensors and lists of tensors."""
    pairs = enumerate(zip(interface.inputs, interface.examples[0], strict=True))
    given = ((i, entry) for i, (entry, datum) in pairs if datum is not None)
    return [i for i, entry in given if entry.kind == "sequence" or (entry.kind == "tensor" and entry.optional)]


def tensor_inputs(interface: Interface, *, optional: bool) -> dict[int, Tensor]:
    """The first example's tensors whose axes are traced as symbols, by position."""
    pairs = enumerate(zip(interface.inputs, interface.examples[0], strict=True))
    return {
        i: t for i, (entry, t) in pairs if entry.kind == "tensor" and t is not None and (optional or not entry.optional)
    }


def candidate_axes(interface: Interface, *, optional: bool) -> list[DynamicAxis]:
    """Every axis that the signature does not fix. Tracing then finds those that the model fixes."""
    axes: dict[object, DynamicAxis] = {}
    for position, tensor in tensor_inputs(interface, optional=optional).items():
        entry = interface.inputs[position]
        for axis, size in enumerate(tensor.shape):
            declared = None if entry.axes is None else entry.axes[axis]
            if not isinstance(declared, int):
                key = declared or (position, axis)
                members = (*axes[key].members, (position, axis)) if key in axes else ((position, axis),)
                axes[key] = DynamicAxis(members, size, requested=entry.axes is not None, name=declared)
    return _grow_small(interface, list(axes.values()))


def _grow_small(interface: Interface, axes: list[DynamicAxis]) -> list[DynamicAxis]:
    """Enlarges axes of size 0 or 1, which might be broadcast or squeezed, wherever PyTorch accepts a larger size."""
    taken = {size for tensor in tensor_inputs(interface, optional=True).values() for size in tensor.shape}
    unused = (size for size in itertools.count(2) if size not in taken)
    small = [axis for axis in axes if axis.size < 2]
    grown = {axis: axis for axis in axes if axis.size >= 2}

    def index(axis: DynamicAxis) -> int:
        return axis.members[0][1]

    together = [list(group) for _, group in itertools.groupby(sorted(small, key=index), index)]
    larger = next(unused)
    for group in [*together, *([axis] for axis in small), small]:
        trial = {axis: replace(axis, size=larger) for axis in group if axis not in grown}
        if trial and interface.failure(resize(interface, sizes_of([*grown.values(), *trial.values()]))) is None:
            grown |= trial
            larger = next(unused)
    return [grown.get(axis, axis) for axis in axes if axis in grown or axis.requested]
