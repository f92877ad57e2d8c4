"""The inside of a worker process. Models arrive as descriptors; it never opens the store.

Each lane is a thread with sockets of its own. The runtimes let go of the interpreter while they compute, so a quick
model can be answered in one lane while a slow one runs in another.
"""

from __future__ import annotations

import logging
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Lock, Thread
from typing import Any, NoReturn, Protocol

import orjson

from engine.errors import DeviceLostError, GraphferryError, OutOfMemoryError
from engine.pool import heap, wire
from engine.pool.config import PoolConfig
from engine.pool.devices import GPU_SHARE, free_gpu_memory
from engine.pool.job import check_size
from engine.pool.watchdog import Progress, watch
from engine.pool.wire import Message, Splitter
from engine.processes import begin_child, inherited_socket, wake_promptly
from engine.runtimes.setup import Setup
from engine.tensors.ports import Datum

log = logging.getLogger("graphferry")
_MOST_FILES = 8
_REST_SECONDS = 1
"""After this long without work, freed memory goes back to the system."""


class Runnable(Protocol):
    device: str

    def stage(self, inputs: Mapping[str, Datum], /) -> Mapping[str, Datum]:
        """Readies the inputs for the device. The other lane may be running this session meanwhile."""

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None, /) -> dict[str, Datum]: ...

    def interrupt(self) -> None:
        """From another thread: makes the present run fail soon, if the runtime can. Later runs are not affected."""


Opener = Callable[[dict[str, int], Setup], Runnable]
"""Makes a session from descriptors by their role."""


@dataclass(frozen=True)
class _Held:
    """A session, or why there is none."""

    session: Runnable | GraphferryError
    cores: int
    turn: Lock = field(default_factory=Lock)
    """Two lanes may have a request for it. One is read and answered while the other computes."""


@dataclass(frozen=True)
class _Worker:
    """What the lanes share."""

    device: str
    config: PoolConfig
    gpu_memory: int | None
    open_session: Opener
    sessions: dict[int, _Held] = field(default_factory=dict)


def work(open_session: Opener, prove: Callable[[str], None] | None = None) -> NoReturn:
    """The arguments of the process are two sockets for each lane, the watchdog's, the settings and the device."""
    begin_child()
    heap.keep_freed_memory()
    config, device = PoolConfig(**orjson.loads(sys.argv[-2])), sys.argv[-1]
    *sockets, cancellations = [inherited_socket(position) for position in range(1, len(sys.argv) - 2)]
    try:
        if prove:
            prove(device)
    except GraphferryError as error:
        wire.send_all(sockets[0], wire.failed(0, error, _measures()))
        sys.exit(0)
    free = free_gpu_memory(device)
    wire.send_all(sockets[0], wire.plain(wire.READY, 0, _measures(free=free)))
    gpu_memory = config.gpu_memory_mb << 20 if config.gpu_memory_mb else free and int(GPU_SHARE * free)
    worker = _Worker(device, config, None if device == "cpu" else gpu_memory, open_session)
    first, *others = (_Lane(*pair, worker) for pair in zip(sockets[::2], sockets[1::2], strict=True))
    Thread(target=watch, args=(cancellations, [lane.progress for lane in (first, *others)]), daemon=True).start()
    for lane in others:
        Thread(target=lane.serve, kwargs={"overtakes": True}, daemon=True).start()
    first.serve(overtakes=False)


def _measures(
    seconds: float = 0, grown: int = 0, free: int | None = None, *, loaded: bool = True, short: bool = False
) -> bytes:
    return wire.MEASURES.pack(seconds, grown, loaded, short, -1 if free is None else free)


