"""The pool's handle on a worker process on this machine."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import orjson

from engine.backends.base import SessionConfig
from engine.devices import DeviceCheck
from engine.errors import Code, GraphferryError
from engine.pool.children import Launcher
from engine.pool.device_checks import DeviceChecks
from engine.process import ipc
from engine.process.ipc import Channel, Message
from engine.process.spawn import crashed, describe_exit
from engine.sandbox.enter import sandbox_spec
from engine.sandbox.shared_dir import SharedDir
from engine.scheduler.types import InferResult, Servable
from engine.scheduler.workers import OnResult, RunArguments, RunResult, WorkerSpec
from engine.settings import EngineSettings

_MAX_OVERHEAD = 8
"""The most that a message can exceed its tensors' size by, as a factor. Strings and small tensors come closest."""
_BUFFER_BYTES = 1 << 20
"""Large enough to send an image in one write. The system may grant less."""


class LocalWorker:
    """A `WorkerHandle`. Each slot has a socket for messages and one for descriptors. One more carries cancellations."""

    def __init__(
        self, spec: WorkerSpec, on_result: OnResult, settings: EngineSettings, launcher: Launcher, checks: DeviceChecks
    ) -> None:
        self.spec, self._on_result, self._checks = spec, on_result, checks
        self._keys: dict[int, str] = {}
        """Of the loaded builds, by the instance's id."""
        self.up_since = math.inf
        self.free_memory: int | None = None
        self._started: asyncio.Future[Message | None] = asyncio.get_running_loop().create_future()
        self._open_slots, self._closed = spec.slots, asyncio.Event()
        ours, theirs = zip(*(socket.socketpair() for _ in range(2 * spec.slots + 1)), strict=True)
        for each in (*ours[:-1:2], *theirs[:-1:2]):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._shared_dir = SharedDir(settings)
        sandbox = sandbox_spec(settings, self._shared_dir.path, spec.device)
        try:
            self._process = launcher.start(spec.backend, list(theirs), spec.device, sandbox)
        except OSError:
            self._shared_dir.close()
            for each in ours:
                each.close()
            raise
        max_bytes = _MAX_OVERHEAD * settings.max_output_mb << 20  # a malicious model may control the worker
        self._channels = [
            Channel(each, partial(self._received, n), self._on_close, max_bytes) for n, each in enumerate(ours[:-1:2])
        ]
        self._descriptors, self._cancellations = ours[1::2], ours[-1]
        self._runs_sent = [0] * spec.slots

    async def started(self) -> None:
        first = await asyncio.shield(self._started)
        if first is None or first.kind == ipc.FAILED:
            exit_code = await self.stop()
            detail = f"A worker on {self.spec.device} ended as it started ({describe_exit(exit_code)})."
            raise first.error() if first else GraphferryError(Code.DEVICE_UNAVAILABLE, detail)

    async def ended(self) -> GraphferryError:
        await self._closed.wait()
        exit_code = await self.stop()
        how = describe_exit(exit_code)
        if (first := self._started.result()) and first.kind == ipc.FAILED:  # its device check failed
            return GraphferryError(Code.WORKER_CRASHED, first.error().detail)
        if exit_code == ipc.DEVICE_LOST:
            detail = (
                f"The model made {self.spec.device} fail with a device assert or an illegal access, most often from "
                "an index that is out of range. Check the input; on the CPU, the error says more."
            )
            return GraphferryError(Code.MODEL_FAILED, detail)
        if exit_code == ipc.ABANDONED:
            return GraphferryError(Code.WORKER_CRASHED, "The worker ended, to stop a run that nobody waited for.")
        if crashed(exit_code):
            detail = f"The model crashed {self.spec.backend.title} on this input ({how})."
            return GraphferryError(Code.MODEL_FAILED, detail)
        detail = f"The worker was stopped ({how}), perhaps for lack of memory. It is being replaced; retry."
        return GraphferryError(Code.WORKER_CRASHED, detail)

    def kill(self) -> None:
        self._process.kill()

    async def stop(self) -> int:
        self.kill()
        exit_code = await self._process.wait()
        for each in (*self._descriptors, self._cancellations):
            each.close()
        self._shared_dir.close()
        return exit_code

    def load(self, slot: int, instance_id: int, model: Servable, threads: int) -> None:
        with ExitStack() as stack:
            descriptors = []
            try:
                for path in self._shared_dir.link(instance_id, model.files):
                    descriptors.append(os.open(path, os.O_RDONLY))
                    stack.callback(os.close, descriptors[-1])
            except OSError as error:
                self._shared_dir.unlink(instance_id)
                raise unreadable_model(error) from None
            with suppress(OSError):  # it has just died, and the request is queued again once that is noticed
                socket.send_fds(self._descriptors[slot], [b"."], descriptors)
        config = SessionConfig(
            self.spec.device, threads, model.tf32, model.batchable, model.repeatable, model.ragged, model.has_stages,
            model.state,
        )  # fmt: skip
        label = orjson.dumps([list(model.files), tuple(config), self._checks.statuses(model.key)])
        self._keys[instance_id] = model.key
        self._channels[slot].send(ipc.plain(ipc.LOAD, instance_id, label))

    def run(self, slot: int, instance_id: int, runs: Sequence[RunArguments]) -> None:
        buffers = []
        for inputs, outputs in runs:
            buffers += ipc.run(instance_id, b"", inputs, outputs)
        self._channels[slot].send(buffers)
        self._runs_sent[slot] += len(runs)

    def cancel(self, slot: int, later_runs: int) -> None:
        with suppress(OSError):  # it has died, or it hangs and --run-timeout will end it
            message = ipc.CANCELLATION.pack(slot, max(0, self._runs_sent[slot] - later_runs))
            self._cancellations.send(message, socket.MSG_DONTWAIT)

    def unload(self, slot: int, instance_id: int) -> None:
        self._keys.pop(instance_id, None)
        self._shared_dir.unlink(instance_id)
        self._channels[slot].send(ipc.plain(ipc.DROP, instance_id))

    def release(self, slot: int, handles: Sequence[int]) -> None:
        self._channels[slot].send_soon(ipc.plain(ipc.RELEASE, 0, orjson.dumps(handles)))  # a run may follow at once

    def _received(self, slot: int, message: Message) -> None:
        if message.kind == ipc.CHECKED:
            if key := self._keys.get(message.id):
                self._checks.record(key, DeviceCheck(*orjson.loads(message.label)))
            return
        seconds, load_bytes, loaded, out_of_memory, free = ipc.RUN_STATS.unpack(message.label)
        if free >= 0:
            self.free_memory = free
        if not self._started.done():
            self.up_since = time.monotonic()
            self._started.set_result(message)
            return
        outcome = message.error() if message.kind == ipc.FAILED else InferResult(*message.values())
        self._on_result(self, slot, RunResult(outcome, seconds, load_bytes, loaded, out_of_memory))

    def _on_close(self) -> None:
        self.kill()
        self._open_slots -= 1
        if not self._open_slots:
            if not self._started.done():
                self._started.set_result(None)
            self._closed.set()


def unreadable_model(error: OSError) -> GraphferryError:
    if isinstance(error, FileNotFoundError):
        return GraphferryError(Code.MODEL_NOT_FOUND, "The model was deleted while this request waited.")
    return GraphferryError(Code.INTERNAL_ERROR, f"The model cannot be read: {error.strerror}.")
