"""Gather and scatter. An index may be data: one that is out of range fails the call, and touches no memory."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np

from engine.codegen.ir.arithmetic import compute
from engine.codegen.ir.expressions import INT64, Load, as_index
from engine.codegen.ir.indices import Index, Linear
from engine.codegen.ir.kernels import Assignment, Layout, emit, loops_over, pending_after, require, stored
from engine.codegen.ir.operations import apply, cast, gather
from engine.codegen.ir.tensors import LazyTensor, constant, reshape, sliced, squeeze
from engine.codegen.refusals import AcrossBatchError, NoCppFormError
from engine.codegen.rules.context import CodegenContext, rule

_OUT_OF_RANGE = "has an index out of range"
_REDUCTIONS = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _checked(indices: LazyTensor, x: LazyTensor, axis: int) -> LazyTensor:
    """Adds a range check of `indices`, and returns them as non-negative int64 that are always safe to use."""
    x.require_not_batch(axis)
    size = x.shape[axis]
    if indices.array is not None or not size:
        if indices.array is None or not np.all((indices.array >= -size) & (indices.array < size)):
            raise NoCppFormError(_OUT_OF_RANGE)
        return constant(np.asarray(indices.array.astype(INT64) % max(size, 1)))
    given = cast(stored(indices), INT64)
    inside = apply("And", apply("GreaterOrEqual", given, -size), apply("Less", given, size))
    require(inside, _OUT_OF_RANGE)
    return stored(apply("Where", inside, apply("Where", apply("Less", given, 0), apply("Add", given, size), given), 0))


def _moved(index: Index, axis: int, indices: LazyTensor, size: int) -> tuple[Linear, ...]:
    return (*index[:axis], as_index(indices.at(index), size), *index[axis + 1 :])


def _check_aligned(x: LazyTensor, indices: LazyTensor, axis: int) -> None:
    """Checks that `indices` lines up with `x` on every axis but `axis`."""
    if any(indices.shape[other] > x.shape[other] for other in range(x.rank) if other != axis):
        raise NoCppFormError(_OUT_OF_RANGE)
    if x.rows and (x.rows != indices.rows or x.shape[x.rows.axis] != indices.shape[x.rows.axis]):
        raise AcrossBatchError
    if not x.rows and indices.rows and not indices.is_batch(axis):
        raise AcrossBatchError


@rule("Gather")
def take(ctx: CodegenContext) -> LazyTensor:
    x, axis = ctx[0], ctx.axis(0)
    return gather(x, _checked(ctx[1], x, axis), axis)


@rule("GatherElements")
def pick(ctx: CodegenContext) -> LazyTensor:
    x, axis = stored(ctx[0]), ctx.axis(0)
    indices = _checked(ctx[1], x, axis)
    _check_aligned(x, indices, axis)
    result = x.view(indices.shape, lambda index: _moved(index, axis, indices, x.shape[axis]), indices.rows)
    result.pending = pending_after()
    return result


@rule("GatherND")
def take_points(ctx: CodegenContext) -> LazyTensor:
    x, points = ctx[0], stored(ctx[1])
    if ctx.attribute("batch_dims"):
        raise NoCppFormError("has batch_dims")
    last, count = points.rank - 1, points.shape[-1]
    columns = (squeeze(sliced(points, {last: range(axis, axis + 1)}), [last]) for axis in range(count))
    terms = [apply("Mul", _checked(at, x, a), math.prod(x.shape[a + 1 : count])) for a, at in enumerate(columns)]
    flat = reshape(x, [math.prod(x.shape[:count]), *x.shape[count:]], x.rows and x.rows.axis - count + 1)
    return gather(flat, stored(reduce(partial(apply, "Add"), terms)), 0)


@rule("ScatterElements")
def scatter(ctx: CodegenContext) -> LazyTensor:
    x, updates, axis, reduction = ctx[0], ctx[2], ctx.axis(0), ctx.attribute("reduction", "none")
    if reduction not in _REDUCTIONS:
        raise NoCppFormError("has a reduction other than add, mul, max and min")
    indices = _checked(ctx[1], x, axis)
    _check_aligned(x, indices, axis)
    if not x.rows == indices.rows == updates.rows:
        raise AcrossBatchError
    layout, (loops, index) = Layout(x, x.shape, range(x.rank)), loops_over(indices.shape)
    statements = [layout.copy(x)]
    if indices.size:
        target, value = layout.tensor(x.rows).at(_moved(index, axis, indices, x.shape[axis])), updates.at(index)
        assert isinstance(target, Load)
        if op := _REDUCTIONS[reduction]:
            value = compute(op, x.dtype, target, value)
        statements.append(Assignment(loops, target, value))
    emit(statements, [x, updates], per_row=x.rows is not None)
    return layout.tensor(x.rows)
