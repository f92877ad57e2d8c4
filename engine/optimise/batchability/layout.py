"""Operators that make, move or pick elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import sympy

from engine.optimise.batchability.facts import (
    ACROSS,
    AS_VALUE,
    BATCH,
    ONE,
    ROW,
    UNPROVEN,
    ZERO,
    Fact,
    NotIndependentError,
    Size,
    Span,
    never_negative,
    product,
    unknown_size,
)
from engine.optimise.batchability.intervals import span_of
from engine.optimise.batchability.step import Labels, Step

Rule = Callable[[Step], list[Fact]]
RULES: dict[str, Rule] = {}
_TO_THE_END = 2**31 - 1
_REGROUPS = "reshapes the batch axis so that rows of different requests may share an entry"


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def all_but(rank: int, *worked: int) -> Labels:
    along = {axis % max(rank, 1) for axis in worked}
    return [None if axis in along else axis for axis in range(rank)]


def from_right(rank: int) -> Labels:
    return range(-rank, 0)


def _movable(step: Step) -> Fact:
    """The first input, whose span the caller's output keeps."""
    x = step[0]
    if x.objection and (x.numbered or span_of(step) is None):
        raise NotIndependentError(x.objection)
    return x


def _reshaped(x: Fact, shape: Sequence[Size]) -> list[Fact]:
    """In memory, a batched tensor is some number of blocks that each hold the rows in turn. That number must stay."""
    carrying = [axis for axis, size in enumerate(shape) if size.has(BATCH)]
    if x.axis is None and not carrying:
        return [Fact(tuple(shape))]
    if x.axis is None or not carrying:
        raise NotIndependentError("reshapes to a size that fits only one batch size")
    axis = carrying[0]
    outer = sympy.cancel(product(x.shape[: x.axis]) * x.outer / product(shape[:axis])) if x.axis or axis else x.outer
    inner = shape[axis] / (BATCH * outer)
    if len(carrying) > 1 or inner.has(BATCH) or not (outer.is_integer and inner.is_integer):
        raise NotIndependentError(_REGROUPS)
    return [Fact(tuple(shape), axis, outer)]


@rule("Reshape")
def _reshape(step: Step) -> list[Fact]:
    x, shape = _movable(step), step.sizes(1) or []
    if not step.attribute("allowzero"):
        shape = [x.shape[axis] if size == 0 and axis < x.rank else size for axis, size in enumerate(shape)]
    for axis, size in enumerate(shape):
        if size != -1 and not size.is_nonnegative:  # it could turn out to be 0 or -1
            if size.has(BATCH) or (x.axis is not None and (x.axis or not shape[0].has(BATCH))):
                raise NotIndependentError(UNPROVEN)
            shape[axis] = unknown_size()
    if -1 in shape:
        others = product(size for size in shape if size != -1)
        left = product(x.shape) / others if others != 0 else ZERO
        shape[shape.index(-1)] = left if left.is_integer or left.has(BATCH) else unknown_size()
    return _reshaped(x, shape)


@rule("Flatten")
def _flatten(step: Step) -> list[Fact]:
    x, axis = _movable(step), step.attribute("axis", 1)
    return _reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@rule("Unsqueeze")
def _unsqueeze(step: Step) -> list[Fact]:
    x = _movable(step)
    rank = x.rank + len(step.sizes(1, "axes") or ())
    added, sizes = step.axes(1, rank) or (), iter(x.shape)
    return _reshaped(x, [ONE if axis in added else next(sizes) for axis in range(rank)])


@rule("Squeeze")
def _squeeze(step: Step) -> list[Fact]:
    x = _movable(step)
    dropped = step.axes(1, x.rank)
    if not dropped and all(size.is_Integer for size in x.shape):
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
    elif not dropped or x.axis in dropped:
        raise NotIndependentError("drops the batch axis when there is one row")
    labels = range(x.rank)
    return step.follow({0: labels}, [axis for axis in labels if axis not in dropped], allow=[0])


@rule("Transpose")
def _transpose(step: Step) -> list[Fact]:
    labels = range(_movable(step).rank)
    return step.follow({0: labels}, step.attribute("perm", labels[::-1]), allow=[0])


def _of_shape(shape: Sequence[Size]) -> Fact:
    """A tensor whose rows are all alike, so that any way of dividing its batch axis among them is right."""
    carrying = [axis for axis, size in enumerate(shape) if size.has(BATCH)]
    if len(carrying) > 1 or any((n := shape[axis] / BATCH).has(BATCH) or not n.is_integer for axis in carrying):
        raise NotIndependentError(AS_VALUE)
    return Fact(tuple(shape), carrying[0] if carrying else None)


@rule("ConstantOfShape")
def _filled(step: Step) -> list[Fact]:
    value = step.attribute("value")
    integral = value is not None and value.numpy().dtype.kind in "biu"
    span = Span.exactly(sympy.Integer(int(value.numpy().item()))) if integral else None
    return [replace(_of_shape(step.sizes(0) or []), span=span)]


@rule("Expand")
def _expand(step: Step) -> list[Fact]:
    x, target = _movable(step), _of_shape(step.sizes(1) or [])
    if x.axis is not None and target.axis is not None:
        target = replace(target, outer=x.outer)
    labels = {0: from_right(x.rank), 1: from_right(target.rank)}
    both = replace(step, inputs=[x, target])
    return both.follow(labels, from_right(max(x.rank, target.rank)), broadcast=True, allow=[0])


