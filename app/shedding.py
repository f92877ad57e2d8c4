"""Keeps refusals from taking the processor away from the requests that were let in."""

from __future__ import annotations

import time
from dataclasses import dataclass

from engine.errors import GraphferryError

_TRUSTED_SECONDS = 0.1
_PROMPT_A_SECOND = 100
_PAUSE_SECONDS, _GROUP_SECONDS = 0.2, 0.05
"""Held refusals go out in groups, since waking up for one costs more than sending it."""


@dataclass(slots=True)
class _Full:
    error: GraphferryError
    until: float
    places: int = 0
    """Those that this front's requests have left since, less those that they have taken."""


class Shedding:
    """The queue may be in another process, so its last refusal stands for it briefly, and saves decoding the next."""

    def __init__(self) -> None:
        self.full: dict[str, _Full] = {}
        """By model, since a full queue still makes room for a model with few requests in it."""
        self._second, self._refused = 0, 0

    def was_refused(self, model_id: str, error: GraphferryError) -> None:
        self.full[model_id] = _Full(GraphferryError(error.code, error.detail), time.monotonic() + _TRUSTED_SECONDS)

    def count_places(self, model_id: str, change: int) -> None:
        if full := self.full.get(model_id):
            full.places += change

    def refusal(self, model_id: str | None) -> GraphferryError | None:
        now = time.monotonic()
        self.full = {key: full for key, full in self.full.items() if now < full.until}
        full = self.full.get(model_id) if model_id else None
        return full.error if full and full.places <= 0 else None

    def pause(self) -> float:
        """How long to hold a 503 back. Clients that ignore Retry-After would otherwise come again at once."""
        now = time.monotonic()
        if int(now) != self._second:
            self._second, self._refused = int(now), 0
        self._refused += 1
        return _PAUSE_SECONDS - now % _GROUP_SECONDS if self._refused > _PROMPT_A_SECOND else 0
