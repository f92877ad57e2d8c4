"""What is asked of the pool, and what it answers."""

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
    """A model, as far as the pool knows it."""

    key: str
    """Never used for other content."""
    runtime: str
    files: dict[str, str]
    """Paths by their role, which the runtime's worker understands."""
    size: int
    """Of its weights, on disk."""
    batchable: bool = False
    """Whether requests may be joined along axis 0."""
    unbounded: bool = False
    """Whether its time depends on the data, so that one quick run says nothing of the next."""
    tf32: bool = False
    tiles_size: int = 0
    """Of the further weights that a session of one thread on the CPU maps."""
    repeatable: bool = False
    """Whether its answers must not depend on the load, so that it always runs with the same threads and kernels."""


@dataclass(slots=True)
class InferResult:
    """This and its like on a request's path are not named tuples, which are slower to make and to read."""

    outputs: dict[str, Datum]
    device: str
    waited: float = 0.0
    """Seconds in the queue."""
    ran: float = 0.0
    """Seconds from leaving the queue to the worker's answer."""


Outcome = InferResult | GraphferryError


@dataclass(slots=True)
class BatchKey:
    layout: Hashable
    """Equal for requests that differ only along axis 0."""
    size: int
    rows: int
    alone: bool
    """It cannot be merged."""


def measure(model: Servable, inputs: Mapping[str, Datum], outputs: Sequence[str] | None) -> BatchKey:
    layout: list[Any] = [outputs and tuple(outputs)]
    size, rows, alone = 0, 0, not model.batchable
    for name, value in inputs.items():
        if type(value) is np.ndarray and (shape := value.shape) and value.size and not value.dtype.hasobject:
            layout += name, shape[1:]
            size += value.nbytes
            alone = alone or rows not in (0, shape[0])
            rows = shape[0]
        else:
            weight = nbytes(value)
            layout += name, weight.bit_length()
            size, alone = size + weight, True
    return BatchKey(tuple(layout), size, rows or 1, alone or not rows)


class PendingRequest:
    """One request. `done` is called once, unless it is cancelled. With no inputs, the model is only loaded."""

    __slots__ = (
        "alone", "arrived", "deadline", "done", "has_evicted", "has_rows", "inputs", "layout", "model", "outputs",
        "requests", "rows", "size", "suspect", "was_restarted", "whole",
    )  # fmt: skip

    def __init__(
        self,
        model: Servable,
        inputs: Mapping[str, Datum] | None,
        outputs: Sequence[str] | None,
        done: Callable[[Outcome], None],
        timeout: float | None = None,
        footprint: BatchKey | None = None,
    ) -> None:
        self.model, self.inputs, self.outputs = model, inputs, outputs
        self.done: Callable[[Outcome], None] | None = done
        self.arrived = time.monotonic()
        self.deadline = math.inf if timeout is None else self.arrived + timeout
        self.requests = 1
        """More if another front has merged them."""
        self.suspect = False
        """A worker died under it, so it gets the next one to itself."""
        self.was_restarted = False
        """Its worker ended to stop another run."""
        self.whole: PendingRequest | None = None
        """The request of which it is a half."""
        self.has_evicted = False
        """Other models have made way for it. They do so once, since they may be back before it runs again."""
        footprint = footprint or measure(model, inputs or {}, outputs)
        self.layout, self.size, self.rows = footprint.layout, footprint.size, footprint.rows
        self.alone = footprint.alone
        self.has_rows = not self.alone
        """They are independent, even if it is later made to run alone."""

    @property
    def is_awaited(self) -> bool:
        return self.done is not None and (self.whole is None or self.whole.is_awaited)

    def finish(self, outcome: Outcome) -> None:
        done, self.done = self.done, None
        if done:
            done(outcome)


def nbytes(value: Datum) -> int:
    """About its size in bytes."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(len, value.flat)) if value.dtype.hasobject else 0)
    return sum(map(nbytes, value.values() if isinstance(value, dict) else value or ()))


def check_size(outputs: Mapping[str, Datum], most_mb: int) -> None:
    if (size := sum(map(nbytes, outputs.values()))) > most_mb << 20:
        detail = (
            f"The result has {math.ceil(size / 2**20)} MiB of tensors, and the limit is {most_mb}. "
            "Send less, ask for fewer outputs, or raise --max-output-mb."
        )
        raise GraphferryError(Code.LIMIT_EXCEEDED, detail)


class Runner(Protocol):
    """The pool, as a front sees it."""

    def submit(self, job: PendingRequest) -> None:
        """Raises if there is no room for it."""

    def cancel(self, job: PendingRequest) -> None: ...
