"""A loop whose number of rounds only the running graph knows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interpreter.builtins import ModelRaisedError
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.bodies import Side
from engine.lower.control_flow.changes import held_in, place_form, put
from engine.lower.control_flow.lattice import Edge, Form, Number, form_of, join, walk
from engine.lower.control_flow.packing import Part, as_value, from_value, parts, placeholder, put_together, take_apart
from engine.lower.control_flow.stacks import is_steady
from engine.lower.control_flow.taping import TapedBody, carried_floats, collecting, from_outside, taped
from engine.lower.control_flow.values import Unknown
from engine.lower.symbolic.sizes import known, settle
from engine.lower.tracing.side_effects import Place
from engine.lower.tracing.tracer import current
from engine.torch_private import expression

Round = Callable[..., Sequence[Any]]
"""From the index and the carried values to whether to go on, and the next ones."""
ENDLESS = 2**63 - 1
"""The limit that TorchScript gives a `while` loop."""
_MOST_PASSES = 12
_INDEX, _TRUTH, _ZERO = Number(int, natural=True), Number(bool), Number(int)


@dataclass
class _Pass:
    """One trace of the body."""

    side: Side
    inputs: list[ir.Value]
    entering: list[Any]
    taped: TapedBody | None
    node: ir.Node | None = None
    going: Any = None
    results: list[Any] = field(default_factory=list)


def repeat(limit: Any, going: Any, carried: Sequence[Any], body: Round) -> Sequence[Any]:
    """The body is traced again until the forms of what it carries and changes cover every round."""
    tracer = current()
    memory, origin, metadata = tracer.memory, tracer.origin, tracer.builder.metadata
    edge = Edge.here()
    places: list[Place] = []
    shapes = [form_of(value, edge) for value in carried]
    spoilt: set[Hashable] = set()
    for _ in range(_MOST_PASSES):
        try:
            latest = _trace(shapes, places, spoilt, body)
        except ModelRaisedError as error:
            tracer.checks.assert_number(torch.sym_not(going & (limit > 0)), str(error))
            return carried
        finally:
            tracer.origin, tracer.builder.metadata = origin, metadata
        if isinstance(latest.going, Unknown):
            return [latest.going] * len(carried)
        new = [place for place in latest.side.frame.written if place not in places]
        before = [*shapes, *(place_form(place, edge) for place in new)]
        places += new
        with latest.side.entered():
            after = [*(form_of(value, edge) for value in latest.results), *(place_form(p, edge) for p in places)]
        joined = [join(a, b, growing=True) for a, b in zip(before, after, strict=True)]
        outer = {token for token in latest.side.frame.spoilt if getattr(token, "born", 0) < edge.time}
        if joined == shapes and _sharing(joined, edge) == _sharing(shapes, edge) and outer <= spoilt:
            break
        shapes, spoilt = joined, spoilt | outer
    else:
        raise UnsupportedError("what it carries has another rank or kind in each round")

    initial = [*carried, *map(held_in, places)]
    steps = latest.taped if latest.taped and all(map(is_steady, joined)) else None
    if steps:
        sources = list(map(tracer.copy, carried_floats(joined, initial)))
        with latest.side.entered(), collecting(steps):
            leaving = carried_floats(joined, [*latest.results, *map(held_in, places)])
            steps.results = list(map(tracer.copy, leaving))
    with tracer.taping(None if steps else tracer.tape):
        items = iter(_finish(latest, joined, limit, going, initial, places, edge))
    finals = [put_together(form, items) for form in joined]
    if steps and steps.results:
        _record(steps, latest.node, [*sources, *from_outside([steps])], list(carried_floats(joined, finals)))
    memory.frame.spoilt |= spoilt
    for place, value in zip(places, finals[len(carried) :], strict=True):
        put(place, value)
    return finals[: len(carried)]


def _record(body: TapedBody, node: ir.Node | None, sources: list[Tensor], finals: list[Tensor]) -> None:
    if any(map(body.tape.follows, sources)):
        body.tape.add(repeat, [node, body, [list(final.shape) for final in finals], *sources], finals)


def for_each(count: Any, body: Callable[[Any], object]) -> None:
    """`for index in range(count): body(index)`."""

    def round_(index: Any) -> list[bool]:
        body(index)
        return [True]

    repeat(count, True, [], round_)


def _all_parts(shapes: Sequence[Form]) -> list[Part]:
    return [part for form in shapes for part in parts(form)]


def _trace(shapes: list[Form], places: list[Place], spoilt: set[Hashable], body: Round) -> _Pass:
    side = Side()
    side.frame.spoilt |= spoilt
    with side.entered():
        inputs = list(map(placeholder, [_INDEX, _TRUTH, *_all_parts(shapes)]))
        latest = _Pass(side, inputs, list(map(from_value, _all_parts(shapes), inputs[2:])), taped(side))
        items = iter(latest.entering)
        values = [put_together(form, items) for form in shapes]
        count = len(values) - len(places)
        if latest.taped and all(map(is_steady, shapes)):
            latest.taped.entering = list(map(latest.taped.tape.watch, carried_floats(shapes, values)))
        for place, value in zip(places, values[count:], strict=True):
            put(place, value)
        with collecting(latest.taped):
            latest.going, *latest.results = body(from_value(_INDEX, inputs[0]), *values[:count])
    return latest


def _sharing(shapes: Sequence[Form], edge: Edge) -> tuple[int, int]:
    """How much the carried values may share memory: with what was there before the loop, and with each other."""
    sources = [form.sources for shape in shapes for form in walk(shape) if hasattr(form, "sources")]
    outer = sum(getattr(token, "born", edge.time) < edge.time for tokens in sources for token in tokens)
    return outer, sum(not a.isdisjoint(b) for a, b in itertools.combinations(sources, 2))


def _finish(
    latest: _Pass, shapes: list[Form], limit: Any, going: Any, initial: list[Any], places: list[Place], edge: Edge
) -> list[Any]:
    tracer = current()
    build, side = tracer.builder, latest.side
    first = [item for form, value in zip(shapes, initial, strict=True) for item in take_apart(form, value)]
    starts = list(map(as_value, first))
    with side.entered():
        pairs = zip(shapes, [*latest.results, *map(held_in, places)], strict=True)
        leaving = [item for form, value in pairs for item in take_apart(form, value)]
        outputs = list(map(as_value, [latest.going, *leaving]))
        has_checks = bool(side.body.passed)
        zero = [placeholder(_ZERO)] if has_checks else []
        graph = build.subgraph([*latest.inputs, *zero], [*outputs, *map(side.zero, zero)])
    if len(graph.outputs) == 1:
        return []
    trips = None if known(limit == ENDLESS) else as_value(limit)
    finals = list(
        build.node(
            "Loop",
            [trips, as_value(going), *starts, *[as_value(0)] * has_checks],
            {"body": graph},
            len(graph.outputs) - 1,
        )
    )
    latest.node = finals[0].producer()
    if has_checks:
        finals[-1].dtype = ir.DataType.INT64
        tracer.checks.passed.append(finals.pop())
    items = list(map(from_value, _all_parts(shapes), finals))
    if trips is not None and known(going) and known(latest.going):
        rounds = limit if known(limit >= 0) else torch.sym_max(limit, 0)
        for position, (start, old, new) in enumerate(zip(first, latest.entering, leaving, strict=True)):
            # A counter, or the length of a list that grows steadily, follows from the number of rounds.
            is_counter = all(type(number) in (int, torch.SymInt) for number in (start, old, new))
            if is_counter and expression(step := new - old).free_symbols <= edge.symbols:
                items[position] = settle(start + rounds * step)
    return items
