"""Shapes, and operators that only rearrange elements. All but Concat and Pad are views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from engine.codegen.ir.expressions import BOOL, FLOAT, INT64, value_of
from engine.codegen.ir.indices import ZERO, times_batch
from engine.codegen.ir.kernels import assemble, require, stored
from engine.codegen.ir.operations import apply, cast, gather
from engine.codegen.ir.tensors import (
    MAX_LISTED,
    LazyTensor,
    Rows,
    broadcast,
    common_shape,
    constant,
    filled,
    listed,
    positions,
    reshape,
    sliced,
    split_sizes,
    squeeze,
    transpose,
    unsqueeze,
)
from engine.codegen.refusals import AcrossBatchError, NoCppFormError
from engine.codegen.rules.context import CodegenContext, rule
from engine.passes.checks import feeds_check


@rule("Shape")
def shape_of(ctx: CodegenContext) -> LazyTensor:
    sizes = ctx[0].sizes[ctx.attribute("start", 0) : ctx.attribute("end")]
    return listed(sizes, [len(sizes)])


@rule("Size")
def size_of(ctx: CodegenContext) -> LazyTensor:
    count = ZERO + ctx[0].size
    return listed([times_batch(count) if ctx[0].rows else count], [])


@rule("ConstantOfShape")
def constant_of_shape(ctx: CodegenContext) -> LazyTensor:
    value = ctx.attribute("value").numpy() if ctx.attribute("value") is not None else np.zeros(1, FLOAT)
    shape, rows = split_sizes(ctx.sizes("shape", 0))
    return filled(shape, value.flat[0], value.dtype, rows)


@rule("Range")
def arange(ctx: CodegenContext) -> LazyTensor:
    start, limit, delta = (value_of(x.elements()[0]) for x in ctx.tensors)
    if start == 0 and delta == 1 and limit is None:
        shape, rows = split_sizes(ctx.sizes("limit", 1))
    elif start is None or limit is None or not delta:
        raise NoCppFormError("has a length that is neither fixed nor the batch size")
    else:
        shape, rows = [max(0, math.ceil((limit - start) / delta))], None
    counts = cast(positions(filled(shape, 0, INT64, rows), 0), ctx[0].dtype)
    return apply("Add", apply("Mul", counts, delta), start)


@rule("Reshape")
def reshape_to(ctx: CodegenContext) -> LazyTensor:
    x, target = ctx.tensors
    if x.array is not None and x.shape == (1,) == target.shape and target.array is None:
        # A run-time assert in a graph from an earlier release: a Reshape that fails at any other size.
        fits = apply("Equal", apply("Abs", target), 1)
        require(apply("Or", fits, apply("Equal", target, 0)), "is a check that fails at these sizes")
        return x
    sizes = ctx.sizes("shape", 1)
    if not ctx.attribute("allowzero"):
        sizes = [x.sizes[axis] if size == ZERO and axis < x.rank else size for axis, size in enumerate(sizes)]
    shape, rows = split_sizes(sizes)
    batch_axis = rows.axis if rows else None
    if -1 in shape:
        free = shape.index(-1)
        shape[free] = x.size // (-math.prod(shape) or 1)
        batch_axis = free if x.rows and not rows else batch_axis
    return reshape(x, shape, batch_axis)


@rule("Flatten")
def flatten_at(ctx: CodegenContext) -> LazyTensor:
    return as_matrix(ctx[0], ctx.attribute("axis", 1))


def as_matrix(x: LazyTensor, axis: int) -> LazyTensor:
    head = x.shape[:axis]
    return reshape(x, [math.prod(head), math.prod(x.shape[axis:])], x.rows and int(x.rows.axis >= len(head)))


@rule("Squeeze")
def squeeze_axes(ctx: CodegenContext) -> LazyTensor:
    x = ctx[0]
    # With no axes given, ONNX would also drop a batch axis of size 1. Keeping it changes no element.
    ones = [axis for axis, size in enumerate(x.shape) if size == 1 and not x.is_batch(axis)]
    return squeeze(x, ctx.axes(1, x.rank) or ones)


@rule("Unsqueeze")
def unsqueeze_axes(ctx: CodegenContext) -> LazyTensor:
    return unsqueeze(ctx[0], ctx.axes(1, ctx[0].rank + len(ctx.numbers("axes", 1))))


@rule("Transpose")
def permute(ctx: CodegenContext) -> LazyTensor:
    return transpose(ctx[0], list(ctx.attribute("perm") or reversed(range(ctx[0].rank))))


@rule("Expand")
def expand(ctx: CodegenContext) -> LazyTensor:
    x, target = ctx.tensors
    if x.array is not None and x.shape == (1,) == target.shape and feeds_check(ctx.node):
        # The converter's run-time assert: ONNX has no assert, so a Reshape follows that fails at any other size.
        require(apply("Equal", target, 1), "is a check that fails at these sizes")
        return x
    shape, rows = split_sizes(ctx.sizes("shape", 1))
    if rows and x.rows:  # a shape says which axis holds the batch, but not what is flattened with it
        rows = Rows(rows.axis, x.rows.outer)
    full, rows = common_shape([x, filled(shape, 0, BOOL, rows)])
    return broadcast(x if (full, rows) == (x.shape, x.rows) else stored(x), full, rows)


@rule("Tile")
def tile(ctx: CodegenContext) -> LazyTensor:
    x, (repeats, rows) = stored(ctx[0]), split_sizes(ctx.sizes("repeats", 1))
    if (rows and x.rows) or (x.rows and repeats[x.rows.axis] != 1):
        raise AcrossBatchError
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return x.view(shape, lambda index: [at % size for at, size in zip(index, x.shape, strict=True)], rows or x.rows)


@rule("Slice")
def slice_of(ctx: CodegenContext) -> LazyTensor:
    x, starts, ends = ctx[0], ctx.sizes("starts", 1), ctx.sizes("ends", 2)
    axes, steps = ctx.axes(3, x.rank) or range(len(starts)), ctx.numbers("steps", 4) or [1] * len(starts)
    ranges = {}
    for axis, start, end, stride in zip(axes, starts, ends, steps, strict=True):
        if x.is_batch(axis) and (start, stride) == (ZERO, 1) and (end == x.sizes[axis] or end.low >= 2**31 - 1):
            continue
        if start.terms or end.terms:
            raise AcrossBatchError
        # With a negative step, ONNX clamps a start before the first element to 0. Python would select nothing.
        first = max(start.offset, -x.shape[axis]) if stride < 0 else start.offset
        span = range(x.shape[axis])[first : end.offset : stride]
        ranges[axis] = span if len(span) > 1 else range(span.start, span.start + len(span))
    return sliced(x, ranges)


@rule("Split")
def split(ctx: CodegenContext) -> list[LazyTensor]:
    x, axis, count = ctx[0], ctx.axis(0), len(ctx.node.outputs)
    x.require_not_batch(axis)
    lengths = ctx.numbers("split", 1) or [-(-x.shape[axis] // count)] * count
    edges = pairwise(accumulate(lengths, initial=0))
    return [sliced(x, {axis: range(x.shape[axis])[start:end]}) for start, end in edges]


@rule("Concat")
def concat(ctx: CodegenContext) -> LazyTensor:
    axis, tensors = ctx.axis(0), [x for x in ctx.tensors if x.size] or [ctx[0]]
    first = tensors[0]
    if len(tensors) == 1:
        return first
    if any(x.rows != first.rows or x.is_batch(axis) for x in tensors):
        raise AcrossBatchError
    edges = list(accumulate((x.shape[axis] for x in tensors), initial=0))
    shape = [*first.shape[:axis], edges[-1], *first.shape[axis + 1 :]]
    if any((*x.shape[:axis], edges[-1], *x.shape[axis + 1 :]) != tuple(shape) for x in tensors):
        raise NoCppFormError("joins tensors whose sizes do not fit")
    if axis == 0 and math.prod(shape) <= MAX_LISTED and all(x.known for x in tensors):
        return listed([element for x in tensors for element in x.elements()], shape, first.dtype)
    return assemble(shape, [(x, {axis: range(*ends)}) for x, ends in zip(tensors, pairwise(edges), strict=True)])


@rule("Pad")
def pad(ctx: CodegenContext) -> LazyTensor:
    x, pads, mode = ctx[0], ctx.numbers("pads", 1), ctx.attribute("mode", "constant")
    sides = zip(ctx.axes(3, x.rank) or range(x.rank), pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    margins = {axis: (before, after) for axis, before, after in sides if before or after}
    if mode == "constant":
        return padded(x, margins, ctx.optional(2) or filled((), ctx.attribute("value", 0), x.dtype))
    for axis, (before, after) in margins.items():
        kept = np.arange(max(0, -before), x.shape[axis] + min(0, after))
        x = gather(x, constant(np.pad(kept, (max(0, before), max(0, after)), mode)), axis)
    return x


def padded(
    x: LazyTensor, margins: dict[int, tuple[int, int]], value: LazyTensor, order: Sequence[int] | None = None
) -> LazyTensor:
    """A negative margin crops."""
    shape = [size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape)]
    x = sliced(x, {axis: range(max(0, -a), x.shape[axis] + min(0, b)) for axis, (a, b) in margins.items()})
    pieces = [(x, {axis: range(max(0, before), shape[axis]) for axis, (before, _) in margins.items()})]
    if tuple(shape) == x.shape:
        return x
    return assemble(shape, [(broadcast(reshape(value, ()), shape, None), {}), *pieces], order)


@rule("Trilu")
def triangle(ctx: CodegenContext) -> LazyTensor:
    x, (diagonal,) = ctx[0], ctx.numbers("k", 1) or [0]
    gap = apply("Sub", positions(x, x.rank - 1), positions(x, x.rank - 2))
    return apply("Where", apply("GreaterOrEqual" if ctx.attribute("upper", 1) else "LessOrEqual", gap, diagonal), x, 0)
