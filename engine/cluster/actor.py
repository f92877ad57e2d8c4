"""The Ray actor: the node's end of a tunnel. It never opens a model, and only bytes and text pass through Ray."""

from __future__ import annotations

import asyncio
from collections import deque

import ray

from engine.cluster.release import release
from engine.cluster.steward import Steward
from engine.cluster.supervisor import Supervisor
from engine.cluster.tunnel import LONGEST_WAIT, MOST_WAITING, End, Parcel, socket_pair
from engine.pool import heap


class Actor:
    async def release(self) -> str:
        """Every version must answer this one call, so that a wrong one can be named."""
        return release()

    async def open(self, is_steward: bool) -> None:
        heap.keep_freed_memory()
        ours, theirs = socket_pair()
        self._end = await End.of(ours)
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        self._role = Steward(theirs) if is_steward else Supervisor(theirs, gpus[0] if gpus else None)
        self._waiting: deque[asyncio.Future[Parcel | None]] = deque()
        self._someone_waits = asyncio.Event()
        self._returning = asyncio.create_task(self._return_parcels())

    async def exchange(self, parcel: Parcel | None) -> Parcel | None:
        """The call that brings one batch stays to take back the answer to another, so each costs one call."""
        if parcel:
            self._end.deliver(parcel)
        loop = asyncio.get_running_loop()
        self._waiting.append(reply := loop.create_future())
        self._someone_waits.set()
        if len(self._waiting) > MOST_WAITING:
            self._reply(None)
        timer = loop.call_later(LONGEST_WAIT, lambda: reply.done() or self._reply(None))
        try:
            return await reply
        finally:
            timer.cancel()

    async def _return_parcels(self) -> None:
        while parcel := await self._end.take():
            while not self._waiting:
                self._someone_waits.clear()
                await self._someone_waits.wait()
            self._reply(parcel)

    def _reply(self, parcel: Parcel | None) -> None:
        self._waiting.popleft().set_result(parcel)
