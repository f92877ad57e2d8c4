"""Whether requests may be merged along axis 0, with each getting the answer and the errors that it would get alone."""

from __future__ import annotations

from collections.abc import Sequence

from engine.errors import GraphferryError, excerpt
from engine.runtimes.onnx_runtime import Session
from engine.tensors.ports import Port
from engine.tune.samples import Sampler, agree

SECONDS_A_TRIAL = 20.0


def port_obstacle(inputs: Sequence[Port], outputs: Sequence[Port]) -> str | None:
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


def trial_obstacle(session: Session, sampler: Sampler) -> str | None:
    """A guard against a fault in the proof or in a kernel. Inputs that the model refuses show nothing."""
    both = sampler.draw(2)
    try:
        alone = session.run_within(SECONDS_A_TRIAL, {name: array[1:] for name, array in both.items()})
        merged = session.run_within(SECONDS_A_TRIAL, dict(both))
    except GraphferryError:
        return None
    for name, expected in alone.items():
        if not agree(merged[name][1:], expected):  # type: ignore[index]
            return f"In a trial, output {excerpt(name)} changed when another row was put before it."
    return None
