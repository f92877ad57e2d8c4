"""Makes the state that a sequence's first request leaves out: empty along the axes that grow, and otherwise zero."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from engine.backends.state import StatePlan
from engine.errors import Code, DeviceLostError, GraphferryError
from engine.tensors.dtypes import DTYPES
from engine.tensors.ports import TensorSpec, invalid_input, show_shape

_Axis = tuple[str, int]
"""An input's name, and a position in its shape."""
_Step = Callable[[dict[str, Any]], tuple[dict[str, Any], dict[str, Any]]]
"""Runs the model, and returns its outputs and its next state."""


class InitialState:
    """An optional input stays absent, so the model starts it itself. That covers all state found inside a model."""

    def __init__(self, plan: StatePlan) -> None:
        self._plan = plan
        self._growing: dict[frozenset[_Axis], set[_Axis]] = {}
        """For the axes that an earlier start guessed, those that grew. It saves later starts a trial."""

    def run(self, inputs: dict[str, Any], step: _Step) -> tuple[dict[str, Any], dict[str, Any]]:
        """A model does not declare which free axes grow, so a trial finds those whose size a call changes."""
        missing = [p for p in self._plan.inputs if p.name in self._plan.outputs.keys() - inputs and not p.optional]
        shapes, guessed, steady = self._shapes(missing, inputs)

        def zeros(empty: Collection[_Axis]) -> dict[str, Any]:
            return {port.name: _zeros(port, shapes[port.name], empty) for port in missing}

        if not guessed:
            return step(inputs | zeros(()))
        if not (growing := self._growing.get(frozenset(guessed))):
            try:
                results, state = step(inputs | zeros(()))
                if not (growing := {axis for axis in guessed if _size(state, axis) != shapes[axis[0]][axis[1]]}):
                    return results, state
            except GraphferryError as error:
                growing = guessed - steady  # as when a mask's length must include the cache's
                if not growing or not _may_be_due_to_state(error):
                    raise
        initial, name = zeros(growing), min(growing)[0]
        remedy = (
            f"State {name!r} began with the shape {show_shape(initial[name].shape)}. "
            "If that is wrong, send it with the first request."
        )
        try:
            results, state = step(inputs | initial)
        except GraphferryError as error:
            if not _may_be_due_to_state(error):
                raise
            raise GraphferryError(error.code, f"{error.detail} {remedy}") from None
        if not all(_size(state, axis) for axis in growing):
            raise invalid_input(f"The model left its state empty. {remedy}")
        self._growing[frozenset(guessed)] = growing
        return results, state

    def _shapes(
        self, missing: list[TensorSpec], inputs: dict[str, Any]
    ) -> tuple[dict[str, list[int]], set[_Axis], set[_Axis]]:
        """Each state's shape, the axes whose sizes are guesses, and those of them that are not expected to grow."""
        plan = self._plan
        given = [(p, x.shape) for p in plan.inputs if p.shape and isinstance(x := inputs.get(p.name), np.ndarray)]
        named = {axis: n for p, shape in given for axis, n in zip(p.shape or (), shape, strict=False) if axis}
        proved = [shape[axis] for p, shape in given if type(axis := plan.input_axes.get(p.name)) is int]
        rows = next(iter(proved or [shape[0] for p, shape in given if p.shape and type(p.shape[0]) is not int]), 1)
        shapes: dict[str, list[int]] = {}
        guessed: set[_Axis] = set()
        steady: set[_Axis] = set()
        for port in missing:
            if port.kind == "map" or (port.kind == "tensor" and port.shape is None):
                raise invalid_input(f"The shape of state {port.name!r} is not known. Send it with the first request.")
            axes = (port.shape or ()) if port.kind == "tensor" else ()
            shape = shapes[port.name] = list(plan.example_shapes.get(port.name) or [1] * len(axes))
            free = [at for at, axis in enumerate(axes) if type(axis) is not int]
            unknown = [at for at in free if axes[at] not in named]
            for at, size in enumerate(axes):
                shape[at] = size if isinstance(size, int) else named.get(size or "", shape[at])
            if isinstance(batch_axis := plan.input_axes.get(port.name), int) and batch_axis in unknown:
                shape[batch_axis] = rows
                unknown.remove(batch_axis)
            guessed.update((port.name, at) for at in unknown)
            needs_batch_axis = unknown == free and port.name not in plan.example_shapes
            for at, size in enumerate(plan.output_shapes.get(port.name, ())):
                if at in unknown and isinstance(size, int):  # still a guess, since an upload's may be stale
                    shape[at] = size
                    unknown.remove(at)
                    steady.add((port.name, at))
            if unknown and needs_batch_axis:
                shape[unknown[0]] = rows
                steady |= {(port.name, unknown[0])} if len(unknown) > 1 else set()
        return shapes, guessed, steady


def _zeros(port: TensorSpec, shape: list[int], empty: Collection[_Axis]) -> Any:
    if port.kind == "sequence":
        return []
    sizes = [0 if (port.name, at) in empty else size for at, size in enumerate(shape)]
    return np.full(sizes, "", object) if port.dtype == "string" else np.zeros(sizes, DTYPES[port.dtype])


def _size(state: dict[str, Any], axis: _Axis) -> int | None:
    return dict(enumerate(getattr(state.get(axis[0]), "shape", ()))).get(axis[1])


def _may_be_due_to_state(error: GraphferryError) -> bool:
    return error.code in (Code.MODEL_FAILED, Code.INVALID_INPUT) and not isinstance(error, DeviceLostError)
