"""Moves requests from the queue to workers, and answers back. It does no I/O, so any worker can sit behind it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence

from engine.errors import Code, GraphferryError
from engine.pool.config import PoolConfig
from engine.pool.job import Answer, Job, Outcome, Servable
from engine.pool.merging import merge, split
from engine.pool.pace import QUICK_SECONDS
from engine.pool.placement import Placement
from engine.pool.residency import Residency
from engine.pool.seats import Report, Seat, Trip, Worker
from engine.pool.tally import Tally
from engine.pool.waiting import Line, Waiting

_LONE_TRIPS = 8
"""After this many requests in a row without company, the next does not look for any."""


class Scheduler:
    """`soon` calls a function once the requests that have arrived together are in. `recruit` starts PyTorch."""

    def __init__(
        self,
        config: PoolConfig,
        cores: int,
        soon: Callable[[Callable[[], None]], object],
        recruit: Callable[[], Worker],
    ) -> None:
        self._config, self._soon, self._recruit = config, soon, recruit
        self._seats: dict[Worker, Seat] = {}
        self._waiting, self._residency = Waiting(config), Residency(config)
        self._placement = Placement(self._seats.values(), self._residency, cores)
        self._dispatch_is_due = False
        self._lone_trips = 0
        self.workers = 0
        """How many ONNX Runtime workers are up."""

    def submit(self, job: Job) -> None:
        while not self._waiting.add(job):
            waiting = self._waiting.count
            if self._dispatch_is_due:
                self._dispatch()
            if self._waiting.count >= waiting and not self._waiting.displace(job):
                raise self._waiting.full()
        if self._lone_trips >= _LONE_TRIPS:
            self._dispatch()
        elif not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._soon(self._dispatch)

    def cancel(self, job: Job) -> None:
        job.done = None
        self._waiting.remove(job)

    def unload(self, model: Servable, *, for_good: bool) -> None:
        for session in self._residency.sessions(model.key):
            self._residency.unload(session)
        if for_good:
            self._waiting.lines.pop(model.key, None)
        else:
            self._waiting.lines.setdefault(model.key, Line()).tally.unloaded = True

    def tally(self, model: Servable) -> Tally:
        return (self._waiting.lines.get(model.key) or Line()).tally

    def is_worth_merging(self, job: Job) -> bool:
        """Whether it is so quick that a front should merge its like before sending them."""
        line = self._waiting.lines.get(job.model.key)
        return bool(line and line.pace(job).merging_pays and (line.pace(job).row_seconds or 0) < QUICK_SECONDS)

    def joined(self, worker: Worker) -> None:
        self._seat(worker)
        self.workers += 1
        self._dispatch()

    def finished(self, worker: Worker, lane: int, report: Report) -> None:
        seat = self._seats[worker]
        trip = seat.lanes[lane]
        if trip is None or not trip.runs:  # its request has been failed for taking too long
            return
        jobs = trip.runs.popleft()
        outcomes = split(jobs, report.outcome)
        # Whoever waits comes first: a worker, if there is more for it to do, or else the callers.
        if outcomes is None or self._waiting.count:
            self._account(seat, lane, trip, jobs, report, must_repeat=outcomes is None)
            self._dispatch()
            _deliver(trip.line, jobs, outcomes or ())
        else:
            _deliver(trip.line, jobs, outcomes)
            self._account(seat, lane, trip, jobs, report, must_repeat=False)

    def _account(
        self, seat: Seat, lane: int, trip: Trip, jobs: list[Job], report: Report, *, must_repeat: bool
    ) -> None:
        line, session = trip.line, trip.session
        line.running -= len(jobs)
        if must_repeat:
            self._waiting.add_again(line, jobs)
        elif isinstance(report.outcome, Answer) and jobs[0].inputs is not None:
            rows = line.tally.ran(jobs, trip.sent, report.seconds / session.threads)
            if not session.fresh:  # a first run is much slower than the rest
                comparable = session.threads == seat.worker.share.threads
                merged = len(jobs) > 1 or jobs[0].requests > 1
                line.pace(jobs[0]).record(report.seconds, rows, merged=merged, comparable=comparable)
        if session.fresh:
            session.fresh, session.unwanted = False, session.unwanted or not report.loaded
            self._residency.measured(session, report.grown)
        if not trip.runs:
            now = time.monotonic()
            seat.lanes[lane], session.busy = None, False
            trip.settle(now)
            self._residency.use(session, now)
            if session.unwanted:
                self._residency.unload(session)

    def left(self, worker: Worker, error: GraphferryError) -> None:
        """A request fails only if it was the worker's only one. If it was not to blame, it gets one more try."""
        seat = self._seats.pop(worker)
        self.workers -= worker.share.runtime != "torch"
        for session in list(seat.sessions.values()):
            self._residency.lost(session)
        for ended in filter(None, seat.lanes):
            ended.settle(time.monotonic())
        lost = [(trip.line, job) for trip in seat.lanes if trip for jobs in trip.runs for job in jobs]
        for line, job in reversed(lost):
            line.running -= 1
            if len(lost) == 1 and (error.code != Code.WORKER_CRASHED or job.suspect):
                line.fail(job, error)
            else:
                job.suspect = True
                self._waiting.add_again(line, [job])
        self._dispatch()

    def fail_waiting(self, error: GraphferryError) -> None:
        self._waiting.fail(error)

    def tick(self) -> None:
        """Does what the passing of time calls for."""
        now = time.monotonic()
        for seat in list(self._seats.values()):
            for trip in seat.lanes:
                if trip and not seat.closed and now - max(trip.sent, seat.worker.up_since) > self._config.run_timeout:
                    self._stop(seat, trip)
            if seat.worker.share.runtime == "torch" and not any(seat.lanes):
                for session in list(seat.sessions.values()):
                    if now - session.used > self._config.torch_idle:
                        self._residency.unload(session)
        self._dispatch()

    def _stop(self, seat: Seat, trip: Trip) -> None:
        seat.closed = True
        seat.worker.kill()
        if sum(map(len, trip.runs)) == 1:
            detail = (
                f"The model ran for more than {self._config.run_timeout} s and was stopped. "
                "Send a smaller input, or raise --run-timeout."
            )
            trip.line.running -= 1
            trip.line.fail(trip.runs.pop()[0], GraphferryError(Code.LIMIT_EXCEEDED, detail))

    def _seat(self, worker: Worker) -> Seat:
        seat = self._seats[worker] = Seat(worker, [None] * worker.share.lanes)
        return seat

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        while self._waiting.count:
            now = time.monotonic()
            self._waiting.expire(now)
            for line in self._waiting.in_turn():
                job = line.jobs[0]
                if job.model.runtime == "torch":
                    place = self._pytorch_place(job.model)
                else:
                    place = self._placement.choose(job, line.expected(job), self._waiting.count == 1, now)
                if place:
                    self._send(line, *place, now)
                    break
            else:
                return

    def _pytorch_place(self, model: Servable) -> tuple[Seat, int] | None:
        """The model's own worker, which is started if there is room for one."""
        seats = [seat for seat in self._seats.values() if seat.worker.share.runtime == "torch" and not seat.closed]
        seat = next((seat for seat in seats if (model.key, seat.worker.share.threads) in seat.sessions), None)
        if seat is None:
            if len(seats) >= self._config.torch_workers:
                idle = next((s for s in self._residency.sessions() if s.seat in seats and not s.busy), None)
                if idle is None:
                    return None
                self._residency.unload(idle)
            seat = self._seat(self._recruit())
        return None if any(seat.lanes) else (seat, seat.worker.share.threads)

    def _send(self, line: Line, seat: Seat, threads: int, now: float) -> None:
        model, lane = line.jobs[0].model, seat.free_lane()
        runs = self._waiting.take(line, 1 if model.runtime == "torch" else self.workers)
        try:
            session = seat.sessions.get((model.key, threads)) or self._residency.load(seat, lane, model, threads)
        except GraphferryError as error:
            if model.runtime == "torch":
                seat.closed = True
                seat.worker.kill()
            for job in (job for jobs in runs for job in jobs):
                line.fail(job, error)
            return
        seat.worker.run(lane, session.number, [(merge(jobs), jobs[0].outputs) for jobs in runs])
        count = sum(map(len, runs))
        expected = (line.expected(runs[0][0]) or 0) * count
        seat.lanes[lane] = Trip(line, session, deque(runs), now, expected)
        session.busy, line.tally.unloaded = True, False
        line.running += count
        line.promised += expected
        self._lone_trips = self._lone_trips + 1 if line.running == 1 and not self._waiting.count else 0


def _deliver(line: Line, jobs: list[Job], outcomes: Sequence[Outcome]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=False):
        if isinstance(outcome, GraphferryError):
            line.fail(job, outcome)
        else:
            job.finish(outcome)
