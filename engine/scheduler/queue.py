"""The queue: a line for each model, served so that each gets the same share of the workers' time."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Hashable, Sequence

from engine.errors import Code, GraphferryError
from engine.scheduler.batch_policy import QUICK_SECONDS, BatchPolicy
from engine.scheduler.batching import MAX_BATCH_ROWS, MOST_BYTES
from engine.scheduler.stats import ModelStats
from engine.scheduler.types import PendingRequest
from engine.settings import EngineSettings

_MOST_LAYOUTS = 512
_FRONT_SECONDS = 0.00003
_TRIP_RUNS, _TRIP_SECONDS = 16, 0.032
"""Requests that cannot be merged travel to a worker together, up to this many and this much work."""
SHORT_LINE = 128
"""So many may wait however slow their model is, since a pool of clients who each wait their turn is no overload."""
_BURST_SECONDS, _BURST_FACTOR = 2, 6
"""Until its first has waited this long, a line may hold so many times --max-queue-seconds."""


class ModelQueue:
    """One model's waiting requests, and what is known of its speed."""

    def __init__(self) -> None:
        self.jobs: deque[PendingRequest] = deque()
        self.running = 0
        self.served = 0.0
        """Seconds of the workers' time."""
        self.promised = 0.0
        """What its running requests are expected to add. A guess can be far out, so it never moves the clock."""
        self.delay = 0.0
        """Seconds that it has waited for far workers since its model was last loaded."""
        self.held_until = 0.0
        """Its requests wait for a trip that is about to end. A second worker would only halve the batches."""
        self.repeatable = False
        """How its model's sessions were loaded."""
        self.refusal: GraphferryError | None = None
        """The answer to all that is left of its requests, once its model must not run any more."""
        self.refused_since = math.inf
        self.stats = ModelStats()
        self._paces: dict[Hashable, BatchPolicy] = {}

    def pace(self, job: PendingRequest) -> BatchPolicy:
        if (pace := self._paces.get(job.layout)) is None:
            if len(self._paces) >= _MOST_LAYOUTS:
                del self._paces[next(iter(self._paces))]
            pace = self._paces[job.layout] = BatchPolicy()
        return pace

    def expected(self, job: PendingRequest) -> float | None:
        """Its seconds on one core, if the like has run before."""
        seconds = self.pace(job).row_seconds
        return None if seconds is None else seconds * job.rows

    def is_nimble(self, job: PendingRequest) -> bool:
        """Whether one worker, merging its like, runs them quicker than a front reads and answers them."""
        return self.pace(job).merged_row_seconds * job.rows < _FRONT_SECONDS

    def fail(self, job: PendingRequest, error: GraphferryError) -> None:
        if job.requests == 1:  # those that a front has merged come again, one by one
            self.stats.failed.add(1, time.monotonic() - job.arrived)
        job.finish(error)

    def take(self, workers: int, batch_seconds: float, *, far: bool) -> list[list[PendingRequest]]:
        """The runs for one trip to a worker, each of one job or of several merged. Nothing waits for company.

        A `far` worker gets its next slow run in its other lane instead, where that is copied while this one computes.
        """
        first = self.jobs.popleft()
        pace = self.pace(first)
        if not self.jobs or first.suspect or pace.row_seconds is None:
            return [[first]]
        is_quick = pace.row_seconds * first.rows < QUICK_SECONDS
        fair_share = math.ceil((len(self.jobs) + 1 + self.running) / workers)
        if not first.alone and pace.should_merge():
            most_rows = min(pace.most_rows, batch_seconds / max(pace.row_seconds, 1e-9))
            return [self._like(first, MAX_BATCH_ROWS if is_quick else fair_share, most_rows, merging=True)]
        most_rows = _TRIP_SECONDS / max(pace.row_seconds, 1e-9)
        if first.model.unbounded or (far and not is_quick) or most_rows < first.rows + 1:
            return [[first]]
        return [[job] for job in self._like(first, min(_TRIP_RUNS, fair_share), most_rows, merging=False)]

    def _like(self, first: PendingRequest, most_jobs: int, most_rows: float, *, merging: bool) -> list[PendingRequest]:
        taken = [first]
        passed: list[PendingRequest] = []
        jobs, layout, rows, size = self.jobs, first.layout, first.rows, first.size
        while jobs and len(taken) < most_jobs and len(passed) < MAX_BATCH_ROWS:
            job = jobs.popleft()
            fits = job.layout == layout and rows + job.rows <= most_rows and size + job.size <= MOST_BYTES
            if fits and not (job.alone if merging else job.suspect or job.model.repeatable != first.model.repeatable):
                taken.append(job)
                rows += job.rows
                size += job.size
            else:
                passed.append(job)
        jobs.extendleft(reversed(passed))
        return taken


