"""The front process's way to the pool."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import orjson

from engine.errors import Code, GraphferryError
from engine.pool import wire
from engine.pool.config import PoolConfig
from engine.pool.wire import Channel, Message
from engine.processes import spawn
from engine.tensors.frames import pack, unpack
from engine.tensors.ports import Datum

log = logging.getLogger("graphferry")
_STOP_SECONDS = 5


class Pool:
    """Starts the pool's process, and starts it again if it dies."""

    def __init__(self, config: PoolConfig) -> None:
        self._config = config
        self._waiting: dict[int, asyncio.Future[Message]] = {}
        self._ticket = 0
        self._channel: Channel | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._lost = asyncio.Event()
        self.workers = 0
        """How many are up."""

    async def start(self) -> None:
        """Returns once the workers are up, or raises why they cannot be."""
        await self._launch()
        self._keeper = asyncio.create_task(self._keep())

    async def stop(self) -> None:
        if self._keeper:
            self._keeper.cancel()
        await self._end_process()

    def submit(
        self, model: Path, inputs: Mapping[str, Datum], outputs: Sequence[str] | None = None
    ) -> asyncio.Future[Message]:
        """`read_answer` opens what this gives."""
        if self._channel is None:
            raise _crashed()
        self._ticket = ticket = self._ticket % 0xFFFFFFFF + 1
        self._channel.send(Message(wire.RUN, ticket, os.fsencode(model), pack(inputs, outputs)))
        return self._answer(ticket)

    def forget(self, model: Path) -> None:
        if self._channel:
            self._channel.send(Message(wire.FORGET, 0, os.fsencode(model)))

    def _answer(self, ticket: int) -> asyncio.Future[Message]:
        self._waiting[ticket] = future = asyncio.get_running_loop().create_future()
        return future

    async def _launch(self) -> None:
        ours, theirs = socket.socketpair()
        self._lost.clear()
        self._process = spawn("engine.pool.service", [theirs], orjson.dumps(asdict(self._config)).decode())
        self._channel = await Channel(self._received, self._closed).open(ours)
        try:
            (await self._answer(0)).raise_if_failed()
        except BaseException:
            await self._end_process()
            raise

    async def _keep(self) -> None:
        while True:
            await self._lost.wait()
            log.warning("The pool's process ended. Starting it again.")
            await self._end_process()
            try:
                await self._launch()
            except GraphferryError as error:
                log.warning("%s", error.detail)
                await asyncio.sleep(1)
                self._lost.set()

    async def _end_process(self) -> None:
        if self._channel:
            self._channel.close()
        if process := self._process:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, _STOP_SECONDS)
            process.kill()
            process.wait()

    def _received(self, message: Message) -> None:
        if message.kind == wire.STATUS:
            self.workers = orjson.loads(message.payload)["workers"]
        future = self._waiting.pop(message.ticket, None)
        if future and not future.done():
            future.set_result(message)

    def _closed(self) -> None:
        self._channel, self.workers = None, 0
        for ticket in list(self._waiting):
            self._received(wire.failed(ticket, _crashed()))
        self._lost.set()


def read_answer(answer: Message) -> tuple[dict[str, Datum], str]:
    """The outputs, and the device that computed them."""
    answer.raise_if_failed()
    return unpack(answer.payload)


def _crashed() -> GraphferryError:
    return GraphferryError(Code.WORKER_CRASHED, "The worker pool stopped, and is being started again. Retry shortly.")
