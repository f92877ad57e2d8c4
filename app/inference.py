"""`POST /infer`. JSON requests take a thin ASGI path around FastAPI, whose routing is slow."""

from __future__ import annotations

from asyncio import Future
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from app.problems import bad_request, problem, too_large
from engine.catalogue import Catalogue
from engine.errors import excerpt
from engine.pool.client import read_answer
from engine.pool.wire import Message
from engine.store.store import StoredModel
from engine.tensors.json_bulk import parse_bulk
from engine.tensors.json_in import parse_json, read_inputs
from engine.tensors.json_out import write_datum
from engine.tensors.ports import check_shapes, invalid_input

_BULK_BYTES = 8192
_KEYS = frozenset(("model", "inputs", "outputs"))
_EXAMPLE = '{"model": "net", "inputs": {"x": [[1, 2, 3, 4]]}}'


def start(catalogue: Catalogue, model: StoredModel, inputs: Any, outputs: Any) -> Future[Message]:
    values = read_inputs(model.inputs, inputs)
    check_shapes(model.inputs, values)
    return catalogue.pool.submit(model.build, values, None if outputs is None else _wanted(model, outputs))


def encode_reply(model_id: str, answer: Message) -> bytes:
    results, device = read_answer(answer)
    written = {name: write_datum(value) for name, value in results.items()}
    return orjson.dumps({"model": model_id, "runtime": "onnxruntime", "device": device, "outputs": written})


def _wanted(model: StoredModel, outputs: Any) -> list[str]:
    names = [port.name for port in model.outputs]
    outputs = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(outputs, list) or not outputs:
        raise bad_request(f"'outputs' must name one or more outputs in a list, not {excerpt(outputs)}.")
    if unknown := [name for name in outputs if name not in names]:
        raise invalid_input(
            f"There is no output named {excerpt(unknown[0])}. The model gives {', '.join(map(repr, names))}."
        )
    return [name for name in names if name in outputs]


def start_json(catalogue: Catalogue, body: bytes) -> tuple[str, Future[Message]]:
    """The model's id, and the answer to come."""
    find = catalogue.store.find
    request = parse_bulk(body, lambda reference: find(reference).inputs) if len(body) > _BULK_BYTES else None
    request = request or parse_json(body, "The request body")
    if not isinstance(request, dict):
        raise bad_request(f"Expected an object such as {_EXAMPLE}, but got {excerpt(request)}.")
    if not isinstance(request.get("model"), str) or "inputs" not in request or not request.keys() <= _KEYS:
        got = ", ".join(f"{excerpt(key)}: {excerpt(value, 20)}" for key, value in list(request.items())[:8])
        raise bad_request(
            f"Expected 'model' as text, 'inputs' and optionally 'outputs', as in {_EXAMPLE}, but got {{{got}}}."
        )
    model = find(request["model"])
    return model.id, start(catalogue, model, request["inputs"], request.get("outputs"))


class JsonInference:
    """Answers `POST /infer` unless it is multipart, and passes everything else on."""

    def __init__(self, app: ASGIApp, catalogue: Catalogue, max_body_mb: int) -> None:
        self._app, self._catalogue, self._max_body_mb = app, catalogue, max_body_mb

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/infer" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        if headers.get(b"content-type", b"")[:10].lower() == b"multipart/":
            return await self._app(scope, receive, send)
        try:
            body = await self._body(receive, int(headers.get(b"content-length", 0)))
            model_id, answer = start_json(self._catalogue, body)
            reply = encode_reply(model_id, await answer)
        except Exception as error:
            return await problem(error)(scope, receive, send)
        fields = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(reply))]
        await send({"type": "http.response.start", "status": 200, "headers": fields})
        return await send({"type": "http.response.body", "body": reply})

    async def _body(self, receive: Receive, declared: int) -> bytes:
        chunks, size = [], 0
        while max(size, declared) <= self._max_body_mb << 20:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunks.append(message["body"])
            size += len(message["body"])
            if not message["more_body"] and size <= self._max_body_mb << 20:
                return b"".join(chunks)
        raise too_large("The request body", self._max_body_mb, "--max-body-mb")
