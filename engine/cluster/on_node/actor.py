"""The Ray actor, which is the node's end of a stream. It never opens a model, and Ray carries only bytes and text."""

from __future__ import annotations

import asyncio
import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

import ray
import uvloop

from engine.cluster.on_node.agent import NodeAgent
from engine.cluster.on_node.supervisor import WorkerSupervisor
from engine.cluster.transport.stream import MAX_WAIT_SECONDS, MAX_WAITING_CALLS, Chunk, StreamEnd, socket_pair
from engine.convert.revision import revision
from engine.process import malloc


@cache
def release() -> str:
    """What must match on the server and every node. The converter's revision adds the libraries' versions."""
    digest = hashlib.sha256(revision().encode())
    for path in sorted(Path(__file__).resolve().parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    version = next((found.version for found in metadata.distributions(name="graphferry")), "from source")
    return f"{version} (build {digest.hexdigest()[:12]})"


class Actor:
    """Its calls wait in Ray's threads, beside an event loop of its own. Ray's asynchronous actors cost more."""

    def release(self) -> str:
        """Every release must answer this call, so that a mismatch can be reported."""
        return release()

    def open(self, is_agent: bool) -> None:
        malloc.keep_freed_memory()
        self._loop, self._state = uvloop.new_event_loop(), _State()
        Thread(target=self._loop.run_forever, daemon=True).start()  # workers are killed when this thread ends
        gpu = next(map(str, ray.get_gpu_ids()), None)
        asyncio.run_coroutine_threadsafe(self._state.start(is_agent, gpu), self._loop).result()

    def exchange(self, chunk: Chunk | None) -> Chunk | None:
        """Delivers a chunk, then waits for one to return, so that one Ray call serves both directions."""
        self._loop.call_soon_threadsafe(self._state.on_call, chunk)
        try:
            return self._state.replies.get(timeout=MAX_WAIT_SECONDS)
        except Empty:
            self._loop.call_soon_threadsafe(self._state.on_timeout)
            return None


class _State:
    """The actor's state. Only the event loop's thread may use it, apart from `replies`."""

    def __init__(self) -> None:
        self.replies: SimpleQueue[Chunk | None] = SimpleQueue()
        self._waiting = 0
        """The number of calls that are waiting for a reply."""
        self._someone_waits = asyncio.Event()

    async def start(self, is_agent: bool, gpu: str | None) -> None:
        ours, theirs = socket_pair()
        self._end = await StreamEnd.of(ours)
        self._role = NodeAgent(theirs) if is_agent else WorkerSupervisor(theirs, gpu)
        self._returning = asyncio.create_task(self._return_chunks())

    def on_call(self, chunk: Chunk | None) -> None:
        if chunk:
            self._end.deliver(chunk)
        self._waiting += 1
        self._someone_waits.set()
        if self._waiting > MAX_WAITING_CALLS:
            self._reply(None)

    def on_timeout(self) -> None:
        self._waiting -= 1

    async def _return_chunks(self) -> None:
        while chunk := await self._end.take():
            while self._waiting <= 0:
                self._someone_waits.clear()
                await self._someone_waits.wait()
            self._reply(chunk)

    def _reply(self, chunk: Chunk | None) -> None:
        self._waiting -= 1
        self.replies.put(chunk)
