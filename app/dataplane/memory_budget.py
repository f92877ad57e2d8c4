"""Limits on request bodies: on the size of each, and on the total that a frontend holds before they are queued."""

from __future__ import annotations

from dataclasses import dataclass

from app.errors import too_large
from engine.errors import Code, GraphferryError

_ALWAYS_ALLOWED_BYTES = 1 << 16
"""Bodies up to this size are never refused, so that large ones cannot keep them out. --max-connections bounds them."""


def check_body_size(size: int, limit_mb: int, flag: str | None = "--max-body-mb") -> None:
    if size > limit_mb << 20:
        raise too_large("The request body", limit_mb, flag)


@dataclass(slots=True)
class MemoryBudget:
    limit_mb: int
    held: int = 0


@dataclass(slots=True)
class Reservation:
    """One request's share of the budget. It counts bytes received, since a client can declare any length for free."""

    budget: MemoryBudget
    size: int = 0

    def hold(self, size: int) -> None:
        """Sets the share to `size` bytes. The only request that holds any is never refused."""
        budget = self.budget
        others = budget.held - self.size
        if others and size > max(self.size, _ALWAYS_ALLOWED_BYTES) and others + size > budget.limit_mb << 20:
            raise GraphferryError(
                Code.OVERLOADED,
                f"The server is holding {budget.limit_mb} MiB of request bodies. "
                "Retry shortly, or raise --max-buffered-mb.",
            )
        budget.held, self.size = others + size, size


class BodyBuffer:
    """Collects a body that arrives in pieces, within both limits."""

    def __init__(self, reservation: Reservation, declared: int, limit_mb: int, flag: str | None = None) -> None:
        check_body_size(declared, limit_mb, flag)
        self._reservation, self._limit_mb, self._flag, self.size = reservation, limit_mb, flag, 0
        self._chunks: list[bytes] = []

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        check_body_size(self.size, self._limit_mb, self._flag)
        self._reservation.hold(self.size)
        self._chunks.append(chunk)

    def join(self, *last: bytes) -> bytes:
        chunks, self._chunks = [*self._chunks, *last], []
        return b"".join(chunks)
