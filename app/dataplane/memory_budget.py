"""The bytes of requests that a front holds before they reach the queue."""

from __future__ import annotations

from dataclasses import dataclass

from engine.errors import Code, GraphferryError

_ALWAYS_ALLOWED = 1 << 16
"""So that large bodies cannot keep small ones out. --max-connections bounds these."""


@dataclass(slots=True)
class MemoryBudget:
    limit_mb: int
    held: int = 0


@dataclass(slots=True)
class Reservation:
    """One request's part. It counts what has arrived, since to declare a length costs a client nothing."""

    buffers: MemoryBudget
    size: int = 0

    def hold(self, size: int) -> None:
        """From now on, instead of what it held. A request that is alone always has room."""
        buffers = self.buffers
        others = buffers.held - self.size
        if others and size > max(self.size, _ALWAYS_ALLOWED) and others + size > buffers.limit_mb << 20:
            raise GraphferryError(
                Code.OVERLOADED,
                f"The server is holding {buffers.limit_mb} MiB of request bodies. "
                "Retry shortly, or raise --max-buffered-mb.",
            )
        buffers.held, self.size = others + size, size
