"""Which models are loaded where. Past a limit, the least recently used goes."""

from __future__ import annotations

from collections import OrderedDict
from itertools import count

from engine.pool.config import PoolConfig
from engine.pool.devices import usable_memory
from engine.pool.job import Servable
from engine.pool.seats import Loaded, Seat

_MOST_SESSIONS = 256
_SESSION_BYTES = 1 << 18
"""About what the smallest model takes."""
_PYTORCH_BYTES = 250 << 20
"""A PyTorch worker exists for its one model, so the whole process is counted."""


class Residency:
    def __init__(self, config: PoolConfig) -> None:
        self._budget = config.memory_mb << 20 if config.memory_mb else usable_memory() // 2
        self._worker_budget = config.cache_mb << 20
        self._sessions: OrderedDict[Loaded, None] = OrderedDict()
        self._numbers = count(1)
        self._memory = 0

    def sessions(self, key: str | None = None) -> list[Loaded]:
        """Least recently used first."""
        return [session for session in self._sessions if key in (None, session.model.key)]

    def has_room(self, model: Servable) -> bool:
        return self._memory + _estimate(model) <= self._budget

    def load(self, seat: Seat, lane: int, model: Servable, threads: int) -> Loaded:
        """Models that are running stay, so one that is larger than the budget still runs."""
        self.make_room(_estimate(model))
        idle = sorted((each for each in seat.sessions.values() if not each.busy), key=lambda each: -each.used)
        while idle and (
            len(seat.sessions) >= _MOST_SESSIONS
            or sum(each.model.size for each in seat.sessions.values()) + model.size > self._worker_budget
        ):
            self.unload(idle.pop())
        session = Loaded(seat, next(self._numbers) % 2**32, model, threads, _estimate(model))
        seat.worker.load(lane, session.number, model, threads)
        seat.sessions[model.key, threads] = session
        self._sessions[session] = None
        self._memory += session.memory
        return session

    def use(self, session: Loaded, now: float) -> None:
        session.used = now
        self._sessions.move_to_end(session)

    def measured(self, session: Loaded, grown: int) -> None:
        """A file can be much smaller than what it loads as."""
        memory = max(session.memory, grown + (_PYTORCH_BYTES if session.model.runtime == "torch" else 0))
        self._memory += memory - session.memory
        session.memory = memory
        self.make_room(0)

    def make_room(self, needed: int) -> None:
        while self._memory + needed > self._budget and (idle := next((s for s in self._sessions if not s.busy), None)):
            self.unload(idle)

    def unload(self, session: Loaded) -> None:
        seat = session.seat
        if session.busy:
            session.unwanted = True
            return
        self.lost(session)
        if session.model.runtime == "torch":
            seat.closed = True
            seat.worker.kill()
        else:
            seat.worker.unload(seat.free_lane(), session.number)

    def lost(self, session: Loaded) -> None:
        del self._sessions[session], session.seat.sessions[session.model.key, session.threads]
        self._memory -= session.memory


def _estimate(model: Servable) -> int:
    return model.size + (_PYTORCH_BYTES if model.runtime == "torch" else _SESSION_BYTES)
