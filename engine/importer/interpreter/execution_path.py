"""The course that one real call takes through a program's branches and loops."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from engine.importer.interpreter.interpreter import Interpreter
from engine.importer.ir.attributes import cloned
from engine.importer.ir.script import Node, Script

_LEEWAY = 20
Side = tuple[Node, bool]
"""Of a branch, or whether a loop goes on."""


class EndlessError(Exception):
    """A loop that may never end. PyTorch's own executor cannot be stopped, so it must not be given this input."""


@dataclass(frozen=True)
class Limits:
    rounds: float = 1000
    seconds: float = 5.0
    """Of CPU time, which the machine's load does not change."""


NO_LIMITS = Limits(math.inf, math.inf)


@dataclass
class ExecutionPath:
    decisions: list[bool] = field(default_factory=list)
    """At each branch, and before each round of a loop."""
    sides: set[Side] = field(default_factory=set)
    rounds: int = 0
    steps: int = 0
    seconds: float = 0.0
    returned: bool = False

    def widen(self, limits: Limits) -> Limits:
        """Limits that leave ample room for calls like this one."""
        return Limits(max(limits.rounds, _LEEWAY * self.rounds), max(limits.seconds, _LEEWAY * self.seconds))


class Recorder(Interpreter):
    """Each of the `forced` sides is taken the first time that the call gets there, whatever its condition."""

    def __init__(self, script: Script, limits: Limits, forced: Collection[Side] = ()) -> None:
        super().__init__(script)
        self._forced = dict(forced)
        self.course = ExecutionPath()
        self._limits, self._started = limits, time.thread_time()

    def follow(self, arguments: Sequence[Any]) -> ExecutionPath:
        """As far as the call gets. Why it fails is for PyTorch itself to say."""
        try:
            with torch.no_grad():
                self.run(cloned(arguments))
            self.course.returned = True
        except EndlessError:
            raise
        except Exception:
            pass
        self.course.steps = self.step
        return self.course

    def decide(self, node: Node, condition: Any) -> bool:
        course = self.course
        course.decisions.append(side := self._forced.pop(node, bool(condition)))
        course.sides.add((node, side))
        if node.kind == "prim::Loop":
            course.rounds += 1
            course.seconds = time.thread_time() - self._started
            if course.rounds > self._limits.rounds or course.seconds > self._limits.seconds:
                raise EndlessError(f"{self.origin(node)} does not seem to end")
        return side
