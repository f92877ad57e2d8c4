"""Sequences, as a loop makes by appending to a list. Their length is the same for all requests."""

from __future__ import annotations

from engine.optimise.batchability.facts import ACROSS, UNPROVEN, Fact, NotIndependentError, either, unknown_size
from engine.optimise.batchability.layout import rule
from engine.optimise.batchability.step import Step


def _any_item(items: Fact) -> Fact:
    """A size that is not a number may differ from one item to the next."""
    shape = (size if size.is_Integer or axis == items.axis else unknown_size() for axis, size in enumerate(items.shape))
    return Fact(tuple(shape), items.axis, items.outer)


@rule("SequenceEmpty")
def _new_list(_step: Step) -> list[Fact]:
    return [Fact((), no_items=True)]


@rule("SequenceInsert")
def _insert(step: Step) -> list[Fact]:
    if (position := step.given(2)) and (position.objection or position.axis is not None):
        raise NotIndependentError(position.objection or ACROSS)
    return [_any_item(either(step[0], step[1]))]


@rule("SequenceLength")
def _length(_step: Step) -> list[Fact]:
    return [Fact(())]


@rule("ConcatFromSequence")
def _join(step: Step) -> list[Fact]:
    item, stacked = _any_item(step[0]), step.attribute("new_axis", 0)
    axis = step.attribute("axis") % (item.rank + stacked or 1)
    if step[0].no_items or (axis == item.axis and not stacked):
        raise NotIndependentError(UNPROVEN if step[0].no_items else ACROSS)
    shape = (*item.shape[:axis], unknown_size(), *item.shape[axis + 1 - stacked :])
    return [Fact(shape, None if item.axis is None else item.axis + stacked * (axis <= item.axis), item.outer)]
