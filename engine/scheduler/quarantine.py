"""Refuses requests for a model that keeps crashing its workers, since each restart delays every other model."""

from __future__ import annotations

import logging
import math
from typing import NamedTuple

from engine.errors import Code, GraphferryError
from engine.settings import EngineSettings

log = logging.getLogger("graphferry")


class _Strike(NamedTuple):
    time: float
    is_certain: bool
    """False if the worker was killed from outside, which may have had nothing to do with the model."""


class Quarantine:
    def __init__(self, settings: EngineSettings) -> None:
        self._limit, self._seconds = settings.quarantine_after, settings.quarantine_seconds
        self._strikes: dict[str, list[_Strike]] = {}
        self.held: dict[str, tuple[float, str]] = {}
        """By the model's key: when its quarantine ends, and the last error."""

    def strike(self, key: str, error: GraphferryError, now: float) -> None:
        earlier = [strike for strike in self._strikes.pop(key, []) if now - strike.time < self._seconds]
        strikes = [*earlier, _Strike(now, error.code != Code.WORKER_CRASHED)]
        if len(strikes) < self._limit:
            self._strikes[key] = strikes
        else:
            self.held[key] = now + self._seconds, error.detail
            log.warning("A model is quarantined for %d s: %s. %r", self._seconds, key, error.detail)

    def succeeded(self, key: str) -> None:
        """A successful run clears the strikes that may not have been the model's fault."""
        if key in self._strikes:
            self._strikes[key] = [strike for strike in self._strikes[key] if strike.is_certain]

    def refusal(self, key: str, now: float) -> GraphferryError | None:
        if key not in self.held:
            return None
        until, reason = self.held[key]
        detail = (
            f"The model is set aside for {math.ceil(until - now)} s more, since it ended {self._limit} worker(s). "
            f"The last time: {reason} Mend the model or its inputs, or see --quarantine-after and --quarantine-seconds."
        )
        return GraphferryError(Code.MODEL_QUARANTINED, detail)

    def expire(self, now: float) -> None:
        for key in [key for key, (until, _) in self.held.items() if until <= now]:
            del self.held[key]

    def release(self, key: str) -> None:
        self.held.pop(key, None)
        self._strikes.pop(key, None)
