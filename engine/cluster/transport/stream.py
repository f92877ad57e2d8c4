"""What both ends share of a stream of messages that is carried by Ray calls."""

from __future__ import annotations

import asyncio
import socket

from engine.process.ipc import HEAD

MOST_WAITING = 6
"""Calls that may wait in an actor for something to bring back. One more, and the oldest returns empty."""
LONGEST_WAIT = 5.0
"""Seconds until a call returns empty, which shows that the actor lives."""
MOST_BYTES = 4 << 20
"""Of one call."""

Parcel = tuple[int, bytes]
"""A piece of the stream, after its number."""


class End:
    """Turns what a socket gives into parcels, and parcels from the other end back into its stream."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._taken = self.delivered = 0
        self._early: dict[int, bytes] = {}
        self._owed = 0
        """The rest of a message that did not fit in the last parcel."""

    @classmethod
    async def of(cls, connection: socket.socket) -> End:
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=MOST_BYTES))

    async def take(self) -> Parcel | None:
        """All that has gathered, and None at the end. A call is dear, so only a very large message is ever cut."""
        try:
            data = await self._reader.read(MOST_BYTES)
            end = self._owed
            while end < len(data):
                if (missing := end + HEAD.size - len(data)) > 0:
                    data += await self._reader.readexactly(missing)
                end += HEAD.size + sum(HEAD.unpack_from(data, end)[2:])
            if data and (missing := min(end, MOST_BYTES) - len(data)) > 0:
                data += await self._reader.readexactly(missing)
        except (ConnectionError, asyncio.IncompleteReadError):
            return None
        self._owed = end - len(data)
        self._taken += 1
        return (self._taken - 1, data) if data else None

    def deliver(self, parcel: Parcel) -> None:
        """Ray keeps no order among an actor's concurrent calls, or among their results."""
        self._early[parcel[0]] = parcel[1]
        while self.delivered in self._early and not self.writer.is_closing():
            self.writer.write(self._early.pop(self.delivered))
            self.delivered += 1


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """With room for an image in one write, if the system grants it."""
    pair = socket.socketpair()
    for each in pair:
        each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MOST_BYTES)
    return pair
