"""The pool, which starts workers on this machine and replaces those that exit. It runs in the main event loop.

engine/cluster/pool.py extends it to other machines.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Protocol

from engine.backends.base import BACKENDS
from engine.devices import count_gpus, installed_gpus, no_gpu_error
from engine.errors import Code, GraphferryError
from engine.pool.children import Launcher
from engine.pool.device_checks import DeviceChecks
from engine.pool.local import LocalWorker
from engine.resources import usable_cores
from engine.scheduler.placement import MAX_THREADS
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.types import InferResult, Outcome, PendingRequest, Servable
from engine.scheduler.workers import Worker, WorkerSpec
from engine.settings import EngineSettings

log = logging.getLogger("graphferry")
MAX_RETRY_SECONDS = 30.0
"""The longest pause, in seconds, between attempts to start something that keeps failing."""
_MAX_CPU_WORKERS = 16
"""Each worker holds its own copy of a model, so further cores become threads."""


class WorkerHandle(Worker, Protocol):
    """A worker with the life cycle that the pool manages and the scheduler does not see."""

    async def started(self) -> None:
        """Waits until it has run a test model on its device, or raises the reason why it cannot."""

    async def ended(self) -> GraphferryError:
        """Waits for it to exit, and returns the error for the request that it was running."""

    async def stop(self) -> object: ...


WorkerFactory = Callable[[WorkerSpec], WorkerHandle]


def cpu_specs(workers: int | None, cores: int) -> list[WorkerSpec]:
    count = workers or cores // math.ceil(cores / _MAX_CPU_WORKERS)
    return [WorkerSpec("cpu", max(1, cores // count))] * count


def gpu_specs(device: str, workers: int | None, cores: int, gpus: int) -> list[WorkerSpec]:
    chosen = list(dict.fromkeys(map(int, re.findall(r"\d+", device)))) or list(range(gpus))
    if max(chosen) >= gpus:
        raise no_gpu_error(f"cuda:{max(chosen)} was asked for, but the driver finds {gpus}, counted from 0")
    count = workers or len(chosen)
    return [WorkerSpec(f"cuda:{chosen[i % len(chosen)]}", max(1, cores // count)) for i in range(count)]


class Pool:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._cores = settings, usable_cores()
        self.scheduler = Scheduler(settings, self._cores, asyncio.get_running_loop().call_soon, self._spawn_on_demand)
        self._workers: set[WorkerHandle] = set()
        self._devices: list[str] = []
        self.device_checks = DeviceChecks()
        self.unused_gpus: dict[str, str] = {}
        """Why `--device auto` does not use a GPU, by its device id or else its PCI address."""
        self._launcher = Launcher()
        self._tasks: set[asyncio.Task[object]] = set()

    async def start(self) -> None:
        """Returns once the workers are up, or raises why they cannot be."""
        settings = self._settings
        workers = await self._first_workers(
            self._create_worker,
            lambda: gpu_specs(settings.device, settings.workers, self._cores, count_gpus()),
            cpu_specs(settings.workers, self._cores),
        )
        self._devices = list(dict.fromkeys(worker.spec.device for worker in workers))
        for worker in workers:
            self._start_task(self._supervise(self._create_worker, worker))
        self._start_task(self._tick_forever())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._launcher.stop()
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    def unready_reason(self) -> str | None:
        """None if it is ready."""
        return None if self.scheduler.workers else "A worker is still starting. Retry shortly."

    async def run(self, model: Servable, inputs: Any, outputs: Sequence[str] | None = None) -> InferResult:
        """With None for inputs, it only loads the model."""
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        request = PendingRequest(
            model, inputs, outputs, lambda outcome: None if future.done() else future.set_result(outcome)
        )
        self.scheduler.submit(request)
        try:
            outcome = await future
        finally:
            self.scheduler.cancel(request)
        if isinstance(outcome, GraphferryError):
            raise outcome
        return outcome

    def forget(self, remains: Path, then: Callable[[], None]) -> None:
        """Drops any copies of a deleted model's files, and calls `then` once the folder `remains` may be removed."""
        then()

    def _start_task(self, work: Coroutine[None, None, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _create_worker(self, spec: WorkerSpec) -> WorkerHandle:
        try:
            return LocalWorker(spec, self.scheduler.on_result, self._settings, self._launcher, self.device_checks)
        except OSError as error:  # out of descriptors, processes or memory, which may pass
            raise GraphferryError(Code.WORKER_CRASHED, f"A worker could not start: {error.strerror}. Retry.") from None

    async def _first_workers(
        self, create: WorkerFactory, on_gpus: Callable[[], list[WorkerSpec]] | None, on_cpu: list[WorkerSpec]
    ) -> list[WorkerHandle]:
        workers = await self._gpu_workers(create, on_gpus) if on_gpus and self._settings.device != "cpu" else []
        workers = workers or await self._start_workers(create, on_cpu)
        specs = Counter(worker.spec for worker in workers)
        log.info(
            "Workers: %s", ", ".join(f"{n} on {s.device_id} with {s.threads} thread(s) each" for s, n in specs.items())
        )
        return workers

    async def _gpu_workers(self, create: WorkerFactory, on_gpus: Callable[[], list[WorkerSpec]]) -> list[WorkerHandle]:
        """With `--device auto` it leaves out the GPUs that do not work. Otherwise any of those is an error."""
        if self._settings.device != "auto":
            return await self._start_workers(create, on_gpus())
        try:
            specs = Counter(on_gpus())
        except GraphferryError as error:
            log.info("%s Using the CPU.", error.detail)
            for address in installed_gpus() if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") else ():
                self._leave_unused(address, error)
            return []

        async def start(spec: WorkerSpec) -> list[WorkerHandle]:
            self.unused_gpus.pop(spec.device_id, None)
            try:
                return await self._start_workers(create, [spec] * specs[spec])
            except GraphferryError as error:
                self._leave_unused(spec.device_id, error)
                return []

        return [worker for started in await asyncio.gather(*map(start, specs)) for worker in started]

    def _leave_unused(self, gpu: str, error: GraphferryError) -> None:
        self.unused_gpus[gpu] = error.detail
        log.warning("The GPU %s is not used. %s", gpu, error.detail)

    async def _start_workers(self, create: WorkerFactory, specs: list[WorkerSpec]) -> list[WorkerHandle]:
        """Starts all of the workers, or none."""
        workers = [create(spec) for spec in specs]
        self._workers.update(workers)
        outcomes = await asyncio.gather(*(worker.started() for worker in workers), return_exceptions=True)
        if error := next(filter(None, outcomes), None):
            await asyncio.gather(*(worker.stop() for worker in workers))
            self._workers.difference_update(workers)
            raise error
        for worker in workers:
            self.scheduler.add_worker(worker)
        return workers

    async def _supervise(self, create: WorkerFactory, worker: WorkerHandle) -> None:
        """Replaces the worker each time it exits, until its machine has gone."""
        while (error := await self._reap(worker)).code != Code.DEVICE_UNAVAILABLE:
            log.warning("Replacing a worker on %s. %s", worker.spec.device_id, error.detail)
            worker = await self._restart(create, worker.spec)

    async def _reap(self, worker: WorkerHandle) -> GraphferryError:
        error = await worker.ended()
        self._workers.discard(worker)
        self.scheduler.remove_worker(worker, error)
        return error

    async def _restart(self, create: WorkerFactory, spec: WorkerSpec) -> WorkerHandle:
        pause = 0.1
        while True:
            try:
                return (await self._start_workers(create, [spec]))[0]
            except GraphferryError as error:
                log.warning("%s", error.detail)
                if not self.scheduler.workers:
                    self.scheduler.fail_waiting(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_RETRY_SECONDS)

    def _spawn_on_demand(self, runtime: str) -> WorkerHandle | None:
        """Such a worker is not replaced when it exits: the next request starts another."""
        taken = Counter(worker.spec.device_id for worker in self._workers if worker.spec.runtime == runtime)
        if worker := self._create_on_demand(runtime, taken):
            self._workers.add(worker)
            self._start_task(self._reap(worker))
        return worker

    def _create_on_demand(self, runtime: str, taken: Counter[str]) -> WorkerHandle | None:
        """Chooses the device with the fewest of this runtime's workers, which `taken` counts by device id."""
        device = min(self._devices, key=taken.__getitem__) if BACKENDS[runtime].supports_gpu else "cpu"
        try:
            return self._create_worker(WorkerSpec(device, min(self._cores, MAX_THREADS), runtime))
        except GraphferryError:  # the next tick tries again
            return None

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(self.scheduler.until_next_tick())
            try:
                self._tick()
            except Exception:  # without ticks, no request would ever time out again
                log.exception("The pool's periodic work failed")

    def _tick(self) -> None:
        self.scheduler.tick()
