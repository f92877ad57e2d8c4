"""The requests that the pool takes, and the results that it gives."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from engine.errors import Code, GraphferryError
from engine.tensors.ports import Datum


class Servable(NamedTuple):
    """One build of a model, with what the pool must know to load and schedule it."""

    key: str
    """The build's path, whose parent identifies the model. It is never reused for other content."""
    runtime: str
    files: dict[str, str]
    """Paths by their role, as listed in `Backend.files` and `Backend.optional_files`."""
    size: int
    """The bytes of its weights on disk."""
    batchable: bool = False
    """Whether requests may be joined along axis 0."""
    unbounded: bool = False
    """Whether its run time depends on the data, so that one fast run says nothing about the next."""
    tf32: bool = False
    winograd_size: int = 0
    """The bytes of the extra Winograd weights, which a single-threaded CPU session maps."""
    repeatable: bool = False
    """Whether its answers must not depend on the load, so that it always runs with the same threads and kernels."""
    ragged: bool = False
    """Whether a CPU worker takes ragged batches, whose requests need not agree in shape."""
    has_stages: bool = False
    """Whether the requests of a ragged batch share its linear layers. Otherwise they run in turn."""
    state: str = ""
    """The JSON of its `StatePlan`, if it has state."""
    merges_sequences: bool = False
    """Whether requests of different sequences may be joined."""

    def is_same_model(self, key: str) -> bool:
        """Whether `key` is that of this build, or of another build of the same model."""
        return key.rsplit("/", 1)[0] == self.key.rsplit("/", 1)[0]


@dataclass(slots=True)
class InferResult:
    """The types on a request's path are not named tuples, which are slower to create and to read."""

    outputs: dict[str, Datum]
    device: str
    waited: float = 0.0
    """Seconds in the queue."""
    ran: float = 0.0
    """Seconds from leaving the queue to the worker's answer."""


Outcome = InferResult | GraphferryError


@dataclass(slots=True)
class BatchKey:
    """What decides which requests may share a batch, and how many."""

    layout: Hashable
    """Equal for requests that differ only along axis 0."""
    size: int
    rows: int
    unbatched: bool
    """Whether it must not be concatenated with others."""


def batch_key_of(model: Servable, inputs: Mapping[str, Datum], outputs: Sequence[str] | None) -> BatchKey:
    layout: list[Any] = [outputs and tuple(outputs)]
    size, rows, unbatched = 0, 0, not model.batchable
    for name, value in inputs.items():
        if type(value) is np.ndarray and (shape := value.shape) and value.size and not value.dtype.hasobject:
            layout += name, shape[1:]
            size += value.nbytes
            unbatched = unbatched or rows not in (0, shape[0])
            rows = shape[0]
        else:
            value_bytes = nbytes(value)
            layout += name, value_bytes.bit_length()
            size, unbatched = size + value_bytes, True
    return BatchKey(tuple(layout), size, rows or 1, unbatched or not rows)


