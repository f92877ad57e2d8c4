"""Element-wise operators, reductions and matrix products on lazy tensors. The rules are built from these."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engine.codegen.ir import arithmetic
from engine.codegen.ir.expressions import (
    BOOL,
    DOUBLE,
    FLOAT,
    Buffer,
    Dtype,
    Expression,
    Load,
    Role,
    as_index,
    literal,
    type_name,
    variables,
)
from engine.codegen.ir.indices import ZERO, Index, Linear, counter, flatten
from engine.codegen.ir.kernels import (
    SLACK,
    Fold,
    Layout,
    Product,
    emit,
    loops_over,
    memory_order,
    pending_after,
    store,
    stored,
)
from engine.codegen.ir.tensors import (
    MAX_LISTED,
    LazyTensor,
    Rows,
    broadcast,
    common_shape,
    filled,
    in_buffer,
    listed,
    within,
)
from engine.codegen.refusals import AcrossBatchError, NoCppFormError


def pointwise(function: Callable[..., Expression], dtype: Dtype, *tensors: LazyTensor) -> LazyTensor:
    shape, rows = common_shape(tensors)
    # A broadcast operand is stored first, or it would be recomputed for each copy.
    repeated = [x.size < math.prod(shape) or bool(rows and not x.rows) for x in tensors]
    sources = [broadcast(stored(x) if again else x, shape, rows) for x, again in zip(tensors, repeated, strict=True)]

    def at(index: Index) -> Expression:
        return function(*(x.at(index) for x in sources))

    return LazyTensor(dtype, shape, at, rows, pending=pending_after(*sources), depth=1 + max(x.depth for x in sources))


def apply(op: str, *operands: LazyTensor | float) -> LazyTensor:
    """A plain number takes the dtype of the last tensor."""
    dtype = [x for x in operands if isinstance(x, LazyTensor)][-1].dtype
    arithmetic.template(op, dtype)  # raises for an unsupported dtype now, while the error can name the node
    tensors = [x if isinstance(x, LazyTensor) else filled((), x, dtype) for x in operands]
    function = functools.partial(arithmetic.compute, op, dtype)
    return pointwise(function, arithmetic.result_type(op, dtype), *tensors)


def cast(x: LazyTensor, dtype: Dtype) -> LazyTensor:
    type_name(x.dtype)
    type_name(dtype)
    return x if x.dtype == dtype else pointwise(lambda value: arithmetic.cast(value, x.dtype, dtype), dtype, x)


def gather(x: LazyTensor, indices: LazyTensor, axis: int) -> LazyTensor:
    """The caller guarantees that `indices` are in range and not negative."""
    x.require_not_batch(axis)
    if x.rows and indices.rows:
        raise AcrossBatchError
    x, end = stored(x), axis + indices.rank
    rows = indices.rows and Rows(axis + indices.rows.axis, indices.rows.outer)
    if x.rows:
        rows = x.rows if x.rows.axis < axis else Rows(x.rows.axis + indices.rank - 1, x.rows.outer)

    def source(index: Index) -> Index:
        return (*index[:axis], as_index(indices.at(index[axis:end]), x.shape[axis]), *index[end:])

    result = x.view((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), source, rows)
    result.pending = pending_after() if indices.rank else ()
    return result


def neutral(op: str, dtype: Dtype) -> Any:
    if op in ("Add", "Mul"):
        return int(op == "Mul")
    if dtype == BOOL:
        return op == "Min"
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if op in ("Max", "Larger") else high


def reduce(op: str, x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    """Reduces with Add, Mul, Max or Min, or with Larger or Smaller, which ignore NaN. The axes stay, with size 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    start = literal(neutral(op, x.dtype), x.dtype)
    if x.known and math.prod(shape) == 1 and x.size <= MAX_LISTED:
        combine = functools.partial(arithmetic.compute, op, x.dtype)
        return listed([functools.reduce(combine, x.elements() or [start])], shape, x.dtype)
    if tuple(shape) != x.shape:
        order, (loops, index) = memory_order(x), loops_over(x.shape)
        fold = Fold([loops[axis] for axis in order if axis in axes], arithmetic.template(op, x.dtype), start)
        layout = Layout(x, shape, order)
        assignment = layout.assign(*loops_over(shape), *((x.at(index), fold) if x.size else (start,)))
        emit([assignment], [x], per_row=x.rows is not None)
        x = layout.tensor(x.rows)
    return over_rows(op, x) if any(map(x.is_batch, axes)) else x


def over_rows(op: str, x: LazyTensor) -> LazyTensor:
    """Reduces the rows' results to one tensor for the whole batch."""
    # A float32 total stops growing after some million rows, and loses digits long before.
    wide = cast(x, DOUBLE) if x.dtype == FLOAT and op == "Add" else x
    layout = Layout(wide, x.shape, range(x.rank))
    emit([layout.copy(filled(x.shape, neutral(op, wide.dtype), wide.dtype))], [], per_row=False)
    emit([layout.copy(apply(op, layout.tensor(x.rows), wide))], [wide], per_row=True, accumulates=True)
    return cast(layout.tensor(None), x.dtype)


def multiply(a: LazyTensor, b: LazyTensor) -> LazyTensor:
    """Multiplies [..., M, K] by [..., K, N], for one row of the batch. The caller sets the result's batch axis."""
    if a.dtype != FLOAT:
        raise NoCppFormError(f"computes in {a.dtype.name}")
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k != b.shape[-2]:
        raise NoCppFormError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    stack = common_shape([filled(x.shape[:-2], 0, FLOAT) for x in (a, b)])[0]
    if not a.size or not b.size:
        return filled((*stack, m, n), 0, FLOAT)
    loops, index = loops_over(stack)
    left = _split_address(stored(a), index) or _split_address(store(a, range(a.rank)), index)
    assert left is not None
    right = Load(_with_slack(b), flatten(within(b.shape[:-2], index), b.shape[:-2]) * (k * n))
    result = Buffer(Role.SCRATCH, FLOAT, math.prod(stack) * m * n + SLACK)
    target = Load(result, flatten(index, stack) * (m * n))
    emit([Product(loops, target, (m, k, n), *left, right)], [], per_row=bool(a.rows or b.rows))
    return in_buffer(result, (*stack, m, n))


def _with_slack(b: LazyTensor) -> Buffer:
    if b.array is None:
        layout = Layout(b, b.shape, range(b.rank), SLACK)
        emit([layout.copy(b)], [b], per_row=b.rows is not None)
        return layout.buffer
    return Buffer(Role.WEIGHT, FLOAT, b.size + SLACK, b.array)


def _split_address(a: LazyTensor, index: Index) -> tuple[Load, Linear, Linear] | None:
    """Splits a matrix element's address into a base, a row term and a column term. None if it is not such a sum."""
    m, k = counter("m", a.shape[-2]), counter("k", a.shape[-1])
    element = a.at((*within(a.shape[:-2], index), Linear.of(m), Linear.of(k)))
    if not isinstance(element, Load):
        return None
    start, row, column = ZERO + element.index.offset, ZERO, ZERO
    for atom, factor in element.index.terms:
        term = Linear.of(atom) * factor
        if {m, k} <= (used := variables(term)):
            return None
        if m in used:
            row += term
        elif k in used:
            column += term
        else:
            start += term
    return Load(element.buffer, start), row, column
