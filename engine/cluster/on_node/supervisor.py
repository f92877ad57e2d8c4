"""Runs in the actor for one GPU or group of cores. It starts sandboxed workers, and relays their runs and results."""

from __future__ import annotations

import asyncio
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from engine.cluster.transport.rpc import Peer
from engine.devices import DeviceCheck, count_gpus
from engine.errors import GraphferryError
from engine.pool.children import Launcher
from engine.pool.device_checks import DeviceChecks
from engine.pool.local import LocalWorker
from engine.process import ipc
from engine.process.ipc import Message
from engine.scheduler.types import Servable
from engine.scheduler.workers import RunResult, Worker, WorkerSpec
from engine.settings import EngineSettings


class _RelayedChecks(DeviceChecks):
    """The server keeps the record. It sends what it knows with each load, and is told of each new check."""

    def __init__(self, server: Peer) -> None:
        self._server = server
        self.known: dict[str, str] = {}

    def statuses(self, key: str) -> dict[str, str]:
        return self.known

    def record(self, key: str, reported: DeviceCheck) -> None:
        self._server.tell("checked", key, tuple(reported))


class WorkerSupervisor:
    """Holds the actor's workers of every backend, each under a number.

    That number is the id of the worker's messages, and their label starts with the slot.
    """

    def __init__(self, connection: socket.socket, gpu: str | None) -> None:
        self._gpu, self._launcher = gpu, Launcher()
        self._workers: dict[int, LocalWorker] = {}
        self._unloadable: dict[tuple[int, int], GraphferryError] = {}
        self._dispatches: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
        handlers: Any = {"gpu": self._name_gpu, "work": self._work, "started": self._started, "kill": self._kill}
        self._server = Peer(connection, handlers, self._received)
        self._checks = _RelayedChecks(self._server)

    async def _name_gpu(self) -> str | None:
        if self._gpu:
            # The first cuInit after a boot makes /dev/nvidia-uvm, which a sandboxed worker could not.
            with suppress(GraphferryError):  # the worker then reports what is wrong
                await asyncio.to_thread(count_gpus)
        return self._gpu

    async def _work(self, number: int, fields: dict[str, Any], settings_json: str, folder: str) -> dict[str, Any]:
        """Starts a worker and waits for it to exit. Returns the error for the request that it was running."""
        spec = WorkerSpec(**fields)
        if spec.device != "cpu":
            spec = replace(spec, device="cuda:0")  # Ray hides the node's other GPUs
        settings = replace(EngineSettings.from_json(settings_json), data_dir=Path(folder))
        on_result = partial(self._send_result, number)
        worker = self._workers[number] = LocalWorker(spec, on_result, settings, self._launcher, self._checks)
        try:
            return (await worker.ended()).to_json()
        finally:
            worker.kill()
            del self._workers[number]
            for table in (self._unloadable, self._dispatches):
                for key in [key for key in table if key[0] == number]:
                    del table[key]

    async def _started(self, number: int) -> int | None:
        await (worker := self._workers[number]).started()
        return worker.free_memory

    async def _kill(self, number: int) -> None:
        if worker := self._workers.get(number):
            worker.kill()

    def _received(self, message: Message) -> None:
        if (worker := self._workers.get(number := message.id)) is None:
            return  # the server has not yet heard of its end
        slot, instance_id, *rest = orjson.loads(message.label)
        if message.kind == ipc.RUN:
            self._dispatches[number, slot].append(message.values() if len(message.payload) else (None, None))
            if rest == [0]:  # no more runs belong to this dispatch
                self._run(number, slot, instance_id)
        elif message.kind == ipc.LOAD:
            try:
                self._checks.known = rest[2]
                worker.load(slot, instance_id, Servable(*rest[0]), rest[1])
            except GraphferryError as error:
                self._unloadable[number, instance_id] = error
        elif message.kind == ipc.STOP:
            worker.cancel(slot, *rest)
        elif message.kind == ipc.RELEASE:
            worker.release(slot, *rest)
        elif message.kind == ipc.FAILED:
            self._unloadable[number, instance_id] = message.error()
        elif not self._unloadable.pop((number, instance_id), None):
            worker.unload(slot, instance_id)

    def _run(self, number: int, slot: int, instance_id: int) -> None:
        worker, runs = self._workers[number], self._dispatches.pop((number, slot))
        if error := self._unloadable.get((number, instance_id)):
            for _ in runs:
                self._send_result(number, worker, slot, RunResult(error, loaded=False))
        else:
            worker.run(slot, instance_id, runs)

    def _send_result(self, number: int, worker: Worker, slot: int, result: RunResult) -> None:
        figures = result.seconds, result.load_bytes, result.loaded, result.out_of_memory
        outcome, label = result.outcome, orjson.dumps([slot, worker.free_memory, *figures])
        if isinstance(outcome, GraphferryError):
            self._server.send(ipc.failed(number, outcome, label))
        else:
            self._server.send(ipc.tensors(ipc.RESULT, number, label, outcome.outputs, outcome.device))
