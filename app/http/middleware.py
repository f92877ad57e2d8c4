"""What every ASGI request passes through: the access check on the way in, and the journal on the way out."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.auth.access import PROBES, Access, is_public
from app.dataplane.memory_budget import MemoryBudget, Reservation
from app.dataplane.types import header_pairs
from app.http.errors import is_v2, problem
from app.settings import HttpLimits
from app.telemetry.access_log import CLIENT_LEFT, UNROUTED, AccessLog, FrontendStats, RouteLabel, stamp
from engine.errors import Code, GraphferryError
from engine.logs import REQUEST_ID

_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_FOR_BROWSERS = [
    (b"content-security-policy", b"frame-ancestors 'none'"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
]
_STOPPED = GraphferryError(Code.DEVICE_UNAVAILABLE, "The server stopped before this request ended. Send it again.")


def target_of(scope: Scope) -> RouteLabel:
    """The router and `InferenceRoutes` leave the route in the scope."""
    method, route = scope.get("method", ""), scope["state"].get("route") or getattr(scope.get("route"), "path", None)
    return RouteLabel(method if method in _METHODS else "other", route or UNROUTED, scope.get("path", ""))


class AccessMiddleware:
    """A front has one. Routes find it, `may_upload` and the body's `claim` in the request's state."""

    def __init__(
        self,
        app: ASGIApp,
        config: HttpLimits,
        access: Access,
        buffers: MemoryBudget,
        count_connections: Callable[[], int],
    ) -> None:
        self._count_connections = count_connections
        self._app, self.config, self.access, self.buffers = app, config, access, buffers
        self.journal = AccessLog(config.log_requests)
        self.surplus: deque[Any] = deque()
        """The transports of the latest connections past the limit."""
        self.is_draining = False

    def report(self) -> FrontendStats:
        latencies = [(*key, list(counts)) for key, counts in self.journal.latencies.items()]
        return FrontendStats(latencies, self._count_connections(), self.buffers.held)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, state, claim = dict(scope["headers"]), scope["state"], Reservation(self.buffers)
        visit = _Visit(scope, receive, send, self.journal.id_for(headers.get(b"x-request-id")))
        state.update(gate=self, claim=claim)
        REQUEST_ID.set(visit.request_id.decode())
        app = self._app
        try:
            state["may_upload"] = self.access.check(scope["method"], scope["path"], headers)
            if (unwelcome := state.get("unwelcome")) and not PROBES.fullmatch(scope["path"]):
                raise unwelcome
        except GraphferryError as error:
            app = problem(error, v2=is_v2(scope["path"]))
        # uvicorn still sees HEAD in its own scope, and so leaves the body out.
        routed = {**scope, "method": "GET"} if scope["method"] == "HEAD" else scope
        try:
            await app(routed, visit.receive, visit.send)
        except asyncio.CancelledError:  # uvicorn would answer with a plain-text 500
            if not self.is_draining or visit.status != CLIENT_LEFT:
                raise
            await problem(_STOPPED, v2=is_v2(scope["path"]))(routed, visit.receive, visit.send)
        finally:
            claim.hold(0)
            scope["route"] = routed.get("route")
            if not state.get("is_recorded"):
                seconds = time.monotonic() - visit.began
                self.journal.record(
                    target_of(scope), visit.status, seconds, visit.request_id, scope["client"], visit.error_body
                )


class _Visit:
    def __init__(self, scope: Scope, receive: Receive, send: Send, request_id: bytes) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.request_id, self.began = request_id, time.monotonic()
        self.status, self.error_body = CLIENT_LEFT, b""
        self._has_left = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_left = message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = CLIENT_LEFT if self._has_left else message["status"]
            message = {**message, "headers": self._with_ours(list(message.get("headers", ())))}
        elif self.status >= 400 and not self._has_left:
            self.error_body = self.error_body or message.get("body", b"")
        await self._send(message)

    def _with_ours(self, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        scope = self._scope
        ours = header_pairs(stamp(self.request_id, time.monotonic() - self.began, scope["state"].get("timing")))
        if scope["method"] in ("GET", "HEAD"):  # nothing else can be framed, embedded or cached
            ours += _FOR_BROWSERS
            if not is_public("GET", scope["path"]):
                ours.append((b"cache-control", b"no-store"))
        taken = {name for name, _ in headers}
        return headers + [header for header in ours if header[0] not in taken]
