"""uvicorn's HTTP protocol, with the limits that it lacks: on connections, on header size, and on slow clients."""

from __future__ import annotations

import fcntl
import sys
import termios
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from app.dataplane.types import Reply
from app.errors import bad_request
from app.http.messages import common_headers, to_http
from app.http.middleware import AccessMiddleware, route_label
from app.settings import HttpLimits
from app.telemetry.access_log import RequestContext, RouteLabel
from engine.errors import Code, GraphferryError
from engine.process.ipc import LARGE

_MAX_EXCESS_CONNECTIONS = 512
"""This many connections past --max-connections stay open, to be told why they are refused or to ask /healthz."""
_MAX_PIPELINED = 1024
_LINGER_SECONDS = 1
_FIELD_OVERHEAD = len(b": \r\n")
_RESPONSE = b"%b%b%b%bcontent-length: %d\r\n\r\n%b"


class Wait(Enum):
    """What the server is waiting for the client to send or to read."""

    HEAD = auto()
    BODY = auto()
    REFUSED_BODY = auto()
    """The rest of a body whose request has been answered already. Many clients read nothing until it is sent."""
    RESPONSE = auto()


class MinDataRate:
    """Times out a slow client. It is polled, since a timer for each request would be slow.

    Each second of waiting counts towards the timeout, and each `min_bytes_per_second` transferred takes one off.
    """

    def __init__(self, limits: HttpLimits) -> None:
        self._limits = limits
        self.wait: Wait | None = None
        """Setting it to None restarts the count."""
        self._position = 0
        self._stalled_seconds = 0.0

    def has_timed_out(self, wait: Wait | None, position: int) -> bool:
        """Called once a second. `position` has risen or fallen by the bytes transferred since the last call."""
        limits, moved, self._position = self._limits, abs(position - self._position), position
        if wait is not self.wait or wait is None:
            self.wait, self._stalled_seconds = wait, 0
            return False
        earned = moved / limits.min_bytes_per_second if wait in (Wait.BODY, Wait.RESPONSE) else 0
        self._stalled_seconds = max(0, self._stalled_seconds + 1 - earned)
        return self._stalled_seconds >= (limits.header_timeout if wait is Wait.HEAD else limits.body_timeout)


def unsent_bytes(transport: Any) -> int:
    """Includes the kernel's send buffer, which holds megabytes and so would hide a slow reader's progress."""
    size: int = transport.get_write_buffer_size()
    with suppress(OSError, ValueError):
        queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        size += int.from_bytes(queued, sys.byteorder)
    return size


