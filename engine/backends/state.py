"""Describes the state that a model carries from one request of a sequence to the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import orjson

from engine.tensors.ports import Axis, TensorSpec

STEPS = ""
"""A name that no input or output has. In a run for sequences, this input has a row for each request: the handle of the
state to read, or 0 at the start, and the handle to keep the new state under. This output has each new state's bytes."""
ROW_COUNT: Literal["rows"] = "rows"
BatchAxis: TypeAlias = int | Literal["rows"] | None
"""The axis that holds a tensor's rows. None if a whole batch shares it, and `ROW_COUNT` if it is their number."""


@dataclass(frozen=True)
class StatePlan:
    outputs: dict[str, str]
    """For each state input, the output that has its next value."""
    inputs: list[TensorSpec]
    """All of the model's inputs."""
    output_shapes: dict[str, list[Axis]] = field(default_factory=dict)
    """For each state input, its output's shape. That often fixes sizes that the input leaves free."""
    example_shapes: dict[str, list[int]] = field(default_factory=dict)
    """For state inputs whose sizes the model does not declare."""
    input_axes: dict[str, BatchAxis] = field(default_factory=dict)
    output_axes: dict[str, BatchAxis] = field(default_factory=dict)
    """Both are empty unless the rows of different sequences are proved to be independent."""

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> StatePlan | None:
        """None for a model without state. That is found inside a PyTorch model, or declared by the option `state`."""
        sides = description["inputs"], description["outputs"]
        found = ([port["name"] for port in side if port.get("role") == "state"] for side in sides)
        outputs = dict(zip(*found, strict=False)) | dict(description.get("state", {}))
        if not outputs or any(port["name"] == STEPS for side in sides for port in side):
            return None
        shapes = {port["name"]: port["shape"] or [] for port in sides[1]}
        output_shapes = {name: shapes[output] for name, output in outputs.items()}
        return cls(outputs, [*map(TensorSpec.from_json, sides[0])], output_shapes, **description.get("state_plan", {}))

    def to_json(self) -> str:
        return orjson.dumps(vars(self) | {"inputs": [port.to_json() for port in self.inputs]}).decode()

    @classmethod
    def from_json(cls, text: str) -> StatePlan:
        fields = orjson.loads(text)
        return cls(**fields | {"inputs": [*map(TensorSpec.from_json, fields["inputs"])]})
