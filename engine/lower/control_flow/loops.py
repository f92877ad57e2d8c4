"""Traces a loop whose trip count is known only at run time."""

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
from engine.lower.control_flow.bodies import Subgraph
from engine.lower.control_flow.lattice import AbstractValue, AnyList, AnyNumber, Boundary, Invariant, join, walk
from engine.lower.control_flow.packing import (
    Part,
    abstract_all,
    as_value,
    flatten_all,
    from_value,
    parts,
    placeholder,
    store_at,
    unflatten_value,
    value_at,
)
from engine.lower.control_flow.taping import TapedBody, captured, carried_floats, collecting, is_stackable, taped
from engine.lower.control_flow.values import Unknown
from engine.lower.symbolic.sizes import known, maybe_static
from engine.lower.tracing.loop_notes import ONE_SHAPE, PROGRESS, Progress
from engine.lower.tracing.side_effects import Location
from engine.lower.tracing.tracer import current
from engine.torch_private import expression

Iteration = Callable[..., Sequence[Any]]
"""Takes the index and the carried values. Returns whether to continue, followed by the next carried values."""
NO_TRIP_LIMIT = 2**63 - 1
"""The trip count that TorchScript gives a `while` loop."""
_MAX_RETRACES = 12
_INDEX, _CONDITION, _ZERO = AnyNumber(int, natural=True), AnyNumber(bool), AnyNumber(int)


@dataclass
class _BodyTrace:
    """One attempt at tracing the loop body."""

    subgraph: Subgraph
    inputs: list[ir.Value]
    index: Any
    entering: list[Any]
    taped: TapedBody | None
    node: ir.Node | None = None
    keep_going: Any = None
    results: list[Any] = field(default_factory=list)


def trace_loop(limit: Any, keep_going: Any, carried: Sequence[Any], body: Iteration) -> Sequence[Any]:
    """Retraces the body until the abstract values of what it carries and mutates reach a fixed point."""
    tracer = current()
    mutations, origin, metadata = tracer.mutations, tracer.origin, tracer.builder.metadata
    boundary = Boundary.here()
    locations: list[Location] = []
    abstracts = abstract_all(carried, [], boundary)
    invalidated: set[Hashable] = set()
    for _ in range(_MAX_RETRACES):
        try:
            traced = _trace(abstracts, locations, invalidated, body)
        except ModelRaisedError as error:
            tracer.checks.assert_number(torch.sym_not(keep_going & (limit > 0)), str(error))
            return carried
        finally:
            tracer.origin, tracer.builder.metadata = origin, metadata
        if isinstance(traced.keep_going, Unknown):
            return [traced.keep_going] * len(carried)
        new = [location for location in traced.subgraph.frame.written if location not in locations]
        before = abstracts + abstract_all([], new, boundary)
        locations += new
        with traced.subgraph.entered():
            after = abstract_all(traced.results, locations, boundary)
        joined = [join(a, b, growing=True) for a, b in zip(before, after, strict=True)]
        outer = {t for t in traced.subgraph.frame.invalidated if getattr(t, "created_at", 0) < boundary.time}
        same_aliases = _alias_counts(joined, boundary) == _alias_counts(abstracts, boundary)
        if joined == abstracts and same_aliases and outer <= invalidated:
            break
        abstracts, invalidated = joined, invalidated | outer
    else:
        raise UnsupportedError("what it carries has another rank or kind in each round")

    initial = [*carried, *map(value_at, locations)]
    steps = traced.taped if traced.taped and all(map(is_stackable, joined)) else None
    if steps:
        sources = list(map(tracer.copy, carried_floats(joined, initial)))
        with traced.subgraph.entered(), collecting(steps):
            leaving = carried_floats(joined, [*traced.results, *map(value_at, locations)])
            steps.results = list(map(tracer.copy, leaving))
    with tracer.taping(None if steps else tracer.tape):
        items = iter(_build_loop(traced, joined, limit, keep_going, initial, locations, boundary))
    finals = [unflatten_value(abstract, items) for abstract in joined]
    if steps and steps.results:
        _record(steps, traced.node, [*sources, *captured([steps])], list(carried_floats(joined, finals)))
    mutations.frame.invalidated |= invalidated
    for location, value in zip(locations, finals[len(carried) :], strict=True):
        store_at(location, value)
    return finals[: len(carried)]


def _record(body: TapedBody, node: ir.Node | None, sources: list[Tensor], finals: list[Tensor]) -> None:
    if any(map(body.tape.tracks, sources)):
        body.tape.add(trace_loop, [node, body, [list(final.shape) for final in finals], *sources], finals)


