"""The Ray actor: the node's end of a tunnel. It never opens a model, and only bytes and text pass through Ray."""

from __future__ import annotations

import asyncio
from queue import Empty, SimpleQueue
from threading import Thread

import ray
import uvloop

from engine.cluster.on_node.agent import Steward
from engine.cluster.on_node.supervisor import Supervisor
from engine.cluster.transport.stream import LONGEST_WAIT, MOST_WAITING, End, Parcel, socket_pair
from engine.cluster.version_check import release
from engine.process import malloc


class Actor:
    """Its calls wait in Ray's threads, beside an event loop of its own. Ray's asynchronous actors cost more."""

    def release(self) -> str:
        """Every version must answer this one call, so that a wrong one can be named."""
        return release()

    def open(self, is_steward: bool) -> None:
        malloc.keep_freed_memory()
        self._loop, self._inside = uvloop.new_event_loop(), _Inside()
        Thread(target=self._loop.run_forever, daemon=True).start()  # workers are killed when this thread ends
        gpu = next(map(str, ray.get_gpu_ids()), None)
        asyncio.run_coroutine_threadsafe(self._inside.begin(is_steward, gpu), self._loop).result()

    def exchange(self, parcel: Parcel | None) -> Parcel | None:
        """The call that brings one batch stays to take back the answer to another, so each costs one call."""
        self._loop.call_soon_threadsafe(self._inside.arrive, parcel)
        try:
            return self._inside.replies.get(timeout=LONGEST_WAIT)
        except Empty:
            self._loop.call_soon_threadsafe(self._inside.give_up)
            return None


class _Inside:
    """All but `replies` belongs to the event loop."""

    def __init__(self) -> None:
        self.replies: SimpleQueue[Parcel | None] = SimpleQueue()
        self._waiting = 0
        """Calls, less the replies that have been put out for them."""
        self._someone_waits = asyncio.Event()

    async def begin(self, is_steward: bool, gpu: str | None) -> None:
        ours, theirs = socket_pair()
        self._end = await End.of(ours)
        self._role = Steward(theirs) if is_steward else Supervisor(theirs, gpu)
        self._returning = asyncio.create_task(self._return_parcels())

    def arrive(self, parcel: Parcel | None) -> None:
        if parcel:
            self._end.deliver(parcel)
        self._waiting += 1
        self._someone_waits.set()
        if self._waiting > MOST_WAITING:
            self._reply(None)

    def give_up(self) -> None:
        self._waiting -= 1

    async def _return_parcels(self) -> None:
        while parcel := await self._end.take():
            while self._waiting <= 0:
                self._someone_waits.clear()
                await self._someone_waits.wait()
            self._reply(parcel)

    def _reply(self, parcel: Parcel | None) -> None:
        self._waiting -= 1
        self.replies.put(parcel)