@rule("Tile")
def _tile(step: Step) -> list[Fact]:
    x, repeats = step[0], step.sizes(1) or []
    tiled = _of_shape([sympy.expand(size * count) for size, count in zip(x.shape, repeats, strict=True)])
    if x.objection or (x.axis is None and tiled.axis is not None and x.shape[tiled.axis] != 1):
        raise NotIndependentError(x.objection or AS_VALUE)
    return [tiled if x.axis is None else replace(tiled, outer=x.outer * repeats[x.axis])]


@rule("Range")
def _range(step: Step) -> list[Fact]:
    if not step[0].integral:
        return step.follow({}, [None])
    start, end, stride = (size for position in range(3) for size in step.sizes(position) or ())
    if (start, end, stride) == (0, BATCH, 1):
        return [Fact((BATCH,), 0, span=Span.exactly(ROW))]
    (numbers,) = step.follow({}, [None])
    if stride != 1:
        return [numbers]
    return [Fact((end - start,) if never_negative(end - start) else numbers.shape, span=Span(start, end - 1))]


@rule("Slice")
def _slice(step: Step) -> list[Fact]:
    x, starts, ends = step[0], step.sizes(1, "starts") or [], step.sizes(2, "ends") or []
    axes = step.axes(3, x.rank) or range(len(starts))
    cut = []
    for axis, start, end, stride in zip(axes, starts, ends, step.sizes(4) or [ONE] * len(starts), strict=True):
        if start == 0 and stride == 1 and (end == x.shape[axis] or (end.is_Integer and end >= _TO_THE_END)):
            continue
        if any(size.has(BATCH) for size in (start, end, stride)) and axis != x.axis:
            raise NotIndependentError(AS_VALUE)
        cut.append(axis)
    labels = all_but(x.rank, *cut)
    return step.follow({0: labels}, labels, allow=[1, 2])


@rule("Concat")
def _concat(step: Step) -> list[Fact]:
    first, axis = step[0], step.attribute("axis")
    labels = all_but(first.rank, axis)
    numbered = first.span == Span.exactly(ROW) and labels[-1] is None and first.shape[-1] == 1
    (joined,) = step.follow(dict.fromkeys(range(len(step.inputs)), labels), labels, allow=[0] if numbered else [])
    shape = list(joined.shape)
    shape[axis] = sum(fact.shape[axis] for fact in step.facts)
    return [replace(joined, shape=tuple(shape), numbered=numbered)]


@rule("Gather")
def _gather(step: Step) -> list[Fact]:
    x, index = step[0], step[1]
    axis = step.attribute("axis", 0) % x.rank
    labels, picks = all_but(x.rank, axis), from_right(index.rank)
    result = [*labels[:axis], *picks, *labels[axis + 1 :]]
    if x.axis == axis and _within_own_row(index.span, x.shape[axis] / BATCH) and x.outer == 1:
        return _as_one_row(step).follow({0: labels, 1: picks}, result, allow=[1])
    return step.follow({0: labels, 1: picks}, result)


def _within_own_row(index: Span | None, length: Size) -> bool:
    if index is None or index.shift != sympy.expand(ROW * length):
        return False
    return never_negative(index.low) and never_negative(length - 1 - index.high)


def _as_one_row(step: Step) -> Step:
    """Each row's index reads that row of the first input, which can then be taken for a table that all share."""
    if step[0].objection:
        raise NotIndependentError(step[0].objection)
    return replace(step, inputs=[Fact(tuple(size.subs(BATCH, 1) for size in step[0].shape)), step[1]])


@rule("GatherND")
def _gather_nd(step: Step) -> list[Fact]:
    x, index, shared = step[0], step[1], step.attribute("batch_dims", 0)
    if not index.shape[-1].is_Integer:
        raise NotIndependentError(UNPROVEN)
    depth = shared + int(index.shape[-1])
    labels = all_but(x.rank, *range(shared, depth))
    picks = [*range(shared), *from_right(index.rank - 1 - shared)]
    inputs, result = {0: labels, 1: [*picks, None]}, [*picks, *labels[depth:]]
    if (index.numbered or (depth == 1 and index.span == Span.exactly(ROW))) and not shared and x.shape[0] == BATCH:
        return _as_one_row(step).follow(inputs, result, allow=[1])
    return step.follow(inputs, result)


@rule("GatherElements", "ScatterElements")
def _by_element(step: Step) -> list[Fact]:
    x, index = step[0], step[1]
    labels = all_but(x.rank, step.attribute("axis", 0))
    if step.op == "GatherElements" and x.axis is None and index.axis is not None and labels[index.axis] is None:
        return step.follow({1: range(x.rank)}, range(x.rank))  # a look-up in a table that all share
    return step.follow(dict.fromkeys(range(3), labels), labels)


@rule("ScatterND")
def _scatter_nd(step: Step) -> list[Fact]:
    x, index = step[0], step[1]
    if not index.shape[-1].is_Integer:
        raise NotIndependentError(ACROSS)
    depth = int(index.shape[-1])
    labels = all_but(x.rank, *range(depth))
    return step.follow({0: labels, 2: [*[None] * (index.rank - 1), *labels[depth:]]}, labels)


@rule("Pad")
def _pad(step: Step) -> list[Fact]:
    x, pads = step[0], step.sizes(1, "pads") or []
    axes = step.axes(3, x.rank) or range(x.rank)
    labels = all_but(x.rank, *(axis for at, axis in enumerate(axes) if (pads[at], pads[at + len(axes)]) != (0, 0)))
    return step.follow({0: labels}, labels)


@rule("Split")
def _split(step: Step) -> list[Fact]:
    labels = all_but(step[0].rank, step.attribute("axis", 0))
    return step.follow({0: labels}, labels)
