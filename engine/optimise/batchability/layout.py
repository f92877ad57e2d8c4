"""Rules for the operators that create, move or select elements, and the registry of all rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sympy

from engine.optimise.batchability.context import AnalysisContext, Labels
from engine.optimise.batchability.facts import (
    ACROSS,
    AS_VALUE,
    BATCH,
    ONE,
    ROW,
    UNPROVEN,
    ZERO,
    Fact,
    Interval,
    NotIndependentError,
    Size,
    never_negative,
    product,
    unknown_size,
)
from engine.optimise.batchability.intervals import interval_of
from engine.passes.rewriter import Rewrites

RULES = Rewrites()
"""A rule returns a fact for each output of its node, or raises NotIndependentError."""
rule = RULES.of
_TO_THE_END = 2**31 - 1
_REGROUPS = "reshapes the batch axis so that rows of different requests may share an entry"


def all_but(rank: int, *worked: int) -> Labels:
    """Labels for an operator that works along the axes `worked`, and treats the others independently."""
    along = {axis % max(rank, 1) for axis in worked}
    return [None if axis in along else axis for axis in range(rank)]


def from_right(rank: int) -> Labels:
    """Labels that align the axes of tensors of different ranks, as broadcasting does."""
    return range(-rank, 0)


def works_along(ctx: AnalysisContext, *axes: int) -> list[Fact]:
    """The rule for an operator that mixes its first input's elements along `axes` only, and keeps the rank."""
    labels = all_but(ctx[0].rank, *axes)
    return ctx.propagate({0: labels}, labels)


def _movable(ctx: AnalysisContext) -> Fact:
    """The first input of an operator that only moves elements, and so keeps their interval."""
    x = ctx[0]
    if x.violation and (x.has_row_index or interval_of(ctx) is None):
        raise NotIndependentError(x.violation)
    return x


def _reshaped(x: Fact, shape: Sequence[Size]) -> list[Fact]:
    """In memory, a batched tensor is n blocks, each with every row in turn. A reshape must not change n."""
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
def _reshape(ctx: AnalysisContext) -> list[Fact]:
    x, shape = _movable(ctx), ctx.sizes(1) or []
    if not ctx.attribute("allowzero"):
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
def _flatten(ctx: AnalysisContext) -> list[Fact]:
    x, axis = _movable(ctx), ctx.attribute("axis", 1)
    return _reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@rule("Unsqueeze")
def _unsqueeze(ctx: AnalysisContext) -> list[Fact]:
    x = _movable(ctx)
    rank = x.rank + len(ctx.sizes(1, "axes") or ())
    added, sizes = ctx.axes(1, rank) or (), iter(x.shape)
    return _reshaped(x, [ONE if axis in added else next(sizes) for axis in range(rank)])


@rule("Squeeze")
def _squeeze(ctx: AnalysisContext) -> list[Fact]:
    x = _movable(ctx)
    dropped = ctx.axes(1, x.rank)
    if not dropped and all(size.is_Integer for size in x.shape):
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
    elif not dropped or x.axis in dropped:
        raise NotIndependentError("drops the batch axis when there is one row")
    labels = range(x.rank)
    return ctx.propagate({0: labels}, [axis for axis in labels if axis not in dropped], allow=[0])


@rule("Transpose")
def _transpose(ctx: AnalysisContext) -> list[Fact]:
    labels = range(_movable(ctx).rank)
    return ctx.propagate({0: labels}, ctx.attribute("perm", labels[::-1]), allow=[0])


def _of_shape(shape: Sequence[Size]) -> Fact:
    """A tensor whose rows are all equal, so that its batch axis can be split among the requests in any way."""
    carrying = [axis for axis, size in enumerate(shape) if size.has(BATCH)]
    if len(carrying) > 1 or any((n := shape[axis] / BATCH).has(BATCH) or not n.is_integer for axis in carrying):
        raise NotIndependentError(AS_VALUE)
    return Fact(tuple(shape), carrying[0] if carrying else None)


@rule("ConstantOfShape")
def _filled(ctx: AnalysisContext) -> list[Fact]:
    value = ctx.attribute("value")
    integral = value is not None and value.numpy().dtype.kind in "biu"
    interval = Interval.exactly(sympy.Integer(int(value.numpy().item()))) if integral else None
    return [replace(_of_shape(ctx.sizes(0) or []), interval=interval)]


@rule("Expand")
def _expand(ctx: AnalysisContext) -> list[Fact]:
    x, target = _movable(ctx), _of_shape(ctx.sizes(1) or [])
    if x.axis is not None and target.axis is not None:
        target = replace(target, outer=x.outer)
    labels = {0: from_right(x.rank), 1: from_right(target.rank)}
    both = replace(ctx, inputs=[x, target])
    return both.propagate(labels, from_right(max(x.rank, target.rank)), broadcast=True, allow=[0])


@rule("Tile")
def _tile(ctx: AnalysisContext) -> list[Fact]:
    x, repeats = ctx[0], ctx.sizes(1) or []
    tiled = _of_shape([sympy.expand(size * count) for size, count in zip(x.shape, repeats, strict=True)])
    if x.violation or (x.axis is None and tiled.axis is not None and x.shape[tiled.axis] != 1):
        raise NotIndependentError(x.violation or AS_VALUE)
    return [tiled if x.axis is None else replace(tiled, outer=x.outer * repeats[x.axis])]


