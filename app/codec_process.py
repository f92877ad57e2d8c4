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

from app.calls import Call, Dialect, Envelope, Reply, TooSlowError
from app.front_config import FrontConfig
from app.native import FormField, Json
from app.outline import Outline
from app.problems import as_ours
from app.v2.inference import V2
from engine.errors import Code, GraphferryError
from engine.logs import start_logging
from engine.pool import wire
from engine.pool.job import Answer
from engine.pool.wire import Channel, Message, Splitter
from engine.processes import begin_child, inherited_socket, spawn
from engine.store.shelf import Shelf
from engine.tensors.ports import Datum, Port

_IDLE_SECONDS = 10


def dialects(config: FrontConfig) -> dict[str, Dialect]:
    return {"native": Json(config), "form": FormField(config), "v2": V2(config)}


class CodecProcess:
    def __init__(self, shelf: Shelf, config: FrontConfig) -> None:
        self._shelf, self._config = shelf, config
        self._turn = asyncio.Lock()
        self._running: tuple[subprocess.Popen[bytes], Channel, asyncio.Queue[Message | None]] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def decode(self, envelope: Envelope, body: bytes) -> Call:
        inputs, (model_id, *rest) = await self._ask(b"decode", _as_values(body), tuple(envelope))
        return Call(self._shelf.find(model_id), inputs, *rest)

    async def encode(self, dialect: str, style: Any, answer: Answer) -> Reply:
        values, (status, fields) = await self._ask(b"encode", answer.outputs, (dialect, style, answer.device))
        return Reply(status, fields.encode(), [values["body"].data])

    async def outline(self, field: bytes) -> Outline:
        try:
            return FormField(self._config).outline(field, True)
        except TooSlowError:
            return Outline(*(await self._ask(b"outline", _as_values(field), None))[1])

    async def values(self, ports: Sequence[Port], field: bytes) -> dict[str, Datum]:
        """A form's `inputs`, for a model that need not be stored."""
        try:
            return FormField(self._config).values(ports, field, True)
        except TooSlowError:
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
                channel.send(wire.tensors(wire.RUN, 0, task, values, note))
                answer = await answers.get()
            finally:
                if answer is None:  # it died, or the client has gone and the work is no longer wanted
                    self.stop()
                self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.stop)
        if answer is None:
            detail = "The process that handles large bodies was stopped, perhaps for lack of memory. Retry."
            raise GraphferryError(Code.WORKER_CRASHED, detail)
        if answer.kind == wire.FAILED:
            raise answer.error()
        return answer.values()

    def _start(self) -> tuple[subprocess.Popen[bytes], Channel, asyncio.Queue[Message | None]]:
        ours, theirs = socket.socketpair()
        answers: asyncio.Queue[Message | None] = asyncio.Queue()
        process = spawn("app.codec_process", [theirs], str(self._shelf.root), *map(str, astuple(self._config)))
        return process, Channel(ours, answers.put_nowait, lambda: answers.put_nowait(None)), answers


def _as_values(body: bytes) -> dict[str, Any]:
    return {"body": np.frombuffer(body, np.uint8)}


def _do(shelf: Shelf, config: FrontConfig, task: bytes, values: Any, note: Any) -> tuple[Any, Any]:
    if task == b"outline":
        return {}, tuple(FormField(config).outline(values["body"].tobytes(), False))
    if task == b"values":
        return FormField(config).values([*map(Port.from_json, note)], values["body"].tobytes(), False), None
    if task == b"decode":
        envelope = Envelope(*note)
        call = dialects(config)[envelope.dialect].decode(shelf, envelope, values["body"].tobytes(), False)
        return call.inputs, (call.model.id, call.outputs, call.timeout, call.style)
    dialect, style, device = note
    reply = dialects(config)[dialect].encode(style, Answer(values, device), False)
    return _as_values(b"".join(reply.parts)), (reply.status, reply.fields.decode())


def _serve(connection: socket.socket, shelf: Shelf, config: FrontConfig) -> None:
    splitter = Splitter()
    while data := connection.recv(1 << 18):
        for message in splitter.feed(data):
            try:
                answer = wire.tensors(wire.RESULT, 0, b"", *_do(shelf, config, message.label, *message.values()))
            except Exception as error:
                answer = wire.failed(0, as_ours(error))
            wire.send_all(connection, answer)


if __name__ == "__main__":
    begin_child()
    start_logging()
    with suppress(ConnectionError):
        _serve(inherited_socket(1), Shelf(Path(sys.argv[2])), FrontConfig(*map(int, sys.argv[3:])))
