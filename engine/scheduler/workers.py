"""The interface of a worker, and the scheduler's records of what each worker has loaded and is running."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from engine.backends.base import BACKENDS, DEFAULT_RUNTIME, Backend
from engine.scheduler.queue import ModelQueue, Run
from engine.scheduler.stats import Usage
from engine.scheduler.types import Outcome, Servable

RunArguments = tuple[Any, Sequence[str] | None]
"""A run's inputs, or None to only load the model, and the names of the outputs wanted."""


@dataclass(frozen=True)
class WorkerSpec:
    """A worker's device, threads and backend."""

    device: str
    threads: int
    runtime: str = DEFAULT_RUNTIME
    host: str = ""
    """Empty for this machine."""
    host_memory: int | None = None
    """In bytes, for another machine."""

    @cached_property
    def backend(self) -> Backend:
        return BACKENDS[self.runtime]

    @cached_property
    def device_id(self) -> str:
        """Unique across machines. Workers with the same id share that device's memory."""
        return f"{self.host}/{self.device}" if self.host else self.device

    @cached_property
    def needs_transfer(self) -> bool:
        """Whether models and tensors must be copied to a GPU or another machine."""
        return self.device_id != "cpu"

    @property
    def slots(self) -> int:
        """Its execution slots. Each holds one dispatch at a time."""
        return self.backend.slots(self.needs_transfer)


@dataclass(slots=True)
class RunResult:
    outcome: Outcome
    seconds: float = 0.0
    """On the CPU, summed over the run's threads."""
    load_bytes: int = 0
    """The memory that loading took, if this is the instance's first run."""
    loaded: bool = True
    out_of_memory: bool = False


class Worker(Protocol):
    """What the scheduler needs of a worker, wherever it runs. Each slot handles its messages in order."""

    spec: WorkerSpec
    up_since: float
    """Infinite while it starts, so that starting does not count towards --run-timeout."""
    free_memory: int | None
    """What its GPU had free when it last loaded a model. With None, --memory-mb sets the budget."""

    def load(self, slot: int, instance_id: int, model: Servable, threads: int) -> None:
        """Raises `GraphferryError` if the files cannot be opened. Other failures come as the next run's result."""

    def run(self, slot: int, instance_id: int, runs: Sequence[RunArguments]) -> None:
        """Each run is answered through `Scheduler.on_result`."""

    def cancel(self, slot: int, later_runs: int) -> None:
        """Stops the run that is `later_runs` before the slot's last. It is still answered, unless the worker exits."""

    def unload(self, slot: int, instance_id: int) -> None: ...

    def release(self, slot: int, handles: Sequence[int]) -> None:
        """Frees these states of sequences, if it has them."""

    def kill(self) -> None:
        """`Scheduler.remove_worker` is called once it has exited."""


OnResult = Callable[[Worker, int, RunResult], None]


@dataclass(eq=False, slots=True)
class ModelInstance:
    """One model, loaded on one worker with a given number of threads."""

    state: WorkerState
    id: int
    model: Servable
    threads: int
    memory: int
    last_used: float = 0.0
    is_cold: bool = True
    """Until its first run ends."""
    in_flight: int = 0
    """The dispatches that are using it."""
    unload_pending: bool = False


@dataclass(eq=False, slots=True)
class Dispatch:
    """The runs of one model that were sent to a slot in one message."""

    queue: ModelQueue
    instance: ModelInstance
    runs: deque[Run]
    """Those that are not answered yet."""
    sent: float
    expected: float
    cancelled: tuple[int, ...] = ()
    """The runs that the worker was told to stop, counted from the last."""

    @property
    def is_suspect(self) -> bool:
        return bool(self.runs) and self.runs[0][0].suspect

    def charge(self, now: float) -> None:
        """Charges its queue the time that it took, in place of the estimate."""
        self.queue.virtual_time += now - self.sent
        self.queue.in_flight_cost -= self.expected


@dataclass(eq=False, slots=True)
class WorkerState:
    worker: Worker
    spec: WorkerSpec
    slots: list[Dispatch | None]
    usage: Usage
    instances: dict[tuple[str, int], ModelInstance] = field(default_factory=dict)
    """By the model's key and the number of threads."""
    killed: bool = False
    sequences: int = 0
    """How many have their state here."""
    released: list[int] = field(default_factory=list)
    """The handles of states that it has yet to be told to free."""

    @property
    def dies_with_sequences(self) -> bool:
        """Whether unloading its model would lose sequences. Other workers keep state apart from their models."""
        return self.sequences > 0 and self.spec.backend.one_model_per_process

    def send_released(self, slot: int) -> None:
        handles, self.released = self.released, []
        self.worker.release(slot, handles)

    def kill(self) -> None:
        self.killed = True
        self.worker.kill()

    def free_slot(self) -> int:
        return self.slots.index(None) if None in self.slots else 0