class _Lane:
    def __init__(self, messages: socket.socket, descriptors: socket.socket, worker: _Worker) -> None:
        self._messages, self._descriptors, self._worker = messages, descriptors, worker
        # Unlike the time of day, a thread's own time does not depend on what else the machine is doing.
        self._clock = time.thread_time if worker.device == "cpu" else time.perf_counter
        self._splitter, self.progress = Splitter(), Progress()
        self._just_loaded: tuple[int, int | None] | None = None
        """What loading added to this process, and what the GPU had free before."""

    def serve(self, *, overtakes: bool) -> NoReturn:
        if overtakes:
            wake_promptly()
        # Python's own timeouts would cost a further system call for each message.
        self._messages.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _REST_SECONDS, 0))
        try:
            while (messages := self._receive()) is not None:
                self._answer(messages)
        except ConnectionError:
            pass
        except DeviceLostError as error:
            log.error("%s has failed: %r", self._worker.device, error.detail)
            os._exit(wire.DEVICE_LOST)
        except Exception:
            log.exception("A worker failed")
            os._exit(1)
        os._exit(0)

    def _receive(self) -> list[Message] | None:
        """None once the pool has gone."""
        splitter, has_rested = self._splitter, False
        while True:
            try:
                if space := splitter.space():
                    return splitter.filled(count) if (count := self._messages.recv_into(space)) else None
                return splitter.feed(data) if (data := self._messages.recv(wire.LARGE)) else None
            except BlockingIOError:
                if not has_rested:
                    heap.give_back()
                has_rested = True

    def _answer(self, messages: list[Message]) -> None:
        answers = []  # a trip of several runs is short, so none waits long for the others
        for message in messages:
            if message.kind == wire.RUN:
                answers += self._run(message)
                self.progress.number += 1
            elif message.kind == wire.LOAD:
                roles, setup = orjson.loads(message.label)
                self._load(message.ticket, roles, Setup(*setup))
            else:
                del self._worker.sessions[message.ticket]
                heap.give_back()
        if answers:
            wire.send_all(self._messages, answers)

    def _load(self, number: int, roles: list[str], setup: Setup) -> None:
        worker, descriptors = self._worker, socket.recv_fds(self._descriptors, 1, _MOST_FILES)[1]
        heap.give_back()
        before, free = heap.resident(), free_gpu_memory(worker.device)
        session: Runnable | GraphferryError
        try:
            files = dict(zip(roles, descriptors, strict=True))
            session = worker.open_session(files, setup._replace(memory=worker.gpu_memory))
        except DeviceLostError:
            raise
        except GraphferryError as error:
            session = error.with_traceback(None)
        except MemoryError:
            session = OutOfMemoryError(
                "The model does not fit in memory. Raise --process-memory-mb, or lower --memory-mb."
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        worker.sessions[number] = _Held(session, setup.threads if worker.device == "cpu" else 1)
        heap.give_back()
        self._just_loaded = heap.resident() - before, free

    def _run(self, request: Message) -> list[Any]:
        held = self._worker.sessions[request.ticket]
        session = held.session
        if isinstance(session, GraphferryError):
            return self._failed(session, loaded=False)
        try:
            arguments = request.values() if request.payload else None
            inputs = session.stage(arguments[0]) if arguments else {}
            with held.turn:
                started = self._clock()
                outputs = self.progress.run(session, inputs, arguments[1]) if arguments else {}
                seconds = (self._clock() - started) * held.cores
            check_size(outputs, self._worker.config.max_output_mb)
            return wire.tensors(wire.RESULT, 0, _measures(seconds, *self._growth()), outputs, session.device)
        except DeviceLostError:
            raise
        except GraphferryError as error:
            return self._failed(error)
        except MemoryError:
            return self._failed(
                OutOfMemoryError("The result does not fit in memory. Send less, or raise --process-memory-mb.")
            )

    def _failed(self, error: GraphferryError, *, loaded: bool = True) -> list[Any]:
        short = isinstance(error, OutOfMemoryError)
        return wire.failed(0, error, _measures(0, *self._growth(), loaded=loaded, short=short))

    def _growth(self) -> tuple[int, int | None]:
        """After a session's first run: the memory that it took, and what the GPU has left."""
        if self._just_loaded is None:
            return 0, None
        (grown, was_free), self._just_loaded = self._just_loaded, None
        # A session on a GPU keeps the working memory of its runs, so that counts too.
        free = free_gpu_memory(self._worker.device)
        return (grown, None) if free is None or was_free is None else (was_free - free, free)
