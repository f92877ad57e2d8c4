"""The pool across a socket, for fronts other than the main process."""

from __future__ import annotations

import asyncio
import math
import socket
import struct
from collections.abc import Callable, Hashable
from functools import lru_cache, partial

import orjson

from engine.errors import GraphferryError
from engine.process import ipc
from engine.process.ipc import Channel, Message
from engine.scheduler.batching import MAX_BATCH_ROWS, merge, split
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.types import InferResult, Outcome, PendingRequest, Servable

_LABEL = struct.Struct("<?dd")
"""Of an answer: whether its like should be merged before they are sent, and the seconds that it waited and ran."""
_MOST_HINTS = 1024
_GRACE_SECONDS = 1
"""For merged requests to be answered after one of them is cancelled. Then the others are sent again, each alone."""


class RemotePool:
    """The front's end. It merges quick requests itself, or unpacking them would make the main process the limit."""

    def __init__(self, connection: socket.socket, on_close: Callable[[], None]) -> None:
        self._channel = Channel(connection, self._received, on_close)
        self._ticket = 0
        self._sent: dict[int, list[PendingRequest]] = {}
        self._worth_merging: set[Hashable] = set()
        self._gathered: dict[Hashable, list[PendingRequest]] = {}

    def submit(self, job: PendingRequest) -> None:
        kind = job.model.key, job.layout
        if job.alone or kind not in self._worth_merging or job.deadline < math.inf or job.size >= ipc.LARGE:
            self._send([job])
            return
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self._send_gathered)
        self._gathered.setdefault(kind, []).append(job)

    def cancel(self, job: PendingRequest) -> None:
        job.done = None
        ticket = next((ticket for ticket, jobs in self._sent.items() if job in jobs), None)
        if ticket is None:
            return
        if any(other.done for other in self._sent[ticket]):
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop, ticket)
        else:
            self._drop(ticket)

    def _drop(self, ticket: int) -> None:
        if jobs := self._sent.pop(ticket, None):
            self._channel.send_soon(ipc.plain(ipc.DROP, ticket))
            for job in jobs:
                if job.done:
                    self._send([job])

    def _send_gathered(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for like in gathered.values():
            jobs = [job for job in like if job.done]
            for start in range(0, len(jobs), MAX_BATCH_ROWS):
                self._send(jobs[start : start + MAX_BATCH_ROWS])

    def _send(self, jobs: list[PendingRequest]) -> None:
        first = jobs[0]
        self._ticket = ticket = (self._ticket + 1) % 2**32
        self._sent[ticket] = jobs
        note = first.outputs, first.deadline - first.arrived, len(jobs)  # JSON turns infinity into null
        self._channel.send_soon(ipc.tensors(ipc.RUN, ticket, orjson.dumps(tuple(first.model)), merge(jobs), note))

    def _received(self, message: Message) -> None:
        if (jobs := self._sent.pop(message.ticket, None)) is None:
            return
        if len(self._worth_merging) >= _MOST_HINTS:
            self._worth_merging.clear()
        is_worth_merging, waited, ran = _LABEL.unpack(message.label)
        hint = self._worth_merging.add if is_worth_merging else self._worth_merging.discard
        hint((jobs[0].model.key, jobs[0].layout))
        outcome = message.error() if message.kind == ipc.FAILED else InferResult(*message.values())
        outcomes = split(jobs, outcome, jobs[-1].arrived + waited, ran)
        for position, job in enumerate(jobs):
            if outcomes:
                job.finish(outcomes[position])
            elif job.done:
                self._send([job])


class Relay:
    """The pool's end."""

    def __init__(self, connection: socket.socket, scheduler: Scheduler, on_close: Callable[[], None]) -> None:
        self._scheduler, self._on_close = scheduler, on_close
        self._jobs: dict[int, PendingRequest] = {}
        self._channel = Channel(connection, self._received, self._closed)

    def _received(self, message: Message) -> None:
        if message.kind == ipc.DROP:
            if dropped := self._jobs.pop(message.ticket, None):
                self._scheduler.cancel(dropped)
            return
        inputs, (outputs, timeout, requests) = message.values()
        job = PendingRequest(_servable(message.label), inputs, outputs, partial(self._answer, message.ticket), timeout)
        job.requests, self._jobs[message.ticket] = requests, job
        try:
            self._scheduler.submit(job)
        except GraphferryError as error:
            job.finish(error)

    def _answer(self, ticket: int, outcome: Outcome) -> None:
        job = self._jobs.pop(ticket)
        if isinstance(outcome, GraphferryError):
            self._channel.send_soon(ipc.failed(ticket, outcome, _LABEL.pack(False, 0, 0)))
        else:
            label = _LABEL.pack(self._scheduler.is_worth_merging(job), outcome.waited, outcome.ran)
            self._channel.send_soon(ipc.tensors(ipc.RESULT, ticket, label, outcome.outputs, outcome.device))

    def _closed(self) -> None:
        for job in self._jobs.values():
            self._scheduler.cancel(job)
        self._on_close()


@lru_cache(maxsize=1024)
def _servable(label: bytes) -> Servable:
    return Servable(*orjson.loads(label))
