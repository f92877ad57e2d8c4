"""Lowers repeatedly until it finds the dynamic axes that both the model and the conversion allow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy

from engine.errors import Code, GraphferryError
from engine.importer.interface.axes import DynamicAxis, InputAxis, resize, sizes_of, tensor_inputs
from engine.importer.interface.interface import Interface
from engine.lower.lowering import Lowering, lower_with_state
from engine.lower.options import LoweringOptions

_CONVENTIONAL_NAMES = {(4, 2): "height", (4, 3): "width"}


class FixedAxis(NamedTuple):
    detail: str
    """The text of its `axis_fixed` warning."""
    varies_in_pytorch: bool


def lower_with_dynamic_axes(interface: Interface, axes: Sequence[DynamicAxis], options: LoweringOptions) -> Lowering:
    """A lowering in which every remaining axis can really vary, and that accepts every example."""
    by_model: set[DynamicAxis] = set()
    while True:
        lowering = lower_with_state(interface, axes, options)
        fixed = [axis for axis in axes if lowering.size_of(axis).is_Integer]
        by_model |= {axis for axis in fixed if lowering.symbols[axis] in lowering.matched}
        lowering.fixed_by_model = by_model
        fixed_late = [axis for axis in axes if axis not in fixed and not _can_vary(lowering, axis)]
        fixed_late = fixed_late or _enlarged_too_far(lowering)
        for axis in (*fixed, *fixed_late):
            if axis.requested:
                raise not_dynamic(interface, axis, _why_fixed(lowering, axis))
        if not fixed_late and (merged := _merge_equal_axes(lowering) or _merge_enumerated_axes(lowering)):
            axes = merged
            continue
        grown = any(axis.size != example_size(interface, axis) for axis in fixed)
        if not fixed_late and not grown and not any(map(lowering.reads, fixed)):
            return lowering
        axes = [axis for axis in axes if axis not in (*fixed, *fixed_late)]


def _merge_equal_axes(lowering: Lowering) -> list[DynamicAxis] | None:
    """Merges the axes that an equation compares, if that makes the equation true. None if there are none.

    `mask.view(batch, -1)` allows any mask with as many elements as the ids, but the intent is the same shape.
    """
    dynamic = [axis for axis in remaining_axes(lowering) if not axis.requested]
    for condition in (condition for condition in lowering.conditions if isinstance(condition, sympy.Eq)):
        leaders: dict[tuple[int, int], DynamicAxis] = {}
        leader_of = {
            axis: leaders.setdefault((axis.size, axis.members[0][1]), axis)
            for axis in dynamic
            if lowering.size_of(axis).free_symbols & condition.free_symbols
        }
        if condition.xreplace({lowering.size_of(a): lowering.size_of(b) for a, b in leader_of.items()}) is sympy.true:
            return _merged(lowering, leader_of)
    return None


def _merge_enumerated_axes(lowering: Lowering) -> list[DynamicAxis] | None:
    """Merges the first axes of two inputs of otherwise equal shape, if one is indexed by the other's row numbers.

    `mask[arange(len(ids)), ...]` allows a mask with spare rows, but the intent is the same shape. An input whose other
    axes are all fixed is left alone, since it may be a table that is meant to be longer.
    """
    dynamic, examples = remaining_axes(lowering), lowering.interface.examples
    sizes = {member: lowering.size_of(axis) for axis in dynamic for member in axis.members}
    pairs = {tuple(map(lowering.shape_env.replace, pair)) for pair in lowering.tracer.checks.enumerated}

    def shape(axis: DynamicAxis) -> list[Any]:
        position = axis.members[0][0]
        return [sizes.get((position, index), n) for index, n in enumerate(examples[0][position].shape)]

    def rows(axis: DynamicAxis) -> list[int | None]:
        given = (example[axis.members[0][0]] for example in examples)
        return [axis.size, *(None if tensor is None else len(tensor) for tensor in given)]

    declared = {lowering.size_of(axis) for axis in dynamic if axis.requested}
    firsts = [axis for axis in dynamic if axis.members[0][1] == 0 and lowering.size_of(axis) not in declared]
    for a, b in itertools.combinations(firsts, 2):
        (count, *rest), (size, *others) = shape(a), shape(b)
        is_dynamic = any(not isinstance(n, int) for n in rest)
        is_enumerated = count != size and not pairs.isdisjoint([(count, size), (size, count)])
        if is_enumerated and is_dynamic and rest == others and rows(a) == rows(b):
            return _merged(lowering, {a: a, b: a})
    return None


def _merged(lowering: Lowering, leader_of: Mapping[DynamicAxis, DynamicAxis]) -> list[DynamicAxis]:
    kept = [axis for axis in lowering.axes if leader_of.get(axis, axis) == axis]
    members = {a: tuple(member for b in leader_of if leader_of[b] == a for member in b.members) for a in kept}
    return [replace(axis, members=members[axis] or axis.members) for axis in kept]


def remaining_axes(lowering: Lowering) -> list[DynamicAxis]:
    return [axis for axis in lowering.axes if not lowering.size_of(axis).is_Integer]


def example_size(interface: Interface, axis: DynamicAxis, example: int = 0) -> int:
    position, index = axis.members[0]
    return int(interface.examples[example][position].shape[index])


def _violated(lowering: Lowering, sizes: Mapping[DynamicAxis, int]) -> list[Any]:
    values = {lowering.symbols[axis]: sympy.Integer(sizes.get(axis, axis.size)) for axis in lowering.axes}
    ties = [sympy.Eq(lowering.symbols[axis], lowering.size_of(axis)) for axis in lowering.axes]
    failed = []
    for condition in (*ties, *lowering.conditions):
        try:
            if condition.xreplace(values) is sympy.false:
                failed.append(condition)
        except (ZeroDivisionError, AssertionError):
            failed.append(condition)
    return failed


def allows(lowering: Lowering, sizes: Mapping[DynamicAxis, int]) -> bool:
    """Whether the graph accepts these sizes. Omitted axes keep the size that they were traced with."""
    return not _violated(lowering, sizes)


def _groups(lowering: Lowering, axis: DynamicAxis) -> Iterator[list[DynamicAxis]]:
    """Yields groups of axes that may have to change together with `axis`, the likeliest first."""
    dynamic = remaining_axes(lowering)
    tied = [other for other in dynamic if lowering.size_of(other).free_symbols & lowering.size_of(axis).free_symbols]
    yield tied
    yield [other for other in dynamic if other.size == axis.size or other in tied]
    yield from ([*tied, other] for other in dynamic if other not in tied)
    yield dynamic


def variations(
    lowering: Lowering, axis: DynamicAxis, *, slight: bool, start: Mapping[DynamicAxis, int] | None = None
) -> Iterator[dict[DynamicAxis, int]]:
    """Yields sizes that the graph accepts, in which `axis` differs from `start` (by default, the traced sizes).

    They differ by a factor, or with `slight` also by a small offset.
    """
    start = start or {other: other.size for other in lowering.axes}
    steps = [lambda n, by=by: n + by for by in (1, 2, 3, 4, 8, 16, 32, -1, -2)] if slight else []
    steps += [lambda n, by=by: int(n * by) for by in (2, 0.5, 3, 1.5, 4)]
    for step, group in itertools.product(steps, list(_groups(lowering, axis))):
        sizes = {other: step(start[other]) for other in group}
        if sizes[axis] != start[axis] and min(sizes.values()) > 0 and allows(lowering, {**start, **sizes}):
            yield sizes


def _can_vary(lowering: Lowering, axis: DynamicAxis) -> bool:
    """An image axis that a later `Linear` limits to 32 to 35 counts as fixed, unless the signature made it dynamic."""
    return next(variations(lowering, axis, slight=axis.requested), None) is not None


def _enlarged_too_far(lowering: Lowering) -> list[DynamicAxis]:
    """The axes that were traced at a larger size than the first example's, and now reject that example."""
    sizes = {axis: example_size(lowering.interface, axis) for axis in lowering.axes}
    symbols = {symbol for condition in _violated(lowering, sizes) for symbol in condition.free_symbols}
    return [axis for axis in lowering.axes if sizes[axis] != axis.size and lowering.symbols[axis] in symbols]


