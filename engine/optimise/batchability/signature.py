"""What a model's inputs and outputs must be like for requests to be merged along axis 0."""

from __future__ import annotations

from collections.abc import Sequence

from engine.errors import excerpt
from engine.tensors.ports import TensorSpec


def port_obstacle(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> str | None:
    if not inputs:
        return "The model has no inputs."
    for side, ports in (("Input", inputs), ("Output", outputs)):
        for port in ports:
            name = f"{side} {excerpt(port.name)}"
            if port.role == "state":
                return f"{name} is state, which the whole batch would share."
            if port.optional or port.kind != "tensor":
                return f"{name} is {'optional' if port.optional else f'a {port.kind}'}, so it has no rows to merge."
    firsts = {port.shape[0] for port in inputs if port.shape} - {None}
    for port in inputs:
        if not port.shape or isinstance(port.shape[0], int):
            return f"Input {excerpt(port.name)} has no free axis 0 to merge requests along."
        if tied := [axis for axis in port.shape[1:] if isinstance(axis, str) and axis in firsts]:
            return f"Input {excerpt(port.name)} has the batch axis {excerpt(tied[0])} in a place other than axis 0."
    return None
