"""A branch whose side only the running graph knows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor

from engine.importer.interpreter.builtins import ModelRaisedError
from engine.lower.control_flow import lattice
from engine.lower.control_flow.bodies import Side, if_node
from engine.lower.control_flow.changes import held_in, place_form, put
from engine.lower.control_flow.lattice import Edge, Form, Number, form_of, join
from engine.lower.control_flow.packing import as_value, from_value, parts, put_together, take_apart
from engine.lower.control_flow.taping import TapedBody, collecting, from_outside, taped
from engine.lower.control_flow.values import Choice
from engine.lower.rules.helpers import likely
from engine.lower.tracing.tracer import current
from engine.torch_private import expression

Run = Callable[[], Sequence[Any]]


def choose(condition: Any, then: Run, otherwise: Run) -> Sequence[Any]:
    """`then()` or `otherwise()`, with all that it changes. A side that raises makes the branch an assertion."""
    tracer = current()
    if (holds := tracer.shape_env.decided(expression(condition))) is not None:
        return then() if holds else otherwise()
    edge, origin, metadata = Edge.here(), tracer.origin, tracer.builder.metadata
    sides, results = [Side(condition), Side(condition, False)], []
    bodies = list(map(taped, sides))
    for side, body, run in zip(sides, bodies, (then, otherwise), strict=True):
        try:
            with side.entered(), collecting(body):
                results.append(run())
        except ModelRaisedError as error:
            tracer.origin, tracer.builder.metadata = origin, metadata
            tracer.checks.assert_number(torch.sym_not(condition) if side is sides[0] else condition, str(error))
            return otherwise() if side is sides[0] else then()
    tracer.origin, tracer.builder.metadata = origin, metadata

    places = list(sides[0].frame.written | sides[1].frame.written)
    seen = []
    for side, values in zip(sides, results, strict=True):
        with side.entered():
            seen.append([*(form_of(value, edge) for value in values), *(place_form(place, edge) for place in places)])
    count = len(results[0])
    pairs = zip(*(seen[::-1] if likely(condition) is False else seen), strict=True)  # the likely side's sizes lead
    joined = [join(a, b, growing=position >= count) for position, (a, b) in enumerate(pairs)]
    apart = []
    for side, body, values in zip(sides, bodies, results, strict=True):
        with side.entered(), collecting(body):
            both = zip(joined, [*values, *map(held_in, places)], strict=True)
            apart.append([item for form, value in both for item in take_apart(form, value)])
            if body:
                apart[-1] = [tracer.copy(item) if isinstance(item, Tensor) else item for item in apart[-1]]

    is_complex = any(isinstance(item, Tensor) and item.is_complex() for item in apart[0])
    with tracer.taping(tracer.tape if is_complex else None):  # the tape refuses what is not recorded below
        finals = _merged(condition, sides, joined, apart)
    if tracer.tape:
        _record(condition, list(filter(None, bodies)), apart, finals)
    items = iter(finals)
    merged = [put_together(form, items) for form in joined]
    tracer.memory.frame.spoilt |= sides[0].frame.spoilt | sides[1].frame.spoilt
    for place, value in zip(places, merged[count:], strict=True):
        put(place, value)
    return merged[:count]


def _record(condition: Any, bodies: list[TapedBody], apart: list[list[Any]], finals: list[Any]) -> None:
    tape = bodies[0].tape
    followed = [i for i, pair in enumerate(zip(*apart, strict=True)) if any(map(tape.follows, pair))]
    for body, items in zip(bodies, apart, strict=True):
        body.results = [items[i] for i in followed]
    tape.add(choose, [condition, bodies, *from_outside(bodies)], [finals[i] for i in followed])


def _merged(condition: Any, sides: list[Side], joined: list[Form], apart: list[list[Any]]) -> list[Any]:
    carried = [part for form in joined for part in parts(form)]
    if all(side.is_empty for side in sides) and all(map(_is_plain_truth, carried * 2, [*apart[0], *apart[1]])):
        # As in `a and b`. Kept as a formula, it still says something about the sizes in it.
        return [(condition & a) | (torch.sym_not(condition) & b) for a, b in zip(*apart, strict=True)]
    finals = if_node(condition, sides, [partial(map, as_value, items) for items in apart])  # type: ignore[misc]
    return list(map(from_value, carried, finals))


def _is_plain_truth(part: Form, item: Any) -> bool:
    """A remainder or quotient may need its branch, to keep it from dividing by zero."""
    if not isinstance(part, Number) or not isinstance(item, bool | torch.SymBool):
        return False
    terms = sympy.preorder_traversal(expression(item))
    return not any(term.args[-1].free_symbols for term in terms if type(term).__name__.endswith(("Mod", "Div")))


def for_each_option(choice: Choice, use: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    return choice.among(choose, use)


def collapsed(value: Any) -> Any:
    """With those options of a `Choice` merged that one ONNX value can stand for."""
    if isinstance(value, Choice) and len(value.possible()) > len(
        getattr(lattice.form_of(value, Edge.here()), "options", "1")
    ):
        return for_each_option(value, lambda option: [option])[0]
    return value
