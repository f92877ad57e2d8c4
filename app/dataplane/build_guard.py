"""Keeps requests from a build that may be wrong: one that is withdrawn or damaged, or that is not checked yet."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from engine.errors import Code, GraphferryError
from engine.store.reader import StoredModel, StoreReader

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class BuildGuard:
    store: StoreReader
    revision: str
    """The converter revision of the main process. The source on disk may change before another frontend starts."""
    max_seconds: float
    rebuild_now: Callable[[str], object]

    def blocks(self, model: StoredModel) -> bool:
        """Whether a request for it has to go through `usable`."""
        return model.awaits_review(self.revision) or model.withdrawal is not None

    async def usable(self, model: StoredModel, timeout: float | None = None) -> StoredModel:
        """The model with a build that may be served. A pending rebuild is started now, and awaited."""
        if model.awaits_review(self.revision):
            self.rebuild_now(model.id)
        try:
            async with asyncio.timeout(min(timeout or self.max_seconds, self.max_seconds)):
                while model.awaits_review(self.revision):
                    await asyncio.sleep(_POLL_SECONDS)  # another process may be the one that rebuilds
                    model = self.store.find(model.id)
        except TimeoutError:
            raise GraphferryError(
                Code.TIMEOUT,
                "The request's deadline passed while its model was being rebuilt or checked. "
                "Retry, or raise its timeout or --queue-timeout.",
            ) from None
        if withdrawal := model.withdrawal:
            raise withdrawal
        return model
