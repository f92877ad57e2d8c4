"""Sends all that is written to a socket in one turn of the event loop together.

Each send wakes the other process, and with small messages the waking costs more than the work.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any


class GatheringTransport:
    """Stands in for an asyncio transport."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._parts: list[bytes] = []
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self.writelines((data,))

    def writelines(self, parts: Iterable[bytes]) -> None:
        if not self._parts:
            self._call_soon(self._flush)
        self._parts.extend(parts)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        parts, self._parts = self._parts, []
        if parts and not self.is_closing():
            self._transport.writelines(parts)
