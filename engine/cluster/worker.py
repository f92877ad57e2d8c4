"""The pool's handles on an actor, and on the workers that it supervises."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

import orjson

from engine.cluster.node import Node
from engine.cluster.transport.rpc import LostError
from engine.devices import WorkerSpec
from engine.errors import Code, GraphferryError
from engine.process import ipc
from engine.process.ipc import Message
from engine.scheduler.types import InferResult, Servable
from engine.scheduler.workers import RunResult
from engine.settings import EngineSettings

OnReport = Callable[["RemoteWorker", int, RunResult], None]


class Post:
    """The actor for one GPU or CPU share."""

    def __init__(self, node: Node, resources: dict[str, int], config: EngineSettings, on_report: OnReport) -> None:
        self.node, self.config, self.on_report = node, config, on_report
        self.workers: dict[int, RemoteWorker] = {}
        self._numbers = count(1)
        self.peer = node.open(resources, {}, self._received)

    def hire(self, share: WorkerSpec) -> RemoteWorker:
        number = next(self._numbers)
        worker = self.workers[number] = RemoteWorker(self, number, share)
        return worker

    def _received(self, message: Message) -> None:
        if worker := self.workers.get(message.ticket):
            self.node.used = time.monotonic()
            worker.received(message)


class RemoteWorker:
    """Each lane's messages leave in order, so those after a load wait until the model has reached the node."""

    def __init__(self, post: Post, number: int, share: WorkerSpec) -> None:
        self.share, self._post, self._number = share, post, number
        self.free_memory: int | None = None
        self.up_since, self._is_up = math.inf, False
        self._outboxes: list[deque[list[Any] | asyncio.Task[list[Any]]]] = [deque() for _ in range(share.lanes)]
        self._unanswered = [0] * share.lanes
        self._leases: dict[int, int] = {}
        self._excused: asyncio.Task[list[Any]] | None = None
        """A model's journey that no request's time limit pays for, as none does for the worker's start."""
        self._life = asyncio.create_task(self._live())
        self._start = asyncio.create_task(self._begin())

    @property
    def is_busy(self) -> bool:
        return any(self._unanswered)

    async def started(self) -> None:
        if error := await asyncio.shield(self._start):
            raise error

    async def ended(self) -> GraphferryError:
        return await asyncio.shield(self._life)

    def kill(self) -> None:
        self._post.peer.tell("kill", self._number)

    async def stop(self) -> None:
        self.kill()
        await self.ended()

    def load(self, lane: int, session: int, model: Servable, threads: int) -> None:
        lease = self._leases[session] = self._post.node.lease()
        journey = asyncio.create_task(self._bring(lease, [lane, session], model, threads))
        journey.add_done_callback(self._arrived)
        if not self.is_busy:  # or loads in one lane could keep an endless run going in the other
            self._excused, self.up_since = journey, math.inf
        self._outboxes[lane].append(journey)

    def run(self, lane: int, session: int, runs: Sequence[tuple[Any, Sequence[str] | None]]) -> None:
        buffers = []
        for position, (inputs, outputs) in enumerate(runs, 1):
            label = orjson.dumps([lane, session, len(runs) - position])
            buffers += (
                ipc.plain(ipc.RUN, self._number, label)
                if inputs is None
                else ipc.tensors(ipc.RUN, self._number, label, inputs, outputs)
            )
        self._unanswered[lane] += len(runs)
        self._outboxes[lane].append(buffers)
        self._flush()

    def cancel(self, lane: int, later_runs: int) -> None:
        self._outboxes[lane].append(ipc.plain(ipc.STOP, self._number, orjson.dumps([lane, None, later_runs])))
        self._flush()

    def unload(self, lane: int, session: int) -> None:
        self._outboxes[lane].append(ipc.plain(ipc.DROP, self._number, orjson.dumps([lane, session])))
        self._flush()
        if lease := self._leases.pop(session, None):
            self._post.node.release(lease)

    def received(self, message: Message) -> None:
        lane, self.free_memory, *figures = orjson.loads(message.label)
        self._unanswered[lane] -= 1
        outcome: InferResult | GraphferryError
        if message.kind == ipc.FAILED:
            outcome = message.error()
        else:
            outputs, device = message.values()
            outcome = InferResult(outputs, self.share.device if device.startswith("cuda") else device)
        self._post.on_report(self, lane, RunResult(outcome, *figures))

    async def _begin(self) -> Exception | None:
        try:
            self.free_memory = await self._post.peer.call("started", self._number)
        except (GraphferryError, LostError) as error:
            return error
        self._is_up = True
        self._flush()
        return None

    async def _live(self) -> GraphferryError:
        post = self._post
        try:
            arguments = self._number, asdict(self.share), post.config.to_json(), post.node.folder
            return GraphferryError.from_json(await post.peer.call("work", *arguments))
        except GraphferryError as error:
            return error
        except LostError:
            return GraphferryError(Code.DEVICE_UNAVAILABLE, f"The node {self.share.host} has gone.")
        finally:
            del post.workers[self._number]
            for waiting in (each for outbox in self._outboxes for each in outbox):
                if isinstance(waiting, asyncio.Task):
                    waiting.cancel()
            for lease in self._leases.values():
                asyncio.get_running_loop().call_soon(post.node.release, lease)  # after the cancellations

    async def _bring(self, lease: int, where: list[int], model: Servable, threads: int) -> list[Any]:
        """Gives the message that loads the model, or says why it cannot be."""
        try:
            there = await self._post.node.lend(lease, model, self.share.device)
        except GraphferryError as error:
            return ipc.failed(self._number, error, orjson.dumps(where))
        except LostError:
            self._post.peer.close()
            return []
        return ipc.plain(ipc.LOAD, self._number, orjson.dumps([*where, tuple(there), threads]))

    def _arrived(self, journey: asyncio.Task[list[Any]]) -> None:
        if journey is self._excused:
            self._excused = None
        self._flush()

    def _flush(self) -> None:
        if not self._is_up or self._life.done():
            return
        if self.up_since == math.inf and not self._excused:
            self.up_since = time.monotonic()
        for outbox in self._outboxes:
            while outbox and (isinstance(first := outbox[0], list) or first.done()):
                self._post.peer.send(first if isinstance(first, list) else first.result())
                outbox.popleft()
