"""What a model takes, and how to call it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from engine.errors import summarise
from engine.importer.interface.pytree import Slot
from engine.importer.interpreter.execution_path import EndlessError, ExecutionPath, Limits, Recorder, Side
from engine.importer.ir.script import Script
from engine.tensors.ports import Axis

PYTORCH_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, torch.jit.Error)
Given = list[Any]
"""For each input: a tensor (0-d for a number), a list of tensors, text, or None where it is left out."""


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    kind: str
    """That of its slot."""
    axes: tuple[Axis, ...] | None
    """As the signature gives them; None where it is silent."""
    optional: bool = False
    default: Any = None
    """Of a number or a text."""

    @property
    def is_list(self) -> bool:
        return self.kind in ("sequence", "numbers")


@dataclass
class Interface:
    script: Script
    slots: list[Slot]
    """One for each argument."""
    inputs: list[Input]
    examples: list[Given] = field(default_factory=list)
    """The first, which drives the export, is the one that leaves the fewest inputs out."""
    made_up: bool = False
    """Whether the first example's values are ours."""
    warnings: list[dict[str, str]] = field(default_factory=list)
    limits: Limits = field(default_factory=Limits)

    def by_name(self, given: Sequence[Any]) -> dict[str, Any]:
        return {entry.name: datum for entry, datum in zip(self.inputs, given, strict=True) if datum is not None}

    def sample(self, position: int) -> Any:
        """A value for this input, or None for an optional one that nothing gives a value."""
        values = (*(example[position] for example in self.examples), self.inputs[position].default)
        return next((value for value in values if value is not None), None)

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        named = self.by_name(given)
        pairs = zip(self.slots, self.script.arguments, strict=True)
        return [slot.fill(named, argument.default) for slot, argument in pairs]

    def run(self, given: Sequence[Any]) -> Any:
        with self.script.attributes.holding({}):
            return self.script.run(self.arguments(given))

    @cached_property
    def example_result(self) -> Any:
        return self.run(self.examples[0])

    def course(
        self, given: Sequence[Any], state: Mapping[str, Any] | None = None, forced: Collection[Side] = ()
    ) -> ExecutionPath:
        """The branches and rounds that PyTorch takes. Raises `EndlessError` far beyond the examples' own."""
        with self.script.attributes.holding(state or {}):
            return Recorder(self.script, self.limits, forced).follow(self.arguments(given))

    def failure(self, given: Sequence[Any], *, trusted: bool = False) -> str | None:
        """Why PyTorch does not take these inputs, or None if it does. Inputs of our own might never end a loop."""
        try:
            if self.script.has_loops and not trusted:
                self.course(given)
            self.run(given)
        except (EndlessError, *PYTORCH_ERRORS) as error:
            return summarise(error)
        return None
