"""Reads bodies and notices disconnects over ASGI, and runs the inference that the fast path does not take."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from app.dataplane.handler import DataPlane
from app.dataplane.memory_budget import BodyBuffer
from app.dataplane.types import MAX_INLINE_BULK_BYTES, RequestMeta
from app.http.errors import header_pairs
from app.http.messages import inference_meta, route_of, to_http
from engine.errors import GraphferryError

T = TypeVar("T")


@dataclass
class InferenceRoutes:
    """Answers inference requests, other than multipart ones, before FastAPI's slow routing. The rest go to `app`."""

    app: ASGIApp
    dataplane: DataPlane

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["method"] == "POST" and (meta := inference_meta(scope["raw_path"], dict(scope["headers"]))):
            app, scope["state"]["route"] = InferenceResponse(self.dataplane, meta), route_of(meta)
        await app(scope, receive, send)


class InferenceResponse(Response):
    """Reads the body unless it is given, runs the request and sends the reply. A disconnect cancels the request."""

    def __init__(self, dataplane: DataPlane, meta: RequestMeta, body: bytes | None = None) -> None:
        self._request, self.background = (dataplane, meta, body), None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dataplane, meta, body = self._request
        meta = meta._replace(key=scope["state"]["key"])
        try:
            if body is None:
                body = await read_body(scope, receive, dataplane.limits.max_body_mb, "--max-body-mb")
            reply = await cancel_on_disconnect(receive, dataplane.infer(meta, body, scope["state"]["context"]))
        except ClientDisconnect:
            return
        except GraphferryError as error:
            reply = error.with_traceback(None)  # the traceback refers to the body
        status, lines, parts = to_http(reply, scope["path"])
        headers = [*header_pairs(lines), (b"content-length", b"%d" % sum(map(len, parts)))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        for position, part in enumerate(parts, 1):
            await send({"type": "http.response.body", "body": part, "more_body": position < len(parts)})


async def read_body(scope: Scope, receive: Receive, limit_mb: int, flag: str | None) -> bytes:
    """`flag` is the setting behind `limit_mb`, if there is one, for the error message."""
    declared = int(dict(scope["headers"]).get(b"content-length", 0))
    body = BodyBuffer(Request(scope).state.reservation, declared, limit_mb, flag)
    while (message := await receive())["type"] != "http.disconnect":
        body.add(message["body"])
        if not message["more_body"]:
            return body.join() if body.size <= MAX_INLINE_BULK_BYTES else await asyncio.to_thread(body.join)
    raise ClientDisconnect


async def cancel_on_disconnect(receive: Receive, work: Awaitable[T]) -> T:
    """Awaits `work`. The body must have been read, so that the only message left to receive is a disconnect."""
    task, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        if task.cancel():
            await asyncio.wait([task])  # let the work clean up before the caller does
    if task.cancelled():
        raise ClientDisconnect
    return task.result()
