"""Keeps refusals from taking the processor away from the requests that were let in."""

from __future__ import annotations

import time
from dataclasses import dataclass

from engine.errors import GraphferryError

_TRUSTED_SECONDS = 0.1
_PROMPT_A_SECOND = 100
_PAUSE_SECONDS = 0.2


@dataclass(slots=True)
class _Full:
    error: GraphferryError
    until: float
    places: int = 0
    """Those that this front's requests have left since."""


class Shedding:
    """The queue may be in another process, so its last refusal stands for it briefly, and saves decoding the next."""

    def __init__(self) -> None:
        self.full: dict[str, _Full] = {}
        """By model, since a full queue still makes room for a model with few requests in it."""
        self._second, self._refused = 0, 0

    def was_refused(self, model_id: str, error: GraphferryError) -> None:
        self.full[model_id] = _Full(GraphferryError(error.code, error.detail), time.monotonic() + _TRUSTED_SECONDS)

    def has_left(self, model_id: str) -> None:
        if full := self.full.get(model_id):
            full.places += 1

    def refusal(self, model_id: str | None) -> GraphferryError | None:
        now = time.monotonic()
        self.full = {key: full for key, full in self.full.items() if now < full.until}
        if model_id is None or not (full := self.full.get(model_id)):
            return None
        if not full.places:
            return full.error
        full.places -= 1
        return None

    def pause(self) -> float:
        """How long to hold a 503 back. Clients that ignore Retry-After would otherwise come again at once."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._refused = second, 0
        self._refused += 1
        return _PAUSE_SECONDS if self._refused > _PROMPT_A_SECOND else 0
