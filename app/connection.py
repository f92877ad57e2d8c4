"""An HTTP connection: uvicorn's, with a shortcut for ordinary inference requests.

For a small model, ASGI's task, scope and messages cost more than decoding and running it. Anything that is at all
unusual (chunks, `Expect`, multipart, a closing connection) is left to uvicorn, and gets the same answer there.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Protocol

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from app.calls import MOST_BULK_BYTES, Envelope, Reply, envelope_of
from app.exchange import Exchange, Inference
from engine.pool.wire import LARGE

_REQUEST_LINE = re.compile(rb"POST (/[A-Za-z0-9._:/-]+) HTTP/1\.1")
_HEADER = re.compile(rb"([A-Za-z0-9-]+):[ \t]*([\x20-\x7e]*)")
_LONGEST_HEAD = 4096


@lru_cache(maxsize=1024)
def _shortcut(head: bytes, limit_mb: int) -> tuple[Envelope, int] | None:
    """The envelope and the body's length, if the shortcut may take a request with this head."""
    first, *lines = head.split(b"\r\n")
    if not (request := _REQUEST_LINE.fullmatch(first)):
        return None
    matches = [_HEADER.fullmatch(line) for line in lines]
    headers = {match[1].lower(): match[2].lower() for match in matches if match}
    length = headers.get(b"content-length", b"")
    is_ordinary = (
        len(headers) == len(matches)
        and not headers.keys() & {b"transfer-encoding", b"expect", b"upgrade"}
        and headers.get(b"connection", b"keep-alive") == b"keep-alive"
        and length.isdigit()
        and int(length) <= min(MOST_BULK_BYTES, limit_mb << 20)
    )
    envelope = envelope_of(request[1], headers, limit_mb) if is_ordinary else None
    return (envelope, int(length)) if envelope else None


class Mover(Protocol):
    """Moves connections between fronts. Each method says whether it took the connection, with what it has read."""

    def before_shortcut(self, transport: Any, data: bytes) -> bool: ...

    def before_uvicorn(self, transport: Any, data: bytes) -> bool: ...


class Connection(HttpToolsProtocol):
    def __init__(self, inference: Inference, mover: Mover, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._inference, self._mover = inference, mover
        self._held = b""
        """What has arrived of later requests."""
        self._exchange: Exchange | None = None
        """While a request is being read or answered."""
        self._last_exchange: Exchange | None = None
        self._chunks: list[bytes] = []
        self._missing = 0
        """Of the exchange's body."""
        self._parsing = self._draining = self._was_used = self._is_placed = False

    def adopted(self, data: bytes) -> None:
        """Another front has read this much."""
        self._held = data

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self._held:
            self.data_received(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._exchange:
            self._exchange.cancel()
        self._exchange, self._last_exchange, self._held, self._chunks = None, None, b"", []
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._parsing = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._parsing = False
        super().on_message_complete()

    def shutdown(self) -> None:
        self._draining = True
        if not self._exchange:
            super().shutdown()

    def timeout_keep_alive_handler(self) -> None:
        """Setting a timer for each request is dear, so the shortcut lets one run on and looks back when it ends."""
        self.timeout_keep_alive_task = None
        if self._was_used and not self._exchange:
            self.on_response_complete()
        elif not self._exchange:
            super().timeout_keep_alive_handler()
        self._was_used = False

    def data_received(self, data: bytes) -> None:
        if self._exchange:
            self._continue(self._exchange, data)
            return
        if self._held:
            data, self._held = self._held + data, b""
        if self._parsing or (self.cycle and not self.cycle.response_complete):
            super().data_received(data)
            return
        start = data.find(b"\r\n\r\n", 0, _LONGEST_HEAD)
        found = start > 0 and not self.flow.write_paused and _shortcut(data[:start], self._inference.limit_mb)
        if not found:
            self._is_placed = False
            if not self._mover.before_uvicorn(self.transport, data):
                super().data_received(data)
            return
        if not self._is_placed:
            self._is_placed = True
            if self._mover.before_shortcut(self.transport, data):
                return
        envelope, length = found
        if (exchange := self._last_exchange) is None or exchange.envelope != envelope:
            exchange = self._last_exchange = Exchange(self._inference, envelope, self._send)
        self._exchange = exchange
        if len(data) == start + 4 + length:
            exchange.start(data[start + 4 :])
        elif length:
            self._missing = length
            self._continue(exchange, data[start + 4 :])
        else:
            self._held = data[start + 4 :]
            exchange.start(b"")

    def _continue(self, exchange: Exchange, data: bytes) -> None:
        if not self._missing:  # a pipelined request waits its turn
            self._held += data
            self.flow.pause_reading()
        elif len(data) < self._missing:
            self._chunks.append(data)
            self._missing -= len(data)
        else:
            body = b"".join([*self._chunks, data[: self._missing]])
            self._chunks, self._held, self._missing = [], data[self._missing :], 0
            exchange.start(body)

    def _send(self, reply: Reply) -> None:
        status, fields, parts = reply
        self._exchange, self._was_used, transport = None, True, self.transport
        if transport.is_closing():
            return
        length = sum(map(len, parts))
        head = b"%b%bcontent-length: %d\r\n\r\n" % (STATUS_LINE[status], fields, length)
        if length < LARGE:
            transport.write(b"".join((head, *parts)))
        else:
            transport.writelines((head, *parts))
        if self._draining:
            transport.close()
        elif self._held:
            self.loop.call_soon(self._take_held)
        elif self.flow.read_paused:
            self.flow.resume_reading()
        if not self.timeout_keep_alive_task:
            self.on_response_complete()

    def _take_held(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self._held and not self._exchange:
                self.data_received(b"")
