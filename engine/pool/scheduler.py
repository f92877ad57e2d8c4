"""The queue, and the choice of a worker for each request. It does no I/O, so any kind of worker can sit behind it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from engine.errors import Code, GraphferryError
from engine.pool import wire
from engine.pool.wire import Message

_QUICK_SECONDS = 0.001
_QUICK_DEPTH = 16
"""A quick request may wait at a worker, behind other quick ones: the trip there costs more than the run."""


@dataclass(eq=False, slots=True)
class Job:
    request: Message
    reply: Callable[[Message], None]
    quick: bool = False
    retried: bool = False

    def fail(self, error: GraphferryError) -> None:
        self.reply(wire.failed(self.request.ticket, error))


class Worker(Protocol):
    def holds(self, model: bytes) -> bool: ...

    def run(self, request: Message) -> None:
        """Answers later through `Scheduler.finished`, in order. Raises `GraphferryError` if it cannot start."""


@dataclass(eq=False, slots=True)
class _Load:
    jobs: deque[Job] = field(default_factory=deque)
    since: float = 0.0
    """When the first of the jobs started."""


class Scheduler:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._queue: deque[Job] = deque()
        self._bytes = 0
        self._loads: dict[Worker, _Load] = {}
        self._slowest: dict[bytes, tuple[float, int]] = {}
        """For each model, a slowly fading maximum of its run time, and the largest request that went into it."""

    @property
    def workers(self) -> int:
        return len(self._loads)

    def submit(self, job: Job) -> None:
        size = len(job.request.payload)
        if self._queue and (len(self._queue) >= self._max_requests or self._bytes + size > self._max_bytes):
            detail = (
                f"The queue is full ({len(self._queue)} requests, {self._bytes >> 20} MiB). "
                "Retry shortly, or raise --max-queue and --max-queue-mb."
            )
            job.fail(GraphferryError(Code.OVERLOADED, detail))
            return
        seconds, largest = self._slowest.get(job.request.label, (1.0, 0))
        job.quick = seconds < _QUICK_SECONDS and size <= largest
        self._queue.append(job)
        self._bytes += size
        self._dispatch()

    def joined(self, worker: Worker) -> None:
        self._loads[worker] = _Load()
        self._dispatch()

    def finished(self, worker: Worker, answer: Message) -> None:
        load = self._loads[worker]
        job = load.jobs.popleft()
        load.since = time.monotonic()
        if answer.kind == wire.RESULT:
            seconds, largest = self._slowest.get(job.request.label, (0.0, 0))
            self._slowest[job.request.label] = (
                max(seconds * 0.9, float(answer.label)),
                max(largest, len(job.request.payload)),
            )
        job.reply(answer._replace(ticket=job.request.ticket))
        self._dispatch()

    def left(self, worker: Worker, error: GraphferryError) -> None:
        """Only the request that it was running can fail. If that was not to blame, it gets one more try.

        Of several quick ones, nobody knows which was running, so each runs again on its own.
        """
        jobs = self._loads.pop(worker, _Load()).jobs
        if len(jobs) == 1 and (error.code != Code.WORKER_CRASHED or jobs[0].retried):
            jobs.popleft().fail(error)
        for job in jobs:
            job.quick, job.retried = False, len(jobs) == 1
        self._queue.extendleft(reversed(jobs))
        self._bytes += sum(len(job.request.payload) for job in jobs)
        self._dispatch()

    def overdue(self, seconds: float) -> list[Worker]:
        now = time.monotonic()
        return [worker for worker, load in self._loads.items() if load.jobs and now - load.since > seconds]

    def forget(self, model: bytes) -> None:
        self._slowest.pop(model, None)

    def fail_waiting(self, error: GraphferryError) -> None:
        while self._queue:
            self._queue.popleft().fail(error)
        self._bytes = 0

    def _dispatch(self) -> None:
        while self._queue and (worker := self._least_loaded(self._queue[0])):
            job = self._queue.popleft()
            self._bytes -= len(job.request.payload)
            job.quick = job.quick and worker.holds(job.request.label)
            try:
                worker.run(job.request)
            except GraphferryError as error:
                job.fail(error)
                continue
            load = self._loads[worker]
            if not load.jobs:
                load.since = time.monotonic()
            load.jobs.append(job)

    def _least_loaded(self, job: Job) -> Worker | None:
        best, best_cost = None, 2 * _QUICK_DEPTH
        for worker, load in self._loads.items():
            holds = worker.holds(job.request.label)
            if load.jobs and not (job.quick and holds and load.jobs[-1].quick):
                continue
            if (cost := 2 * len(load.jobs) + (not holds)) < best_cost:
                best, best_cost = worker, cost
        return best
