"""Proves that requests of different sequences may be merged, along a batch axis that each input has in its own place.

The axes are guessed, and only a guess that is proved is used. The proof covers a request that has every input, with the
same number of rows in each. An input without rows is shared, so only requests in which it is equal are merged.
engine/worker/sequences.py checks all that for each request.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import onnx_ir as ir

from engine.backends.state import ROW_COUNT, BatchAxis, StatePlan
from engine.optimise.batchability.facts import BATCH, Fact, known
from engine.optimise.batchability.walk import input_sizes, output_facts
from engine.tensors.ports import TensorSpec

_MAX_GUESSES = 8


def sequence_axes(model: ir.Model, plan: StatePlan, outputs: Sequence[TensorSpec]) -> dict[str, dict[str, BatchAxis]]:
    """The plan's `input_axes` and `output_axes`, or nothing if no guess is proved."""
    if any(port.kind != "tensor" for port in (*plan.inputs, *outputs)) or any(port.optional for port in outputs):
        return {}
    if any(port.shape is None for port in plan.inputs):
        return {}
    for axes in islice(_guesses(plan, {port.name: port for port in outputs}), _MAX_GUESSES):
        facts = {port.name: _fact(port, axes[port.name], is_state=port.name in plan.outputs) for port in plan.inputs}
        if isinstance(results := output_facts(model, facts), str):
            continue
        found = {name: _axis_of(fact) for name, fact in results.items()}
        proved = {name: axis[0] for name, axis in found.items() if axis}
        if len(proved) == len(found) and all(proved[output] == axes[name] for name, output in plan.outputs.items()):
            return {"input_axes": axes, "output_axes": proved}
    return {}


def _guesses(plan: StatePlan, outputs: Mapping[str, TensorSpec]) -> Iterator[dict[str, BatchAxis]]:
    """Tries each free axis of the first input that has any. A state that is one integer may be the batch size."""
    first = next((port for port in plan.inputs if port.name not in plan.outputs and _free(port)), None)
    counts = [
        port.name for port in plan.inputs if port.name in plan.outputs and (port.dtype, port.shape) == ("int64", ())
    ]
    for position in _free(first) if first else ():
        assert first and first.shape
        axes: dict[str, BatchAxis] = {}
        for port in plan.inputs:
            related = [port, *([outputs[plan.outputs[port.name]]] if port.name in plan.outputs else [])]
            named = [
                at for each in related for at, axis in enumerate(each.shape or ()) if axis == first.shape[position]
            ]
            axes[port.name] = next((at for at in (*named, *_free(port)) if at in _free(port)), None)
        axes[first.name] = position
        yield axes
        yield from (axes | {name: ROW_COUNT} for name in counts)


def _free(port: TensorSpec) -> list[int]:
    return [at for at, axis in enumerate(port.shape or ()) if not isinstance(axis, int)]


def _fact(port: TensorSpec, axis: BatchAxis, *, is_state: bool) -> Fact:
    """Nothing checks that a state's axes equal others of the same name, so they get symbols of their own."""
    if axis == ROW_COUNT:
        return known(BATCH)
    sizes = input_sizes([None if is_state and isinstance(size, str) else size for size in port.shape or ()])
    return Fact(tuple(BATCH if at == axis else size for at, size in enumerate(sizes)), axis)


def _axis_of(fact: Fact) -> tuple[BatchAxis] | None:
    """None if the output cannot be split among the requests."""
    if not fact.rank and fact.bounds and fact.bounds.only == BATCH:
        return (ROW_COUNT,)
    if fact.violation or (fact.axis is not None and fact.shape[fact.axis] != BATCH):
        return None
    return (fact.axis,)
