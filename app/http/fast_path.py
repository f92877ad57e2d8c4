"""An HTTP connection: uvicorn's, with a shortcut for ordinary inference requests.

For a small model, ASGI's task, scope and messages cost more than decoding and running it. Anything that is at all
unusual (chunks, `Expect`, multipart, a bad key) is left to uvicorn, with the same answer there.
"""

from __future__ import annotations

from time import monotonic
from typing import Any, Protocol

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from app.dataplane.handler import DataPlane, InferenceHandler
from app.dataplane.memory_budget import Reservation
from app.dataplane.types import EncodedResponse
from app.http.errors import refusal
from app.http.header_cache import Heads
from app.http.middleware import AccessMiddleware
from app.http.protocol import LimitedHttpProtocol
from app.http.timeouts import Wait
from app.telemetry.access_log import CLIENT_LEFT, RouteLabel, stamp
from engine.errors import GraphferryError
from engine.process.ipc import LARGE

_REPLY = b"%b%b%bcontent-length: %d\r\n\r\n%b"
_FIRST_BYTES = 512
"""Of a body, enough to tell its model by."""


class ConnectionBalancer(Protocol):
    """Moves connections between fronts. Each method says whether it took the connection, with what it has read."""

    def before_shortcut(self, transport: Any, data: bytes) -> bool: ...

    def before_uvicorn(self, transport: Any, data: bytes) -> bool: ...


class FastPathProtocol(LimitedHttpProtocol):
    def __init__(
        self, gate: AccessMiddleware, heads: Heads, inference: DataPlane, mover: ConnectionBalancer, **uvicorns: Any
    ) -> None:
        super().__init__(gate, **uvicorns)
        self._journal, self._heads, self._inference, self._mover = gate.journal, heads, inference, mover
        self._held = b""
        """What has arrived of later requests."""
        self._exchange: InferenceHandler | None = None
        """While a request is being read or answered."""
        self._last_exchange: InferenceHandler | None = None
        self._target, self._began = RouteLabel("", "", ""), 0.0
        self._usual: tuple[bytes, int] | None = None
        """The last request's head and whole length, unless it had an id. One that repeats both needs no reading."""
        self._chunks: list[bytes] = []
        self._claim = Reservation(gate.buffers)
        self._no_room: EncodedResponse | None = None
        """The answer to a body that is being read only to be dropped."""
        self._missing = 0
        """Of the exchange's body."""
        self._is_last = self._draining = self._was_used = self._is_placed = False

    def adopted(self, data: bytes) -> None:
        """Another front has read this much."""
        self._held = data

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self._held:
            self.data_received(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        if exchange := self._exchange:
            exchange.cancel()
            if not self._is_refused:
                seconds = monotonic() - self._began
                self._journal.record(self._target, CLIENT_LEFT, seconds, exchange.request_id, self.client, b"")
        self._claim.hold(0)
        self._exchange, self._last_exchange, self._held, self._chunks = None, None, b"", []
        super().connection_lost(exc)

    def _waits_for(self) -> Wait | None:
        if not self._exchange or self.transport.get_write_buffer_size():
            return super()._waits_for()
        return Wait.BODY if self._missing and not self.flow.read_paused and not self._is_refused else None

    def _being_read(self) -> tuple[RouteLabel, bytes]:
        return (self._target, self._exchange.request_id) if self._exchange else super()._being_read()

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
        if (
            self._parsing
            or self._is_refused
            or not self._is_welcome
            or (self.cycle and not self.cycle.response_complete)
        ):
            super().data_received(data)
            return
        if self._usual and (exchange := self._last_exchange) and not self.flow.write_paused:
            head, size = self._usual
            if len(data) == size and data.startswith(head):
                self._exchange, self._began, exchange.request_id = exchange, monotonic(), self._journal.new_id()
                exchange.start(data[len(head) :])
                return
        self._read_head(data)

    def _read_head(self, data: bytes) -> None:
        start = data.find(b"\r\n\r\n", 0, self._heads.longest)
        found = start > 0 and not self.flow.write_paused and self._heads.read(data[:start])
        if not found:
            self._is_placed, self._usual = False, None
            if not self._mover.before_uvicorn(self.transport, data):
                super().data_received(data)
            return
        if not self._is_placed:
            self._is_placed = True
            if self._mover.before_shortcut(self.transport, data):
                return
        envelope, self._target, self._is_last, length, request_id = found
        if (exchange := self._last_exchange) is None or exchange.envelope != envelope:
            exchange = self._last_exchange = InferenceHandler(self._inference, envelope, self._send)
        self._exchange, self._began, exchange.request_id = exchange, monotonic(), request_id or self._journal.new_id()
        self._usual = None if request_id else (data[: start + 4], start + 4 + length)
        if len(data) == start + 4 + length:
            exchange.start(data[start + 4 :])
        elif length:
            self._missing, self._patience.wait = length, None
            if self._inference.shedding.full:
                self._no_room = exchange.early_refusal(data[start + 4 : start + 4 + min(length, _FIRST_BYTES)])
            self._continue(exchange, data[start + 4 :])
        else:
            self._held = data[start + 4 :]
            exchange.start(b"")

    def _continue(self, exchange: InferenceHandler, data: bytes) -> None:
        if self._is_refused:
            return
        if not self._missing:  # a pipelined request waits its turn
            self._held += data
            if len(self._held) >= LARGE:  # no sooner, since a paused connection does not notice its client leave
                self.flow.pause_reading()
        elif len(data) < self._missing:
            self._missing -= len(data)
            self._body_bytes += len(data)
            if self._no_room is None:
                self._keep(exchange, data)
        else:
            body = b"" if self._no_room else b"".join([*self._chunks, data[: self._missing]])
            self._chunks, self._held, self._missing = [], data[self._missing :], 0
            self._claim.hold(0)
            if reply := self._no_room:
                self._no_room = None
                exchange.shed(reply)
            else:
                exchange.start(body)

    def _keep(self, exchange: InferenceHandler, data: bytes) -> None:
        try:
            self._claim.hold(self._claim.size + len(data))
            self._chunks.append(data)
        except GraphferryError as error:
            self._chunks, self._no_room = [], refusal(error, v2=exchange.envelope.dialect == "v2")
            self._claim.hold(0)

    def _send(self, reply: EncodedResponse) -> None:
        status, fields, parts = reply.status, reply.fields, reply.parts
        exchange, self._exchange, self._was_used, transport = self._exchange, None, True, self.transport
        if exchange is None or transport.is_closing():
            return
        length, seconds = len(parts[0]) if len(parts) == 1 else sum(map(len, parts)), monotonic() - self._began
        ours = stamp(exchange.request_id, seconds, exchange.timing)
        if closes := self._is_last or self._draining:
            ours += b"connection: close\r\n"
        if length < LARGE:
            transport.write(_REPLY % (STATUS_LINE[status], fields, ours, length, b"".join(parts)))
        else:
            transport.writelines((_REPLY % (STATUS_LINE[status], fields, ours, length, b""), *parts))
        self._journal.record(self._target, status, seconds, exchange.request_id, self.client, parts[0])
        if closes:
            transport.close()
            return
        if self._held:
            self.loop.call_soon(self._take_held)
        elif self.flow.read_paused:
            self.flow.resume_reading()
        if not self.timeout_keep_alive_task:
            self.on_response_complete()

    def _take_held(self) -> None:
        if self._held and not self._exchange and not self.transport.is_closing():
            self.data_received(b"")
        if not self._held and not self.transport.is_closing():  # or a client could send faster than it is answered
            self.flow.resume_reading()