class LimitedHttpProtocol(HttpToolsProtocol):
    def __init__(self, middleware: AccessMiddleware, **options: Any) -> None:
        super().__init__(**options)
        self._middleware, self._limits, self._access_log = (
            middleware,
            middleware.dataplane.limits,
            middleware.dataplane.access_log,
        )
        self._data_rate = MinDataRate(self._limits)
        self._parsing = self._in_body = self._closes_after_body = False
        self._is_rejected = False
        """The connection is past the limit, or came during shutdown. It gets one answer: a probe's, or an error."""
        self._is_refused = False
        """A request broke the protocol or a limit, so all further input is ignored."""
        self._body_bytes = self._head_bytes = 0
        self._unparsed_bytes = 0
        """httptools buffers a header until it ends, without any limit, so the bytes are counted here."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self._middleware.is_draining:
            self._reject(Code.DEVICE_UNAVAILABLE, "The server is shutting down. Retry shortly.")
        elif len(self.connections) > (limit := self._limits.max_connections):
            self._reject(
                Code.OVERLOADED, f"The server has {limit} connections open. Retry shortly, or raise --max-connections."
            )
            excess = self._middleware.excess_connections
            excess.append(transport)
            if len(excess) > _MAX_EXCESS_CONNECTIONS:
                excess.popleft().abort()

    def _reject(self, code: Code, detail: str) -> None:
        self._is_rejected, self.app_state = True, {"rejection": GraphferryError(code, detail)}

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unparsed_bytes += len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._unparsed_bytes > self._limits.max_header_kb << 10 and not self._is_refused:
            self._refuse_long_head()

    def _parse(self, data: bytes) -> None:
        while data and not self._is_refused:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self._refuse_malformed()
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]

    def _without_upgrade(self) -> bytes:
        """The head without `Upgrade`, to be parsed again.

        Java's client and `curl --http2` offer HTTP/2 that way, and httptools would then skip the request's body.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse_malformed()
        self.parser = httptools.HttpRequestParser(self)
        fields = b"".join(b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, fields)

    def on_message_begin(self) -> None:
        self._parsing, self._head_bytes = True, 0
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + _FIELD_OVERHEAD)
        super().on_header(name, value)

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > self._limits.max_header_kb << 10:
            self._refuse_long_head()
            raise OverflowError  # only an exception stops the parser

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if len(self.pipeline) >= _MAX_PIPELINED:
            self.transport.abort()
            raise OverflowError
        super().on_headers_complete()
        self._in_body, self._unparsed_bytes, self._data_rate.wait = True, 0, None
        self.cycle.keep_alive = self.cycle.keep_alive and not self._is_rejected
        self.cycle.transport = _LingeringTransport(self)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes, self._body_bytes = 0, self._body_bytes + len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._parsing = self._in_body = False
        self._unparsed_bytes = 0
        super().on_message_complete()
        if self._closes_after_body:
            self.transport.close()

    def close_after_body(self) -> None:
        """Closing while the client is still sending would reset the connection before it has read the response."""
        if self._in_body and self.cycle.response_complete:
            self._closes_after_body = True
        else:
            self.transport.close()

    def _refuse_malformed(self) -> None:
        if not self._is_refused:
            self._refuse(bad_request("The request is not valid HTTP/1.1. If it was HTTPS, use http:// instead."))

    def check_timeouts(self) -> None:
        """Called once a second."""
        limits, wait = self._limits, self._waits_for()
        position = unsent_bytes(self.transport) if wait is Wait.RESPONSE else self._body_bytes
        if not self._data_rate.has_timed_out(wait, position):
            return
        if wait is Wait.BODY:
            detail = (
                f"The body stalled for {limits.body_timeout} s, or came at under {limits.min_bytes_per_second} bytes "
                "a second. Send it again, or change --body-timeout or --min-bytes-per-second."
            )
            self._refuse(bad_request(detail), HTTPStatus.REQUEST_TIMEOUT)
        elif wait is Wait.HEAD and self._parsing:
            detail = f"The headers took over {limits.header_timeout} s. Send them again, or raise --header-timeout."
            self._refuse(bad_request(detail), HTTPStatus.REQUEST_TIMEOUT)
        else:
            self.transport.abort()

    def _waits_for(self) -> Wait | None:
        cycle = self.cycle
        if self.transport.get_write_buffer_size():
            return Wait.RESPONSE
        if self._is_refused or self.flow.read_paused:
            return None
        if self._in_body:
            return (
                Wait.REFUSED_BODY if cycle.response_started else None if cycle.waiting_for_100_continue else Wait.BODY
            )
        return None if self.timeout_keep_alive_task or (cycle and not cycle.response_complete) else Wait.HEAD

    def _refuse_long_head(self) -> None:
        detail = (
            f"The request's URL and headers are larger than {self._limits.max_header_kb} KiB. "
            "Send less, or raise --max-header-kb."
        )
        self._refuse(GraphferryError(Code.TOO_LARGE, detail), HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)

    def _refuse(self, error: GraphferryError, status: int | None = None) -> None:
        """Answers the request that is being read, without the application, and ends the connection."""
        self._is_refused, cycle = True, self.cycle
        # No error can be sent if this request has a response already, or if an earlier one still waits for its own.
        cannot_answer = cycle and (cycle.response_started if self._in_body else not cycle.response_complete)
        if cycle and not cycle.response_complete:
            cycle.disconnected, cycle.scope["state"]["is_recorded"] = True, not cannot_answer
            cycle.message_event.set()
        if cannot_answer or self.transport.is_closing():
            self.transport.close()
            return
        self._write_response(self._access_log.begin(*self._current_request(), self.client), error, True, status)
        self.transport.write_eof()
        self.loop.call_later(_LINGER_SECONDS, self.transport.close)

    def _write_response(self, context: RequestContext, reply: Reply, closes: bool, status: int | None = None) -> None:
        """Sends a response without ASGI, and records it."""
        status, headers, parts = to_http(reply, context.label.path, status)
        length = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        connection, body = b"connection: close\r\n" if closes else b"", b"".join(parts) if length < LARGE else b""
        message = _RESPONSE % (STATUS_LINE[status], headers, common_headers(context), connection, length, body)
        if length < LARGE:
            self.transport.write(message)
        else:
            self.transport.writelines((message, *parts))
        self._access_log.record(context, status, parts[0])

    def _current_request(self) -> tuple[RouteLabel, bytes | None]:
        """The label and the id of the request that is being read, as far as they have arrived."""
        scope: Any = self.scope if self._parsing else {"state": {}, "headers": ()}
        path = scope.get("path") or (self.url.partition(b"?")[0].decode("latin-1") if self._parsing else "")
        return replace(route_label(scope), path=path), dict(scope["headers"]).get(b"x-request-id")


class _LingeringTransport:
    """The transport that uvicorn's request cycle sees. Its `close` waits for the rest of the request's body."""

    def __init__(self, protocol: LimitedHttpProtocol) -> None:
        self._transport, self.close = protocol.transport, protocol.close_after_body
        self.is_closing = self._transport.is_closing

    def write(self, data: bytes) -> None:
        if not self.is_closing():  # uvicorn reports a lost connection only to the last of pipelined requests
            self._transport.write(data)
