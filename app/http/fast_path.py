"""The fast path: an HTTP connection that passes ordinary inference requests straight to the data plane.

For a small model, ASGI's task, scope and messages cost more than decoding and running the request. Anything unusual
(chunks, `Expect`, multipart, a bad key) is left to uvicorn, and gets the same answer through ASGI.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Protocol

from app.auth import access
from app.auth.access import Access
from app.auth.api_keys import sent_key
from app.dataplane.handler import InferenceHandler
from app.dataplane.memory_budget import BodyBuffer, Reservation
from app.dataplane.types import MAX_INLINE_BULK_BYTES, MODEL_SEARCH_BYTES, Reply, RequestMeta
from app.http import messages
from app.http.middleware import AccessMiddleware
from app.http.protocol import LimitedHttpProtocol, Wait
from app.settings import HttpLimits
from app.telemetry.access_log import CLIENT_LEFT, RouteLabel
from engine.errors import GraphferryError
from engine.process.ipc import LARGE

_UNSUPPORTED = frozenset((b"transfer-encoding", b"expect", b"upgrade"))
_RELEVANT = (*access.HEADERS, *messages.HEADERS, *_UNSUPPORTED, b"connection")
_HEAD = re.compile(rb"POST (/[A-Za-z0-9._:/-]+) HTTP/1\.1(?:\r\n[A-Za-z0-9-]+:[\t\x20-\x7e]*)*")
_RELEVANT_HEADER = re.compile(rb"\n(%b):([^\r]*)" % b"|".join(_RELEVANT), re.IGNORECASE)
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*([^\r]*)", re.IGNORECASE)
_ID = re.compile(rb"\nx-request-id:[ \t]*([\x21-\x7e]+)[ \t]*(?:\r|$)", re.IGNORECASE)


class HeaderCache:
    """Decides from a request's head (its request line and headers) whether it can take the fast path.

    A client usually repeats its head, so it is cached: whole, without its request id, and by its relevant headers.
    """

    def __init__(self, limits: HttpLimits, rules: Access) -> None:
        self._max_body_bytes, self._access = min(MAX_INLINE_BULK_BYTES, limits.max_body_mb << 20), rules
        self.max_head_bytes = min(4096, limits.max_header_kb << 9)
        cached = lru_cache(maxsize=1024)
        self.parse = cached(self._parse)
        self._cached_without_id, self._cached_check = cached(self._parse_without_id), cached(self._check)

    def _parse(self, head: bytes) -> tuple[RequestMeta, RouteLabel, bool, int, bytes | None] | None:
        """The last three items are whether the connection then closes, the body's length, and the client's id."""
        sent_id = _ID.search(head)
        parsed = self._cached_without_id(head[: sent_id.start(1)] + head[sent_id.end(1) :] if sent_id else head)
        return (*parsed, sent_id[1] if sent_id else None) if parsed else None

    def _parse_without_id(self, head: bytes) -> tuple[RequestMeta, RouteLabel, bool, int] | None:
        request, lengths = _HEAD.fullmatch(head), _LENGTH.findall(head)
        if not request or len(lengths) != 1 or not lengths[0].isdigit() or int(lengths[0]) > self._max_body_bytes:
            return None
        checked = self._cached_check(request[1], *_RELEVANT_HEADER.findall(head))
        return (*checked, int(lengths[0])) if checked else None

    def _check(self, path: bytes, *fields: tuple[bytes, bytes]) -> tuple[RequestMeta, RouteLabel, bool] | None:
        headers = {name.lower(): value.strip() for name, value in fields}
        connection = headers.get(b"connection", b"keep-alive").lower()
        is_simple = len(headers) == len(fields) and _UNSUPPORTED.isdisjoint(headers)
        meta = messages.inference_meta(path, headers)
        if not (meta and is_simple and connection in (b"keep-alive", b"close")):
            return None
        try:
            self._access.check("POST", path.decode(), headers)
        except GraphferryError:
            return None  # `AccessMiddleware` sends the error
        meta = meta._replace(key=sent_key(headers, (*self._access.full_keys, *self._access.infer_keys)))
        return meta, RouteLabel("POST", messages.route_of(meta), path.decode()), connection == b"close"


class ConnectionBalancer(Protocol):
    """Moves connections between frontends. Each method returns whether it took the connection and the data read."""

    def before_fast_path(self, transport: Any, data: bytes) -> bool: ...

    def before_asgi(self, transport: Any, data: bytes) -> bool: ...


class FastPathProtocol(LimitedHttpProtocol):
    def __init__(
        self, middleware: AccessMiddleware, header_cache: HeaderCache, balancer: ConnectionBalancer, **options: Any
    ) -> None:
        super().__init__(middleware, **options)
        self._header_cache, self._dataplane, self._balancer = header_cache, middleware.dataplane, balancer
        self.pending = b""
        """Bytes not yet parsed: pipelined requests, or what another frontend read before it passed the connection."""
        self._handler: InferenceHandler | None = None
        """Set while a fast-path request is being read or answered."""
        self._last_handler: InferenceHandler | None = None
        """Reused for the next request with the same `RequestMeta`, so that it tries the same template first."""
        self._reservation = Reservation(middleware.dataplane.memory_budget)
        self._body: BodyBuffer | GraphferryError | None = None
        """A body that arrives in pieces, or the error to send once the rest of it has been read and discarded."""
        self._missing_bytes = 0
        self._is_last_request = self._is_draining = self._was_used = self._is_balanced = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self.pending:
            self.data_received(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        if handler := self._handler:
            handler.cancel()
            if not self._is_refused:
                self._access_log.record(handler.context, CLIENT_LEFT, b"")
        self._reservation.hold(0)
        self._handler, self._last_handler, self.pending, self._body = None, None, b"", None
        super().connection_lost(exc)

    def _waits_for(self) -> Wait | None:
        if not self._handler or self.transport.get_write_buffer_size():
            return super()._waits_for()
        return Wait.BODY if self._missing_bytes and not self.flow.read_paused and not self._is_refused else None

    def _current_request(self) -> tuple[RouteLabel, bytes | None]:
        handler = self._handler
        return (handler.context.label, handler.context.request_id) if handler else super()._current_request()

    def shutdown(self) -> None:
        self._is_draining = True
        if not self._handler:
            super().shutdown()

    def timeout_keep_alive_handler(self) -> None:
        """Resetting the timer for each request is slow. It runs on instead, and restarts if there was a request."""
        self.timeout_keep_alive_task = None
        if self._was_used and not self._handler:
            self.on_response_complete()
        elif not self._handler:
            super().timeout_keep_alive_handler()
        self._was_used = False

    def data_received(self, data: bytes) -> None:
        if self._handler:
            self._receive_more(self._handler, data)
            return
        if self.pending:
            data, self.pending = self.pending + data, b""
        if self._parsing or self._is_refused or self._is_rejected or (self.cycle and not self.cycle.response_complete):
            super().data_received(data)
            return
        head_end = data.find(b"\r\n\r\n", 0, self._header_cache.max_head_bytes)
        head = head_end > 0 and not self.flow.write_paused and self._header_cache.parse(data[:head_end])
        if not head:
            self._is_balanced = False
            if not self._balancer.before_asgi(self.transport, data):
                super().data_received(data)
            return
        if not self._is_balanced:
            self._is_balanced = True
            if self._balancer.before_fast_path(self.transport, data):
                return
        meta, label, self._is_last_request, length, sent_id = head
        context, rest = self._access_log.begin(label, sent_id, self.client), data[head_end + 4 :]
        if (handler := self._last_handler) is None or handler.meta != meta:
            handler = self._last_handler = InferenceHandler(self._dataplane, meta, context, self._send)
        self._handler, handler.context = handler, context
        if len(rest) == length:
            handler.start(rest)
        elif len(rest) > length:
            self.pending = rest[length:]
            handler.start(rest[:length])
        else:
            self._missing_bytes, self._data_rate.wait = length, None
            error = self._dataplane.shedder.full_queues and handler.queue_full_error(rest[:MODEL_SEARCH_BYTES])
            self._body = error or BodyBuffer(self._reservation, length, self._limits.max_body_mb)
            self._receive_more(handler, rest)

    def _receive_more(self, handler: InferenceHandler, data: bytes) -> None:
        """Takes the rest of the current request's body, and any pipelined requests behind it."""
        if self._is_refused:
            return
        if (body := self._body) is None:
            self.pending += data
            if len(self.pending) >= LARGE:  # no sooner, since a paused connection does not notice a disconnect
                self.flow.pause_reading()
        elif len(data) < self._missing_bytes:
            self._missing_bytes -= len(data)
            self._body_bytes += len(data)
            try:
                if isinstance(body, BodyBuffer):
                    body.add(data)
            except GraphferryError as error:
                self._body = error.with_traceback(None)  # the traceback refers to the buffer
                self._reservation.hold(0)
        else:
            last, self.pending = data[: self._missing_bytes], data[self._missing_bytes :]
            self._body, self._missing_bytes = None, 0
            self._reservation.hold(0)
            if isinstance(body, BodyBuffer):
                handler.start(body.join(last))
            else:
                handler.fail(body)

    def _send(self, reply: Reply) -> None:
        handler, self._handler, self._was_used = self._handler, None, True
        if handler is None or self.transport.is_closing():
            return
        closes = self._is_last_request or self._is_draining
        self._write_response(handler.context, reply, closes)
        if closes:
            self.transport.close()
            return
        if self.pending:
            self.loop.call_soon(self._parse_pending)
        elif self.flow.read_paused:
            self.flow.resume_reading()
        if not self.timeout_keep_alive_task:
            self.on_response_complete()

    def _parse_pending(self) -> None:
        if self.pending and not self._handler and not self.transport.is_closing():
            self.data_received(b"")
        # Reading resumes only when nothing is pending, or a client could send faster than it is answered.
        if not self.pending and not self.transport.is_closing():
            self.flow.resume_reading()
