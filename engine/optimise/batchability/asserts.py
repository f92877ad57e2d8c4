"""Recognises the one harmless reduction over the batch: a run-time assert that every row must pass.

The merged run fails exactly when one of its requests would fail alone. Otherwise the assert yields 0 in both runs.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from engine.optimise.batchability.context import AnalysisContext
from engine.optimise.batchability.facts import ONE, BatchCondition, Fact, known
from engine.optimise.batchability.intervals import is_boolean
from engine.passes.checks import feeds_check


def analyse_assert(ctx: AnalysisContext) -> list[Fact] | None:
    """The facts about the outputs of a node that is part of such an assert. None for any other node."""
    if ctx.op in ("ReduceMax", "ReduceMin"):
        return _reduce_all(ctx)
    conditions = [fact.condition for fact in ctx.facts if fact.condition]
    if not conditions or any(fact.axis is not None or (fact.violation and not fact.condition) for fact in ctx.facts):
        return None
    condition, first = conditions[0], ctx[0]
    if condition.as_shape:
        # Graphs from earlier releases give the shape to the Reshape itself.
        fails = ctx.op == "Reshape" or (ctx.op == "Expand" and feeds_check(ctx.node))
        return [known([0])] if fails and _is(first, [0]) else None
    match ctx.op:
        case "Cast" | "Identity":
            return [first]
        case "Not":
            return [replace(first, condition=replace(condition, every=not condition.every))]
        case "And" | "Or" if all(not fact.rank for fact in ctx.facts):
            together = len(conditions) == 1 or all(each.every == (ctx.op == "And") for each in conditions)
            return [Fact((), condition=condition)] if together and not any(c.as_shape for c in conditions) else None
        case "Where" if condition.every and not first.rank and _is(ctx[1], [1]) and _is(ctx[2], [2]):
            return [Fact((ONE,), condition=replace(condition, as_shape=True))]
    return None


def _is(fact: Fact, values: list[int]) -> bool:
    return fact.values is not None and fact.values.tolist() == values


def _reduce_all(ctx: AnalysisContext) -> list[Fact] | None:
    """A ReduceMin or ReduceMax of truth values over every axis, which is `all` or `any`."""
    x = ctx[0]
    if x.axis is None or x.violation or not x.interval or not is_boolean(x.interval) or ctx.attribute("keepdims", 1):
        return None
    if ctx.attribute("noop_with_empty_axes") or set(ctx.axes(1, x.rank) or range(x.rank)) != set(range(x.rank)):
        return None
    if x.interval.only is not None and all(size.is_positive for size in x.shape):
        return [known(x.interval.only)]
    signed = ctx.node.outputs[0].dtype not in (ir.DataType.UINT8, ir.DataType.BOOL)
    # An empty signed tensor reduces to the dtype's minimum, which is neither 0 nor 1.
    return None if signed else [Fact((), condition=BatchCondition(ctx.op == "ReduceMin"))]