class FairQueue:
    def __init__(self, config: EngineSettings) -> None:
        self._config, self._most_bytes = config, config.max_queue_mb << 20
        self.lines: dict[str, ModelQueue] = {}
        self._active: dict[ModelQueue, None] = {}
        self.count = self.bytes = 0
        self._clock = 0.0
        self.next_expiry = math.inf

    def add(self, job: PendingRequest) -> bool:
        """Whether there was room."""
        if self.count and (self.count >= self._config.max_queue or self.bytes + job.size > self._most_bytes):
            return False
        line = self.lines.get(job.model.key) or self.lines.setdefault(job.model.key, ModelQueue())
        if not line.jobs:
            self._activate(line)
        line.jobs.append(job)
        self.count += 1
        self.bytes += job.size
        if (limit := job.arrived + self._config.queue_timeout) < job.deadline:
            job.deadline = limit
        if job.deadline < self.next_expiry:
            self.next_expiry = job.deadline
        return True

    def full(self) -> GraphferryError:
        detail = (
            f"The queue is full ({self.count} requests, {self.bytes >> 20} MiB). "
            "Retry shortly, or raise --max-queue and --max-queue-mb."
        )
        return GraphferryError(Code.OVERLOADED, detail)

    def check_wait(self, job: PendingRequest, workers: int) -> None:
        """Raises if its model's line is so long that a refusal now serves it better than an answer then."""
        line = self.lines.get(job.model.key)
        if not line or len(line.jobs) < SHORT_LINE:
            return
        first = line.jobs[0]
        seconds = len(line.jobs) * (line.expected(first) or 0) / max(workers, 1)
        is_burst = job.arrived - first.arrived < _BURST_SECONDS
        if seconds > self._config.max_queue_seconds * (_BURST_FACTOR if is_burst else 1):
            detail = (
                f"This model has {len(line.jobs)} requests waiting, which will take about {seconds:.0f} s. "
                "Retry shortly, or raise --max-queue-seconds."
            )
            raise GraphferryError(Code.OVERLOADED, detail)

    def add_again(self, line: ModelQueue, jobs: Sequence[PendingRequest], *, alone: bool = True) -> None:
        """At the head of their line. They met their deadline when they first left."""
        for job in reversed(jobs):
            if job.done and line.refusal:
                line.fail(job, line.refusal)
            elif job.is_awaited:
                job.alone, job.deadline = job.alone or alone, time.monotonic() + self._config.queue_timeout
                self.next_expiry = min(self.next_expiry, job.deadline)
                self._activate(line)
                line.jobs.appendleft(job)
                self.count += 1
                self.bytes += job.size

    def remove(self, job: PendingRequest) -> None:
        if (line := self.lines.get(job.model.key)) and job in line.jobs:
            line.jobs.remove(job)
            self._left(line, [job])

    def displace(self, newcomer: PendingRequest) -> bool:
        """Refuses the last of the longest line instead, so that one model cannot fill the queue against the rest."""
        longest = max(self._active, key=lambda line: len(line.jobs))
        own = self.lines.get(newcomer.model.key)
        if len(longest.jobs) <= (len(own.jobs) if own else 0) + 1:
            return False
        error, job = self.full(), longest.jobs.pop()
        self._left(longest, [job])
        longest.fail(job, error)
        return True

    def in_turn(self) -> list[ModelQueue]:
        return sorted(self._active, key=lambda line: line.served + line.promised)

    def take(self, line: ModelQueue, workers: int, batch_seconds: float, *, far: bool) -> list[list[PendingRequest]]:
        self._clock = min(each.served for each in self._active)  # a newcomer starts level with the least served
        runs = line.take(workers, batch_seconds, far=far)
        for jobs in runs:
            self._left(line, jobs)
        return runs

    def expire(self, now: float) -> None:
        if now >= self.next_expiry:
            self.next_expiry = math.inf
            detail = (
                "The request's deadline passed while it waited for a worker. "
                "Retry, or raise its timeout or --queue-timeout."
            )
            self.fail(GraphferryError(Code.TIMEOUT, detail), now)

    def fail_line(self, line: ModelQueue, error: GraphferryError) -> None:
        jobs, line.jobs = line.jobs, deque()
        self._left(line, jobs)
        for job in jobs:
            line.fail(job, error)

    def fail(self, error: GraphferryError, due_by: float = math.inf) -> None:
        failed: list[tuple[ModelQueue, PendingRequest]] = []
        for line in list(self._active):
            due = [job for job in line.jobs if job.deadline <= due_by]
            line.jobs = deque(job for job in line.jobs if job.deadline > due_by)
            self.next_expiry = min([self.next_expiry, *(job.deadline for job in line.jobs)])
            self._left(line, due)
            failed += [(line, job) for job in due]
        for line, job in failed:  # last, since a caller who hears of it may submit again
            line.fail(job, error)

    def _activate(self, line: ModelQueue) -> None:
        line.served = max(line.served, self._clock)  # time spent idle is not saved up
        self._active[line] = None

    def _left(self, line: ModelQueue, jobs: Sequence[PendingRequest]) -> None:
        self.count -= len(jobs)
        for job in jobs:
            self.bytes -= job.size
        if not line.jobs:
            self._active.pop(line, None)
