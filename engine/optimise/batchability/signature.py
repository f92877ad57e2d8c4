"""Checks that a model's inputs and outputs allow requests to be merged along axis 0."""

from __future__ import annotations

from collections.abc import Sequence

from engine.errors import excerpt
from engine.tensors.ports import TensorSpec


def signature_reason(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> str | None:
    """Why they do not, or None if they do."""
    if not inputs:
        return "The model has no inputs."
    for side, specs in (("Input", inputs), ("Output", outputs)):
        for spec in specs:
            name = f"{side} {excerpt(spec.name)}"
            if spec.role == "state":
                return f"{name} is state, which the whole batch would share."
            if spec.optional or spec.kind != "tensor":
                return f"{name} is {'optional' if spec.optional else f'a {spec.kind}'}, so it has no rows to merge."
    firsts = {spec.shape[0] for spec in inputs if spec.shape} - {None}
    for spec in inputs:
        if not spec.shape or isinstance(spec.shape[0], int):
            return f"Input {excerpt(spec.name)} has no free axis 0 to merge requests along."
        if tied := [axis for axis in spec.shape[1:] if isinstance(axis, str) and axis in firsts]:
            return f"Input {excerpt(spec.name)} has the batch axis {excerpt(tied[0])} in a place other than axis 0."
    return None
