"""Gives frontends in other processes access to the main process's pool, over a socket."""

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
from engine.scheduler.batching import MAX_BATCH_ROWS, join_inputs, split_outcome
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.types import InferResult, Outcome, PendingRequest, SequenceKey, SequenceRequest, Servable

_LABEL = struct.Struct("<?dd")
"""A result's label: whether the frontend should batch such requests, and the seconds that it waited and ran."""
_MAX_HINTS = 1024
_GRACE_SECONDS = 1
"""How long a batch may go on after one of its requests is cancelled. Then the rest are sent again, one by one."""


class RemotePool:
    """The frontend's end. It batches fast requests itself, so that the main process decodes fewer messages."""

    def __init__(self, connection: socket.socket, on_close: Callable[[], None]) -> None:
        self._channel = Channel(connection, self._received, on_close)
        self._last_id = 0
        self._sent: dict[int, list[PendingRequest]] = {}
        self._worth_batching: set[Hashable] = set()
        self._gathered: dict[Hashable, list[PendingRequest]] = {}

    def submit(self, request: PendingRequest) -> None:
        kind = request.model.key, request.layout
        is_eligible = not request.unbatched and request.deadline == math.inf and request.size < ipc.LARGE
        if not is_eligible or kind not in self._worth_batching or type(request) is SequenceRequest:
            self._send([request])
            return
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self._send_gathered)
        self._gathered.setdefault(kind, []).append(request)

    def cancel(self, request: PendingRequest) -> None:
        request.done = None
        request_id = next((request_id for request_id, requests in self._sent.items() if request in requests), None)
        if request_id is None:
            return
        if any(other.done for other in self._sent[request_id]):
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop, request_id)
        else:
            self._drop(request_id)

    def lose_sequence(self, key: SequenceKey) -> None:
        self._last_id = (self._last_id + 1) % 2**32
        self._channel.send(ipc.plain(ipc.DROP, self._last_id, orjson.dumps(key)))

    def _drop(self, request_id: int) -> None:
        if requests := self._sent.pop(request_id, None):
            label = orjson.dumps(requests[0].key) if type(requests[0]) is SequenceRequest else b""
            self._channel.send_soon(ipc.plain(ipc.DROP, request_id, label))
            for request in requests:
                if request.done:
                    self._send([request])

    def _send_gathered(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for group in gathered.values():
            requests = [request for request in group if request.done]
            for start in range(0, len(requests), MAX_BATCH_ROWS):
                self._send(requests[start : start + MAX_BATCH_ROWS])

    def _send(self, requests: list[PendingRequest]) -> None:
        first = requests[0]
        self._last_id = request_id = (self._last_id + 1) % 2**32
        self._sent[request_id] = requests
        timeout = first.deadline - first.arrived  # JSON turns infinity into null
        metadata = first.outputs, timeout, len(requests), first.share
        label, inputs = orjson.dumps(tuple(first.model)), join_inputs(requests)
        if type(first) is SequenceRequest:  # on a line of the label, since the frames' headers are cached
            label += b"\n" + orjson.dumps((first.key, first.version, first.start, first.end))
        self._channel.send_soon(ipc.tensors(ipc.RUN, request_id, label, inputs, metadata))

    def _received(self, message: Message) -> None:
        if (requests := self._sent.pop(message.id, None)) is None:
            return
        if len(self._worth_batching) >= _MAX_HINTS:
            self._worth_batching.clear()
        is_worth_batching, waited, ran = _LABEL.unpack(message.label)
        hint = self._worth_batching.add if is_worth_batching else self._worth_batching.discard
        hint((requests[0].model.key, requests[0].layout))
        outcome = message.error() if message.kind == ipc.FAILED else InferResult(*message.values())
        outcomes = split_outcome(requests, outcome, requests[-1].arrived + waited, ran)
        for position, request in enumerate(requests):
            if outcomes:
                request.finish(outcomes[position])
            elif request.done:
                self._send([request])


class Relay:
    """The main process's end, which submits a frontend's requests to the scheduler."""

    def __init__(self, connection: socket.socket, scheduler: Scheduler, on_close: Callable[[], None]) -> None:
        self._scheduler, self._on_close = scheduler, on_close
        self._requests: dict[int, PendingRequest] = {}
        self._channel = Channel(connection, self._received, self._closed)

    def _received(self, message: Message) -> None:
        if message.kind == ipc.DROP:
            if dropped := self._requests.pop(message.id, None):
                self._scheduler.cancel(dropped)
            elif message.label:  # the reply is on its way, and nobody will read it
                self._scheduler.lose_sequence(tuple(orjson.loads(message.label)))
            return
        inputs, (outputs, timeout, count, share) = message.values()
        label, _, step = message.label.partition(b"\n")
        model, done = _servable(label), partial(self._answer, message.id)
        if step:
            key, *place = orjson.loads(step)
            request: PendingRequest = SequenceRequest(model, inputs, outputs, done, timeout, tuple(key), *place)
        else:
            request = PendingRequest(model, inputs, outputs, done, timeout)
        request.count, request.share, self._requests[message.id] = count, share, request
        try:
            self._scheduler.submit(request)
        except GraphferryError as error:
            request.finish(error)

    def _answer(self, request_id: int, outcome: Outcome) -> None:
        request = self._requests.pop(request_id)
        if isinstance(outcome, GraphferryError):
            self._channel.send_soon(ipc.failed(request_id, outcome, _LABEL.pack(False, 0, 0)))
        else:
            label = _LABEL.pack(self._scheduler.should_batch_in_frontend(request), outcome.waited, outcome.ran)
            self._channel.send_soon(ipc.tensors(ipc.RESULT, request_id, label, outcome.outputs, outcome.device))

    def _closed(self) -> None:
        for request in self._requests.values():
            self._scheduler.cancel(request)
        self._on_close()


@lru_cache(maxsize=1024)
def _servable(label: bytes) -> Servable:
    return Servable(*orjson.loads(label))
