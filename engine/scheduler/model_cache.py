"""Which models are loaded where. Each device has a budget, past which the least recently used goes."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count

from engine.devices import GPU_SHARE
from engine.resources import usable_memory
from engine.sandbox.threads import STACK_BYTES
from engine.scheduler.types import Servable
from engine.scheduler.workers import ModelInstance, WorkerState
from engine.settings import EngineSettings

_MOST_SESSIONS = 256
_SESSION_BYTES = 1 << 18
"""About what the smallest model takes."""
_PYTORCH_BYTES = 64 << 20
"""A PyTorch worker exists for its one model, so all that it does not share with the forkserver is counted."""
_PYTORCH_GPU_BYTES, _PYTORCH_HOST_BYTES = 250 << 20, 2 << 30
"""Guesses at what CUDA takes for each PyTorch worker: on the GPU, and on its machine."""
_MAX_PYTORCH_WORKERS = 128
"""Each holds five of the main process's descriptors."""
_CPU_CACHE_MB = 4096
_SHARE_OF_THE_CAP = 2 / 3
"""Of --process-memory-mb, what a worker's models and their threads may hold. The rest is for runs."""


@dataclass(slots=True)
class DeviceMemory:
    """Of one device, which several workers may share."""

    budget: int
    used: int = 0
    sessions: OrderedDict[ModelInstance, None] = field(default_factory=OrderedDict)
    """Least recently used first."""

    def idle(self) -> list[ModelInstance]:
        return [session for session in self.sessions if not session.trips]


class ModelCache:
    def __init__(self, config: EngineSettings) -> None:
        self._config, self._own_memory = config, usable_memory()
        self.places: dict[str, DeviceMemory] = {}
        self._numbers = count(1)

    def memory(self, seat: WorkerState) -> DeviceMemory:
        if seat.place not in self.places:
            self.places[seat.place] = DeviceMemory(self._host_budget(seat))
        return self.places[seat.place]

    def _host_budget(self, seat: WorkerState) -> int:
        given = self._config.memory_mb
        return given << 20 if given else (seat.worker.share.host_memory or self._own_memory) // 2

    def max_torch_workers(self, seats: Collection[WorkerState]) -> int:
        """Over all machines."""
        return sum(map(self._max_torch_workers_beside, {seat.worker.share.host: seat for seat in seats}.values()))

    def _max_torch_workers_beside(self, seat: WorkerState) -> int:
        """A GPU's budget leaves out its machine's memory, so that is turned into a count."""
        if self._config.torch_workers:
            return self._config.torch_workers
        on_cpu = seat.worker.share.device == "cpu"
        return _MAX_PYTORCH_WORKERS if on_cpu else max(1, self._host_budget(seat) // _PYTORCH_HOST_BYTES)

    def could_hold(self, model: Servable | None, seats: Collection[WorkerState]) -> bool:
        """Whether any device's budget covers its running models, and `model` too."""
        for seat in {seat.place: seat for seat in seats}.values():
            memory = self.memory(seat)
            running = memory.used - sum(each.memory for each in memory.idle())
            if running + (_estimate(seat, model) if model else 0) <= memory.budget:
                return True
        return False

    def look(self, seat: WorkerState) -> None:
        """Other programs may use a GPU too, so its budget follows what its worker last found free."""
        memory = self.memory(seat)
        if (free := seat.worker.free_memory) is not None:
            memory.budget = int(GPU_SHARE * (memory.used + free))

    def sessions(self, key: str | None = None) -> list[ModelInstance]:
        return [each for memory in self.places.values() for each in memory.sessions if key in (None, each.model.key)]

    def room(self, seat: WorkerState, model: Servable) -> int:
        """What the device would have left with the model loaded."""
        memory = self.memory(seat)
        return memory.budget - memory.used - _estimate(seat, model)

    def load(self, seat: WorkerState, lane: int, model: Servable, threads: int) -> ModelInstance:
        """Models that are running stay, so one that is larger than the budget still runs."""
        memory = self.memory(seat)
        self._make_room(memory, _estimate(seat, model))
        idle = sorted((each for each in seat.sessions.values() if not each.trips), key=lambda each: -each.used)
        while idle and not self._worker_holds(seat, model, threads):
            self.unload(idle.pop())
        session = ModelInstance(seat, next(self._numbers) % 2**32, model, threads, _estimate(seat, model))
        seat.worker.load(lane, session.number, model, threads)
        seat.sessions[model.key, threads] = session
        memory.sessions[session] = None
        memory.used += session.memory
        return session

    def _worker_holds(self, seat: WorkerState, model: Servable, threads: int) -> bool:
        config, loaded, on_cpu = self._config, seat.sessions.values(), seat.worker.share.device == "cpu"
        files_mb = config.cache_mb or (_CPU_CACHE_MB if on_cpu else math.inf)
        memory_mb = math.inf if on_cpu else config.gpu_memory_mb or math.inf
        if on_cpu and (config.process_memory_mb or not seat.worker.share.host):
            stacks = STACK_BYTES * (threads - 1 + sum(each.threads - 1 for each in loaded))
            memory_mb = (_SHARE_OF_THE_CAP * config.process_memory - stacks) / 2**20
        return (
            len(loaded) < _MOST_SESSIONS
            and sum(_file_bytes(seat, each) for each in (model, *(each.model for each in loaded))) <= files_mb * 2**20
            and sum(each.memory for each in loaded) + _estimate(seat, model) <= memory_mb * 2**20
        )

    def use(self, session: ModelInstance, now: float) -> None:
        session.used = now
        self.places[session.seat.place].sessions.move_to_end(session)

    def measured(self, session: ModelInstance, grown: int) -> None:
        """A file can be much smaller than what it loads as."""
        memory = self.memory(session.seat)
        size = max(session.memory, grown + (_process_bytes(session.seat) if session.model.runtime == "torch" else 0))
        memory.used += size - session.memory
        session.memory = size
        self.look(session.seat)
        self._make_room(memory, 0)

    def _make_room(self, memory: DeviceMemory, needed: int) -> None:
        while memory.used + needed > memory.budget and (idle := memory.idle()):
            self.unload(idle[0])

    def clear_around(self, session: ModelInstance) -> bool:
        """Unloads the other idle models on its device, and says whether there were any."""
        others = [each for each in self.memory(session.seat).idle() if each is not session]
        for each in others:
            self.unload(each)
        return bool(others)

    def unload(self, session: ModelInstance) -> None:
        seat = session.seat
        if session.trips:
            session.unwanted = True
            return
        self.lost(session)
        if session.model.runtime == "torch":
            seat.close()
        else:
            seat.worker.unload(seat.free_lane(), session.number)

    def lost(self, session: ModelInstance) -> None:
        memory = self.memory(session.seat)
        del memory.sessions[session], session.seat.sessions[session.model.key, session.threads]
        memory.used -= session.memory


def _file_bytes(seat: WorkerState, model: Servable) -> int:
    return model.size + (model.tiles_size if seat.worker.share.device == "cpu" else 0)


def _process_bytes(seat: WorkerState) -> int:
    return _PYTORCH_BYTES if seat.worker.share.device == "cpu" else _PYTORCH_GPU_BYTES


def _estimate(seat: WorkerState, model: Servable) -> int:
    return _file_bytes(seat, model) + (_process_bytes(seat) if model.runtime == "torch" else _SESSION_BYTES)
