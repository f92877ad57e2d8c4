"""Reductions, arg-reductions and softmax. Along the batch axis, each takes a pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.codegen.ir.indices import ZERO, times_batch
from engine.codegen.ir.kernels import stored
from engine.codegen.ir.operations import apply, cast, reduce
from engine.codegen.ir.tensors import LazyTensor, listed, positions, squeeze
from engine.codegen.rules.context import CodegenContext, rule

_PLAIN = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_NO_INDEX = 2**62
"""A sentinel that is larger than any index."""


def mean(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    count = ZERO + math.prod(x.shape[axis] for axis in axes)
    divisor = listed([times_batch(count) if any(map(x.is_batch, axes)) else count], [])
    return apply("Div", reduce("Add", x, axes), cast(divisor, x.dtype))


def _log_sum_exp(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    x = stored(x)
    top = reduce("Max", x, axes)
    shift = apply("Where", apply("Less", apply("Abs", top), math.inf), top, 0)
    return apply("Add", apply("Log", reduce("Add", apply("Exp", apply("Sub", x, shift)), axes)), shift)


@rule(*_PLAIN, "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduction(ctx: CodegenContext) -> LazyTensor:
    x = ctx[0]
    axes = sorted(set(ctx.axes(1, x.rank))) or ([] if ctx.attribute("noop_with_empty_axes") else range(x.rank))
    match ctx.op:
        case "ReduceMean":
            result = mean(x, axes)
        case "ReduceL1":
            result = reduce("Add", apply("Abs", x), axes)
        case "ReduceSumSquare":
            result = reduce("Add", apply("Mul", x, x), axes)
        case "ReduceL2":
            result = apply("Sqrt", reduce("Add", apply("Mul", x, x), axes))
        case "ReduceLogSum":
            result = apply("Log", reduce("Add", x, axes))
        case "ReduceLogSumExp":
            result = _log_sum_exp(x, axes)
        case _:
            result = reduce(_PLAIN[ctx.op], x, axes)
    return result if ctx.attribute("keepdims", 1) else squeeze(result, axes)


@rule("ArgMax", "ArgMin")
def position_of_extreme(ctx: CodegenContext) -> LazyTensor:
    x, axis = stored(ctx[0]), ctx.axis(0)
    places, is_float = positions(x, axis), x.dtype.kind == "f"
    op = {"ArgMax": ("Max", "Larger"), "ArgMin": ("Min", "Smaller")}[ctx.op][is_float]
    last = ctx.attribute("select_last_index")
    candidates = apply("Where", apply("Equal", x, reduce(op, x, [axis])), places, 0 if last else _NO_INDEX)
    if is_float:  # ONNX Runtime ignores a NaN, unless it is the first element, which then wins
        stuck = apply("And", apply("IsNaN", x), apply("Equal", places, 0))
        candidates = apply("Where", stuck, _NO_INDEX if last else 0, candidates)
    best = reduce("Max" if last else "Min", candidates, [axis])
    result = apply("Where", apply("Equal", best, _NO_INDEX), 0, best) if last else best
    return result if ctx.attribute("keepdims", 1) else squeeze(result, [axis])


@rule("Softmax", "LogSoftmax")
def softmax(ctx: CodegenContext) -> LazyTensor:
    x = stored(ctx[0])
    axes = [ctx.axis(-1)] if ctx.opset >= 13 else range(ctx.axis(1), x.rank)
    shifted = apply("Sub", x, reduce("Max", x, axes))
    grown = apply("Exp", shifted)
    if ctx.op == "LogSoftmax":
        return apply("Sub", shifted, apply("Log", reduce("Add", grown, axes)))
    return apply("Div", stored(grown), reduce("Add", stored(grown), axes))
