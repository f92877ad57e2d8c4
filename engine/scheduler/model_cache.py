"""Tracks which models are loaded where, and evicts the least recently used when a device is over its memory budget."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count

from engine.backends.base import BACKENDS
from engine.devices import GPU_MEMORY_FRACTION
from engine.resources import usable_memory
from engine.sandbox.threads import STACK_BYTES
from engine.scheduler.types import Servable
from engine.scheduler.workers import ModelInstance, WorkerSpec, WorkerState
from engine.settings import EngineSettings

_MAX_INSTANCES_PER_WORKER = 256
_CUDA_HOST_BYTES = 2 << 30
"""An estimate of the host memory that CUDA takes in each process."""
_MAX_DEDICATED_WORKERS = 128
"""Each holds five of the main process's descriptors."""
_CPU_CACHE_MB = 4096
_MODELS_FRACTION = 2 / 3
"""The part of --process-memory-mb that a worker's models and their threads may hold. The rest is for runs."""


@dataclass(slots=True)
class DeviceMemory:
    """The memory of one device, which several workers may share."""

    budget: int
    used: int = 0
    instances: OrderedDict[ModelInstance, None] = field(default_factory=OrderedDict)
    """Least recently used first."""

    def idle(self) -> list[ModelInstance]:
        return [each for each in self.instances if not each.in_flight and not each.state.dies_with_sequences]


class ModelCache:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._own_memory = settings, usable_memory()
        self.devices: dict[str, DeviceMemory] = {}
        self._ids = count(1)

    def _memory(self, spec: WorkerSpec) -> DeviceMemory:
        if spec.device_id not in self.devices:
            self.devices[spec.device_id] = DeviceMemory(self._host_budget(spec))
        return self.devices[spec.device_id]

    def _host_budget(self, spec: WorkerSpec) -> int:
        given = self._settings.memory_mb
        return given << 20 if given else (spec.host_memory or self._own_memory) // 2

    def max_dedicated_workers(self, states: Collection[WorkerState]) -> int:
        """How many workers with one model each may exist, over all machines."""

        def on_host(spec: WorkerSpec) -> int:
            if spec.device == "cpu":
                return _MAX_DEDICATED_WORKERS
            return max(1, self._host_budget(spec) // _CUDA_HOST_BYTES)  # a GPU's budget leaves host memory out

        hosts = {state.spec.host: state.spec for state in states}
        return sum(self._settings.torch_workers or on_host(spec) for spec in hosts.values())

    def could_hold(self, model: Servable | None, states: Collection[WorkerState]) -> bool:
        """Whether any device's budget covers its running models, and `model` too."""
        for spec in {state.spec.device_id: state.spec for state in states}.values():
            memory = self._memory(spec)
            running = memory.used - sum(each.memory for each in memory.idle())
            if running + (_estimate(spec, model) if model else 0) <= memory.budget:
                return True
        return False

    def update_budget(self, state: WorkerState) -> None:
        """Other programs may use a GPU too, so its budget follows what its worker last found free."""
        memory = self._memory(state.spec)
        if (free := state.worker.free_memory) is not None:
            memory.budget = int(GPU_MEMORY_FRACTION * (memory.used + free))

    def instances(self, key: str) -> list[ModelInstance]:
        return [each for memory in self.devices.values() for each in memory.instances if each.model.key == key]

    def room(self, spec: WorkerSpec, model: Servable) -> int:
        """The bytes that the device would have left with the model loaded."""
        memory = self._memory(spec)
        return memory.budget - memory.used - _estimate(spec, model)

    def load(self, state: WorkerState, slot: int, model: Servable, threads: int) -> ModelInstance:
        """Evicts idle models to make room. It loads even if that is not enough, so an oversized model still runs."""
        memory, size = self._memory(state.spec), _estimate(state.spec, model)
        self._make_room(memory, size)
        idle = sorted((each for each in state.instances.values() if not each.in_flight), key=lambda x: -x.last_used)
        while idle and not self._fits_in_worker(state, model, threads):
            self.unload(idle.pop())
        instance = ModelInstance(state, next(self._ids) % 2**32, model, threads, size)
        state.worker.load(slot, instance.id, model, threads)
        state.instances[model.key, threads] = instance
        memory.instances[instance] = None
        memory.used += size
        return instance

    def _fits_in_worker(self, state: WorkerState, model: Servable, threads: int) -> bool:
        settings, spec, loaded = self._settings, state.spec, state.instances.values()
        on_cpu = spec.device == "cpu"
        files_mb = settings.cache_mb or (_CPU_CACHE_MB if on_cpu else math.inf)
        memory_mb = math.inf if on_cpu else settings.gpu_memory_mb or math.inf
        if on_cpu and (settings.process_memory_mb or not spec.host):
            stacks = STACK_BYTES * (threads - 1 + sum(each.threads - 1 for each in loaded))
            memory_mb = (_MODELS_FRACTION * settings.process_memory - stacks) / 2**20
        return (
            len(loaded) < _MAX_INSTANCES_PER_WORKER
            and sum(_file_bytes(spec, each) for each in (model, *(each.model for each in loaded))) <= files_mb * 2**20
            and sum(each.memory for each in loaded) + _estimate(spec, model) <= memory_mb * 2**20
        )

    def touch(self, instance: ModelInstance, now: float) -> None:
        instance.last_used = now
        self.devices[instance.state.spec.device_id].instances.move_to_end(instance)

    def record_size(self, instance: ModelInstance, load_bytes: int) -> None:
        """Raises the estimate to the measured size, since a model can take much more memory than its files."""
        spec = instance.state.spec
        memory = self._memory(spec)
        process_bytes = _base_bytes(spec, instance.model) if spec.backend.one_model_per_process else 0
        size = max(instance.memory, load_bytes + process_bytes)
        memory.used += size - instance.memory
        instance.memory = size
        self.update_budget(instance.state)
        self._make_room(memory, 0)

    def _make_room(self, memory: DeviceMemory, needed: int) -> None:
        while memory.used + needed > memory.budget and (idle := memory.idle()):
            self.unload(idle[0])

    def evict_others(self, instance: ModelInstance) -> bool:
        """Unloads the other idle models on its device, and says whether there were any."""
        others = [each for each in self._memory(instance.state.spec).idle() if each is not instance]
        for each in others:
            self.unload(each)
        return bool(others)

    def unload_model(self, key: str) -> None:
        for instance in self.instances(key):
            self.unload(instance)

    def unload(self, instance: ModelInstance) -> None:
        """A running instance is unloaded when its runs end."""
        state = instance.state
        if instance.in_flight:
            instance.unload_pending = True
            return
        self.forget(instance)
        if state.spec.backend.one_model_per_process:
            state.kill()
        else:
            state.worker.unload(state.free_slot(), instance.id)

    def forget(self, instance: ModelInstance) -> None:
        memory = self._memory(instance.state.spec)
        del memory.instances[instance], instance.state.instances[instance.model.key, instance.threads]
        memory.used -= instance.memory


def _file_bytes(spec: WorkerSpec, model: Servable) -> int:
    return model.size + (model.winograd_size if spec.device == "cpu" else 0)


def _base_bytes(spec: WorkerSpec, model: Servable) -> int:
    backend = BACKENDS[model.runtime]
    return backend.base_cpu_memory if spec.device == "cpu" else backend.base_gpu_memory


def _estimate(spec: WorkerSpec, model: Servable) -> int:
    return _file_bytes(spec, model) + _base_bytes(spec, model)
