"""Statistics of each model and of the whole pool, for `/metrics` and `/v2`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.scheduler.batching import MAX_BATCH_ROWS
from engine.scheduler.types import PendingRequest


@dataclass(slots=True)
class Total:
    count: int = 0
    seconds: float = 0.0

    def add(self, count: int, seconds: float) -> None:
        self.count += count
        self.seconds += seconds


@dataclass(slots=True)
class ModelStats:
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

    def ran(self, jobs: Sequence[PendingRequest], sent: float, seconds: float) -> int:
        """Gives the number of rows."""
        count, rows, arrivals = 0, 0, 0.0
        for job in jobs:
            rows += job.rows
            count += job.requests
            arrivals += job.requests * job.arrived
        self.succeeded.add(count, count * time.monotonic() - arrivals)
        self.queued.add(count, max(0.0, count * sent - arrivals))
        self.computed.add(count, count * seconds)
        inferences = rows if jobs[0].model.batchable else count  # otherwise axis 0 need not be a batch
        self.batches[min(inferences, MAX_BATCH_ROWS)].add(1, seconds)
        self.rows += inferences
        self.last_used = time.time()
        return rows


@dataclass(slots=True)
class Usage:
    """Of one device since the start."""

    runs: int = 0
    seconds: float = 0.0
    restarts: int = 0
    shortages: int = 0
    """Runs that found too little memory."""


@dataclass(frozen=True)
class DeviceState:
    workers: int
    busy_workers: int
    sessions: int
    memory: int
    """What its loaded models count as, in bytes."""
    budget: int
    usage: Usage


@dataclass(frozen=True)
class PoolStats:
    queued: int
    queued_bytes: int
    quarantined: int
    batches: dict[int, int]
    """Runs since the start, by the number of requests that they served, which is bounded."""
    devices: dict[str, DeviceState]
    """By `Share.place`."""
