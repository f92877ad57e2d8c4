"""How long a model takes on requests of one layout, and whether merging them pays."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

from engine.scheduler.batching import MAX_BATCH_ROWS

QUICK_SECONDS = 0.001
"""Below this, the trip to a worker costs about as much as the run."""
_TRIP_SECONDS = 0.00005
_SAMPLES = 5
_LEAST_PAIRS, _MOST_PAIRS = 9, 31
_GAIN = 0.97
_RETRIAL_SHARE = 0.004
"""Of the time, what trying the slower way again may cost. A close verdict needs many tries: the load changes, and fresh
memory slows the first merged runs."""
_SOONEST_RETRIAL, _LATEST_RETRIAL = 8, 1024


class BatchPolicy:
    def __init__(self) -> None:
        self.row_seconds: float | None = None
        """A slowly fading maximum."""
        self.most_rows = MAX_BATCH_ROWS
        """In a merged run. It is halved when one runs out of memory."""
        self.merging_pays = False
        self.merged_row_seconds = math.inf
        """At best, with its share of the trip."""
        self._merged: deque[float] = deque(maxlen=_SAMPLES)
        """A row's seconds in the latest merged runs."""
        self._latest: tuple[bool, float] | None = None
        self._ratios: deque[float] = deque(maxlen=_MOST_PAIRS)
        """Of a row's seconds merged and alone, in runs that followed each other, since a machine's speed wanders."""
        self._choices, self._retrial = 0, _SOONEST_RETRIAL
        """One choice in this many goes the way that lost."""

    def record(self, seconds: float, rows: int, *, merged: bool, comparable: bool) -> None:
        """A run with other threads than the model has under load is not `comparable`."""
        self.row_seconds = max(seconds / rows, 0.9 * (self.row_seconds or 0))
        if not comparable:
            return
        cost = (seconds + _TRIP_SECONDS) / rows
        before, self._latest = self._latest, (merged, cost)
        if merged:
            self._merged.append(cost)
            self.merged_row_seconds = min(self._merged)
        if before and before[0] != merged:
            self._ratios.append(cost / before[1] if merged else before[1] / cost)
            self.merging_pays = 2 * sum(ratio < _GAIN for ratio in self._ratios) > len(self._ratios)
            ratio = median(self._ratios)
            loss = (1 / ratio if self.merging_pays else ratio) - 1
            self._retrial = min(max(round(loss / _RETRIAL_SHARE), _SOONEST_RETRIAL), _LATEST_RETRIAL)

    def should_merge(self) -> bool:
        """Asked whenever there is something to merge. Both ways are tried in turn first."""
        if len(self._ratios) < _LEAST_PAIRS:
            return self._latest is not None and not self._latest[0]
        self._choices = (self._choices + 1) % self._retrial
        return self.merging_pays == bool(self._choices)