class PendingRequest:
    """`done` is called once, unless the request is cancelled. With no inputs, the model is only loaded."""

    __slots__ = (
        "arrived", "count", "deadline", "done", "has_evicted", "inputs", "layout", "model", "outputs", "parent",
        "ragged", "rows", "share", "size", "splittable", "suspect", "unbatched", "was_restarted",
    )  # fmt: skip
    holder: object = None
    """The only worker that can run it, if there is one."""

    def __init__(
        self,
        model: Servable,
        inputs: Mapping[str, Datum] | None,
        outputs: Sequence[str] | None,
        done: Callable[[Outcome], None],
        timeout: float | None = None,
        batch_key: BatchKey | None = None,
    ) -> None:
        self.model, self.inputs, self.outputs = model, inputs, outputs
        self.done: Callable[[Outcome], None] | None = done
        self.arrived = time.monotonic()
        self.deadline = math.inf if timeout is None else self.arrived + timeout
        self.count = 1
        """How many client requests it stands for. It is more than one if a frontend has batched them."""
        self.share = 1.0
        """Its share of one client request. It is less than one if that request keeps several rows in the queue."""
        self.suspect = False
        """Whether a worker died while running it. It then gets the next worker to itself."""
        self.was_restarted = False
        """Whether a worker has exited under it in order to stop another run."""
        self.parent: PendingRequest | None = None
        """The request that was split, after running out of memory, to make this one."""
        self.has_evicted = False
        """Whether other models were evicted for it. That is done once, since they may be back before it runs again."""
        batch_key = batch_key or batch_key_of(model, inputs or {}, outputs)
        self.layout, self.size, self.rows = batch_key.layout, batch_key.size, batch_key.rows
        self.unbatched = batch_key.unbatched
        self.splittable = not self.unbatched
        """Whether its rows are independent. Unlike `unbatched`, a retry does not change this."""
        self.ragged = model.ragged and bool(inputs)
        """Whether it may be part of a ragged batch, even if it is `unbatched`. A retry on its own clears this."""

    @property
    def is_awaited(self) -> bool:
        return self.done is not None and (self.parent is None or self.parent.is_awaited)

    def finish(self, outcome: Outcome) -> None:
        done, self.done = self.done, None
        if done:
            done(outcome)


SequenceKey = tuple[str, str, int | str]
"""The digest of the client's API key, the model as the client named it, and the client's id for the sequence."""


class SequenceRequest(PendingRequest):
    """One request of a sequence. `version` is the one that it was decoded for.

    With None for `outputs`, it runs nothing and only ends the sequence.
    """

    __slots__ = ("end", "holder", "key", "read", "start", "version", "written")

    def __init__(
        self,
        model: Servable,
        inputs: Mapping[str, Datum] | None,
        outputs: Sequence[str] | None,
        done: Callable[[Outcome], None],
        timeout: float | None,
        key: SequenceKey,
        version: int,
        start: bool,
        end: bool,
    ) -> None:
        layout: list[Any] = [start, tuple(outputs or ())]
        size, unbatched = 0, start or not model.merges_sequences
        for name, value in (inputs or {}).items():
            if type(value) is np.ndarray and value.size and not value.dtype.hasobject:
                layout += name, value.shape
                size += value.nbytes
            else:
                size, unbatched = size + nbytes(value), True
        super().__init__(model, inputs, outputs, done, timeout, BatchKey(tuple(layout), size, 1, unbatched))
        self.key, self.version, self.start, self.end = key, version, start, end
        self.splittable, self.holder = False, None
        self.read = self.written = 0
        """The handles of the state that it reads, and of the one that its latest attempt writes."""


def sequence_lost(cause: str) -> GraphferryError:
    return GraphferryError(
        Code.SEQUENCE_LOST,
        f"The server has no state for this sequence: {cause}. Begin it again, with a request that has the start flag.",
    )


def nbytes(value: Datum) -> int:
    """Its approximate size in bytes."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(len, value.flat)) if value.dtype.hasobject else 0)
    if isinstance(value, list | dict):
        return sum(map(nbytes, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nbytes", 0)  # state on a GPU is not an array


def check_size(outputs: Mapping[str, Datum], max_mb: int) -> None:
    if (size := sum(map(nbytes, outputs.values()))) > max_mb << 20:
        detail = (
            f"The result has {math.ceil(size / 2**20)} MiB of tensors, and the limit is {max_mb}. "
            "Send less, ask for fewer outputs, or raise --max-output-mb."
        )
        raise GraphferryError(Code.LIMIT_EXCEEDED, detail)


class Runner(Protocol):
    """The pool, as a frontend sees it."""

    def submit(self, request: PendingRequest) -> None:
        """Raises if there is no room for it."""

    def cancel(self, request: PendingRequest) -> None: ...

    def lose_sequence(self, key: SequenceKey) -> None:
        """For a sequence whose state has advanced, when its client will not get that reply."""
