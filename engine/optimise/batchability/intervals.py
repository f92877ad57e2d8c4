"""Interval analysis of integer tensors. It shows that `x[arange(batch), i]` reads only each row's own data."""

from __future__ import annotations

import onnx_ir as ir
import sympy

from engine.optimise.batchability.context import AnalysisContext
from engine.optimise.batchability.facts import ONE, ZERO, Interval, never_negative

BOOLEAN = Interval(ZERO, ONE)
_MOVING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand")
_PICKING = ("Gather", "GatherElements", "Slice", "ReduceMax", "ReduceMin")
_WIDE = (ir.DataType.INT32, ir.DataType.INT64)


def interval_of(ctx: AnalysisContext) -> Interval | None:
    """The interval of the first output, or None. It accounts for every way in which merging changes the inputs."""
    dtype = ctx.node.outputs[0].dtype
    intervals = [fact.bounds for fact in ctx.facts]
    if not intervals or dtype is None or not (dtype.is_integer() or dtype == ir.DataType.BOOL):
        return None
    first = intervals[0]
    if ctx.op in _MOVING or (ctx.op in _PICKING and first and not first.shift):
        return first
    if ctx.op == "Cast":
        return first if dtype in _WIDE or (first and is_boolean(first)) else None
    if ctx.op in ("ArgMax", "ArgMin"):
        return None if ctx[0].violation else Interval(ZERO, ctx[0].shape[ctx.attribute("axis", 0)] - 1)
    if ctx.op == "Where" and first and first.only in (0, 1):
        return intervals[1 if first.only else 2]
    present = [interval for interval in intervals if interval]
    if len(present) != len(intervals):
        return None
    return _logical(ctx.op, *present) if dtype == ir.DataType.BOOL else _arithmetic(ctx.op, dtype, *present)


def is_boolean(interval: Interval) -> bool:
    return not interval.shift and interval.low in (0, 1) and interval.high in (0, 1)


def _arithmetic(op: str, dtype: ir.DataType, a: Interval, b: Interval | None = None, *_: Interval) -> Interval | None:
    if b is None or dtype not in _WIDE:
        return None
    if op == "Add":
        return Interval(a.low + b.low, a.high + b.high, a.shift + b.shift)
    if op == "Sub":
        return Interval(a.low - b.high, a.high - b.low, a.shift - b.shift)
    if op == "Mul":
        for x, factor in ((a, b), (b, a)):
            if not factor.shift and factor.only is not None and never_negative(factor.only):
                return Interval(*(sympy.expand(part * factor.only) for part in (x.low, x.high, x.shift)))
    return None


def _logical(op: str, a: Interval, b: Interval = BOOLEAN, *_: Interval) -> Interval | None:
    match op:
        case "Not":
            return Interval(1 - a.high, 1 - a.low)
        case "And":
            return Interval(a.low * b.low, a.high * b.high)
        case "GreaterOrEqual" | "Greater":
            return _exceeds(a, b, int(op == "Greater"))
        case "LessOrEqual" | "Less":
            return _exceeds(b, a, int(op == "Less"))
    return None


def _exceeds(a: Interval, b: Interval, margin: int) -> Interval | None:
    shift = a.shift - b.shift - margin
    if never_negative(shift + a.low - b.high):
        return Interval.exactly(ONE)
    return Interval.exactly(ZERO) if never_negative(-1 - shift - a.high + b.low) else None
