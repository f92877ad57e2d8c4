"""Checks the option `state`, which names the inputs of a model that earlier outputs feed, and describes the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from engine.errors import GraphferryError, excerpt
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.ports import TensorSpec, invalid_input


def declared_state(
    description: Mapping[str, Any], state: Mapping[str, str | int], examples: Sequence[bytes]
) -> dict[str, Any]:
    """The fields to add to the model's description."""
    inputs, outputs = (
        {port["name"]: TensorSpec.from_json(port) for port in description[side] if "role" not in port}
        for side in ("inputs", "outputs")
    )
    by_position: dict[str | int, str] = dict(enumerate(outputs))
    pairs = {name: by_position.get(output, output) for name, output in state.items()}
    for name, output in pairs.items():
        for side, given, ports in (("input", name, inputs), ("output", output, outputs)):
            if given not in ports:
                known = ", ".join(map(repr, ports)) or "none"
                raise invalid_input(f"'state' names the {side} {excerpt(given)}, but the model's {side}s are {known}.")
        if not _can_feed(outputs[str(output)], inputs[name]):
            raise invalid_input(
                f"'state' feeds input {inputs[name]} from output {outputs[str(output)]}, which differs."
            )
    shapes = {}
    if "call" in description and examples:  # under PyTorch, inputs have no fixed sizes
        with suppress(GraphferryError):
            values = read_inputs([*inputs.values()], read_arguments(examples[0], list(inputs), "Example"))
            shapes = {name: x.shape for name in pairs if isinstance(x := values.get(name), np.ndarray)}
    return {"state": pairs, "state_plan": {"example_shapes": shapes}}


def _can_feed(output: TensorSpec, port: TensorSpec) -> bool:
    if (output.dtype, output.kind) != (port.dtype, port.kind):
        return False
    if output.shape is None or port.shape is None:
        return True
    return len(output.shape) == len(port.shape) and all(
        a == b for a, b in zip(output.shape, port.shape, strict=True) if isinstance(a, int) and isinstance(b, int)
    )
