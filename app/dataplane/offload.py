"""A process that reads and writes large bodies. Parsers hold the interpreter, so a thread would stall the front too.

It starts when it is first needed, and leaves when idle.
"""

from __future__ import annotations

import asyncio
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from app.dataplane.codecs.input_outline import Outline
from app.dataplane.codecs.json_codec import FormField, Json
from app.dataplane.codecs.oip import V2
from app.dataplane.types import Codec, EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta
from app.http.errors import to_api_error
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


def dialects(config: HttpLimits) -> dict[str, Codec]:
    return {"native": Json(config), "form": FormField(config), "v2": V2(config)}


class CodecProcess:
    def __init__(self, store: StoreReader, config: HttpLimits) -> None:
        self._store, self._config = store, config
        self._turn = asyncio.Lock()
        self._running: tuple[subprocess.Popen[bytes], Channel, asyncio.Queue[Message | None]] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def decode(self, envelope: RequestMeta, body: bytes) -> InferRequest:
        inputs, (model_id, *rest) = await self._ask(b"decode", _as_values(body), tuple(envelope))
        return InferRequest(self._store.find(model_id), inputs, *rest)

    async def encode(self, dialect: str, style: Any, answer: InferResult) -> EncodedResponse:
        values, (status, fields) = await self._ask(b"encode", answer.outputs, (dialect, style, answer.device))
        return EncodedResponse(status, fields.encode(), [values["body"].data])

    async def outline(self, field: bytes) -> Outline:
        try:
            return FormField(self._config).outline(field, True)
        except NeedsOffloadError:
            return Outline(*(await self._ask(b"outline", _as_values(field), None))[1])

    async def values(self, ports: Sequence[TensorSpec], field: bytes) -> dict[str, Datum]:
        """A form's `inputs`, for a model that need not be stored."""
        try:
            return FormField(self._config).values(ports, field, True)
        except NeedsOffloadError:
            return dict((await self._ask(b"values", _as_values(field), [port.to_json() for port in ports]))[0])

    def stop(self) -> None:
        if self._running:
            process, self._running = self._running[0], None
            process.kill()
            asyncio.get_running_loop().run_in_executor(None, process.wait)

    async def _ask(self, task: bytes, values: Any, note: Any) -> tuple[Any, Any]:
        async with self._turn:
            if self._idle_timer:
                self._idle_timer.cancel()
            if self._running is None or self._running[0].poll() is not None:
                self._running = self._start()
            _, channel, answers = self._running
            answer = None
            try:
                channel.send(ipc.tensors(ipc.RUN, 0, task, values, note))
                answer = await answers.get()
            finally:
                if answer is None:  # it died, or the client has gone and the work is no longer wanted
                    self.stop()
                self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.stop)
        if answer is None:
            detail = "The process that handles large bodies was stopped, perhaps for lack of memory. Retry."
            raise GraphferryError(Code.WORKER_CRASHED, detail)
        if answer.kind == ipc.FAILED:
            raise answer.error()
        return answer.values()

    def _start(self) -> tuple[subprocess.Popen[bytes], Channel, asyncio.Queue[Message | None]]:
        ours, theirs = socket.socketpair()
        answers: asyncio.Queue[Message | None] = asyncio.Queue()
        process = spawn("app.dataplane.offload", [theirs], str(self._store.root), *map(str, astuple(self._config)))
        return process, Channel(ours, answers.put_nowait, lambda: answers.put_nowait(None)), answers


def _as_values(body: bytes) -> dict[str, Any]:
    return {"body": np.frombuffer(body, np.uint8)}


def _do(store: StoreReader, config: HttpLimits, task: bytes, values: Any, note: Any) -> tuple[Any, Any]:
    if task == b"outline":
        return {}, tuple(FormField(config).outline(values["body"].tobytes(), False))
    if task == b"values":
        return FormField(config).values([*map(TensorSpec.from_json, note)], values["body"].tobytes(), False), None
    if task == b"decode":
        envelope = RequestMeta(*note)
        call = dialects(config)[envelope.dialect].decode(store, envelope, values["body"].tobytes(), False)
        return call.inputs, (call.model.id, call.outputs, call.timeout, call.style)
    dialect, style, device = note
    reply = dialects(config)[dialect].encode(style, InferResult(values, device), False)
    return _as_values(b"".join(reply.parts)), (reply.status, reply.fields.decode())


def _serve(connection: socket.socket, store: StoreReader, config: HttpLimits) -> None:
    splitter = FrameDecoder()
    while data := connection.recv(1 << 18):
        for message in splitter.feed(data):
            try:
                answer = ipc.tensors(ipc.RESULT, 0, b"", *_do(store, config, message.label, *message.values()))
            except Exception as error:
                answer = ipc.failed(0, to_api_error(error))
            ipc.send_all(connection, answer)


if __name__ == "__main__":
    init_child()
    start_logging()
    with suppress(ConnectionError):
        _serve(inherited_socket(1), StoreReader(Path(sys.argv[2])), HttpLimits(*map(int, sys.argv[3:])))
