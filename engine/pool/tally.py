"""What a model has done since the start."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.pool.job import Job
from engine.pool.merging import MOST_ROWS


@dataclass(slots=True)
class Total:
    count: int = 0
    seconds: float = 0.0

    def add(self, count: int, seconds: float) -> None:
        self.count += count
        self.seconds += seconds


@dataclass(slots=True)
class Tally:
    succeeded: Total = field(default_factory=Total)
    failed: Total = field(default_factory=Total)
    queued: Total = field(default_factory=Total)
    computed: Total = field(default_factory=Total)
    batches: defaultdict[int, Total] = field(default_factory=lambda: defaultdict(Total))
    """Runs by their number of inferences."""
    rows: int = 0
    last_used: float = 0.0
    unloaded: bool = False
    """On request, and not used since."""

    def ran(self, jobs: Sequence[Job], sent: float, seconds: float) -> int:
        """Gives the number of rows."""
        count, rows, arrivals = 0, 0, 0.0
        for job in jobs:
            rows += job.rows
            count += job.requests
            arrivals += job.requests * job.arrived
        self.succeeded.add(count, count * time.monotonic() - arrivals)
        self.queued.add(count, max(0.0, count * sent - arrivals))
        self.computed.add(count, count * seconds)
        inferences = rows if jobs[0].model.mergeable else count  # otherwise axis 0 need not be a batch
        self.batches[min(inferences, MOST_ROWS)].add(1, seconds)
        self.rows += inferences
        self.last_used = time.time()
        return rows
