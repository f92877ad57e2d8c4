"""The pool's own process. It keeps the workers alive and relays frames, which it never decodes."""

from __future__ import annotations

import asyncio
import logging
import socket
import sys
from collections import Counter

import orjson
import uvloop

from engine.errors import Code, GraphferryError
from engine.pool import wire
from engine.pool.config import PoolConfig
from engine.pool.devices import Share, count_gpus, cpu_shares, gpu_shares, usable_cores
from engine.pool.local import LocalWorker
from engine.pool.scheduler import Job, Scheduler
from engine.pool.wire import Channel, Message
from engine.processes import begin_child, inherited_socket

log = logging.getLogger("graphferry")
_LONGEST_PAUSE = 30.0


class PoolService:
    def __init__(self, config: PoolConfig) -> None:
        self._config = config
        self._scheduler = Scheduler(config.max_queue, config.max_queue_mb << 20)
        self._workers: set[LocalWorker] = set()
        self._front_left = asyncio.Event()
        self._front = Channel(self._from_front, self._front_left.set)

    async def serve(self, front: socket.socket) -> None:
        await self._front.open(front)
        try:
            workers = await self._first_workers()
        except GraphferryError as error:
            self._front.send(wire.failed(0, error))
            await self._front_left.wait()
            return
        shares = Counter(worker.share for worker in workers)
        log.info(
            "Workers: %s", ", ".join(f"{n} on {s.device} with {s.threads} thread(s) each" for s, n in shares.items())
        )
        tasks = [asyncio.create_task(task) for task in (*map(self._keep, workers), self._stop_overdue())]
        await self._front_left.wait()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def _first_workers(self) -> list[LocalWorker]:
        config, cores = self._config, usable_cores()
        if config.device != "cpu":
            try:
                return await self._start(gpu_shares(config.device, config.workers, cores, count_gpus()))
            except GraphferryError as error:
                if config.device != "auto":
                    raise
                log.info("%s Using the CPU.", error.detail)
        return await self._start(cpu_shares(config.workers, cores))

    async def _start(self, shares: list[Share]) -> list[LocalWorker]:
        """All of them, or none."""
        workers = [LocalWorker(share, self._config.cache_mb << 20, self._scheduler.finished) for share in shares]
        self._workers.update(workers)
        outcomes = await asyncio.gather(*(worker.started() for worker in workers), return_exceptions=True)
        if error := next(filter(None, outcomes), None):
            await asyncio.gather(*(worker.stop() for worker in workers))
            self._workers.difference_update(workers)
            raise error
        return workers

    async def _keep(self, worker: LocalWorker) -> None:
        while True:
            self._scheduler.joined(worker)
            self._report()
            error = await worker.ended()
            log.warning("Replacing a worker on %s. %s", worker.share.device, error.detail)
            self._workers.discard(worker)
            self._scheduler.left(worker, error)
            self._report()
            worker = await self._replacement(worker.share)

    async def _replacement(self, share: Share) -> LocalWorker:
        pause = 0.1
        while True:
            try:
                return (await self._start([share]))[0]
            except GraphferryError as error:
                log.warning("%s", error.detail)
                if not self._scheduler.workers:
                    self._scheduler.fail_waiting(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _stop_overdue(self) -> None:
        limit = self._config.run_timeout
        detail = f"The model ran for more than {limit} s and was stopped. Send a smaller input, or raise --run-timeout."
        while True:
            await asyncio.sleep(0.5)
            for worker in self._workers.intersection(self._scheduler.overdue(limit)):
                worker.kill(GraphferryError(Code.LIMIT_EXCEEDED, detail))

    def _report(self) -> None:
        self._front.send(Message(wire.STATUS, payload=orjson.dumps({"workers": self._scheduler.workers})))

    def _from_front(self, message: Message) -> None:
        if message.kind == wire.RUN:
            self._scheduler.submit(Job(message, self._front.send))
            return
        self._scheduler.forget(message.label)
        for worker in self._workers:
            worker.forget(message.label)


if __name__ == "__main__":
    begin_child()
    uvloop.run(PoolService(PoolConfig(**orjson.loads(sys.argv[2]))).serve(inherited_socket(1)))
