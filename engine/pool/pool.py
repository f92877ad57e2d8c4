"""The pool: it starts the workers and keeps them alive. It lives in the main process's event loop.

This one's workers are on this machine. engine/cluster/pool.py puts them on others.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Protocol

from engine.devices import WorkerSpec, count_gpus, cpu_shares, gpu_shares
from engine.errors import Code, GraphferryError
from engine.pool.children import TorchForkserver
from engine.pool.local import LocalWorker
from engine.resources import usable_cores
from engine.scheduler.placement import wide_threads
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.types import InferResult, Outcome, PendingRequest, Servable
from engine.scheduler.workers import Worker
from engine.settings import EngineSettings

log = logging.getLogger("graphferry")
LONGEST_PAUSE = 30.0
"""Between tries to start something that keeps failing."""


class Kept(Worker, Protocol):
    """A worker's life, which the scheduler does not see."""

    async def started(self) -> None:
        """Waits until it has run a model on its device, or raises the reason why it cannot."""

    async def ended(self) -> GraphferryError:
        """Waits for its end, and gives the error for the request that it was running."""

    async def stop(self) -> object: ...


Hire = Callable[[WorkerSpec], Kept]


class Pool:
    def __init__(self, config: EngineSettings) -> None:
        self._config, self._cores = config, usable_cores()
        loop = asyncio.get_running_loop()
        self.scheduler = Scheduler(config, self._cores, loop.call_soon, loop.call_later, self._recruit)
        self._workers: set[Kept] = set()
        self._devices: list[str] = []
        self._forkserver = TorchForkserver()
        self._tasks: set[asyncio.Task[object]] = set()

    async def start(self) -> None:
        """Returns once the workers are up, or raises why they cannot be."""
        config = self._config
        workers = await self._first_workers(
            self._hire,
            lambda: gpu_shares(config.device, config.workers, self._cores, count_gpus()),
            cpu_shares(config.workers, self._cores),
        )
        self._devices = list(dict.fromkeys(worker.share.device for worker in workers))
        for worker in workers:
            self._begin(self._keep(self._hire, worker))
        self._begin(self._keep_time())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._forkserver.stop()
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    def unready_reason(self) -> str | None:
        """Why it is not ready, if it is not."""
        return None if self.scheduler.workers else "A worker is still starting. Retry shortly."

    async def run(self, model: Servable, inputs: Any, outputs: Sequence[str] | None = None) -> InferResult:
        """With None for inputs, it only loads the model."""
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        job = PendingRequest(
            model, inputs, outputs, lambda outcome: None if future.done() else future.set_result(outcome)
        )
        self.scheduler.submit(job)
        try:
            outcome = await future
        finally:
            self.scheduler.cancel(job)
        if isinstance(outcome, GraphferryError):
            raise outcome
        return outcome

    def forget(self, remains: Path, then: Callable[[], None]) -> None:
        """Drops any copies of a deleted model's files, and calls `then` once their folder may go."""
        then()

    def _begin(self, work: Coroutine[None, None, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _hire(self, share: WorkerSpec) -> Kept:
        try:
            return LocalWorker(share, self.scheduler.finished, self._config, self._forkserver)
        except OSError as error:  # out of descriptors, processes or memory, which may pass
            raise GraphferryError(Code.WORKER_CRASHED, f"A worker could not start: {error.strerror}. Retry.") from None

    async def _first_workers(
        self, hire: Hire, on_gpus: Callable[[], list[WorkerSpec]] | None, on_the_cpu: list[WorkerSpec]
    ) -> list[Kept]:
        workers = None
        if on_gpus and self._config.device != "cpu":
            try:
                workers = await self._start(hire, on_gpus())
            except GraphferryError as error:
                if self._config.device != "auto":
                    raise
                log.info("%s Using the CPU.", error.detail)
        workers = workers or await self._start(hire, on_the_cpu)
        shares = Counter(worker.share for worker in workers)
        log.info(
            "Workers: %s", ", ".join(f"{n} on {s.place} with {s.threads} thread(s) each" for s, n in shares.items())
        )
        return workers

    async def _start(self, hire: Hire, shares: list[WorkerSpec]) -> list[Kept]:
        """All of them, or none."""
        workers = [hire(share) for share in shares]
        self._workers.update(workers)
        outcomes = await asyncio.gather(*(worker.started() for worker in workers), return_exceptions=True)
        if error := next(filter(None, outcomes), None):
            await asyncio.gather(*(worker.stop() for worker in workers))
            self._workers.difference_update(workers)
            raise error
        for worker in workers:
            self.scheduler.joined(worker)
        return workers

    async def _keep(self, hire: Hire, worker: Kept) -> None:
        """Until its machine goes."""
        while (error := await self._bury(worker)).code != Code.DEVICE_UNAVAILABLE:
            log.warning("Replacing a worker on %s. %s", worker.share.place, error.detail)
            worker = await self._replacement(hire, worker.share)

    async def _bury(self, worker: Kept) -> GraphferryError:
        error = await worker.ended()
        self._workers.discard(worker)
        self.scheduler.left(worker, error)
        return error

    async def _replacement(self, hire: Hire, share: WorkerSpec) -> Kept:
        pause = 0.1
        while True:
            try:
                return (await self._start(hire, [share]))[0]
            except GraphferryError as error:
                log.warning("%s", error.detail)
                if not self.scheduler.workers:
                    self.scheduler.fail_waiting(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _recruit(self) -> Kept | None:
        """A PyTorch worker, on the device that has fewest. It is not replaced: the next request starts another."""
        taken = Counter(worker.share.place for worker in self._workers if worker.share.runtime == "torch")
        if worker := self._hire_for_pytorch(taken):
            self._workers.add(worker)
            self._begin(self._bury(worker))
        return worker

    def _hire_for_pytorch(self, taken: Counter[str]) -> Kept | None:
        try:
            return self._hire(WorkerSpec(min(self._devices, key=taken.__getitem__), wide_threads(self._cores), "torch"))
        except GraphferryError:  # the next tick tries again
            return None

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(self.scheduler.until_next_tick())
            self._tick()

    def _tick(self) -> None:
        self.scheduler.tick()
