"""Inference over ASGI, around FastAPI, whose routing is slow."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from app.calls import MOST_BULK_BYTES, Envelope, Reply, envelope_of
from app.exchange import Exchange, Inference, refusal
from app.problems import too_large
from engine.errors import GraphferryError


@dataclass
class InferenceRoutes:
    """Answers `POST /infer`, unless it is multipart, and `/v2`'s inference. It passes everything else on."""

    app: ASGIApp
    inference: Inference

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if scope["method"] != "POST" or not (
            envelope := envelope_of(scope["raw_path"], headers, self.inference.limit_mb)
        ):
            return await self.app(scope, receive, send)
        try:
            body = await read_body(receive, int(headers.get(b"content-length", 0)), envelope.limit_mb)
        except (GraphferryError, ClientDisconnect) as error:
            return await _send(refusal(error, envelope), send)
        return await InferenceResponse(self.inference, envelope, body)(scope, receive, send)


class InferenceResponse(Response):
    """Runs the request and sends its reply, or withdraws it if the client leaves first."""

    def __init__(self, inference: Inference, envelope: Envelope, body: bytes) -> None:
        self._request, self.background = (inference, envelope, body), None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        inference, envelope, body = self._request
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        exchange = Exchange(inference, envelope, reply.set_result)
        exchange.start(body)
        gone = asyncio.ensure_future(receive())  # after the body, the only message is the client's leaving
        try:
            await asyncio.wait([reply, gone], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        finally:
            exchange.cancel()
            gone.cancel()
        await _send(reply.result() if reply.done() else refusal(ClientDisconnect(), envelope), send)


async def read_body(receive: Receive, declared: int, limit_mb: int) -> bytes:
    chunks, size = [], 0
    while max(size, declared) <= limit_mb << 20:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message["body"])
        size += len(message["body"])
        if not message["more_body"] and size <= limit_mb << 20:
            return b"".join(chunks) if size <= MOST_BULK_BYTES else await asyncio.to_thread(b"".join, chunks)
    raise too_large("The request body", limit_mb, "--max-body-mb")


async def _send(reply: Reply, send: Send) -> None:
    fields = [tuple(line.split(b": ", 1)) for line in reply.fields.splitlines()]
    fields.append((b"content-length", b"%d" % sum(map(len, reply.parts))))
    await send({"type": "http.response.start", "status": reply.status, "headers": fields})
    for position, part in enumerate(reply.parts, 1):
        await send({"type": "http.response.body", "body": part, "more_body": position < len(reply.parts)})
