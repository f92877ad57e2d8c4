"""How long a model takes on requests of one layout, and whether merging them pays."""

from __future__ import annotations

import math
from collections import deque

from engine.pool.merging import MOST_ROWS

QUICK_SECONDS = 0.001
"""Below this, the trip to a worker costs about as much as the run."""
_TRIP_SECONDS = 0.00005
_SAMPLES = 5
_GAIN = 0.97
_RETRIAL = 64
"""One run in this many goes the way that lost, since the load may have changed."""


class Pace:
    def __init__(self) -> None:
        self.row_seconds: float | None = None
        """A slowly fading maximum."""
        self.most_rows = MOST_ROWS
        """In a merged run. It is halved when one runs out of memory."""
        self._alone: deque[float] = deque(maxlen=_SAMPLES)
        self._merged: deque[float] = deque(maxlen=_SAMPLES)
        self._choices = 0

    def record(self, seconds: float, rows: int, *, merged: bool, comparable: bool) -> None:
        """A run with other threads than the model has under load is not `comparable`."""
        self.row_seconds = max(seconds / rows, 0.9 * (self.row_seconds or 0))
        if comparable:
            (self._merged if merged else self._alone).append((seconds + _TRIP_SECONDS) / rows)

    @property
    def merging_pays(self) -> bool:
        # Noise only ever adds time, so the best runs are compared.
        return bool(self._alone and self._merged) and min(self._merged) < _GAIN * min(self._alone)

    @property
    def merged_row_seconds(self) -> float:
        """At best, with its share of the trip."""
        return min(self._merged, default=math.inf)

    def should_merge(self) -> bool:
        """Asked whenever there is something to merge. Both ways are tried first."""
        self._choices += 1
        if min(len(self._alone), len(self._merged)) < _SAMPLES:
            return len(self._merged) < len(self._alone)
        return self.merging_pays == bool(self._choices % _RETRIAL)
