"""Traces until the set of free axes is one that the model and the conversion both allow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy

from engine.errors import Code, GraphferryError
from engine.importer.interface.axes import FreeAxis, Place, resize, sizes_of, with_axes
from engine.importer.interface.interface import Interface
from engine.lower.lowering import Lowering, trace_with_state
from engine.lower.options import LoweringOptions

_USUAL_NAMES = {(4, 2): "height", (4, 3): "width"}


def lower_with_dynamic_axes(interface: Interface, axes: Sequence[FreeAxis], target: LoweringOptions) -> Lowering:
    """A trace in which every remaining axis can really vary, and that every example fits."""
    by_model: set[FreeAxis] = set()
    while True:
        trace = trace_with_state(interface, axes, target)
        fixed = [axis for axis in axes if trace.size_of(axis).is_Integer]
        by_model |= {axis for axis in fixed if trace.symbols[axis] in trace.matched}
        trace.fixed_by_model = by_model
        fixed_late = [axis for axis in axes if axis not in fixed and not _can_vary(trace, axis)] or _misfits(trace)
        for axis in (*fixed, *fixed_late):
            if axis.asked:
                raise not_dynamic(interface, axis, _why_fixed(trace, axis))
        if not fixed_late and (merged := _merge_twins(trace)):
            axes = merged
            continue
        grown = any(axis.size != example_size(interface, axis) for axis in fixed)
        if not fixed_late and not grown and not any(map(trace.reads, fixed)):
            return trace
        axes = [axis for axis in axes if axis not in (*fixed, *fixed_late)]


def _merge_twins(trace: Lowering) -> list[FreeAxis] | None:
    """The axes with those joined that an equation compares, where that settles the equation.

    `mask.view(batch, -1)` allows any mask with as many elements as the ids, but what it means is the same shape.
    """
    free = [axis for axis in free_axes(trace) if not axis.asked]
    for condition in (condition for condition in trace.conditions if isinstance(condition, sympy.Eq)):
        leaders: dict[tuple[int, int], FreeAxis] = {}
        twins = {
            axis: leaders.setdefault((axis.size, axis.places[0][1]), axis)
            for axis in free
            if trace.size_of(axis).free_symbols & condition.free_symbols
        }
        if (
            condition.xreplace({trace.size_of(axis): trace.size_of(leader) for axis, leader in twins.items()})
            is sympy.true
        ):
            return [
                replace(
                    axis,
                    places=tuple(place for other in free if twins.get(other) == axis for place in other.places)
                    or axis.places,
                )
                for axis in trace.axes
                if twins.get(axis, axis) == axis
            ]
    return None


def free_axes(trace: Lowering) -> list[FreeAxis]:
    return [axis for axis in trace.axes if not trace.size_of(axis).is_Integer]


def example_size(interface: Interface, axis: FreeAxis, example: int = 0) -> int:
    position, index = axis.places[0]
    return int(interface.examples[example][position].shape[index])


def _violated(trace: Lowering, sizes: Mapping[FreeAxis, int]) -> list[Any]:
    values = {trace.symbols[axis]: sympy.Integer(sizes.get(axis, axis.size)) for axis in trace.axes}
    ties = [sympy.Eq(trace.symbols[axis], trace.size_of(axis)) for axis in trace.axes]
    failed = []
    for condition in (*ties, *trace.conditions):
        try:
            if condition.xreplace(values) is sympy.false:
                failed.append(condition)
        except (ZeroDivisionError, AssertionError):
            failed.append(condition)
    return failed


def allows(trace: Lowering, sizes: Mapping[FreeAxis, int]) -> bool:
    """Whether the graph takes these sizes. Axes that are left out keep the size they were traced with."""
    return not _violated(trace, sizes)


def _groups(trace: Lowering, axis: FreeAxis) -> Iterator[list[FreeAxis]]:
    """`axis` with the others that may have to change along with it."""
    free = free_axes(trace)
    tied = [other for other in free if trace.size_of(other).free_symbols & trace.size_of(axis).free_symbols]
    yield tied
    yield [other for other in free if other.size == axis.size or other in tied]
    yield from ([*tied, other] for other in free if other not in tied)
    yield free


def variations(
    trace: Lowering, axis: FreeAxis, *, slight: bool, start: Mapping[FreeAxis, int] | None = None
) -> Iterator[dict[FreeAxis, int]]:
    """Sizes for `axis` that the graph takes, other than those of `start` or of the trace.

    Without `slight`, they differ by a factor.
    """
    start = start or {other: other.size for other in trace.axes}
    steps = [lambda n, by=by: n + by for by in (1, 2, 3, 4, 8, 16, 32, -1, -2)] if slight else []
    steps += [lambda n, by=by: int(n * by) for by in (2, 0.5, 3, 1.5, 4)]
    for step, group in itertools.product(steps, list(_groups(trace, axis))):
        sizes = {other: step(start[other]) for other in group}
        if sizes[axis] != start[axis] and min(sizes.values()) > 0 and allows(trace, {**start, **sizes}):
            yield sizes


def _can_vary(trace: Lowering, axis: FreeAxis) -> bool:
    """An image axis that a later `Linear` pins to 32, 33, 34 or 35 counts as fixed, unless it was asked for."""
    return next(variations(trace, axis, slight=axis.asked), None) is not None


def _misfits(trace: Lowering) -> list[FreeAxis]:
    """Axes that were traced larger than the first example, in a way that the example no longer fits."""
    sizes = {axis: example_size(trace.interface, axis) for axis in trace.axes}
    symbols = {symbol for condition in _violated(trace, sizes) for symbol in condition.free_symbols}
    return [axis for axis in trace.axes if sizes[axis] != axis.size and trace.symbols[axis] in symbols]


def _why_fixed(trace: Lowering, axis: FreeAxis) -> str:
    if axis in trace.fixed_by_model or not pytorch_varies(trace.interface, axis):
        return "the model itself takes no other size there (tracing may have recorded it as a constant)"
    reasons = [
        reason for term, reason in trace.conditions.items() if reason and trace.symbols[axis] in term.free_symbols
    ]
    origin = trace.fixed_at.get(trace.symbols[axis])
    return reasons[0] if reasons else f"the conversion of {origin or 'this model'} needs to know it"


def pytorch_varies(interface: Interface, axis: FreeAxis) -> bool:
    """Whether PyTorch takes twice this axis's size, alone or along with the axes of the same size."""
    size = example_size(interface, axis)
    alike = [
        (i, j)
        for i, tensor in with_axes(interface, optional=True).items()
        for j, n in enumerate(tensor.shape)
        if n == size
    ]
    trials = {axis.places, tuple(place for place in alike if place[1] == axis.places[0][1]), tuple(alike)}
    return any(
        interface.failure(resize(interface, dict.fromkeys(places, max(2 * size, 2)))) is None for places in trials
    )


