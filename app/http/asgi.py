"""Inference over ASGI, around FastAPI, whose routing is slow."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from app.dataplane.handler import DataPlane, InferenceHandler
from app.dataplane.types import MOST_BULK_BYTES, EncodedResponse, RequestMeta, envelope_of, header_pairs
from app.http.disconnect import cancel_on_disconnect
from app.http.errors import refusal, too_large
from engine.errors import GraphferryError
from engine.logs import REQUEST_ID


@dataclass
class InferenceRoutes:
    """Answers `POST /infer`, unless it is multipart, and `/v2`'s inference. It passes everything else on."""

    app: ASGIApp
    inference: DataPlane

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or not (envelope := envelope_of(scope["raw_path"], dict(scope["headers"]))):
            return await self.app(scope, receive, send)
        scope["state"]["route"] = envelope.route
        try:
            body = await read_body(scope, receive, self.inference.config.max_body_mb, "--max-body-mb")
        except (GraphferryError, ClientDisconnect) as error:
            return await _send(refusal(error, v2=envelope.dialect == "v2"), send)
        return await InferenceResponse(self.inference, envelope, body)(scope, receive, send)


class InferenceResponse(Response):
    """Runs the request and sends its reply, or withdraws it if the client leaves first."""

    def __init__(self, inference: DataPlane, envelope: RequestMeta, body: bytes) -> None:
        self._request, self.background = (inference, envelope, body), None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        inference, envelope, body = self._request
        reply: asyncio.Future[EncodedResponse] = asyncio.get_running_loop().create_future()
        exchange = InferenceHandler(inference, envelope, lambda made: None if reply.done() else reply.set_result(made))
        exchange.request_id = (REQUEST_ID.get() or "").encode()
        exchange.start(body)
        try:
            await cancel_on_disconnect(receive, reply)
        except ClientDisconnect:
            return
        finally:
            exchange.cancel()
        scope["state"]["timing"] = exchange.timing
        await _send(reply.result(), send)


async def read_body(scope: Scope, receive: Receive, limit_mb: int, flag: str | None) -> bytes:
    """`flag` sets the limit."""
    declared, claim = int(dict(scope["headers"]).get(b"content-length", 0)), scope["state"]["claim"]
    chunks, size = [], 0
    while max(size, declared) <= limit_mb << 20:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message["body"])
        size += len(message["body"])
        claim.hold(size)
        if not message["more_body"] and size <= limit_mb << 20:
            return b"".join(chunks) if size <= MOST_BULK_BYTES else await asyncio.to_thread(b"".join, chunks)
    raise too_large("The request body", limit_mb, flag)


async def _send(reply: EncodedResponse, send: Send) -> None:
    fields = [*header_pairs(reply.fields), (b"content-length", b"%d" % sum(map(len, reply.parts)))]
    await send({"type": "http.response.start", "status": reply.status, "headers": fields})
    for position, part in enumerate(reply.parts, 1):
        await send({"type": "http.response.body", "body": part, "more_body": position < len(reply.parts)})