@rule("Range")
def _range(ctx: AnalysisContext) -> list[Fact]:
    if not ctx[0].integral:
        return ctx.propagate({}, [None])
    start, end, stride = (size for position in range(3) for size in ctx.sizes(position) or ())
    if (start, end, stride) == (0, BATCH, 1):
        return [Fact((BATCH,), 0, interval=Interval.exactly(ROW))]
    (numbers,) = ctx.propagate({}, [None])
    if stride != 1:
        return [numbers]
    return [Fact((end - start,) if never_negative(end - start) else numbers.shape, interval=Interval(start, end - 1))]


@rule("Slice")
def _slice(ctx: AnalysisContext) -> list[Fact]:
    x, starts, ends = ctx[0], ctx.sizes(1, "starts") or [], ctx.sizes(2, "ends") or []
    axes = ctx.axes(3, x.rank) or range(len(starts))
    cut = []
    for axis, start, end, stride in zip(axes, starts, ends, ctx.sizes(4) or [ONE] * len(starts), strict=True):
        if start == 0 and stride == 1 and (end == x.shape[axis] or (end.is_Integer and end >= _TO_THE_END)):
            continue
        if any(size.has(BATCH) for size in (start, end, stride)) and axis != x.axis:
            raise NotIndependentError(AS_VALUE)
        cut.append(axis)
    labels = all_but(x.rank, *cut)
    return ctx.propagate({0: labels}, labels, allow=[1, 2])


@rule("Concat")
def _concat(ctx: AnalysisContext) -> list[Fact]:
    first, axis = ctx[0], ctx.attribute("axis")
    labels = all_but(first.rank, axis)
    has_row_index = first.interval == Interval.exactly(ROW) and labels[-1] is None and first.shape[-1] == 1
    (joined,) = ctx.propagate(dict.fromkeys(range(len(ctx.inputs)), labels), labels, allow=[0] if has_row_index else [])
    shape = list(joined.shape)
    shape[axis] = sum(fact.shape[axis] for fact in ctx.facts)
    return [replace(joined, shape=tuple(shape), has_row_index=has_row_index)]


@rule("Gather")
def _gather(ctx: AnalysisContext) -> list[Fact]:
    x, index = ctx[0], ctx[1]
    axis = ctx.attribute("axis", 0) % x.rank
    labels, picks = all_but(x.rank, axis), from_right(index.rank)
    result = [*labels[:axis], *picks, *labels[axis + 1 :]]
    if x.axis == axis and _within_own_row(index.interval, x.shape[axis] / BATCH) and x.outer == 1:
        return _as_one_row(ctx).propagate({0: labels, 1: picks}, result, allow=[1])
    return ctx.propagate({0: labels, 1: picks}, result)


def _within_own_row(index: Interval | None, length: Size) -> bool:
    if index is None or index.shift != sympy.expand(ROW * length):
        return False
    return never_negative(index.low) and never_negative(length - 1 - index.high)


def _as_one_row(ctx: AnalysisContext) -> AnalysisContext:
    """Treats the first input as one row that all requests share. That is valid if each index reads its own row."""
    if ctx[0].violation:
        raise NotIndependentError(ctx[0].violation)
    return replace(ctx, inputs=[Fact(tuple(size.subs(BATCH, 1) for size in ctx[0].shape)), ctx[1]])


@rule("GatherND")
def _gather_nd(ctx: AnalysisContext) -> list[Fact]:
    x, index, shared = ctx[0], ctx[1], ctx.attribute("batch_dims", 0)
    if not index.shape[-1].is_Integer:
        raise NotIndependentError(UNPROVEN)
    depth = shared + int(index.shape[-1])
    labels = all_but(x.rank, *range(shared, depth))
    picks = [*range(shared), *from_right(index.rank - 1 - shared)]
    inputs, result = {0: labels, 1: [*picks, None]}, [*picks, *labels[depth:]]
    reads_own_row = index.has_row_index or (depth == 1 and index.interval == Interval.exactly(ROW))
    if reads_own_row and not shared and x.shape[0] == BATCH:
        return _as_one_row(ctx).propagate(inputs, result, allow=[1])
    return ctx.propagate(inputs, result)


@rule("GatherElements", "ScatterElements")
def _by_element(ctx: AnalysisContext) -> list[Fact]:
    x, index = ctx[0], ctx[1]
    labels = all_but(x.rank, ctx.attribute("axis", 0))
    if ctx.op == "GatherElements" and x.axis is None and index.axis is not None and labels[index.axis] is None:
        return ctx.propagate({1: range(x.rank)}, range(x.rank))  # a look-up in a table that all share
    return ctx.propagate(dict.fromkeys(range(3), labels), labels)


@rule("ScatterND")
def _scatter_nd(ctx: AnalysisContext) -> list[Fact]:
    x, index = ctx[0], ctx[1]
    if not index.shape[-1].is_Integer:
        raise NotIndependentError(ACROSS)
    depth = int(index.shape[-1])
    labels = all_but(x.rank, *range(depth))
    return ctx.propagate({0: labels, 2: [*[None] * (index.rank - 1), *labels[depth:]]}, labels)


@rule("Pad")
def _pad(ctx: AnalysisContext) -> list[Fact]:
    x, pads = ctx[0], ctx.sizes(1, "pads") or []
    axes = ctx.axes(3, x.rank) or range(x.rank)
    padded = (axis for at, axis in enumerate(axes) if (pads[at], pads[at + len(axes)]) != (0, 0))
    return works_along(ctx, *padded)


@rule("Split")
def _split(ctx: AnalysisContext) -> list[Fact]:
    return works_along(ctx, ctx.attribute("axis", 0))