def describe(interface: Interface, place: Place) -> str:
    return f"axis {place[1]} of input {interface.inputs[place[0]].name!r}"


def not_dynamic(interface: Interface, axis: FreeAxis, reason: str) -> GraphferryError:
    name = f" ({axis.name!r})" if axis.name else ""
    return GraphferryError(
        Code.SHAPE_NOT_DYNAMIC,
        f"The signature frees {describe(interface, axis.places[0])}{name}, but it must be "
        f"{example_size(interface, axis)}: {reason}. Give that axis as a number, or change the model.",
    )


def fixed_axis_warnings(trace: Lowering, wanted: Sequence[FreeAxis]) -> list[dict[str, str]]:
    """For axes that are fixed though PyTorch would let them vary, and for a first axis that is fixed at all."""
    interface = trace.interface
    free = sizes_of(free_axes(trace))
    first = (0, 0)
    lost = [axis for axis in wanted if axis.places[0] not in free and axis not in trace.fixed_by_model]
    reasons = {axis.places[0]: "the conversion needs to know it" for axis in lost if pytorch_varies(interface, axis)}
    if (
        0 in with_axes(interface, optional=False)
        and interface.inputs[0].axes is None
        and interface.examples[0][0].ndim > 1
        and first not in free
    ):
        reasons.setdefault(first, "the model takes no other size there")
    return [
        {
            "code": "axis_fixed",
            "detail": f"The size of {describe(interface, place)} is fixed at "
            f"{interface.examples[0][place[0]].shape[place[1]]}: {reason}.",
        }
        for place, reason in reasons.items()
    ]


def axis_names(trace: Lowering) -> dict[str, str]:
    """A name for each symbol that is left: the signature's, or a usual one, or one made of the input's name."""
    names: dict[str, str] = {}
    for axis in sorted(free_axes(trace), key=lambda axis: axis.name is None):
        size = trace.size_of(axis)
        position, index = axis.places[0]
        example = trace.interface.examples[0][position]
        is_ids = example.ndim == 2 and not example.is_floating_point()
        usual = "batch" if index == 0 else "sequence" if is_ids else _USUAL_NAMES.get((example.ndim, index))
        name = axis.name or (
            usual if usual not in (None, *names.values()) else f"{trace.interface.inputs[position].name}_{index}"
        )
        while axis.name is None and name in names.values():
            name = f"{name}_"
        names.setdefault(str(size if size in trace.symbols.values() else trace.symbols[axis]), str(name))
    return names
