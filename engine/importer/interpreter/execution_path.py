"""Records the branches and loop iterations that one call with real tensors takes."""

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

_HEADROOM = 20
Side = tuple[Node, bool]
"""An `If` node and which branch it takes, or a `Loop` node and whether it continues."""


class EndlessError(Exception):
    """A loop exceeded its limits. PyTorch's executor cannot be interrupted, so it must not be given this input."""


@dataclass(frozen=True)
class Limits:
    rounds: float = 1000
    seconds: float = 5.0
    """CPU time, so that the machine's load does not affect the limit."""


NO_LIMITS = Limits(math.inf, math.inf)


@dataclass
class ExecutionPath:
    decisions: list[bool] = field(default_factory=list)
    """The outcome at each branch, and before each loop iteration."""
    sides: set[Side] = field(default_factory=set)
    rounds: int = 0
    steps: int = 0
    seconds: float = 0.0
    returned: bool = False

    def widen(self, limits: Limits) -> Limits:
        """Limits that leave ample room for calls like this one."""
        return Limits(max(limits.rounds, _HEADROOM * self.rounds), max(limits.seconds, _HEADROOM * self.seconds))


class Recorder(Interpreter):
    """Each branch in `forced` is taken the first time that the call reaches its node, whatever the condition."""

    def __init__(self, script: Script, limits: Limits, forced: Collection[Side] = ()) -> None:
        super().__init__(script)
        self._forced = dict(forced)
        self.course = ExecutionPath()
        self._limits, self._started = limits, time.thread_time()

    def follow(self, arguments: Sequence[Any]) -> ExecutionPath:
        """Records the path until the call returns or fails. Errors are ignored: running PyTorch itself reports them."""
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
        course.decisions.append(taken := self._forced.pop(node, bool(condition)))
        course.sides.add((node, taken))
        if node.kind == "prim::Loop":
            course.rounds += 1
            course.seconds = time.thread_time() - self._started
            if course.rounds > self._limits.rounds or course.seconds > self._limits.seconds:
                raise EndlessError(f"{self.origin(node)} does not seem to end")
        return taken
