"""Finds inputs that PyTorch takes and a converted graph refuses.

With `runtime=auto`, PyTorch then runs the model. A build keeps the finding as its description's `restriction`, so that
such a request is not answered with a stored graph either.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import sympy
from torch import Tensor

from engine.importer.interface.axes import DynamicAxis, resize, resize_axis, sizes_of
from engine.importer.interface.interface import Interface
from engine.importer.interface.pytree import TEXTS
from engine.importer.torchscript.program import TorchScript
from engine.lower.dynamic_axes import FixedAxis, allows, describe, remaining_axes
from engine.lower.lowering import Lowering
from engine.lower.options import Dynamism
from engine.torch_private import tree_leaves, tree_map

_MAX_RUNS = 6
_MAX_GROWTH, _ALWAYS_TRIED_SIZE = 4, 1024
_MAX_ELEMENTS = 1 << 22


def fixed_text(interface: Interface) -> str | None:
    """A graph cannot compute with text. In a .pt2 file, text is a constant under PyTorch too."""
    names = [entry.name for entry in interface.inputs if entry.kind in TEXTS]
    names += [argument.name for argument in interface.script.arguments if argument.type.is_text]
    if not names or not isinstance(interface.script, TorchScript):
        return None
    return f"Its ONNX graph would hold the text argument {names[0]!r} to one value."


def restriction(lowering: Lowering, fixed: list[FixedAxis]) -> str | None:
    """A sentence on what the graph restricts and PyTorch does not, or None."""
    if not isinstance(lowering.interface.script, TorchScript):  # a .pt2 file checks its own sizes
        return None
    lost = (axis.detail for axis in fixed if axis.varies_in_pytorch)
    found = itertools.chain(lost, _fixed_lists(lowering), _constrained_axes(lowering))
    return fixed_text(lowering.interface) or next(found, None)


def _fixed_lists(lowering: Lowering) -> Iterator[str]:
    interface, arguments = lowering.interface, lowering.arguments
    held = {entry.name for symbol, entry in arguments.symbols.items() if lowering.shape_env.replace(symbol).is_Number}
    example = interface.examples[0]

    def runs_with(position: int, items: object) -> bool:
        return interface.failure([*example[:position], items, *example[position + 1 :]]) is None

    def larger(tensor: Tensor) -> Tensor:
        return resize_axis(tensor, -1 % tensor.ndim, 2 * tensor.shape[-1]) if tensor.ndim else tensor

    for position, (entry, items) in enumerate(zip(interface.inputs, example, strict=True)):
        if entry.kind != "sequence" or not items or entry.name not in {*held, *arguments.fixed}:
            continue
        if runs_with(position, [*items, items[-1]]):
            yield f"Its ONNX graph would hold the list {entry.name!r} to {len(items)} items."
        elif lowering.options.dynamism == Dynamism.NONE and runs_with(position, tree_map(larger, items)):
            yield f"Its ONNX graph would hold the items of {entry.name!r} to the example's sizes."


def _constrained_axes(lowering: Lowering) -> Iterator[str]:
    interface = lowering.interface
    for axis, sizes in itertools.islice(_refused_sizes(lowering), _MAX_RUNS):
        if interface.failure(resize(interface, sizes_of(lowering.axes) | sizes)) is None:
            member = axis.members[0]
            yield f"Its ONNX graph would refuse the size {sizes[member]} for {describe(interface, member)}."


def _refused_sizes(lowering: Lowering) -> Iterator[tuple[DynamicAxis, dict[tuple[int, int], int]]]:
    """Sizes near the example's, or near a number in a constraint, that break a constraint. Equal axes stay equal."""
    axes = remaining_axes(lowering)
    elements = sum(leaf.numel() for leaf in tree_leaves(lowering.interface.examples[0]) if isinstance(leaf, Tensor))
    for axis in (axis for axis in axes if lowering.size_of(axis) == lowering.symbols[axis]):
        symbol, n = lowering.symbols[axis], axis.size
        tied = [other for other in axes if lowering.size_of(other) == symbol]
        terms = [term for term in lowering.conditions if symbol in term.free_symbols]
        bounds = sorted({abs(int(number)) for term in terms for number in term.atoms(sympy.Integer)})
        limit = max(_MAX_GROWTH * n, min(_ALWAYS_TRIED_SIZE, _MAX_ELEMENTS * n // max(elements, 1)))
        sizes = (n + 1, 2 * n, n // 2, *(bound + step for bound in bounds for step in (-1, 0, 1)))
        refused = (size for size in sizes if 1 < size <= limit and not allows(lowering, dict.fromkeys(tied, size)))
        for size in itertools.islice(refused, 2 if terms else 0):
            yield axis, {member: size for other in tied for member in other.members}
