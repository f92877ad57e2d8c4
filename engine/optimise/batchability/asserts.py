"""The one harmless way to reduce over the batch: a run-time assert that every row must pass.

The merged run then fails exactly when one of its requests would, and otherwise gives the same zero.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from engine.optimise.batchability.facts import ONE, Fact, Vote, known
from engine.optimise.batchability.intervals import is_truth
from engine.optimise.batchability.step import Step


def count_votes(step: Step) -> list[Fact] | None:
    """None for a node that is no part of a run-time assert on the whole batch."""
    if step.op in ("ReduceMax", "ReduceMin"):
        return _take(step)
    votes = [fact.vote for fact in step.facts if fact.vote]
    if not votes or any(fact.axis is not None or (fact.objection and not fact.vote) for fact in step.facts):
        return None
    vote, first = votes[0], step[0]
    if vote.as_shape:
        return [known([0])] if step.op == "Reshape" and _is(first, [0]) else None
    match step.op:
        case "Cast" | "Identity":
            return [first]
        case "Not":
            return [replace(first, vote=replace(vote, every=not vote.every))]
        case "And" | "Or" if all(not fact.rank for fact in step.facts):
            together = len(votes) == 1 or all(each.every == (step.op == "And") for each in votes)
            return [Fact((), vote=vote)] if together and not any(each.as_shape for each in votes) else None
        case "Where" if vote.every and not first.rank and _is(step[1], [1]) and _is(step[2], [2]):
            return [Fact((ONE,), vote=replace(vote, as_shape=True))]
    return None


def _is(fact: Fact, values: list[int]) -> bool:
    return fact.values is not None and fact.values.tolist() == values


def _take(step: Step) -> list[Fact] | None:
    x = step[0]
    if x.axis is None or x.objection or not x.span or not is_truth(x.span) or step.attribute("keepdims", 1):
        return None
    if step.attribute("noop_with_empty_axes") or set(step.axes(1, x.rank) or range(x.rank)) != set(range(x.rank)):
        return None
    if x.span.only is not None and all(size.is_positive for size in x.shape):
        return [known(x.span.only)]
    signed = step.node.outputs[0].dtype not in (ir.DataType.UINT8, ir.DataType.BOOL)
    # An empty signed tensor reduces to the type's least number, which is no truth value.
    return None if signed else [Fact((), vote=Vote(step.op == "ReduceMin"))]
