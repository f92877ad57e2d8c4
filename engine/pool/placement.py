"""Chooses the worker for a request, and its threads."""

from __future__ import annotations

from collections.abc import Collection

from engine.pool.job import Job
from engine.pool.pace import QUICK_SECONDS
from engine.pool.residency import Residency
from engine.pool.seats import Seat, Trip

_MOST_THREADS = 8
_SLOW_BYTES = 1 << 20
"""A model this large is taken for slow until it has been timed."""
_HUGE_BYTES = 1 << 30
"""A model this large is loaded once, with every core, and not on each CPU worker."""
_OVERTAKING = 4
"""A request may run beside one that takes this many times as long."""


def wide_threads(cores: int) -> int:
    return min(cores, _MOST_THREADS)


class Placement:
    def __init__(self, seats: Collection[Seat], residency: Residency, cores: int) -> None:
        self._seats, self._residency, self._cores = seats, residency, cores

    def choose(self, job: Job, expected: float | None, is_lone: bool, now: float) -> tuple[Seat, int] | None:
        """None if it must wait."""
        model = job.model
        seats = [seat for seat in self._seats if seat.worker.share.runtime == model.runtime and not seat.closed]
        free = [seat for seat in seats if not any(seat.lanes)]
        if not free and not job.suspect:
            free = [seat for seat in seats if _may_overtake(seat, model.key, expected or 0, now)]
        if not free:
            return None
        share = free[0].worker.share
        threads = share.threads
        is_huge = model.size >= _HUGE_BYTES and share.device == "cpu"
        is_slow = model.size >= _SLOW_BYTES if expected is None else expected >= QUICK_SECONDS
        if is_huge:
            threads = self._cores
        elif is_lone and is_slow and share.device == "cpu" and self._idle_cores() >= wide_threads(self._cores):
            threads = max(threads, wide_threads(self._cores))
        for seat in free:
            if (model.key, threads) in seat.sessions:
                return seat, threads
        # Another copy is only for speed, which is no reason to push a different model out.
        if (is_huge or not self._residency.has_room(model)) and (copies := self._residency.sessions(model.key)):
            if not job.suspect:
                free += [seat for seat in seats if _may_overtake(seat, model.key, expected or 0, now)]
            return next(((seat, copy.threads) for seat in free for copy in copies if copy.seat is seat), None)
        return min(free, key=lambda seat: sum(session.memory for session in seat.sessions.values())), threads

    def _idle_cores(self) -> int:
        return self._cores - sum(trip.session.threads for seat in self._seats for trip in seat.lanes if trip)


def _may_overtake(seat: Seat, key: str, expected: float, now: float) -> bool:
    """A second lane keeps a quick model from waiting for the end of a slow one."""
    return None in seat.lanes and all(_is_much_slower(trip, key, expected, now) for trip in seat.lanes if trip)


def _is_much_slower(trip: Trip, key: str, expected: float, now: float) -> bool:
    return (
        trip.session.model.key != key
        and max(trip.expected, now - trip.sent) > _OVERTAKING * max(expected, QUICK_SECONDS)
        and not (trip.runs and trip.runs[0][0].suspect)
    )
