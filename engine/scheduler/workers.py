"""Workers as the scheduler sees them, and what each is doing."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine.devices import WorkerSpec
from engine.scheduler.queue import ModelQueue
from engine.scheduler.stats import Usage
from engine.scheduler.types import Outcome, PendingRequest, Servable


@dataclass(slots=True)
class RunResult:
    """A worker's word on one run."""

    outcome: Outcome
    seconds: float = 0.0
    """On the CPU, as if on one core."""
    grown: int = 0
    """The memory that loading took, if this is the session's first run."""
    loaded: bool = True
    short_of_memory: bool = False


class Worker(Protocol):
    """All that another kind of worker must offer. Each lane works through its messages in order."""

    share: WorkerSpec
    up_since: float
    """Infinite while it starts, which no request's time limit pays for."""
    free_memory: int | None
    """What its device had free when it last loaded a model. None leaves the budget to --memory-mb."""

    def load(self, lane: int, session: int, model: Servable, threads: int) -> None:
        """Raises `GraphferryError` if the files cannot be had. Other failures come in the next report."""

    def run(self, lane: int, session: int, runs: Sequence[tuple[Any, Sequence[str] | None]]) -> None:
        """Each run is inputs and the outputs wanted, and is answered through `Scheduler.finished`."""

    def cancel(self, lane: int, later_runs: int) -> None:
        """Stops the run after which so many more were sent to the lane. It is still answered, or the worker ends."""

    def unload(self, lane: int, session: int) -> None: ...

    def kill(self) -> None:
        """`Scheduler.left` follows."""


@dataclass(eq=False, slots=True)
class ModelInstance:
    """A session: one model, with a number of threads, on one worker."""

    seat: WorkerState
    number: int
    model: Servable
    threads: int
    memory: int
    used: float = 0.0
    fresh: bool = True
    trips: int = 0
    unwanted: bool = False
    """It goes when its trips end."""


@dataclass(eq=False, slots=True)
class Dispatch:
    line: ModelQueue
    session: ModelInstance
    runs: deque[list[PendingRequest]]
    sent: float
    expected: float
    cancelled: tuple[int, ...] = ()
    """The runs that the worker was told to stop, counted from the last."""

    @property
    def is_suspect(self) -> bool:
        return bool(self.runs) and self.runs[0][0].suspect

    def settle(self, now: float) -> None:
        """Charges its line what it took, in place of what was expected."""
        self.line.served += now - self.sent
        self.line.promised -= self.expected
        self.line.held_until = 0.0


@dataclass(eq=False, slots=True)
class WorkerState:
    worker: Worker
    lanes: list[Dispatch | None]
    place: str
    usage: Usage
    sessions: dict[tuple[str, int], ModelInstance] = field(default_factory=dict)
    """By the model's key and the threads."""
    closed: bool = False
    """It has been killed, and takes nothing more."""

    def close(self) -> None:
        self.closed = True
        self.worker.kill()

    def free_lane(self) -> int:
        return self.lanes.index(None) if None in self.lanes else 0
