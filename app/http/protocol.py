"""uvicorn's HTTP protocol, with the limits that it lacks: on connections, on heads, and on slow clients."""

from __future__ import annotations

from dataclasses import replace
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from app.http.errors import bad_request, is_v2, refusal
from app.http.middleware import AccessMiddleware, target_of
from app.http.timeouts import Patience, Wait, unsent
from app.telemetry.access_log import RouteLabel, stamp
from engine.errors import Code, GraphferryError

_SPARE_CONNECTIONS = 512
"""Past the limit, so many stay open to hear why, or to ask /healthz."""
_MOST_PIPELINED = 1024
_LINGER_SECONDS = 1
_FIELD_OVERHEAD = len(b": \r\n")


class LimitedHttpProtocol(HttpToolsProtocol):
    def __init__(self, gate: AccessMiddleware, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._gate, self._patience = gate, Patience(gate.config)
        self._parsing = self._in_body = self._is_refused = self._closes_after_body = False
        self._is_welcome = True
        self._body_bytes = self._head_bytes = 0
        self._unparsed = 0
        """httptools keeps a header to itself until it ends, however long that takes."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        gate = self._gate
        if gate.is_draining:
            self._turn_away(Code.DEVICE_UNAVAILABLE, "The server is shutting down. Retry shortly.")
        elif len(self.connections) > (most := gate.config.max_connections):
            self._turn_away(
                Code.OVERLOADED, f"The server has {most} connections open. Retry shortly, or raise --max-connections."
            )
            gate.surplus.append(transport)
            if len(gate.surplus) > _SPARE_CONNECTIONS:
                gate.surplus.popleft().abort()

    def _turn_away(self, code: Code, detail: str) -> None:
        self._is_welcome, self.app_state = False, {"unwelcome": GraphferryError(code, detail)}

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unparsed += len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._unparsed > self._gate.config.max_header_kb << 10 and not self._is_refused:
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
        """The head, to be parsed anew. Java's client and `curl --http2` offer HTTP/2, and httptools skips the body."""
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
        if self._head_bytes > self._gate.config.max_header_kb << 10:
            self._refuse_long_head()
            raise OverflowError  # the way to stop the parser

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if len(self.pipeline) >= _MOST_PIPELINED:
            self.transport.abort()
            raise OverflowError
        super().on_headers_complete()
        self._in_body, self._unparsed, self._patience.wait = True, 0, None
        self.cycle.keep_alive = self.cycle.keep_alive and self._is_welcome
        self.cycle.transport = _Lingering(self)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._unparsed, self._body_bytes = 0, self._body_bytes + len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._parsing = self._in_body = False
        self._unparsed = 0
        super().on_message_complete()
        if self._closes_after_body:
            self.transport.close()

    def close_after_body(self) -> None:
        """Closing on a client that is still sending resets the connection, and it would never see why."""
        if self._in_body and self.cycle.response_complete:
            self._closes_after_body = True
        else:
            self.transport.close()

    def _refuse_malformed(self) -> None:
        if not self._is_refused:
            self._refuse(bad_request("The request is not valid HTTP/1.1. If it was HTTPS, use http:// instead."))

    def check_pace(self) -> None:
        """Called once a second."""
        config, wait = self._gate.config, self._waits_for()
        if not self._patience.runs_out(wait, unsent(self.transport) if wait is Wait.REPLY else self._body_bytes):
            return
        if wait is Wait.BODY:
            detail = (
                f"The body stalled for {config.body_timeout} s, or came at under {config.min_bytes_per_second} bytes "
                "a second. Send it again, or change --body-timeout or --min-bytes-per-second."
            )
            self._refuse(bad_request(detail), HTTPStatus.REQUEST_TIMEOUT)
        elif wait is Wait.HEAD and self._parsing:
            detail = f"The headers took over {config.header_timeout} s. Send them again, or raise --header-timeout."
            self._refuse(bad_request(detail), HTTPStatus.REQUEST_TIMEOUT)
        else:
            self.transport.abort()

    def _waits_for(self) -> Wait | None:
        cycle = self.cycle
        if self.transport.get_write_buffer_size():
            return Wait.REPLY
        if self._is_refused or self.flow.read_paused:
            return None
        if self._in_body:
            return (
                Wait.REFUSED_BODY if cycle.response_started else None if cycle.waiting_for_100_continue else Wait.BODY
            )
        return None if self.timeout_keep_alive_task or (cycle and not cycle.response_complete) else Wait.HEAD

    def _refuse_long_head(self) -> None:
        detail = (
            f"The request's URL and headers are larger than {self._gate.config.max_header_kb} KiB. "
            "Send less, or raise --max-header-kb."
        )
        self._refuse(GraphferryError(Code.TOO_LARGE, detail), HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)

    def _refuse(self, error: GraphferryError, status: int | None = None) -> None:
        """Answers the request that is being read, without the application, and ends the connection."""
        self._is_refused, cycle = True, self.cycle
        is_answered = cycle and (cycle.response_started if self._in_body else not cycle.response_complete)
        if cycle and not cycle.response_complete:
            cycle.disconnected, cycle.scope["state"]["is_recorded"] = True, not is_answered
            cycle.message_event.set()
        if is_answered or self.transport.is_closing():  # or an earlier one is not, and would be given this reply
            self.transport.close()
            return
        target, request_id = self._being_read()
        reply = refusal(error, v2=is_v2(target.path), status=status)
        status, fields, (body,) = reply.status, reply.fields, reply.parts
        fields += stamp(request_id, 0, None) + b"connection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[status] + fields + body)
        self.transport.write_eof()
        self.loop.call_later(_LINGER_SECONDS, self.transport.close)
        self._gate.journal.record(target, status, 0, request_id, self.client, body)

    def _being_read(self) -> tuple[RouteLabel, bytes]:
        scope: Any = self.scope if self._parsing else {"state": {}, "headers": ()}
        path = scope.get("path") or (self.url.partition(b"?")[0].decode("latin-1") if self._parsing else "")
        sent = dict(scope["headers"]).get(b"x-request-id")
        return replace(target_of(scope), path=path), self._gate.journal.id_for(sent)


class _Lingering:
    """The transport, as one request's cycle uses it."""

    def __init__(self, protocol: LimitedHttpProtocol) -> None:
        self._transport, self.close = protocol.transport, protocol.close_after_body
        self.is_closing = self._transport.is_closing

    def write(self, data: bytes) -> None:
        if not self.is_closing():  # of pipelined requests, uvicorn tells only the last that the connection has gone
            self._transport.write(data)