def _why_fixed(lowering: Lowering, axis: DynamicAxis) -> str:
    if axis in lowering.fixed_by_model or not pytorch_varies(lowering.interface, axis):
        return "the model itself takes no other size there (tracing may have recorded it as a constant)"
    symbol = lowering.symbols[axis]
    reasons = [reason for term, reason in lowering.conditions.items() if reason and symbol in term.free_symbols]
    return (
        reasons[0] if reasons else f"the conversion of {lowering.fixed_at.get(symbol) or 'this model'} needs to know it"
    )


def pytorch_varies(interface: Interface, axis: DynamicAxis) -> bool:
    """Whether PyTorch accepts this axis at twice its size, alone or together with the axes of equal size."""
    size = example_size(interface, axis)
    tensors = tensor_inputs(interface, optional=True)
    alike = [(i, j) for i, tensor in tensors.items() for j, n in enumerate(tensor.shape) if n == size]
    trials = {axis.members, tuple(member for member in alike if member[1] == axis.members[0][1]), tuple(alike)}
    return any(
        interface.failure(resize(interface, dict.fromkeys(members, max(2 * size, 2)))) is None for members in trials
    )


def describe(interface: Interface, member: InputAxis) -> str:
    return f"axis {member[1]} of input {interface.inputs[member[0]].name!r}"


