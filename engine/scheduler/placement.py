"""Chooses the worker for a request, and its threads."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from engine.devices import WorkerSpec
from engine.scheduler.batch_policy import QUICK_SECONDS
from engine.scheduler.model_cache import ModelCache
from engine.scheduler.queue import ModelQueue
from engine.scheduler.types import PendingRequest, Servable
from engine.scheduler.workers import Dispatch, WorkerState

_MOST_THREADS = 8
_SLOW_BYTES = 1 << 20
"""A model this large is taken for slow until it has been timed."""
_HUGE_BYTES = 1 << 30
"""A model this large is loaded once, with every core, and not on each CPU worker."""
_BATCH_SECONDS = 0.15
_BATCH_SECONDS_A_BYTE = 1 / 2**30
"""On the CPU, a large model's run goes mostly on reading its weights, which a batch does once. So it may be longer."""
_OVERTAKING = 4
"""A request may run beside one that takes this many times as long."""
_LONGEST_TO_FOLLOW = 0.5
"""Seconds. Behind a longer run there is little to gain, and another worker may be free sooner."""
_ROOM_SECONDS = 1
"""How long a PyTorch model waits for running ones to make room for it."""
_LOAD_SECONDS, _LOAD_BYTES_A_SECOND = 0.05, 500e6
"""A guess at what it takes to bring a model to a GPU, or to another machine."""

Choice = tuple[WorkerState, int]


def wide_threads(cores: int) -> int:
    return min(cores, _MOST_THREADS)


def is_loaded_once(share: WorkerSpec, model: Servable) -> bool:
    return model.size >= _HUGE_BYTES and not share.is_far and share.runtime != "torch"


def batch_seconds(share: WorkerSpec, model: Servable, threads: int) -> float:
    """The longest that a merged run should take. On the CPU, as if on one core."""
    if share.device != "cpu":
        return _BATCH_SECONDS
    return max(_BATCH_SECONDS * threads, _BATCH_SECONDS_A_BYTE * model.size)


class Placement:
    """`recruit` starts a PyTorch worker."""

    def __init__(
        self,
        seats: Collection[WorkerState],
        residency: ModelCache,
        cores: int,
        recruit: Callable[[], WorkerState | None],
    ) -> None:
        self._seats, self._residency, self._cores = seats, residency, cores
        self._recruit = recruit

    def choose(self, line: ModelQueue, waiting: int, now: float) -> Choice | None:
        """For the first of the line, with `waiting` requests in all lines. None if it must wait."""
        job = line.jobs[0]
        runtime = job.model.runtime
        seats = [seat for seat in self._seats if seat.worker.share.runtime == runtime and not seat.closed]
        choice = self._own_worker(job, seats, now) if runtime == "torch" else self._shared(line, seats, waiting, now)
        # The second lane is for other models, if any are waiting.
        return choice or (_behind(job, seats) if waiting == len(line.jobs) else None)

    def _shared(self, line: ModelQueue, seats: list[WorkerState], waiting: int, now: float) -> Choice | None:
        job = line.jobs[0]
        model, expected = job.model, line.expected(job)
        free = [seat for seat in seats if not any(seat.lanes)] or _overtaking(job, seats, expected, now)
        if not free:
            return None
        is_slow = model.size >= _SLOW_BYTES if expected is None else expected >= QUICK_SECONDS
        for seat in free:
            if (model.key, threads := self._threads(seat, model, is_slow and waiting == 1)) in seat.sessions:
                return seat, threads
        copies = self._residency.sessions(model.key)
        holders = {copy.seat for copy in copies}  # with other threads: a lone client's model stays on one worker
        seat = max(free, key=lambda seat: (seat in holders, self._residency.room(seat, model), -_memory_of(seat)))
        if copies and not self._is_worth_a_copy(seat, line, now):
            free += _overtaking(job, seats, expected, now)
            return next(((seat, copy.threads) for seat in free for copy in copies if copy.seat is seat), None)
        return seat, self._threads(seat, model, is_slow and waiting == 1)

    def _threads(self, seat: WorkerState, model: Servable, could_use_more: bool) -> int:
        """Kernels round differently with other threads, and only a session of one thread has Winograd's."""
        share, wide = seat.worker.share, wide_threads(self._cores)
        usual = self.threads_under_load(share, model)
        may_widen = could_use_more and not share.is_far and not model.repeatable
        return max(usual, wide) if may_widen and self._idle_cores() >= wide else usual

    def threads_under_load(self, share: WorkerSpec, model: Servable) -> int:
        return self._cores if is_loaded_once(share, model) else share.threads

    def _is_worth_a_copy(self, seat: WorkerState, line: ModelQueue, now: float) -> bool:
        """Another copy is only for speed, which is no reason to push a different model out."""
        job = line.jobs[0]
        if self._residency.room(seat, job.model) < 0:
            return False
        if not seat.worker.share.is_far:
            return job.model.size < _HUGE_BYTES
        # Once its requests have waited as long as loading takes, at most twice the least possible has been lost.
        return line.delay + now - job.arrived >= _LOAD_SECONDS + job.model.size / _LOAD_BYTES_A_SECOND

    def _own_worker(self, job: PendingRequest, seats: list[WorkerState], now: float) -> Choice | None:
        """It is started if there is room for one. So that a large model is not starved, one may pass the budget."""
        model = job.model
        seat = next((seat for seat in seats if (model.key, seat.worker.share.threads) in seat.sessions), None)
        if seat is None:
            to_fit = model if now - job.arrived < _ROOM_SECONDS else None
            if any(any(seat.lanes) for seat in seats) and not self._residency.could_hold(to_fit, self._seats):
                return None
            if len(seats) >= max(1, self._residency.max_torch_workers(self._seats)):
                idle = [each for seat in seats for each in seat.sessions.values() if not each.trips]
                if not idle:
                    return None
                self._residency.unload(min(idle, key=lambda each: each.used))
            seat = self._recruit()
        return None if seat is None or any(seat.lanes) else (seat, seat.worker.share.threads)

    def _idle_cores(self) -> int:
        return self._cores - sum(trip.session.threads for seat in self._seats for trip in seat.lanes if trip)


def _memory_of(seat: WorkerState) -> int:
    return sum(session.memory for session in seat.sessions.values())


def _behind(job: PendingRequest, seats: Iterable[WorkerState]) -> Choice | None:
    """A far worker gets its next run while it computes, so that it does not stand idle while data travels."""
    if job.suspect or job.model.unbounded:
        return None
    ahead = [
        trip
        for seat in seats
        if seat.worker.share.is_far and None in seat.lanes
        for trip in seat.lanes
        if trip and trip.session.model.key == job.model.key and 0 < trip.expected < _LONGEST_TO_FOLLOW
        if not (trip.session.fresh or trip.session.unwanted or trip.is_suspect)
    ]
    first = min(ahead, key=lambda trip: trip.sent + trip.expected, default=None)
    return (first.session.seat, first.session.threads) if first else None


def _overtaking(
    job: PendingRequest, seats: Iterable[WorkerState], expected: float | None, now: float
) -> list[WorkerState]:
    """A second lane keeps a quick model from waiting for the end of a slow one."""
    if job.suspect:
        return []
    key, least = job.model.key, _OVERTAKING * max(expected or 0, QUICK_SECONDS)
    return [
        seat
        for seat in seats
        if None in seat.lanes and all(_is_much_slower(trip, key, least, now) for trip in seat.lanes if trip)
    ]


def _is_much_slower(trip: Dispatch, key: str, least: float, now: float) -> bool:
    return trip.session.model.key != key and max(trip.expected, now - trip.sent) > least and not trip.is_suspect
