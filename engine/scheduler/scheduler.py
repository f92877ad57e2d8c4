"""Moves requests from the queue to workers, and answers back. It does no I/O, so any worker can sit behind it."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from engine.errors import Code, GraphferryError
from engine.scheduler.batch_policy import QUICK_SECONDS
from engine.scheduler.batching import MAX_BATCH_ROWS, merge, split
from engine.scheduler.model_cache import ModelCache
from engine.scheduler.placement import Placement, batch_seconds, is_loaded_once
from engine.scheduler.quarantine import Quarantine
from engine.scheduler.queue import SHORT_LINE, FairQueue, ModelQueue
from engine.scheduler.recovery import Recovery
from engine.scheduler.stats import DeviceState, ModelStats, PoolStats, Usage
from engine.scheduler.types import InferResult, Outcome, PendingRequest, Servable
from engine.scheduler.workers import Dispatch, RunResult, Worker, WorkerState
from engine.settings import EngineSettings

_SHORT_TICK, _LONG_TICK = 0.02, 0.1
_LONE_TRIPS = 8
"""After this many requests in a row without company, the next does not look for any."""
_LEAST_CROWD, _FADING = 12, 0.99
"""A crowd of nimble requests goes to one worker in two halves, so that the front has work while either is away."""
_LATE_SECONDS = 0.004
"""After this, one half waits no longer for the other."""
_SHORTEST_TIMER = 0.001
"""uvloop rounds to milliseconds, and would spin on less."""


class Scheduler:
    """`soon` calls a function once the requests that have arrived together are in, and `later` after some seconds.

    `recruit` starts a PyTorch worker, or gives None if there is nowhere to start one yet.
    """

    def __init__(
        self,
        config: EngineSettings,
        cores: int,
        soon: Callable[[Callable[[], None]], object],
        later: Callable[[float, Callable[[], None]], object],
        recruit: Callable[[], Worker | None],
    ) -> None:
        self._config, self._soon, self._later = config, soon, later
        self._seats: dict[Worker, WorkerState] = {}
        self._waiting, self._residency, self._quarantine = FairQueue(config), ModelCache(config), Quarantine(config)
        self._placement = Placement(
            self._seats.values(),
            self._residency,
            cores,
            lambda: self._seat(worker) if (worker := recruit()) else None,
        )
        self._recovery = Recovery(
            config, self._waiting, self._residency, self._quarantine, lambda: soon(self._dispatch)
        )
        self._usage: dict[str, Usage] = {}
        self._batches: Counter[int] = Counter()
        self._retired: set[str] = set()
        """The keys of models that were unloaded for good, but still have requests."""
        self._dispatch_is_due = self._hold_is_timed = False
        self._lone_trips = 0
        self._crowd = 0.0
        """A slowly fading maximum of the requests that are in the pool at once."""
        self._half_crowd = 0
        """Or 0, if there are too few to be worth two trips."""
        self.workers = 0
        """How many ONNX Runtime workers are up."""

    @property
    def backlog(self) -> int:
        return self._waiting.count

    def submit(self, job: PendingRequest) -> None:
        if self._quarantine.held and (refusal := self._quarantine.refusal(job.model.key, job.arrived)):
            raise refusal
        if self._waiting.count >= SHORT_LINE:
            self._waiting.check_wait(job, self.workers)
        while not self._waiting.add(job):
            waiting = self._waiting.count
            if self._dispatch_is_due:
                self._dispatch()
            if self._waiting.count >= waiting and not self._waiting.displace(job):
                raise self._waiting.full()
        if self._lone_trips >= _LONE_TRIPS or (
            self._waiting.count == self._half_crowd and self._waiting.lines[job.model.key].is_nimble(job)
        ):
            self._dispatch()
        elif not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._soon(self._dispatch)

    def cancel(self, job: PendingRequest) -> None:
        job.done = None
        self._waiting.remove(job)

    def unload(self, model: Servable, *, for_good: bool) -> None:
        """Its requests are still answered."""
        self._quarantine.release(model.key)
        self._unload_sessions(model.key)
        if for_good:
            self._retired.add(model.key)
        else:
            self._waiting.lines.setdefault(model.key, ModelQueue()).stats.unloaded = True

    def revoke(self, model: Servable, refusal: GraphferryError | None = None) -> None:
        """For a model that is deleted, or must not answer. Its requests fail, but for runs that are about to end."""
        self._quarantine.release(model.key)
        self._unload_sessions(model.key)
        if line := self._waiting.lines.pop(model.key, None):
            line.refusal = refusal or GraphferryError(Code.MODEL_NOT_FOUND, "The model was deleted during the request.")
            line.refused_since = time.monotonic()
            self._waiting.fail_line(line, line.refusal)

    def _unload_sessions(self, key: str) -> None:
        for session in self._residency.sessions(key):
            self._residency.unload(session)

    def _forget_retired(self) -> None:
        for key in list(self._retired):
            if not (line := self._waiting.lines.get(key)) or not (line.jobs or line.running):
                self._retired.remove(key)
                self._waiting.lines.pop(key, None)
                self._unload_sessions(key)

    def stats(self, model: Servable) -> ModelStats:
        return (self._waiting.lines.get(model.key) or ModelQueue()).stats

    def snapshot(self) -> PoolStats:
        devices = {}
        for place, usage in self._usage.items():
            seats, memory = [s for s in self._seats.values() if s.place == place], self._residency.places[place]
            busy = sum(any(seat.lanes) for seat in seats)
            devices[place] = DeviceState(len(seats), busy, len(memory.sessions), memory.used, memory.budget, usage)
        waiting = self._waiting
        return PoolStats(waiting.count, waiting.bytes, len(self._quarantine.held), dict(self._batches), devices)

    def is_worth_merging(self, job: PendingRequest) -> bool:
        """Whether it is so quick that a front should merge its like before sending them."""
        line = self._waiting.lines.get(job.model.key)
        return bool(line and line.pace(job).merging_pays and (line.pace(job).row_seconds or 0) < QUICK_SECONDS)

    def joined(self, worker: Worker) -> None:
        self._seat(worker)
        self.workers += 1
        self._dispatch()

    def finished(self, worker: Worker, lane: int, report: RunResult) -> None:
        seat = self._seats[worker]
        trip = seat.lanes[lane]
        if trip is None or not trip.runs:  # its request has been failed for taking too long
            return
        jobs, now = trip.runs.popleft(), time.monotonic()
        if report.short_of_memory and self._recovery.retry_with_more_memory(trip, jobs, is_loaded=report.loaded):
            outcomes: Sequence[Outcome] | None = ()
        elif (outcomes := split(jobs, report.outcome, trip.sent, now - trip.sent)) is None:
            self._waiting.add_again(trip.line, jobs)
        # Whoever waits comes first: a worker, if there is more for it to do, or else the callers.
        if outcomes and not self._waiting.count:
            _deliver(trip.line, jobs, outcomes)
            undelivered: Sequence[Outcome] = ()
        else:
            undelivered = outcomes or ()
        self._crowd = max(trip.line.running + self._waiting.count, _FADING * self._crowd)
        self._half_crowd = round(self._crowd / 2) if self._crowd >= _LEAST_CROWD else 0
        trip.line.running -= len(jobs)
        if outcomes:
            self._account(trip, jobs, report)
        self._free(lane, trip, report, now)
        if self._waiting.count:
            self._dispatch()
        _deliver(trip.line, jobs, undelivered)

    def _account(self, trip: Dispatch, jobs: list[PendingRequest], report: RunResult) -> None:
        if not isinstance(report.outcome, InferResult) or jobs[0].inputs is None:
            return
        line, session = trip.line, trip.session
        share, usage = session.seat.worker.share, session.seat.usage
        seconds = report.seconds / session.threads if share.device == "cpu" else report.seconds
        rows = line.stats.ran(jobs, trip.sent, seconds)
        requests = len(jobs) + jobs[0].requests - 1
        usage.runs += 1
        usage.seconds += seconds
        self._batches[min(requests, MAX_BATCH_ROWS)] += 1
        self._quarantine.succeeded(session.model.key)
        if not session.fresh:  # a first run is much slower than the rest
            comparable = session.threads == self._placement.threads_under_load(share, session.model)
            line.pace(jobs[0]).record(report.seconds, rows, merged=requests > 1, comparable=comparable)

    def _free(self, lane: int, trip: Dispatch, report: RunResult, now: float) -> None:
        session = trip.session
        if session.fresh:
            session.fresh, session.unwanted = False, session.unwanted or not report.loaded
            self._residency.measured(session, report.grown)
        if not trip.runs:
            session.seat.lanes[lane] = None
            session.trips -= 1
            trip.settle(now)
            self._residency.use(session, now)
            if session.unwanted:
                self._residency.unload(session)

    def left(self, worker: Worker, error: GraphferryError) -> None:
        seat = self._seats.pop(worker)
        self.workers -= worker.share.runtime != "torch"
        seat.usage.restarts += worker.share.runtime != "torch" or any(seat.lanes)
        for session in list(seat.sessions.values()):
            self._residency.lost(session)
        if worker.share.host and all(other.place != seat.place for other in self._seats.values()):
            del self._usage[seat.place], self._residency.places[seat.place]  # machines come and go without end
        self._recovery.take_back(seat, error)
        self._dispatch()

    def fail_waiting(self, error: GraphferryError) -> None:
        self._waiting.fail(error)

    def until_next_tick(self) -> float:
        """Waking takes a core's caches from a model, so it is rare unless a request may soon overtake or expire."""
        lines = (trip.line for seat in self._seats.values() for trip in seat.lanes if trip)
        is_mixed = any(len(line.jobs) < self._waiting.count for line in lines)
        return _SHORT_TICK if is_mixed or self._waiting.next_expiry < time.monotonic() + _LONG_TICK else _LONG_TICK

    def tick(self) -> None:
        """Does what the passing of time calls for."""
        now = time.monotonic()
        self._quarantine.expire(now)
        self._forget_retired()
        for seat in list(self._seats.values()):
            self._recovery.stop_abandoned(seat, now)
            self._recovery.stop_if_overdue(seat, now)
            if seat.worker.share.runtime == "torch" and not any(seat.lanes):
                for session in list(seat.sessions.values()):
                    if now - session.used > self._config.torch_idle:
                        self._residency.unload(session)
        self._dispatch()

    def _seat(self, worker: Worker) -> WorkerState:
        share = worker.share
        usage = self._usage.setdefault(share.place, Usage())
        seat = self._seats[worker] = WorkerState(worker, [None] * share.lanes, share.place, usage)
        self._residency.look(seat)
        return seat

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        while self._waiting.count:
            now = time.monotonic()
            self._waiting.expire(now)
            for line in self._waiting.in_turn():
                if (model := line.jobs[0].model).repeatable != line.repeatable:
                    line.repeatable = model.repeatable
                    self._unload_sessions(model.key)
                if now < line.held_until:
                    self._time_hold(line.held_until - now)
                elif choice := self._placement.choose(line, self._waiting.count, now):
                    self._send(line, *choice, now)
                    break
            else:
                return

    def _time_hold(self, seconds: float) -> None:
        """One timer serves every line, since a hold usually ends early and a timer for each would cost more."""
        if not self._hold_is_timed:
            self._hold_is_timed = True
            self._later(max(seconds, _SHORTEST_TIMER), self._end_hold)

    def _end_hold(self) -> None:
        self._hold_is_timed = False
        self._dispatch()

    def _send(self, line: ModelQueue, seat: WorkerState, threads: int, now: float) -> None:
        model, lane, share = line.jobs[0].model, seat.free_lane(), seat.worker.share
        workers = 1 if model.runtime == "torch" or is_loaded_once(share, model) else self.workers
        runs = self._waiting.take(line, workers, batch_seconds(share, model, threads), far=share.is_far)
        try:
            session = seat.sessions.get((model.key, threads)) or self._residency.load(seat, lane, model, threads)
        except GraphferryError as error:
            if model.runtime == "torch":
                seat.close()
            for job in (job for jobs in runs for job in jobs):
                line.fail(job, error)
            return
        seat.worker.run(lane, session.number, [(merge(jobs), jobs[0].outputs) for jobs in runs])
        count = sum(map(len, runs))
        first = runs[0][0]
        expected = (line.expected(first) or 0) * count
        if share.is_far:
            ahead = sum(trip.expected for trip in seat.lanes if trip and trip.session is session)
            line.delay = 0 if session.fresh else line.delay + now - first.arrived + ahead
        elif self._half_crowd and count > 1 and expected < _LATE_SECONDS and line.is_nimble(first):
            line.held_until = now + _LATE_SECONDS
        seat.lanes[lane] = Dispatch(line, session, deque(runs), now, expected)
        session.trips += 1
        line.stats.unloaded = False
        line.running += count
        line.promised += expected
        self._lone_trips = self._lone_trips + 1 if line.running == 1 and not self._waiting.count else 0


def _deliver(line: ModelQueue, jobs: list[PendingRequest], outcomes: Sequence[Outcome]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=False):
        if isinstance(outcome, GraphferryError):
            line.fail(job, outcome)
        else:
            job.finish(outcome)
