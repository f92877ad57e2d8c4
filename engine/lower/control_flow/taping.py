"""A branch or a loop as one step of a tape, with steps of its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from engine.importer.interpreter.builtins import UNSET
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.bodies import Side
from engine.lower.control_flow.lattice import Dense, Form, Group, Repeated, walk
from engine.lower.control_flow.packing import members, take_apart
from engine.lower.control_flow.stacks import stack_of
from engine.lower.control_flow.values import Choice, narrowed
from engine.lower.tracing.tape import Step, Tape
from engine.lower.tracing.tracer import current
from engine.torch_private import tree_leaves


@dataclass
class TapedBody:
    side: Side
    tape: Tape
    steps: list[Step] = field(default_factory=list)
    entering: list[Tensor] = field(default_factory=list)
    """What a round of a loop starts with."""
    results: list[Tensor] = field(default_factory=list)


def taped(side: Side) -> TapedBody | None:
    return TapedBody(side, tape) if (tape := current().tape) else None


@contextmanager
def collecting(body: TapedBody | None) -> Iterator[None]:
    """Keeps the steps that are taken meanwhile apart, as the body's."""
    if body is None:
        yield
        return
    outer, body.tape.steps = body.tape.steps, body.steps
    try:
        yield
    finally:
        body.tape.steps = outer


def from_outside(bodies: Sequence[TapedBody]) -> list[Tensor]:
    """The followed tensors that they use, and neither make nor start with."""
    tape, steps = bodies[0].tape, [step for body in bodies for step in body.steps]
    own = set(map(tape.content, tree_leaves([[body.entering for body in bodies], [step.results for step in steps]])))
    used = tree_leaves([[body.results for body in bodies], [step.args for step in steps]])
    return [x for content, x in {tape.content(x): x for x in used if tape.follows(x)}.items() if content not in own]


def carried_floats(forms: Iterable[Form], values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors, and the stacks of the lists, that a gradient can travel with."""
    for form, value in zip(forms, map(narrowed, values), strict=True):
        if not any(isinstance(part, Dense) and part.dtype.is_floating_point for part in walk(form)):
            continue
        if value is UNSET and isinstance(form, Dense):
            yield take_apart(form, value)[0]
        elif value is UNSET or isinstance(value, Choice):
            raise UnsupportedError("what it carries is one of several values")
        elif isinstance(form, Group):
            yield from carried_floats(form.items, members(form, value))
        elif isinstance(form, Repeated) and (stack := stack_of(value, form.item)) is not None:
            yield stack
        elif isinstance(form, Dense):
            yield value
