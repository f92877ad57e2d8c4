"""The pool on this machine: it starts the workers and keeps them alive. It lives in the main process's event loop."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from engine.errors import GraphferryError
from engine.pool.config import PoolConfig
from engine.pool.devices import Share, count_gpus, cpu_shares, gpu_shares, usable_cores
from engine.pool.job import Answer, Job, Outcome, Servable
from engine.pool.local import LocalWorker
from engine.pool.placement import wide_threads
from engine.pool.scheduler import Scheduler

log = logging.getLogger("graphferry")
_LONGEST_PAUSE = 30.0
_TICK = 0.02


class Pool:
    def __init__(self, config: PoolConfig) -> None:
        self._config, self._cores = config, usable_cores()
        self.scheduler = Scheduler(config, self._cores, asyncio.get_running_loop().call_soon, self._recruit)
        self._workers: set[LocalWorker] = set()
        self._devices: list[str] = []
        self._tasks: set[asyncio.Task[object]] = set()

    async def start(self) -> None:
        """Returns once the workers are up, or raises why they cannot be."""
        workers = await self._first_workers()
        shares = Counter(worker.share for worker in workers)
        self._devices = [share.device for share in shares]
        log.info(
            "Workers: %s", ", ".join(f"{n} on {s.device} with {s.threads} thread(s) each" for s, n in shares.items())
        )
        for worker in workers:
            self.scheduler.joined(worker)
            self._begin(self._keep(worker))
        self._begin(self._keep_time())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def run(self, model: Servable, inputs: Any) -> Answer:
        """With None for inputs, it only loads the model."""
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        job = Job(model, inputs, None, lambda outcome: None if future.done() else future.set_result(outcome))
        self.scheduler.submit(job)
        try:
            outcome = await future
        finally:
            self.scheduler.cancel(job)
        if isinstance(outcome, GraphferryError):
            raise outcome
        return outcome

    def _begin(self, work: Coroutine[None, None, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _first_workers(self) -> list[LocalWorker]:
        config = self._config
        if config.device != "cpu":
            try:
                return await self._start(gpu_shares(config.device, config.workers, self._cores, count_gpus()))
            except GraphferryError as error:
                if config.device != "auto":
                    raise
                log.info("%s Using the CPU.", error.detail)
        return await self._start(cpu_shares(config.workers, self._cores))

    async def _start(self, shares: list[Share]) -> list[LocalWorker]:
        """All of them, or none."""
        workers = [LocalWorker(share, self.scheduler.finished) for share in shares]
        self._workers.update(workers)
        outcomes = await asyncio.gather(*(worker.started() for worker in workers), return_exceptions=True)
        if error := next(filter(None, outcomes), None):
            await asyncio.gather(*(worker.stop() for worker in workers))
            self._workers.difference_update(workers)
            raise error
        return workers

    async def _keep(self, worker: LocalWorker) -> None:
        while True:
            error = await self._bury(worker)
            log.warning("Replacing a worker on %s. %s", worker.share.device, error.detail)
            worker = await self._replacement(worker.share)
            self.scheduler.joined(worker)

    async def _bury(self, worker: LocalWorker) -> GraphferryError:
        error = await worker.ended()
        self._workers.discard(worker)
        self.scheduler.left(worker, error)
        return error

    async def _replacement(self, share: Share) -> LocalWorker:
        pause = 0.1
        while True:
            try:
                return (await self._start([share]))[0]
            except GraphferryError as error:
                log.warning("%s", error.detail)
                if not self.scheduler.workers:
                    self.scheduler.fail_waiting(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _recruit(self) -> LocalWorker:
        """A PyTorch worker, on the device that has fewest. It is not replaced: the next request starts another."""
        taken = Counter(worker.share.device for worker in self._workers if worker.share.runtime == "torch")
        share = Share(min(self._devices, key=taken.__getitem__), wide_threads(self._cores), "torch")
        worker = LocalWorker(share, self.scheduler.finished)
        self._workers.add(worker)
        self._begin(self._bury(worker))
        return worker

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self.scheduler.tick()
