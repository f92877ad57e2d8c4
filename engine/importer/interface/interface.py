"""A model's inputs, its examples, and how to call it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from engine.errors import summarise
from engine.importer.interface.pytree import InputTree
from engine.importer.interpreter.execution_path import Branch, ExecutionPath, LoopLimitError, LoopLimits, PathRecorder
from engine.importer.ir.script import Script
from engine.tensors.ports import Axis

PYTORCH_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, torch.jit.Error)
InputValues = list[Any]
"""For each input: a tensor (0-d for a number), a list of tensors, a string, or None if it is omitted."""


@dataclass(frozen=True, eq=False)
class InputSpec:
    name: str
    kind: str
    """One of the leaf kinds of `InputTree`."""
    axes: tuple[Axis, ...] | None
    """The axes that the signature declares, or None if it declares none."""
    optional: bool = False
    default: Any = None
    """The default of a number or string argument."""

    @property
    def is_list(self) -> bool:
        return self.kind in ("sequence", "numbers")


@dataclass
class Interface:
    script: Script
    input_trees: list[InputTree]
    """One for each argument."""
    inputs: list[InputSpec]
    examples: list[InputValues] = field(default_factory=list)
    """The first example, which is the one traced, omits the fewest inputs."""
    is_synthetic: bool = False
    """Whether the first example's values were generated rather than given by the user."""
    warnings: list[dict[str, str]] = field(default_factory=list)
    limits: LoopLimits = field(default_factory=LoopLimits)
    caches: frozenset[str] | None = None
    """Set by `find_caches`."""

    def by_name(self, given: Sequence[Any]) -> dict[str, Any]:
        return {entry.name: datum for entry, datum in zip(self.inputs, given, strict=True) if datum is not None}

    def sample(self, position: int) -> Any:
        """A value for this input from any example or its default. None for an optional input that has neither."""
        values = (*(example[position] for example in self.examples), self.inputs[position].default)
        return next((value for value in values if value is not None), None)

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        named = self.by_name(given)
        pairs = zip(self.input_trees, self.script.arguments, strict=True)
        return [tree.fill(named, argument.default) for tree, argument in pairs]

    def run(self, given: Sequence[Any]) -> Any:
        with self.script.attributes.holding({}):
            return self.script.run(self.arguments(given))

    @cached_property
    def example_result(self) -> Any:
        return self.run(self.examples[0])

    def execution_path(
        self, given: Sequence[Any], state: Mapping[str, Any] | None = None, forced: Collection[Branch] = ()
    ) -> ExecutionPath:
        """The branches and iterations that PyTorch takes. Raises if a loop runs far longer than in the examples."""
        with self.script.attributes.holding(state or {}):
            return PathRecorder(self.script, self.limits, forced).follow(self.arguments(given))

    def failure(self, given: Sequence[Any], *, trusted: bool = False) -> str | None:
        """Why PyTorch rejects these inputs, or None. Unless `trusted`, they are first checked for endless loops."""
        try:
            if self.script.has_loops and not trusted:
                self.execution_path(given)
            self.run(given)
        except (LoopLimitError, *PYTORCH_ERRORS) as error:
            return summarise(error)
        return None