def not_dynamic(interface: Interface, axis: DynamicAxis, reason: str) -> GraphferryError:
    name = f" ({axis.name!r})" if axis.name else ""
    return GraphferryError(
        Code.SHAPE_NOT_DYNAMIC,
        f"The signature frees {describe(interface, axis.members[0])}{name}, but it must be "
        f"{example_size(interface, axis)}: {reason}. Give that axis as a number, or change the model.",
    )


def fixed_axes(lowering: Lowering, wanted: Sequence[DynamicAxis]) -> list[FixedAxis]:
    """The axes to warn of: those that are fixed although PyTorch lets them vary, and the first axis if it is fixed."""
    interface = lowering.interface
    dynamic = sizes_of(remaining_axes(lowering))
    first = (0, 0)
    lost = [axis for axis in wanted if axis.members[0] not in dynamic and axis not in lowering.fixed_by_model]
    varying = {axis.members[0]: True for axis in lost if pytorch_varies(interface, axis)}
    is_undeclared = 0 in tensor_inputs(interface, optional=False) and interface.inputs[0].axes is None
    if is_undeclared and interface.examples[0][0].ndim > 1 and first not in dynamic:
        varying.setdefault(first, False)

    def detail(member: InputAxis) -> str:
        size = interface.examples[0][member[0]].shape[member[1]]
        reason = "the conversion needs to know it" if varying[member] else "the model takes no other size there"
        return f"The size of {describe(interface, member)} is fixed at {size}: {reason}."

    return [FixedAxis(detail(member), varies) for member, varies in varying.items()]


def axis_names(lowering: Lowering) -> dict[str, str]:
    """Names each remaining symbol: from the signature, by convention (such as `batch`), or after its input."""
    names: dict[str, str] = {}
    arguments = [entry.name for entry in lowering.arguments.symbols.values()]  # an output's size may be named after one
    for axis in sorted(remaining_axes(lowering), key=lambda axis: axis.name is None):
        size = lowering.size_of(axis)
        position, index = axis.members[0]
        example = lowering.interface.examples[0][position]
        is_ids = example.ndim == 2 and not example.is_floating_point()
        usual = "batch" if index == 0 else "sequence" if is_ids else _CONVENTIONAL_NAMES.get((example.ndim, index))
        taken = (None, *names.values(), *arguments)
        name = axis.name or (usual if usual not in taken else f"{lowering.interface.inputs[position].name}_{index}")
        while axis.name is None and name in taken:
            name = f"{name}_"
        names.setdefault(str(size if size in lowering.symbols.values() else lowering.symbols[axis]), str(name))
    return names
