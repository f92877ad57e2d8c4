"""What tracing knows about a loop and the rows that it indexes, noted on the nodes for `loop_passes`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy

PROGRESS, ROWS = "progress", "rows"
"""Keys of a node's `meta`."""
ONE_SHAPE = "one shape"
"""In the `meta` of a body's input that is a list whose items all have the same shape."""


@dataclass(frozen=True)
class Progress:
    """How a loop's symbols change from one iteration to the next."""

    invariant: frozenset[Any]
    steps: Mapping[Any, Any]
    """What each iteration adds to the index and to each counter."""

    def step_of(self, term: Any) -> Any:
        """What each iteration adds to `term`, or None if that may vary."""
        if not term.free_symbols <= self.invariant | self.steps.keys():
            return None
        step = sympy.expand(term.xreplace({symbol: symbol + by for symbol, by in self.steps.items()}) - term)
        return step if step.free_symbols <= self.invariant else None


@dataclass(frozen=True)
class Rows:
    """The range that a node reads or writes along one axis, as the model gave it: it may count from the end."""

    dim: int
    start: Any
    stop: Any
    """None for the end of the axis."""
