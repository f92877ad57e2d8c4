"""The pool's handle on a worker process on this machine."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import orjson

from engine.backends.setup import Setup
from engine.devices import WorkerSpec
from engine.errors import Code, GraphferryError
from engine.pool.children import Forked, Spawned, TorchForkserver
from engine.process import ipc
from engine.process.ipc import Channel, Message
from engine.process.spawn import crashed, describe_exit, sandbox_spec, spawn_untrusted
from engine.sandbox.shared_dir import SharedDir
from engine.scheduler.types import InferResult, Servable
from engine.scheduler.workers import RunResult
from engine.settings import EngineSettings

_ONNX_WORKER = "engine.worker.onnx_worker"
_FRAMING = 8
"""Strings and small tensors take this many times their size in a message, at most."""
_BUFFER_BYTES = 1 << 20
"""An image then crosses in one write. The system may grant less."""


class LocalWorker:
    """Each lane has a socket for messages, and one for the descriptors of models. A last one is for cancelling."""

    def __init__(
        self,
        share: WorkerSpec,
        on_report: Callable[[LocalWorker, int, RunResult], None],
        config: EngineSettings,
        forkserver: TorchForkserver,
    ) -> None:
        self.share, self._on_report = share, on_report
        self.up_since = math.inf
        self.free_memory: int | None = None
        self._started: asyncio.Future[Message | None] = asyncio.get_running_loop().create_future()
        self._open_lanes, self._closed = share.lanes, asyncio.Event()
        ours, theirs = zip(*(socket.socketpair() for _ in range(2 * share.lanes + 1)), strict=True)
        for each in (*ours[:-1:2], *theirs[:-1:2]):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._hatch = SharedDir(config)
        cell = sandbox_spec(config, self._hatch.path, share.device)
        told = config.to_json()
        try:
            self._process: Forked | Spawned = (
                forkserver.fork(list(theirs), told, share.device, cell=cell)
                if share.runtime == "torch"
                else Spawned(spawn_untrusted(_ONNX_WORKER, list(theirs), told, share.device, cell=cell))
            )
        except OSError:
            self._hatch.close()
            for each in ours:
                each.close()
            raise
        most = _FRAMING * config.max_output_mb << 20  # a model may have taken the worker over
        self._channels = [
            Channel(each, partial(self._received, n), self._lost, most) for n, each in enumerate(ours[:-1:2])
        ]
        self._descriptors, self._cancellations = ours[1::2], ours[-1]
        self._runs_sent = [0] * share.lanes

    async def started(self) -> None:
        """Waits until it has run a model on its device, or raises the reason why it cannot."""
        first = await self._started
        if first is None or first.kind == ipc.FAILED:
            exit_code = await self.stop()
            detail = f"A worker on {self.share.device} ended as it started ({describe_exit(exit_code)})."
            raise first.error() if first else GraphferryError(Code.DEVICE_UNAVAILABLE, detail)

    async def ended(self) -> GraphferryError:
        """Waits for its end, and gives the error for the request that it was running."""
        await self._closed.wait()
        exit_code = await self.stop()
        if exit_code == ipc.DEVICE_LOST:
            detail = (
                f"The model made {self.share.device} fail with a device assert or an illegal access, most often from "
                "an index that is out of range. Check the input; on the CPU, the error says more."
            )
            return GraphferryError(Code.MODEL_FAILED, detail)
        if exit_code == ipc.ABANDONED:
            return GraphferryError(Code.WORKER_CRASHED, "The worker ended, to stop a run that nobody waited for.")
        if crashed(exit_code):
            runtime = "PyTorch" if self.share.runtime == "torch" else "ONNX Runtime"
            return GraphferryError(
                Code.MODEL_FAILED, f"The model crashed {runtime} on this input ({describe_exit(exit_code)})."
            )
        how = describe_exit(exit_code)
        detail = f"The worker was stopped ({how}), perhaps for lack of memory. It is being replaced; retry."
        return GraphferryError(Code.WORKER_CRASHED, detail)

    def kill(self) -> None:
        self._process.kill()

    async def stop(self) -> int:
        self.kill()
        exit_code = await self._process.wait()
        for each in (*self._descriptors, self._cancellations):
            each.close()
        self._hatch.close()
        return exit_code

    def load(self, lane: int, session: int, model: Servable, threads: int) -> None:
        with ExitStack() as stack:
            descriptors = []
            try:
                for path in self._hatch.lend(session, model.files):
                    descriptors.append(os.open(path, os.O_RDONLY))
                    stack.callback(os.close, descriptors[-1])
            except FileNotFoundError:
                detail = "The model was deleted while this request waited."
                raise GraphferryError(Code.MODEL_NOT_FOUND, detail) from None
            except OSError as error:
                raise GraphferryError(Code.INTERNAL_ERROR, f"The model cannot be read: {error.strerror}.") from None
            with suppress(OSError):  # it has just died, and the request is queued again once that is noticed
                socket.send_fds(self._descriptors[lane], [b"."], descriptors)
        setup = Setup(self.share.device, threads, model.tf32, model.batchable, model.repeatable)
        self._channels[lane].send(ipc.plain(ipc.LOAD, session, orjson.dumps([list(model.files), tuple(setup)])))

    def run(self, lane: int, session: int, runs: Sequence[tuple[Any, Sequence[str] | None]]) -> None:
        buffers = []
        for inputs, outputs in runs:
            buffers += (
                ipc.plain(ipc.RUN, session) if inputs is None else ipc.tensors(ipc.RUN, session, b"", inputs, outputs)
            )
        self._channels[lane].send(buffers)
        self._runs_sent[lane] += len(runs)

    def cancel(self, lane: int, later_runs: int) -> None:
        with suppress(OSError):  # it has died, or it hangs and will meet --run-timeout
            message = ipc.CANCELLATION.pack(lane, max(0, self._runs_sent[lane] - later_runs))
            self._cancellations.send(message, socket.MSG_DONTWAIT)

    def unload(self, lane: int, session: int) -> None:
        self._hatch.take_back(session)
        self._channels[lane].send(ipc.plain(ipc.DROP, session))

    def _received(self, lane: int, message: Message) -> None:
        seconds, grown, loaded, short_of_memory, free = ipc.MEASURES.unpack(message.label)
        if free >= 0:
            self.free_memory = free
        if not self._started.done():
            self.up_since = time.monotonic()
            self._started.set_result(message)
            return
        outcome = message.error() if message.kind == ipc.FAILED else InferResult(*message.values())
        self._on_report(self, lane, RunResult(outcome, seconds, grown, loaded, short_of_memory))

    def _lost(self) -> None:
        self.kill()
        self._open_lanes -= 1
        if not self._open_lanes:
            if not self._started.done():
                self._started.set_result(None)
            self._closed.set()