def for_each(count: Any, body: Callable[[Any], object]) -> None:
    """`for index in range(count): body(index)`."""

    def step(index: Any) -> list[bool]:
        body(index)
        return [True]

    trace_loop(count, True, [], step)


def _all_parts(abstracts: Sequence[AbstractValue]) -> list[Part]:
    return [part for abstract in abstracts for part in parts(abstract)]


def _trace(
    abstracts: list[AbstractValue], locations: list[Location], invalidated: set[Hashable], body: Iteration
) -> _BodyTrace:
    subgraph = Subgraph()
    subgraph.frame.invalidated |= invalidated
    with subgraph.entered():
        inputs = list(map(placeholder, [_INDEX, _CONDITION, *_all_parts(abstracts)]))
        entering = list(map(from_value, _all_parts(abstracts), inputs[2:]))
        traced = _BodyTrace(subgraph, inputs, from_value(_INDEX, inputs[0]), entering, taped(subgraph))
        items = iter(traced.entering)
        values = [unflatten_value(abstract, items) for abstract in abstracts]
        count = len(values) - len(locations)
        if traced.taped and all(map(is_stackable, abstracts)):
            traced.taped.entering = list(map(traced.taped.tape.watch, carried_floats(abstracts, values)))
        for location, value in zip(locations, values[count:], strict=True):
            store_at(location, value)
        with collecting(traced.taped, inputs):
            traced.keep_going, *traced.results = body(traced.index, *values[:count])
    return traced


def _alias_counts(abstracts: Sequence[AbstractValue], boundary: Boundary) -> tuple[int, int]:
    """Counts the carried values' possible aliases: among values from before the loop, and among each other."""
    sources = [abstract.sources for root in abstracts for abstract in walk(root) if hasattr(abstract, "sources")]
    outer = sum(getattr(token, "created_at", boundary.time) < boundary.time for tokens in sources for token in tokens)
    return outer, sum(not a.isdisjoint(b) for a, b in itertools.combinations(sources, 2))


def _build_loop(
    traced: _BodyTrace,
    abstracts: list[AbstractValue],
    limit: Any,
    keep_going: Any,
    initial: list[Any],
    locations: list[Location],
    boundary: Boundary,
) -> list[Any]:
    tracer = current()
    build, subgraph = tracer.builder, traced.subgraph
    first = flatten_all(abstracts, initial, [])
    starts = list(map(as_value, first))
    with subgraph.entered():
        leaving = flatten_all(abstracts, traced.results, locations)
        outputs = list(map(as_value, [traced.keep_going, *leaving]))
        has_checks = bool(subgraph.body.passed)
        zero = [placeholder(_ZERO)] if has_checks else []
        graph = build.subgraph([*traced.inputs, *zero], [*outputs, *map(subgraph.zero, zero)])
    if len(graph.outputs) == 1:
        return []
    trip_count = None if known(limit == NO_TRIP_LIMIT) else as_value(limit)
    inputs = [trip_count, as_value(keep_going), *starts, *[as_value(0)] * has_checks]
    finals = list(build.node("Loop", inputs, {"body": graph}, len(graph.outputs) - 1))
    traced.node = finals[0].producer()
    if has_checks:
        finals[-1].dtype = ir.DataType.INT64
        tracer.checks.passed.append(finals.pop())
    items = list(map(from_value, _all_parts(abstracts), finals))
    is_counted = trip_count is not None and known(keep_going) and known(traced.keep_going)
    steps = {expression(traced.index): expression(1)}
    for position, (start, old, new) in enumerate(zip(first, traced.entering, leaving, strict=True)):
        # A counter, or the length of a list that grows at a constant rate, follows from the trip count.
        is_counter = all(type(number) in (int, torch.SymInt) for number in (start, old, new))
        if is_counter and expression(step := new - old).free_symbols <= boundary.symbols:
            steps[expression(old)] = expression(step)
            if is_counted:
                items[position] = maybe_static(start + (limit if known(limit >= 0) else torch.sym_max(limit, 0)) * step)
    for part, entering in zip(_all_parts(abstracts), traced.inputs[2:], strict=True):
        if isinstance(part, AnyList) and all(isinstance(size, Invariant) for size in getattr(part.item, "shape", ())):
            entering.meta[ONE_SHAPE] = True
    assert traced.node is not None
    traced.node.meta[PROGRESS] = Progress(boundary.symbols, steps)
    return items
