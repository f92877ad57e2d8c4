"""A stream of messages that is carried in chunks by Ray calls. The driver and the actor each have one end."""

from __future__ import annotations

import asyncio
import socket

from engine.process.ipc import HEADER

MAX_WAITING_CALLS = 6
"""How many calls may wait in an actor for a chunk to return. With one more, the oldest returns empty."""
MAX_WAIT_SECONDS = 5.0
"""Seconds until a call returns empty, which shows that the actor is alive."""
MAX_CHUNK_BYTES = 4 << 20
"""The most that one call carries."""

Chunk = tuple[int, bytes]
"""A sequence number, and a piece of the stream."""


class StreamEnd:
    """Cuts what a socket receives into chunks, and writes the other end's chunks to it in order."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._taken = self.delivered = 0
        self._out_of_order: dict[int, bytes] = {}
        self._remaining = 0
        """The bytes left of a message that did not fit in the last chunk."""

    @classmethod
    async def of(cls, connection: socket.socket) -> StreamEnd:
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=MAX_CHUNK_BYTES))

    async def take(self) -> Chunk | None:
        """All that has arrived, or None at the end. A Ray call is costly, so only a very large message is ever cut."""
        try:
            data = await self._reader.read(MAX_CHUNK_BYTES)
            end = self._remaining
            while end < len(data):
                if (missing := end + HEADER.size - len(data)) > 0:
                    data += await self._reader.readexactly(missing)
                end += HEADER.size + sum(HEADER.unpack_from(data, end)[2:])
            if data and (missing := min(end, MAX_CHUNK_BYTES) - len(data)) > 0:
                data += await self._reader.readexactly(missing)
        except (ConnectionError, asyncio.IncompleteReadError):
            return None
        self._remaining = end - len(data)
        self._taken += 1
        return (self._taken - 1, data) if data else None

    def deliver(self, chunk: Chunk) -> None:
        """Ray keeps no order among an actor's concurrent calls, or among their results."""
        self._out_of_order[chunk[0]] = chunk[1]
        while self.delivered in self._out_of_order and not self.writer.is_closing():
            self.writer.write(self._out_of_order.pop(self.delivered))
            self.delivered += 1


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """A socket pair whose buffers hold an image in one write, if the system grants it."""
    pair = socket.socketpair()
    for each in pair:
        each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_CHUNK_BYTES)
    return pair
