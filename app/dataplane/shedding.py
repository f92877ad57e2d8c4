"""Load shedding: keeps the requests that are refused from taking CPU time from those that were accepted."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from engine.errors import GraphferryError

_ASSUME_FULL_SECONDS = 0.1
_UNDELAYED_PER_SECOND = 100
_DELAY_SECONDS, _GROUP_SECONDS = 0.2, 0.05
"""Delayed errors are sent in groups, since a timer for each would cost more than sending it."""
_Group = list[tuple[Callable[[GraphferryError], None], GraphferryError]]


@dataclass(slots=True)
class _FullQueue:
    error: GraphferryError
    free_slots: int = 0
    """How many of this frontend's requests have left the queue since it was full, less those that have entered."""


class LoadShedder:
    """Briefly remembers that a queue was full, so that the next requests are refused without being decoded.

    It cannot ask the queue, which may be in another process.
    """

    def __init__(self) -> None:
        self.full_queues: dict[str, _FullQueue] = {}
        """By model id, since the scheduler still makes room for a model that has few requests waiting."""
        self._second, self._refused_this_second = 0, 0
        self._group: _Group = []
        self._group_ends = 0.0

    def mark_full(self, model_id: str, error: GraphferryError) -> None:
        if queue := self.full_queues.get(model_id):
            queue.free_slots = 0
        else:
            self.full_queues[model_id] = _FullQueue(error)
            asyncio.get_running_loop().call_later(_ASSUME_FULL_SECONDS, self.full_queues.pop, model_id)

    def add_free_slots(self, model_id: str, change: int) -> None:
        if queue := self.full_queues.get(model_id):
            queue.free_slots += change

    def error_for(self, model_id: str) -> GraphferryError | None:
        queue = self.full_queues.get(model_id)
        return queue.error if queue and queue.free_slots <= 0 else None

    def send(self, respond: Callable[[GraphferryError], None], error: GraphferryError) -> None:
        """Sends a retryable error, after a delay if there are many. Clients that retry at once are thus slowed."""
        now = time.monotonic()
        if int(now) != self._second:
            self._second, self._refused_this_second = int(now), 0
        self._refused_this_second += 1
        if self._refused_this_second <= _UNDELAYED_PER_SECOND:
            respond(error)
            return
        if now >= self._group_ends:
            self._group, self._group_ends = [], now + _GROUP_SECONDS
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, _send_group, self._group)
        self._group.append((respond, error))


def _send_group(group: _Group) -> None:
    for respond, error in group:
        respond(error)
