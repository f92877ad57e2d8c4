"""Keeps track of sequences: lets their requests run one at a time, and knows which worker holds each one's state.

A worker keeps each state under a handle that is never reused. A sequence moves to the handle that a request wrote only
when that request's result is accepted. engine/worker/sequences.py is the other side.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from engine.backends.state import STEPS
from engine.errors import Code, GraphferryError
from engine.scheduler.queue import FairQueue, Run, deadline_passed
from engine.scheduler.stats import SequenceStats
from engine.scheduler.types import InferResult, Outcome, SequenceKey, SequenceRequest, Servable, sequence_lost
from engine.scheduler.workers import RunArguments, WorkerState
from engine.settings import EngineSettings

PINNED_VERSION = "pinned_version"
"""The field of an error that asks the frontend to decode the request again, for the version that it holds."""
SEQUENCE_LIMIT = "sequence_limit"
"""The field of an `overloaded` error that leaves room for the requests of other sequences."""
_MAX_CAUSES = 4096
_NEVER_STARTED = "it was not started, or it has ended, or the server has restarted"


@dataclass(eq=False, slots=True)
class _Sequence:
    key: SequenceKey
    version: int
    """Of its latest start, which may still be waiting."""
    model: Servable | None = None
    holder: WorkerState | None = None
    handle: int = 0
    """Of its state. It is 0 until a start has succeeded, and after its end or loss."""
    state_version: int = 0
    size: int = 0
    last_used: float = 0.0
    current: SequenceRequest | None = None
    """The request that is in the model's queue, or running."""
    waiting: deque[SequenceRequest] = field(default_factory=deque)


