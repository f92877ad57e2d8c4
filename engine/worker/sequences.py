"""Runs requests of sequences in a worker, on the state that it keeps for them.

A state is never changed. Each request reads one by its handle and writes a new one, and the scheduler releases
whichever is no longer needed. So a request that fails, is cancelled or runs twice leaves its sequence as it was.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from engine.backends.base import ModelSession
from engine.backends.state import ROW_COUNT, STEPS, BatchAxis, StatePlan
from engine.errors import Code, GraphferryError
from engine.scheduler.types import nbytes, sequence_lost
from engine.tensors.ports import check_shapes, invalid_input
from engine.worker.initial_state import InitialState

Values = dict[str, Any]
"""Inputs, outputs or state, by name. On a GPU, state is in the backend's own type of tensor."""


class SequenceSession:
    """`states` is the whole worker's, by handle, so that it outlives a session that is evicted."""

    def __init__(self, session: ModelSession, plan: StatePlan, states: dict[int, Values]) -> None:
        self._session, self._plan, self._states = session, plan, states
        self._kept, self._initial = [*dict.fromkeys(plan.outputs.values())], InitialState(plan)
        self.interrupt = session.interrupt

    def run(self, inputs: Values, outputs: Sequence[str]) -> Values:
        """For several requests, each input and output has an item for each, as a list or along a new first axis."""
        reads, writes = inputs.pop(STEPS).T.tolist()
        if len(reads) > 1:
            results, states = self._run_several(inputs, [*map(self._state, reads)], outputs)
        elif reads[0]:
            results, state = self._continue(inputs | self._state(reads[0]), outputs)
            states = [state]
        else:
            results, state = self._initial.run(inputs, lambda feed: self._step(feed, outputs))
            states = [state]
        self._states.update(zip(writes, states, strict=True))
        return results | {STEPS: np.array([sum(map(nbytes, state.values())) for state in states], np.int64)}

    def _state(self, handle: int) -> Values:
        if (state := self._states.get(handle)) is None:
            raise sequence_lost("its worker no longer has its state")
        return state

    def _continue(self, feed: Values, outputs: Sequence[str]) -> tuple[Values, Values]:
        """A step on kept state. The frontend has checked the request's inputs, but it cannot see the state."""
        try:
            check_shapes(self._plan.inputs, feed)
        except GraphferryError as error:
            remedy = "Send sizes that agree with the sequence's state, or begin it again with the start flag."
            raise invalid_input(f"{error.detail} {remedy}") from None
        return self._step(feed, outputs)

    def _step(self, feed: Values, outputs: Sequence[str]) -> tuple[Values, Values]:
        """The outputs that were asked for, and the next state."""
        results, kept = self._session.run_keeping(feed, outputs, self._kept)
        return results, {name: kept[output] for name, output in self._plan.outputs.items() if kept[output] is not None}

    def _run_several(self, inputs: Values, states: list[Values], outputs: Sequence[str]) -> tuple[Values, list[Values]]:
        """Runs those that can be merged as one batch. States may differ in size, as caches of different lengths do."""
        axes = self._plan.input_axes
        rows = {array.shape[axis + 1] for name, array in inputs.items() if type(axis := axes[name]) is int}
        shared = [array for name, array in inputs.items() if axes[name] is None]
        count = rows.pop() if len(rows) == 1 and len(inputs) + len(self._plan.outputs) == len(axes) else 0
        groups: dict[Hashable, list[int]] = {}
        for at, state in enumerate(states):
            layout = self._layout(state, count) if count else None
            groups.setdefault((layout, *[array[at].tobytes() for array in shared]) if layout else at, []).append(at)
        if len(groups) == 1:
            return self._run_merged(inputs, states, outputs)
        results: Values = {name: [None] * len(states) for name in outputs}
        after = list(states)
        for group in groups.values():
            if len(group) == 1:
                feed = {name: array[group[0], ...] for name, array in inputs.items()}
                own, after[group[0]] = self._continue(feed | states[group[0]], outputs)
                for name, value in own.items():
                    results[name][group[0]] = value
                continue
            members = {name: array[group] for name, array in inputs.items()}
            stacked, merged_after = self._run_merged(members, [states[at] for at in group], outputs)
            for position, at in enumerate(group):
                after[at] = merged_after[position]
                for name, array in stacked.items():
                    results[name][at] = array[position, ...]
        return results, after

    def _layout(self, state: Values, rows: int) -> Hashable:
        """Equal for states that may be merged. None unless the state is as the proof assumed."""
        layout = []
        for name in self._plan.outputs:
            array, axis = state.get(name), self._plan.input_axes[name]
            if type(array) is not np.ndarray or not array.size or array.dtype.hasobject:
                return None
            if axis is not None and (array.item() if axis == ROW_COUNT else array.shape[axis]) != rows:
                return None
            layout.append((array.shape, array.tobytes()) if axis is None else array.shape)
        return tuple(layout)

    def _run_merged(self, inputs: Values, states: list[Values], outputs: Sequence[str]) -> tuple[Values, list[Values]]:
        plan, count = self._plan, len(states)
        stacked = inputs | {name: np.array([state[name] for state in states]) for name in plan.outputs}
        feed = {name: _merged(x, plan.input_axes[name]) for name, x in stacked.items()}
        results, state = self._continue(feed, outputs)
        parts: Mapping[str, Any] = {name: _split(x, plan.input_axes[name], count) for name, x in state.items()}
        # A view would keep the whole batch's state in memory for as long as one of its sequences lives.
        after = [{name: array[at, ...].copy() for name, array in parts.items()} for at in range(count)]
        return {name: _split(x, plan.output_axes[name], count) for name, x in results.items()}, after


def _merged(stacked: Any, axis: BatchAxis) -> Any:
    """Turns a stack of each request's tensor into the tensor of their batch."""
    if axis is None or axis == ROW_COUNT:
        return stacked[0, ...] if axis is None else np.array(stacked.sum(), stacked.dtype)
    shape = stacked.shape[1:]
    return np.ascontiguousarray(np.moveaxis(stacked, 0, axis)).reshape(*shape[:axis], -1, *shape[axis + 1 :])


def _split(array: Any, axis: BatchAxis, count: int) -> Any:
    """The inverse of `_merged`."""
    if axis is None or axis == ROW_COUNT:
        return np.array([array if axis is None else array // count] * count, array.dtype)
    rows, rest = divmod(array.shape[axis], count)
    if rest:
        raise GraphferryError(Code.MODEL_FAILED, "A batch gave the wrong number of rows.")
    return np.moveaxis(array.reshape(*array.shape[:axis], count, rows, *array.shape[axis + 1 :]), axis, 0)
