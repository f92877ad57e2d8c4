"""Decodes and encodes large bodies in a child process, which starts on demand and exits when idle.

A thread would not do: the parsers hold the GIL, and would still stall the event loop.
"""

from __future__ import annotations

import asyncio
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from app.dataplane.codecs.input_outline import Outline
from app.dataplane.codecs.json_codec import FormCodec, JsonCodec
from app.dataplane.codecs.oip import OipCodec
from app.dataplane.codecs.oip_grpc.codec import GrpcCodec
from app.dataplane.processing.codecs import EmbeddingsCodec, PartsCodec
from app.dataplane.types import Codec, EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta, ResponseOptions
from app.errors import to_api_error
from app.settings import HttpLimits
from engine.errors import Code, GraphferryError
from engine.logs import start_logging
from engine.process import ipc
from engine.process.ipc import Channel, FrameDecoder, Message
from engine.process.spawn import inherited_socket, init_child, spawn
from engine.scheduler.types import InferResult
from engine.store.reader import StoreReader
from engine.tensors.ports import Datum, TensorSpec

_IDLE_SECONDS = 10


def make_codecs(limits: HttpLimits) -> dict[str, Codec]:
    """Every wire format, by its name in `RequestMeta`. A new protocol adds its codec here."""
    return {
        "json": JsonCodec(limits),
        "form": FormCodec(limits),
        "parts": PartsCodec(limits),
        "oip": OipCodec(limits),
        "grpc": GrpcCodec(limits),
        "embeddings": EmbeddingsCodec(limits),
    }


class Offloader:
    """Each method runs a codec on the event loop if that is quick enough, and otherwise in the child process."""

    def __init__(self, store: StoreReader, limits: HttpLimits, codecs: Mapping[str, Codec]) -> None:
        self._store, self._limits, self._codecs = store, limits, codecs
        self._lock = asyncio.Lock()
        self._child: tuple[subprocess.Popen[bytes], Channel, asyncio.Queue[Message | None]] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def decode(self, meta: RequestMeta, body: bytes) -> InferRequest:
        with suppress(NeedsOffloadError):
            return self._codecs[meta.codec].decode(self._store, meta, body, True)
        inputs, (model_id, outputs, timeout, options) = await self._call(b"decode", _as_tensor(body), tuple(meta))
        return InferRequest(self._store.find(model_id), inputs, outputs, timeout, ResponseOptions.from_json(options))

    async def encode(self, codec: str, options: ResponseOptions, result: InferResult) -> EncodedResponse:
        with suppress(NeedsOffloadError):
            return self._codecs[codec].encode(options, result, True)
        values, json_length = await self._call(b"encode", result.outputs, (codec, options, result.device))
        return EncodedResponse([values["body"].data], json_length)

    async def outline(self, field: bytes) -> Outline:
        with suppress(NeedsOffloadError):
            return FormCodec(self._limits).outline(field, True)
        return Outline(*(await self._call(b"outline", _as_tensor(field), None))[1])

    async def values(self, specs: Sequence[TensorSpec], field: bytes) -> dict[str, Datum]:
        """Decodes a form's `inputs` for a model that need not be in the store."""
        with suppress(NeedsOffloadError):
            return FormCodec(self._limits).values(specs, field, True)
        return dict((await self._call(b"values", _as_tensor(field), [spec.to_json() for spec in specs]))[0])

    def stop(self) -> None:
        if self._child:
            process, self._child = self._child[0], None
            process.kill()
            asyncio.get_running_loop().run_in_executor(None, process.wait)

    async def _call(self, method: bytes, values: Any, metadata: Any) -> tuple[Any, Any]:
        async with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            if self._child is None or self._child[0].poll() is not None:
                self._child = self._spawn()
            _, channel, replies = self._child
            reply = None
            try:
                channel.send(ipc.tensors(ipc.RUN, 0, method, values, metadata))
                reply = await replies.get()
            finally:
                if reply is None:  # the child died, or the request was cancelled and its work must stop
                    self.stop()
                self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.stop)
        if reply is None:
            detail = "The process that handles large bodies was stopped, perhaps for lack of memory. Retry."
            raise GraphferryError(Code.WORKER_CRASHED, detail)
        if reply.kind == ipc.FAILED:
            raise reply.error()
        return reply.values()

    def _spawn(self) -> tuple[subprocess.Popen[bytes], Channel, asyncio.Queue[Message | None]]:
        ours, theirs = socket.socketpair()
        replies: asyncio.Queue[Message | None] = asyncio.Queue()
        process = spawn("app.dataplane.offload", [theirs], str(self._store.root), *map(str, astuple(self._limits)))
        return process, Channel(ours, replies.put_nowait, lambda: replies.put_nowait(None)), replies


def _as_tensor(body: bytes) -> dict[str, Any]:
    return {"body": np.frombuffer(body, np.uint8)}


def _dispatch(store: StoreReader, limits: HttpLimits, method: bytes, values: Any, metadata: Any) -> tuple[Any, Any]:
    """The child's side of each method of `Offloader`."""
    if method == b"encode":
        codec, options, device = metadata
        result = InferResult(values, device)
        response = make_codecs(limits)[codec].encode(ResponseOptions.from_json(options), result, False)
        return _as_tensor(b"".join(response.parts)), response.json_length
    body = values["body"].tobytes()
    if method == b"outline":
        return {}, tuple(FormCodec(limits).outline(body, False))
    if method == b"values":
        return FormCodec(limits).values([*map(TensorSpec.from_json, metadata)], body, False), None
    meta = RequestMeta(*metadata)
    request = make_codecs(limits)[meta.codec].decode(store, meta, body, False)
    return request.inputs, (request.model.id, request.outputs, request.timeout, request.response_options)


def _serve(connection: socket.socket, store: StoreReader, limits: HttpLimits) -> None:
    decoder = FrameDecoder()
    while data := connection.recv(1 << 18):
        for message in decoder.feed(data):
            try:
                reply = ipc.tensors(ipc.RESULT, 0, b"", *_dispatch(store, limits, message.label, *message.values()))
            except Exception as error:
                reply = ipc.failed(0, to_api_error(error))
            ipc.send_all(connection, reply)


if __name__ == "__main__":
    init_child()
    start_logging()
    with suppress(ConnectionError):
        _serve(inherited_socket(1), StoreReader(Path(sys.argv[2])), HttpLimits(*map(int, sys.argv[3:])))
