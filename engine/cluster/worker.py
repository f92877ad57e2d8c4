"""The pool's handles on a Ray actor, and on the workers that the actor supervises."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

import orjson

from engine.cluster.node import NodeHandle
from engine.cluster.transport.rpc import LostError
from engine.devices import DeviceCheck
from engine.errors import Code, GraphferryError
from engine.pool.device_checks import DeviceChecks
from engine.process import ipc
from engine.process.ipc import Message
from engine.scheduler.types import InferResult, Servable
from engine.scheduler.workers import OnResult, RunArguments, RunResult, WorkerSpec
from engine.settings import EngineSettings


class ActorHandle:
    """The actor for one GPU or group of cores."""

    def __init__(
        self,
        node: NodeHandle,
        resources: dict[str, int],
        settings: EngineSettings,
        on_result: OnResult,
        checks: DeviceChecks,
    ) -> None:
        self.node, self.settings, self.on_result, self.checks = node, settings, on_result, checks
        self.workers: dict[int, RemoteWorker] = {}
        self._numbers = count(1)
        self.peer = node.open(resources, {"checked": self._checked}, self._received)

    def create(self, spec: WorkerSpec) -> RemoteWorker:
        number = next(self._numbers)
        worker = self.workers[number] = RemoteWorker(self, number, spec)
        return worker

    async def _checked(self, key: str, check: list[str]) -> None:
        self.checks.record(key, DeviceCheck(*check))

    def _received(self, message: Message) -> None:
        if worker := self.workers.get(message.id):
            self.node.used = time.monotonic()
            worker.received(message)


class RemoteWorker:
    """A slot's messages are sent in order, so those after a load wait until the model is on the node."""

    def __init__(self, actor: ActorHandle, number: int, spec: WorkerSpec) -> None:
        self.spec, self._actor, self._number = spec, actor, number
        self.free_memory: int | None = None
        self.up_since, self._is_up = math.inf, False
        self._outboxes: list[deque[list[Any] | asyncio.Task[list[Any]]]] = [deque() for _ in range(spec.slots)]
        self._unanswered = [0] * spec.slots
        self._leases: dict[int, int] = {}
        self._untimed_copy: asyncio.Task[list[Any]] | None = None
        """A copy of a model to the node that, like the worker's start, does not count towards --run-timeout."""
        self._exit = asyncio.create_task(self._wait_for_exit())
        self._start = asyncio.create_task(self._wait_for_start())

    @property
    def is_busy(self) -> bool:
        return any(self._unanswered)

    async def started(self) -> None:
        if error := await asyncio.shield(self._start):
            raise error

    async def ended(self) -> GraphferryError:
        return await asyncio.shield(self._exit)

    def kill(self) -> None:
        self._actor.peer.tell("kill", self._number)

    async def stop(self) -> None:
        self.kill()
        await self.ended()

    def load(self, slot: int, instance_id: int, model: Servable, threads: int) -> None:
        lease = self._leases[instance_id] = self._actor.node.lease()
        copying = asyncio.create_task(self._copy_model(lease, [slot, instance_id], model, threads))
        copying.add_done_callback(self._on_copied)
        if not self.is_busy:  # otherwise loads in one slot could keep an endless run alive in the other
            self._untimed_copy, self.up_since = copying, math.inf
        self._outboxes[slot].append(copying)

    def run(self, slot: int, instance_id: int, runs: Sequence[RunArguments]) -> None:
        buffers = []
        for position, (inputs, outputs) in enumerate(runs, 1):
            buffers += ipc.run(self._number, orjson.dumps([slot, instance_id, len(runs) - position]), inputs, outputs)
        self._unanswered[slot] += len(runs)
        self._outboxes[slot].append(buffers)
        self._flush()

    def cancel(self, slot: int, later_runs: int) -> None:
        self._outboxes[slot].append(ipc.plain(ipc.STOP, self._number, orjson.dumps([slot, None, later_runs])))
        self._flush()

    def unload(self, slot: int, instance_id: int) -> None:
        self._outboxes[slot].append(ipc.plain(ipc.DROP, self._number, orjson.dumps([slot, instance_id])))
        self._flush()
        if lease := self._leases.pop(instance_id, None):
            self._actor.node.release(lease)

    def release(self, slot: int, handles: Sequence[int]) -> None:
        self._outboxes[slot].append(ipc.plain(ipc.RELEASE, self._number, orjson.dumps([slot, None, handles])))
        self._flush()

    def received(self, message: Message) -> None:
        slot, self.free_memory, *figures = orjson.loads(message.label)
        self._unanswered[slot] -= 1
        outcome = message.error() if message.kind == ipc.FAILED else InferResult(*message.values())
        if isinstance(outcome, InferResult) and outcome.device.startswith("cuda"):
            outcome.device = self.spec.device  # on the node, every worker calls its GPU cuda:0
        self._actor.on_result(self, slot, RunResult(outcome, *figures))

    async def _wait_for_start(self) -> Exception | None:
        try:
            self.free_memory = await self._actor.peer.call("started", self._number)
        except (GraphferryError, LostError) as error:
            return error
        self._is_up = True
        self._flush()
        return None

    async def _wait_for_exit(self) -> GraphferryError:
        actor = self._actor
        try:
            arguments = self._number, asdict(self.spec), actor.settings.to_json(), actor.node.folder
            return GraphferryError.from_json(await actor.peer.call("work", *arguments))
        except GraphferryError as error:
            return error
        except LostError:
            return GraphferryError(Code.DEVICE_UNAVAILABLE, f"The node {self.spec.host} has gone.")
        finally:
            del actor.workers[self._number]
            for waiting in (each for outbox in self._outboxes for each in outbox):
                if isinstance(waiting, asyncio.Task):
                    waiting.cancel()
            for lease in self._leases.values():
                asyncio.get_running_loop().call_soon(actor.node.release, lease)  # after the cancellations

    async def _copy_model(self, lease: int, where: list[int], model: Servable, threads: int) -> list[Any]:
        """Copies the model to the node. Returns the message that loads it, or that says why it cannot be loaded."""
        try:
            there = await self._actor.node.send_model(lease, model, self.spec.device)
        except GraphferryError as error:
            return ipc.failed(self._number, error, orjson.dumps(where))
        except LostError:
            self._actor.peer.close()
            return []
        statuses = self._actor.checks.statuses(model.key)
        return ipc.plain(ipc.LOAD, self._number, orjson.dumps([*where, tuple(there), threads, statuses]))

    def _on_copied(self, copying: asyncio.Task[list[Any]]) -> None:
        if copying is self._untimed_copy:
            self._untimed_copy = None
        self._flush()

    def _flush(self) -> None:
        if not self._is_up or self._exit.done():
            return
        if self.up_since == math.inf and not self._untimed_copy:
            self.up_since = time.monotonic()
        for outbox in self._outboxes:
            while outbox and (isinstance(first := outbox[0], list) or first.done()):
                self._actor.peer.send(first if isinstance(first, list) else first.result())
                outbox.popleft()
