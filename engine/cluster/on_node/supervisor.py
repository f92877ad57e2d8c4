"""Inside the actor for one GPU or CPU share: it starts confined workers, and passes batches and reports along."""

from __future__ import annotations

import socket
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from engine.cluster.transport.rpc import Peer
from engine.devices import WorkerSpec
from engine.errors import GraphferryError
from engine.pool.children import TorchForkserver
from engine.pool.local import LocalWorker
from engine.process import ipc
from engine.process.ipc import Message
from engine.scheduler.types import Servable
from engine.scheduler.workers import RunResult
from engine.settings import EngineSettings


class Supervisor:
    """The share's ONNX Runtime worker, its replacements and PyTorch workers all live here, each under a number.

    That number is the ticket of a worker's messages, and their label starts with the lane.
    """

    def __init__(self, connection: socket.socket, gpu: str | None) -> None:
        self._gpu, self._forkserver = gpu, TorchForkserver()
        self._workers: dict[int, LocalWorker] = {}
        self._unloadable: dict[tuple[int, int], GraphferryError] = {}
        self._trips: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
        handlers: Any = {"gpu": self._name_gpu, "work": self._work, "started": self._started, "kill": self._kill}
        self._server = Peer(connection, handlers, self._received)

    async def _name_gpu(self) -> str | None:
        return self._gpu

    async def _work(self, number: int, fields: dict[str, Any], config: str, folder: str) -> dict[str, Any]:
        """Lasts as long as the worker, and gives the error for the request that it was running."""
        share = WorkerSpec(**fields)
        if share.device != "cpu":
            share = replace(share, device="cuda:0")  # Ray hides the node's other GPUs
        settings = replace(EngineSettings.from_json(config), data_dir=Path(folder))
        worker = self._workers[number] = LocalWorker(share, partial(self._report, number), settings, self._forkserver)
        try:
            return (await worker.ended()).to_json()
        finally:
            worker.kill()
            del self._workers[number]
            for remains in (self._unloadable, self._trips):
                for key in [key for key in remains if key[0] == number]:
                    del remains[key]

    async def _started(self, number: int) -> int | None:
        await (worker := self._workers[number]).started()
        return worker.free_memory

    async def _kill(self, number: int) -> None:
        if worker := self._workers.get(number):
            worker.kill()

    def _received(self, message: Message) -> None:
        if (worker := self._workers.get(number := message.ticket)) is None:
            return  # the server has not yet heard of its end
        lane, session, *rest = orjson.loads(message.label)
        if message.kind == ipc.RUN:
            self._trips[number, lane].append(message.values() if len(message.payload) else (None, None))
            if rest == [0]:  # no more runs belong to this trip
                self._run(number, lane, session)
        elif message.kind == ipc.LOAD:
            try:
                worker.load(lane, session, Servable(*rest[0]), rest[1])
            except GraphferryError as error:
                self._unloadable[number, session] = error
        elif message.kind == ipc.STOP:
            worker.cancel(lane, *rest)
        elif message.kind == ipc.FAILED:
            self._unloadable[number, session] = message.error()
        elif not self._unloadable.pop((number, session), None):
            worker.unload(lane, session)

    def _run(self, number: int, lane: int, session: int) -> None:
        worker, runs = self._workers[number], self._trips.pop((number, lane))
        if error := self._unloadable.get((number, session)):
            for _ in runs:
                self._report(number, worker, lane, RunResult(error, loaded=False))
        else:
            worker.run(lane, session, runs)

    def _report(self, number: int, worker: LocalWorker, lane: int, report: RunResult) -> None:
        figures = report.seconds, report.grown, report.loaded, report.short_of_memory
        outcome, label = report.outcome, orjson.dumps([lane, worker.free_memory, *figures])
        if isinstance(outcome, GraphferryError):
            self._server.send(ipc.failed(number, outcome, label))
        else:
            self._server.send(ipc.tensors(ipc.RESULT, number, label, outcome.outputs, outcome.device))