class Sequences:
    """`enqueue` puts a request in its model's queue, or raises."""

    def __init__(
        self,
        settings: EngineSettings,
        queues: FairQueue,
        enqueue: Callable[[SequenceRequest], None],
        call_soon: Callable[[Callable[[], None]], object],
    ) -> None:
        self._settings, self._queues, self._enqueue, self._call_soon = settings, queues, enqueue, call_soon
        self._all: dict[SequenceKey, _Sequence] = {}
        self._waiting: dict[SequenceRequest, None] = {}
        """The requests that are behind another of their sequence."""
        self._waiting_bytes = self._bytes = 0
        self._handles = count(1)
        self._causes: dict[SequenceKey, str] = {}
        """Why the latest lost sequences were lost."""
        self._lost = dict.fromkeys(("crash", "idle", "model", "reply"), 0)
        self._next_expiry = 0.0

    def stats(self) -> SequenceStats:
        return SequenceStats(len(self._all), self._bytes, dict(self._lost))

    def submit(self, request: SequenceRequest) -> None:
        sequence = self._all.get(request.key)
        if not request.start:
            if sequence is None:
                raise self._lost_error(request.key)
            if request.version != sequence.version:
                error = sequence_lost("its version is gone")
                error.extra[PINNED_VERSION] = sequence.version
                raise error
        elif sequence is None:
            if len(self._all) >= self._settings.max_sequences:
                raise _no_room(f"There are {len(self._all)} open sequences", "--max-sequences")
            sequence = self._all[request.key] = _Sequence(request.key, request.version)
        request.done = partial(self._on_done, sequence, request, request.done)
        if sequence.current or sequence.waiting:
            self._hold(sequence, request)
        else:
            self._admit(sequence, request)
        if request.start and request.done:
            sequence.version = request.version

    def cancel(self, request: SequenceRequest) -> None:
        if not (sequence := self._all.get(request.key)):
            return
        if request in self._waiting:
            self._stop_holding(sequence, request)
        elif request.written == sequence.handle != 0:
            self.lose(request.key)
        self._advance(sequence, request)

    def arguments(self, run: Sequence[Any]) -> RunArguments:
        """Each attempt writes a new handle, since a worker may still be busy with an earlier one."""
        for request in run:
            request.written = next(self._handles)
        inputs = run[0].inputs
        if len(run) > 1:
            inputs = {name: np.array([request.inputs[name] for request in run]) for name in inputs}
        return {**inputs, STEPS: np.array([(each.read, each.written) for each in run], np.int64)}, run[0].outputs

    def accept(self, run: Run, holder: WorkerState, outcome: Outcome, sent: float, ran: float) -> list[Outcome] | None:
        """Moves each sequence to its new state, and gives each request its outcome. None is as for `split_outcome`."""
        requests: Sequence[Any] = run
        if not isinstance(outcome, InferResult) or (parts := _split(outcome.outputs, len(run))) is None:
            holder.released += [request.written for request in requests]
            failure = outcome if isinstance(outcome, GraphferryError) else sequence_lost("its worker is faulty")
            if len(run) == 1 and failure.code == Code.SEQUENCE_LOST and requests[0].done:
                self.lose(requests[0].key, "crash", "its worker no longer has its state")
            return [failure] if len(run) == 1 else None
        now = sent + ran
        return [
            self._commit(request, holder, size, now)
            or InferResult(outputs, outcome.device, sent - request.arrived, ran)
            for request, (outputs, size) in zip(requests, parts, strict=True)
        ]

    def _commit(self, request: SequenceRequest, holder: WorkerState, size: int, now: float) -> GraphferryError | None:
        sequence = self._all.get(request.key)
        if not sequence or sequence.current is not request or not (request.start or sequence.handle):
            holder.released.append(request.written)
            return self._lost_error(request.key)
        limit = self._settings.max_sequence_mb << 20
        if not request.end and size > sequence.size and self._bytes + size - sequence.size > limit:
            holder.released.append(request.written)
            if size <= limit:
                return _no_room(f"The sequences hold {self._bytes >> 20} MiB of state", "--max-sequence-mb")
            detail = f"The state would take {size / 2**20:.1f} MiB. End the sequence, or raise --max-sequence-mb."
            return GraphferryError(Code.LIMIT_EXCEEDED, detail)
        self._release(sequence)
        if request.start:
            self._causes.pop(request.key, None)
        if request.end:
            holder.released.append(request.written)
            return None
        sequence.model, sequence.holder, sequence.handle = request.model, holder, request.written
        sequence.state_version, sequence.size, sequence.last_used = request.version, size, now
        holder.sequences += 1
        self._bytes += size
        return None

    def lose(
        self, key: SequenceKey, kind: str = "reply", cause: str = "a request ran, but its reply could not be sent"
    ) -> None:
        """`kind` is the label under which the metrics count it."""
        if not (sequence := self._all.get(key)) or not sequence.handle:
            return
        self._release(sequence)
        self._lost[kind] += 1
        self._causes[key] = cause
        if len(self._causes) > _MAX_CAUSES:
            del self._causes[next(iter(self._causes))]
        if not (request := sequence.current):
            self._advance(sequence, None)
        elif not request.start and self._queues.remove(request):
            request.finish(sequence_lost(cause))

    def lose_worker(self, holder: WorkerState, error: GraphferryError) -> None:
        """Call it once the worker's requests are back in their queues."""
        cause = "its node has gone" if error.code == Code.DEVICE_UNAVAILABLE else "the worker with its state has ended"
        for sequence in [each for each in self._all.values() if each.holder is holder]:
            self.lose(sequence.key, "crash", cause)
        for sequence in list(self._all.values()):  # these were lost earlier, while their request ran
            if (request := sequence.current) and request.holder is holder and self._queues.remove(request):
                request.finish(self._lost_error(sequence.key))

    def lose_model(self, model: Servable) -> None:
        for sequence in [each for each in self._all.values() if each.model and model.is_same_model(each.model.key)]:
            self.lose(sequence.key, "model", "its model was deleted, withdrawn or found damaged")

    def expire(self, now: float) -> None:
        for request in [each for each in self._waiting if each.deadline <= now]:
            self._stop_holding(self._all[request.key], request)
            request.finish(deadline_passed())
        if now < self._next_expiry:
            return
        idle, self._next_expiry = self._settings.sequence_idle, now + 0.5
        for sequence in [each for each in self._all.values() if now - each.last_used > idle]:
            if not sequence.current and not sequence.waiting:
                self.lose(sequence.key, "idle", f"it had no request for {idle} s, which --sequence-idle sets")

    def _admit(self, sequence: _Sequence, request: SequenceRequest) -> None:
        sequence.current, held = request, sequence.model
        try:
            if not request.start:
                if held is not request.model and held and not _can_continue(held, request.model):
                    self.lose(sequence.key, "model", "its model was replaced by one that cannot use its state")
                if not sequence.handle:
                    raise self._lost_error(sequence.key)
                request.holder, request.read = sequence.holder, sequence.handle
            if request.outputs is not None:
                self._enqueue(request)
                return
            outcome: Outcome = InferResult({}, sequence.holder.spec.device if sequence.holder else "cpu")
            self._release(sequence)
        except GraphferryError as error:
            outcome = error
        request.finish(outcome)

    def _hold(self, sequence: _Sequence, request: SequenceRequest) -> None:
        settings = self._settings
        if len(self._waiting) >= settings.max_queue or self._waiting_bytes >= settings.max_queue_mb << 20:
            raise _no_room(f"{len(self._waiting)} requests wait for earlier ones", "--max-queue and --max-queue-mb")
        request.deadline = min(request.deadline, request.arrived + settings.queue_timeout)
        sequence.waiting.append(request)
        self._waiting[request] = None
        self._waiting_bytes += request.size

    def _stop_holding(self, sequence: _Sequence, request: SequenceRequest) -> None:
        sequence.waiting.remove(request)
        del self._waiting[request]
        self._waiting_bytes -= request.size

    def _on_done(self, sequence: _Sequence, request: SequenceRequest, done: Any, outcome: Outcome) -> None:
        self._advance(sequence, request)
        done(outcome)

    def _advance(self, sequence: _Sequence, ended: SequenceRequest | None) -> None:
        if ended and sequence.current is ended:
            sequence.current, sequence.last_used = None, time.monotonic()
        if sequence.current:
            return
        if sequence.waiting:
            self._call_soon(partial(self._admit_next, sequence))  # not now, or a row of failures would recurse
        elif sequence.handle:
            sequence.version = sequence.state_version  # a start may have failed
        elif self._all.get(sequence.key) is sequence:
            del self._all[sequence.key]

    def _admit_next(self, sequence: _Sequence) -> None:
        if sequence.waiting and not sequence.current:
            self._stop_holding(sequence, request := sequence.waiting[0])
            self._admit(sequence, request)

    def _release(self, sequence: _Sequence) -> None:
        if holder := sequence.holder:
            holder.released.append(sequence.handle)
            holder.sequences -= 1
            self._bytes -= sequence.size
            sequence.model, sequence.holder, sequence.handle, sequence.size = None, None, 0, 0

    def _lost_error(self, key: SequenceKey) -> GraphferryError:
        return sequence_lost(self._causes.get(key, _NEVER_STARTED))


def _can_continue(held: Servable, model: Servable) -> bool:
    """Whether `model` is the same build, or a rebuild of it that takes the same state."""
    return held.is_same_model(model.key) and (held.runtime, held.state) == (model.runtime, model.state)


def _split(outputs: dict[str, Any], requests: int) -> list[tuple[dict[str, Any], int]] | None:
    """Each request's outputs and the bytes of its new state. None if the worker's answer is malformed."""
    try:
        sizes = [max(0, int(size)) for size in outputs.pop(STEPS).tolist()]
        if len(sizes) != requests:
            return None
        if requests == 1:
            return [(outputs, sizes[0])]
        return [
            ({name: items[at] if type(items) is list else items[at, ...] for name, items in outputs.items()}, size)
            for at, size in enumerate(sizes)
        ]
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        return None


def _no_room(cause: str, flag: str) -> GraphferryError:
    error = GraphferryError(Code.OVERLOADED, f"{cause}. End some sequences, retry shortly, or raise {flag}.")
    error.extra[SEQUENCE_LIMIT] = True
    return error
