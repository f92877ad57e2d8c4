"""Records the branches and loop iterations that one call with real tensors takes."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.interpreter import Interpreter
from engine.importer.ir.script import Script, ScriptNode
from engine.torch_private import Op

ORDERINGS = ("aten::topk", "aten::sort", "aten::argsort")
_HEADROOM = 20
_LAYERS = re.compile(r"aten::(_?convolution|conv\dd|linear)")
Branch = tuple[ScriptNode, bool]
"""An `If` node and which branch it takes, or a `Loop` node and whether it continues."""


class LoopLimitError(Exception):
    """A loop exceeded its limits. PyTorch's executor cannot be interrupted, so it must not be given this input."""


@dataclass(frozen=True)
class LoopLimits:
    iterations: float = 1000
    seconds: float = 5.0
    """CPU time, so that the machine's load does not affect the limit."""


NO_LIMITS = LoopLimits(math.inf, math.inf)


@dataclass
class ExecutionPath:
    decisions: list[bool] = field(default_factory=list)
    """The outcome at each branch, and before each loop iteration."""
    branches: set[Branch] = field(default_factory=set)
    iterations: int = 0
    steps: int = 0
    elements: int = 0
    """How many tensor elements it computed."""
    multiply_adds: int = 0
    """Those of its convolutions and linear layers."""
    has_ordering: bool = False
    """Whether it sorts anything, after which equal values may be in any order."""
    seconds: float = 0.0
    returned: bool = False

    def widen(self, limits: LoopLimits) -> LoopLimits:
        """Limits that leave ample room for calls like this one."""
        return LoopLimits(
            max(limits.iterations, _HEADROOM * self.iterations), max(limits.seconds, _HEADROOM * self.seconds)
        )


class PathRecorder(Interpreter):
    """Each branch in `forced` is taken the first time that the call reaches its node, whatever the condition."""

    def __init__(self, script: Script, limits: LoopLimits, forced: Collection[Branch] = ()) -> None:
        super().__init__(script)
        self._forced = dict(forced)
        self.path = ExecutionPath()
        self._limits, self._started = limits, time.thread_time()

    def follow(self, arguments: Sequence[Any]) -> ExecutionPath:
        """Records the path until the call returns or fails. Errors are ignored: running PyTorch itself reports them."""
        try:
            with self.script.calling(arguments) as copies:
                self.run(copies)
            self.path.returned = True
        except LoopLimitError:
            raise
        except Exception:
            pass
        self.path.steps = self.step
        return self.path

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        result = super().apply(node, op, args)
        self.path.has_ordering |= node.kind in ORDERINGS or node.kind == "torchvision::nms"
        if isinstance(result, Tensor) and not operators.is_view(op):
            self.path.elements += result.numel()
            if _LAYERS.fullmatch(node.kind):
                self.path.multiply_adds += result.numel() * math.prod(args[1].shape[1:])
        return result

    def decide(self, node: ScriptNode, condition: Any) -> bool:
        path = self.path
        path.decisions.append(taken := self._forced.pop(node, bool(condition)))
        path.branches.add((node, taken))
        if node.kind == "prim::Loop":
            path.iterations += 1
            path.seconds = time.thread_time() - self._started
            if path.iterations > self._limits.iterations or path.seconds > self._limits.seconds:
                raise LoopLimitError(f"{self.origin(node)} does not seem to end")
        return taken
