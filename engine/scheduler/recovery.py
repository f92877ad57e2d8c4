"""What becomes of requests whose run found too little memory, took too long, was abandoned, or lost its worker."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from engine.errors import Code, GraphferryError
from engine.scheduler.model_cache import ModelCache
from engine.scheduler.quarantine import Quarantine
from engine.scheduler.queue import FairQueue, ModelQueue
from engine.scheduler.split_on_oom import can_be_halved, run_in_halves
from engine.scheduler.types import PendingRequest
from engine.scheduler.workers import Dispatch, WorkerState
from engine.settings import EngineSettings

log = logging.getLogger("graphferry")
_GRACE_SECONDS = 1
"""For a run to end by itself, where stopping it would cost a caller who still waits."""


class Recovery:
    """`wake` has the queue looked at soon."""

    def __init__(
        self,
        config: EngineSettings,
        waiting: FairQueue,
        residency: ModelCache,
        quarantine: Quarantine,
        wake: Callable[[], object],
    ) -> None:
        self._config, self._waiting, self._residency = config, waiting, residency
        self._quarantine, self._wake = quarantine, wake

    def retry_with_more_memory(self, trip: Dispatch, jobs: list[PendingRequest], *, is_loaded: bool) -> bool:
        """First without the other models, then with fewer rows. False if neither is left to try."""
        line, seat, rows = trip.line, trip.session.seat, sum(job.rows for job in jobs)
        seat.usage.shortages += 1
        log.warning("%s ran out of memory, on %d row(s).", seat.place, rows)
        # On the CPU it is a worker's own cap that was hit, which other models should not pay for.
        may_evict = seat.worker.share.device != "cpu" and not jobs[0].has_evicted
        if may_evict and self._residency.clear_around(trip.session):
            jobs[0].has_evicted = True
            self._waiting.add_again(line, jobs, alone=False)
        elif not is_loaded:
            return False
        elif len(jobs) > 1:
            line.pace(jobs[0]).most_rows = rows // 2
            self._waiting.add_again(line, jobs, alone=False)
        elif can_be_halved(jobs[0]):
            run_in_halves(jobs[0], lambda half: self._run_next(line, half), self._config.max_output_mb)
        else:
            return False
        return True

    def _run_next(self, line: ModelQueue, job: PendingRequest) -> None:
        self._waiting.add_again(line, [job])
        self._wake()

    def stop_abandoned(self, seat: WorkerState, now: float) -> None:
        """The callers who remain of a merged run are tried again, each alone."""
        for lane, trip in enumerate(seat.lanes):
            if trip is None or seat.closed:
                continue
            line, is_late = trip.line, now - trip.sent > trip.expected + _GRACE_SECONDS
            for later_runs, jobs in enumerate(reversed(trip.runs)):
                if line.refusal and now - line.refused_since > _GRACE_SECONDS:
                    for job in [job for job in jobs if job.done]:
                        line.fail(job, line.refusal)
                awaited = sum(job.is_awaited for job in jobs)
                if awaited < len(jobs) and (is_late or not awaited) and later_runs not in trip.cancelled:
                    trip.cancelled += (later_runs,)
                    seat.worker.cancel(lane, later_runs)

    def stop_if_overdue(self, seat: WorkerState, now: float) -> None:
        trip = min(filter(None, seat.lanes), key=lambda trip: trip.sent, default=None)
        if not trip or seat.closed or now - max(trip.sent, seat.worker.up_since) <= self._config.run_timeout:
            return
        seat.close()
        if sum(map(len, trip.runs)) == 1:
            detail = (
                f"The model ran for more than {self._config.run_timeout} s and was stopped. "
                "Send a smaller input, or raise --run-timeout."
            )
            trip.line.running -= 1
            self._blame(trip.line, trip.runs.pop()[0], GraphferryError(Code.LIMIT_EXCEEDED, detail))

    def take_back(self, seat: WorkerState, error: GraphferryError) -> None:
        """A request fails only if it was the worker's only one. If it was not to blame, it gets one more try.

        With `device_unavailable`, the machine itself has gone, and no request is under suspicion. Nor is any if
        the worker ended to stop an abandoned run.
        """
        now = time.monotonic()
        for ended in filter(None, seat.lanes):
            ended.settle(now)
        lost = [(trip.line, job) for trip in seat.lanes if trip for jobs in trip.runs for job in jobs]
        was_stopping = error.code == Code.WORKER_CRASHED and any(trip.cancelled for trip in seat.lanes if trip)
        for line, job in reversed(lost):
            line.running -= 1
            if error.code == Code.DEVICE_UNAVAILABLE:
                self._waiting.add_again(line, [job], alone=False)
            elif was_stopping:  # the second time it gets a worker to itself, or it might never finish
                job.suspect, job.was_restarted = job.suspect or job.was_restarted, True
                self._waiting.add_again(line, [job])
            elif len(lost) == 1 and (error.code != Code.WORKER_CRASHED or job.suspect):
                self._blame(line, job, error, has_run=seat.worker.up_since <= now)
            else:
                job.suspect = True
                self._waiting.add_again(line, [job])

    def _blame(self, line: ModelQueue, job: PendingRequest, error: GraphferryError, *, has_run: bool = True) -> None:
        now = time.monotonic()
        is_to_blame = has_run and (job.is_awaited or error.code == Code.MODEL_FAILED)
        if is_to_blame and job.requests == 1:  # those that a front has merged come again, one by one
            self._quarantine.strike(job.model.key, error, now)
        line.fail(job, error)
        if refusal := self._quarantine.refusal(job.model.key, now):
            self._waiting.fail_line(line, refusal)
