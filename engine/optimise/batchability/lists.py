"""Rules for sequences, such as a list that a loop appends to. A sequence has the same length for all requests."""

from __future__ import annotations

import onnx_ir as ir

from engine.optimise.batchability.context import AnalysisContext
from engine.optimise.batchability.facts import ACROSS, UNPROVEN, Fact, NotIndependentError, join, unknown_size
from engine.optimise.batchability.layout import all_but, rule


def _any_item(items: Fact) -> Fact:
    """The fact about an arbitrary item. A symbolic size may differ from one item to the next."""
    shape = (size if size.is_Integer or axis == items.axis else unknown_size() for axis, size in enumerate(items.shape))
    return Fact(tuple(shape), items.axis, items.outer)


@rule("SequenceEmpty")
def _new_list(_step: AnalysisContext) -> list[Fact]:
    return [Fact((), is_empty=True)]


@rule("SequenceInsert")
def _insert(ctx: AnalysisContext) -> list[Fact]:
    if (position := ctx.optional(2)) and (position.violation or position.axis is not None):
        raise NotIndependentError(position.violation or ACROSS)
    users = ctx.node.outputs[0].consumers()
    if not position and len(users) == 1 and _erases_last(users[0]) and not ctx.node.outputs[0].is_graph_output():
        return [ctx[0]]  # the way to copy a sequence
    return [_any_item(join(ctx[0], ctx[1]))]


def _erases_last(node: ir.Node) -> bool:
    return node.op_type == "SequenceErase" and len(node.inputs) == 1


@rule("SequenceErase")
def _erase(ctx: AnalysisContext) -> list[Fact]:
    if not _erases_last(ctx.node):
        raise NotIndependentError(UNPROVEN)
    return [ctx[0]]


@rule("SplitToSequence")
def _unbind(ctx: AnalysisContext) -> list[Fact]:
    if ctx.optional(1) or ctx.attribute("keepdims", 1):
        if any(fact.axis is not None or fact.violation for fact in ctx.facts):
            raise NotIndependentError(UNPROVEN)
        return ctx.unbatched()
    labels = all_but(ctx[0].rank, ctx.attribute("axis", 0))
    return ctx.propagate({0: labels}, [label for label in labels if label is not None])


@rule("SequenceLength")
def _length(_step: AnalysisContext) -> list[Fact]:
    return [Fact(())]


@rule("ConcatFromSequence")
def _join(ctx: AnalysisContext) -> list[Fact]:
    item, stacked = _any_item(ctx[0]), ctx.attribute("new_axis", 0)
    axis = ctx.attribute("axis") % (item.rank + stacked or 1)
    if ctx[0].is_empty or (axis == item.axis and not stacked):
        raise NotIndependentError(UNPROVEN if ctx[0].is_empty else ACROSS)
    shape = (*item.shape[:axis], unknown_size(), *item.shape[axis + 1 - stacked :])
    return [Fact(shape, None if item.axis is None else item.axis + stacked * (axis <= item.axis), item.outer)]
