"""Rules for sequences, such as a list that a loop appends to. A sequence has the same length for all requests."""

from __future__ import annotations

from engine.optimise.batchability.context import AnalysisContext
from engine.optimise.batchability.facts import ACROSS, UNPROVEN, Fact, NotIndependentError, join, unknown_size
from engine.optimise.batchability.layout import rule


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
    return [_any_item(join(ctx[0], ctx[1]))]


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
