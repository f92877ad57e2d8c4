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
    """Whether a client unloaded it, and it has not been used since."""

    def record_run(self, run: Sequence[PendingRequest], sent: float, seconds: float) -> None:
        count, rows, arrivals = 0, 0, 0.0
        for request in run:
            rows += request.rows
            count += request.count
            arrivals += request.count * request.arrived
        self.succeeded.add(count, count * time.monotonic() - arrivals)
        self.queued.add(count, max(0.0, count * sent - arrivals))
        self.computed.add(count, count * seconds)
        inferences = rows if run[0].model.batchable else count  # otherwise axis 0 need not be a batch
        self.batches[min(inferences, MAX_BATCH_ROWS)].add(1, seconds)
        self.rows += inferences
        self.last_used = time.time()


@dataclass(slots=True)
class Usage:
    """One device's totals since the server started."""

    runs: int = 0
    seconds: float = 0.0
    restarts: int = 0
    out_of_memory: int = 0
    """Runs that ran out of memory."""


@dataclass(frozen=True)
class DeviceState:
    workers: int
    busy_workers: int
    sessions: int
    memory: int
    """The estimated bytes of its loaded models."""
    budget: int
    usage: Usage


@dataclass(frozen=True)
class SequenceStats:
    open: int
    bytes: int
    lost: dict[str, int]
    """Since the server started, by the kind of cause."""


@dataclass(frozen=True)
class PoolStats:
    queued: int
    queued_bytes: int
    quarantined: int
    batches: dict[int, int]
    """Runs since the server started, by the number of requests that each served, up to `MAX_BATCH_ROWS`."""
    devices: dict[str, DeviceState]
    """By `WorkerSpec.device_id`."""
    sequences: SequenceStats
