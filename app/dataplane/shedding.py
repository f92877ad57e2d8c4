"""Keeps refusals from taking the processor away from the requests that were let in."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from app.dataplane.types import EncodedResponse
from app.http.errors import refusal
from engine.errors import GraphferryError

_TRUSTED_SECONDS = 0.1
_PROMPT_A_SECOND = 100
_PAUSE_SECONDS, _GROUP_SECONDS = 0.2, 0.05
"""Held refusals go out in groups, since waking up for one costs more than sending it."""


@dataclass(slots=True)
class _Full:
    replies: tuple[EncodedResponse, EncodedResponse]
    """In the native form, and in `/v2`'s."""
    places: int = 0
    """Those that this front's requests have left since, less those that they have taken."""


class Shedding:
    """The queue may be in another process, so its last refusal stands for it briefly, and saves decoding the next."""

    def __init__(self) -> None:
        self.full: dict[str, _Full] = {}
        """By model, since a full queue still makes room for a model with few requests in it."""
        self._second, self._refused = 0, 0
        self._group: list[tuple[Callable[[EncodedResponse], None], EncodedResponse]] = []
        self._group_closes = 0.0

    def was_refused(self, model_id: str, error: GraphferryError) -> None:
        if full := self.full.get(model_id):
            full.places = 0
        else:
            self.full[model_id] = _Full((refusal(error, v2=False), refusal(error, v2=True)))
            asyncio.get_running_loop().call_later(_TRUSTED_SECONDS, self.full.pop, model_id)

    def count_places(self, model_id: str, change: int) -> None:
        if full := self.full.get(model_id):
            full.places += change

    def refusal(self, model_id: str, *, v2: bool) -> EncodedResponse | None:
        full = self.full.get(model_id)
        return full.replies[v2] if full and full.places <= 0 else None

    def send(self, respond: Callable[[EncodedResponse], None], reply: EncodedResponse) -> None:
        """Holds a 503 back if there are many. Clients that ignore Retry-After would otherwise come again at once."""
        now = time.monotonic()
        if int(now) != self._second:
            self._second, self._refused = int(now), 0
        self._refused += 1
        if self._refused <= _PROMPT_A_SECOND:
            respond(reply)
            return
        if now >= self._group_closes:
            self._group, self._group_closes = [], now + _GROUP_SECONDS
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, _release, self._group)
        self._group.append((respond, reply))


def _release(group: list[tuple[Callable[[EncodedResponse], None], EncodedResponse]]) -> None:
    for respond, reply in group:
        respond(reply)
