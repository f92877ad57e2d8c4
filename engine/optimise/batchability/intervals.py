"""Bounds on integer tensors. They show that `x[arange(batch), i]` reads only each row's own part."""

from __future__ import annotations

import onnx_ir as ir
import sympy

from engine.optimise.batchability.facts import ONE, ZERO, Span, never_negative
from engine.optimise.batchability.step import Step

TRUTH = Span(ZERO, ONE)
_MOVING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand")
_PICKING = ("Gather", "GatherElements", "Slice", "ReduceMax", "ReduceMin")
_WIDE = (ir.DataType.INT32, ir.DataType.INT64)


def span_of(step: Step) -> Span | None:
    """Of the first output. A result accounts for all that merging does to the inputs' elements."""
    dtype = step.node.outputs[0].dtype
    spans = [fact.bounds for fact in step.facts]
    if not spans or dtype is None or not (dtype.is_integer() or dtype == ir.DataType.BOOL):
        return None
    first = spans[0]
    if step.op in _MOVING or (step.op in _PICKING and first and not first.shift):
        return first
    if step.op == "Cast":
        return first if dtype in _WIDE or (first and is_truth(first)) else None
    if step.op == "ArgMax" or step.op == "ArgMin":
        return None if step[0].objection else Span(ZERO, step[0].shape[step.attribute("axis", 0)] - 1)
    if step.op == "Where" and first and first.only in (0, 1):
        return spans[1 if first.only else 2]
    present = [span for span in spans if span]
    if len(present) != len(spans):
        return None
    return _logical(step.op, *present) if dtype == ir.DataType.BOOL else _arithmetic(step.op, dtype, *present)


def is_truth(span: Span) -> bool:
    return not span.shift and span.low in (0, 1) and span.high in (0, 1)


def _arithmetic(op: str, dtype: ir.DataType, a: Span, b: Span | None = None, *_: Span) -> Span | None:
    if b is None or dtype not in _WIDE:
        return None
    if op == "Add":
        return Span(a.low + b.low, a.high + b.high, a.shift + b.shift)
    if op == "Sub":
        return Span(a.low - b.high, a.high - b.low, a.shift - b.shift)
    if op == "Mul":
        for span, factor in ((a, b), (b, a)):
            if not factor.shift and factor.only is not None and never_negative(factor.only):
                return Span(*(sympy.expand(part * factor.only) for part in (span.low, span.high, span.shift)))
    return None


def _logical(op: str, a: Span, b: Span = TRUTH, *_: Span) -> Span | None:
    match op:
        case "Not":
            return Span(1 - a.high, 1 - a.low)
        case "And":
            return Span(a.low * b.low, a.high * b.high)
        case "GreaterOrEqual" | "Greater":
            return _exceeds(a, b, int(op == "Greater"))
        case "LessOrEqual" | "Less":
            return _exceeds(b, a, int(op == "Less"))
    return None


def _exceeds(a: Span, b: Span, margin: int) -> Span | None:
    shift = a.shift - b.shift - margin
    if never_negative(shift + a.low - b.high):
        return Span.exactly(ONE)
    return Span.exactly(ZERO) if never_negative(-1 - shift - a.high + b.low) else None
