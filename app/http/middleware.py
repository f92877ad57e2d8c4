"""What every ASGI request passes through: the access check, the common response headers and the access log."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.auth.access import PROBES, Access, is_public
from app.auth.api_keys import sent_key
from app.dataplane.handler import DataPlane
from app.dataplane.memory_budget import Reservation
from app.http.errors import header_pairs, problem
from app.http.messages import common_headers
from app.telemetry.access_log import CLIENT_LEFT, FrontendStats, RequestContext, RouteLabel
from engine.errors import Code, GraphferryError
from engine.logs import REQUEST_ID

_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_BROWSER_HEADERS = [
    (b"content-security-policy", b"frame-ancestors 'none'"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
]
_STOPPED = GraphferryError(Code.DEVICE_UNAVAILABLE, "The server stopped before this request ended. Send it again.")


def route_label(scope: Scope) -> RouteLabel:
    """The route is "none" until the router or `InferenceRoutes` has put it in the scope."""
    method, route = scope.get("method", ""), scope["state"].get("route") or getattr(scope.get("route"), "path", None)
    return RouteLabel(method if method in _METHODS else "other", route or "none", scope.get("path", ""))


class AccessMiddleware:
    """Each frontend has one, which also holds the state that its connections share.

    It puts itself in the request's state, with the `RequestContext`, the body's `Reservation`, `may_upload` and `key`.
    """

    def __init__(
        self, app: ASGIApp, dataplane: DataPlane, access: Access, count_connections: Callable[[], int]
    ) -> None:
        self._app, self.dataplane, self._access, self._count_connections = app, dataplane, access, count_connections
        self.excess_connections: deque[Any] = deque()
        """The transports of the latest connections past --max-connections."""
        self.is_draining = False

    def stats(self) -> FrontendStats:
        latencies = [(*key, list(counts)) for key, counts in self.dataplane.access_log.latencies.items()]
        return FrontendStats(latencies, self._count_connections(), self.dataplane.memory_budget.held)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, state, path = dict(scope["headers"]), scope["state"], scope["path"]
        app, access_log, reservation = self._app, self.dataplane.access_log, Reservation(self.dataplane.memory_budget)
        context = access_log.begin(route_label(scope), headers.get(b"x-request-id"), scope["client"])
        observer = _ResponseObserver(scope, receive, send, context)
        state.update(middleware=self, reservation=reservation, context=context)
        REQUEST_ID.set(context.request_id.decode())
        try:
            state["may_upload"] = self._access.check(scope["method"], path, headers)
            state["key"] = sent_key(headers, (*self._access.full_keys, *self._access.infer_keys))
            if (rejection := state.get("rejection")) and not PROBES.fullmatch(path):
                raise rejection
        except GraphferryError as error:
            app = problem(error, path)
        # HEAD is routed as GET. uvicorn still sees HEAD in its own scope, and so leaves the body out.
        routed = {**scope, "method": "GET"} if scope["method"] == "HEAD" else scope
        try:
            await app(routed, observer.receive, observer.send)
        except asyncio.CancelledError:  # uvicorn would answer with a plain-text 500
            if not self.is_draining or observer.status != CLIENT_LEFT:
                raise
            await problem(_STOPPED, path)(routed, observer.receive, observer.send)
        finally:
            reservation.hold(0)
            scope["route"] = routed.get("route")
            if not state.get("is_recorded"):
                context.label = route_label(scope)
                access_log.record(context, observer.status, observer.error_body)


class _ResponseObserver:
    """Wraps ASGI's `receive` and `send`, to add headers to the response and to note its outcome for the log."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        self._scope, self._receive, self._send, self._context = scope, receive, send, context
        self.status, self.error_body = CLIENT_LEFT, b""
        self._is_disconnected = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_disconnected = message["type"] == "http.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = CLIENT_LEFT if self._is_disconnected else message["status"]
            message = {**message, "headers": self._add_headers(list(message.get("headers", ())))}
        elif self.status >= 400 and not self._is_disconnected:
            self.error_body = self.error_body or message.get("body", b"")
        await self._send(message)

    def _add_headers(self, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        scope = self._scope
        added = header_pairs(common_headers(self._context))
        if scope["method"] in ("GET", "HEAD"):  # no other response can be framed, embedded or cached
            added += _BROWSER_HEADERS
            if not is_public("GET", scope["path"]):
                added.append((b"cache-control", b"no-store"))
        present = {name for name, _ in headers}
        return headers + [header for header in added if header[0] not in present]
