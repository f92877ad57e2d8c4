"""Traces a branch whose condition is known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter.builtins import UNSET, ModelRaisedError
from engine.lower.control_flow.bodies import Subgraph, if_node
from engine.lower.control_flow.lattice import AbstractValue, AnyNumber, Boundary, abstract_of, divisors, join, joinable
from engine.lower.control_flow.packing import (
    abstract_all,
    as_value,
    from_value,
    parts,
    store_at,
    unflatten_value,
    value_at,
)
from engine.lower.control_flow.taping import TapedBody, captured, collecting, flatten_with_stacks, stacks_of, taped
from engine.lower.control_flow.values import Choice
from engine.lower.rules.helpers import likely
from engine.lower.tracing.tracer import current
from engine.torch_private import expression

Run = Callable[[], Sequence[Any]]
_MAX_TIED_OPTIONS = 4


def trace_if(condition: Any, then: Run, otherwise: Run) -> Sequence[Any]:
    """Traces `then()` or `otherwise()`, with their mutations. A branch that raises turns the `If` into an assert."""
    tracer = current()
    if (holds := tracer.shape_env.decided(expression(condition))) is not None:
        return then() if holds else otherwise()
    boundary, origin, metadata = Boundary.here(), tracer.origin, tracer.builder.metadata
    branches, results = [Subgraph(condition), Subgraph(condition, False)], []
    bodies = list(map(taped, branches))
    for branch, body, run in zip(branches, bodies, (then, otherwise), strict=True):
        try:
            with branch.entered(), collecting(body):
                results.append(run())
        except ModelRaisedError as error:
            tracer.origin, tracer.builder.metadata = origin, metadata
            tracer.checks.assert_number(torch.sym_not(condition) if branch is branches[0] else condition, str(error))
            return otherwise() if branch is branches[0] else then()
    tracer.origin, tracer.builder.metadata = origin, metadata

    locations = list(branches[0].frame.written | branches[1].frame.written)
    seen = []
    for branch, values in zip(branches, results, strict=True):
        with branch.entered():
            seen.append(abstract_all(values, locations, boundary))
    count = len(results[0])
    pairs = zip(*(seen[::-1] if likely(condition) is False else seen), strict=True)  # prefer the likely branch's sizes
    joined = [join(a, b, growing=position >= count) for position, (a, b) in enumerate(pairs)]
    flat, stacks = [], []
    for branch, body, values in zip(branches, bodies, results, strict=True):
        with branch.entered(), collecting(body):
            own, own_stacks = flatten_with_stacks(joined, [*values, *map(value_at, locations)])
            flat.append([tracer.copy(item) if body and isinstance(item, Tensor) else item for item in own])
            stacks.append(own_stacks)

    is_complex = any(isinstance(item, Tensor) and item.is_complex() for item in flat[0])
    with tracer.taping(tracer.tape if is_complex else None):  # the tape refuses complex results: `_record` skips them
        finals = _merged(condition, branches, joined, flat)
    items = iter(finals)
    merged = [unflatten_value(abstract, items) for abstract in joined]
    if tracer.tape:
        sides = [own + own_stacks for own, own_stacks in zip(flat, stacks, strict=True)]
        _record(condition, list(filter(None, bodies)), sides, finals + stacks_of(joined, merged))
    tracer.mutations.frame.invalidated |= branches[0].frame.invalidated | branches[1].frame.invalidated
    for location, value in zip(locations, merged[count:], strict=True):
        store_at(location, value)
    return merged[:count]


def _record(condition: Any, bodies: list[TapedBody], flat: list[list[Any]], finals: list[Any]) -> None:
    tape = bodies[0].tape
    tracked = [i for i, pair in enumerate(zip(*flat, strict=True)) if any(map(tape.tracks, pair))]
    for body, items in zip(bodies, flat, strict=True):
        body.results = [items[i] for i in tracked]
    tape.add(trace_if, [condition, bodies, *captured(bodies)], [finals[i] for i in tracked])


def _merged(condition: Any, branches: list[Subgraph], joined: list[AbstractValue], flat: list[list[Any]]) -> list[Any]:
    carried = [part for abstract in joined for part in parts(abstract)]
    if all(branch.is_empty for branch in branches) and all(map(_is_safe_bool, carried * 2, [*flat[0], *flat[1]])):
        # As in `a and b`. Keeping it symbolic preserves what it implies about the sizes in it.
        return [(condition & a) | (torch.sym_not(condition) & b) for a, b in zip(*flat, strict=True)]
    finals = if_node(condition, branches, [partial(map, as_value, items) for items in flat])  # type: ignore[misc]
    return list(map(from_value, carried, finals))


def _is_safe_bool(part: AbstractValue, item: Any) -> bool:
    """Whether `item` is a bool that is safe to compute outside its branch, which may guard a division by zero."""
    if not isinstance(part, AnyNumber) or not isinstance(item, bool | torch.SymBool):
        return False
    return not any(divisor.free_symbols for divisor in divisors(expression(item)))


def for_each_option(choice: Choice, use: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    return choice.dispatch(trace_if, use)


def map_options(choice: Choice, use: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    """Like `for_each_option`, but a result that differs in kind for each option stays tied to it, by the same tag.

    So `x.dim()` is still a constant wherever the rank of `x` is known.
    """
    if not all(isinstance(option, Tensor | int | list) for _, option in choice.possible()):
        return for_each_option(choice, use)
    seen: dict[int, list[AbstractValue]] = {}

    def noted(option: Any) -> Sequence[Any]:
        results, boundary = use(option), Boundary.here()
        seen[id(option)] = [abstract_of(result, boundary) for result in results]
        return results

    merged = for_each_option(choice, noted)
    tags = {tag: seen[id(option)] for tag, option in choice.possible() if id(option) in seen}
    if not 1 < len(tags) == len(choice.possible()) <= _MAX_TIED_OPTIONS:
        return merged
    return [_tied(choice, value, {tag: own[i] for tag, own in tags.items()}) for i, value in enumerate(merged)]


def _tied(choice: Choice, merged: Any, results: dict[int, AbstractValue]) -> Any:
    found = {tag: getattr(result, "value", None) for tag, result in results.items()}
    if isinstance(merged, Choice) and len(merged.options) == len(results):
        options = [(abstract_of(option, Boundary.here()), option) for option in merged.options]
        fitting = {tag: [option for own, option in options if joinable(own, result)] for tag, result in results.items()}
        if any(len(each) != 1 for each in fitting.values()):
            return merged
        found = {tag: each[0] for tag, each in fitting.items()}
    elif isinstance(merged, int) or not all(isinstance(number, int) for number in found.values()):
        return merged
    return Choice(choice.tag, [found.get(tag, UNSET) for tag in range(len(choice.options))])


def collapsed(value: Any) -> Any:
    """Merges the options of a `Choice` that a single ONNX value can represent."""
    if not isinstance(value, Choice):
        return value
    distinct = len(getattr(abstract_of(value, Boundary.here()), "options", [value]))
    return for_each_option(value, lambda option: [option])[0] if len(value.possible()) > distinct else value
