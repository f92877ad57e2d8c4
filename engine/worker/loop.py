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

from engine.backends.setup import Setup
from engine.devices import GPU_SHARE, free_gpu_memory
from engine.errors import DeviceLostError, GraphferryError, OutOfMemoryError
from engine.process import ipc, malloc
from engine.process.ipc import FrameDecoder, Message
from engine.process.spawn import inherited_socket, init_child, wake_promptly
from engine.scheduler.types import check_size
from engine.settings import EngineSettings
from engine.tensors.ports import Datum
from engine.worker.watchdog import Progress, watch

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
    config: EngineSettings
    gpu_memory: int | None
    open_session: Opener
    sessions: dict[int, _Held] = field(default_factory=dict)


def work(open_session: Opener, prove: Callable[[str], None] | None = None) -> NoReturn:
    """The arguments of the process are two sockets for each lane, the watchdog's, the settings and the device."""
    init_child()
    malloc.keep_freed_memory()
    config, device = EngineSettings.from_json(sys.argv[-2]), sys.argv[-1]
    *sockets, cancellations = [inherited_socket(position) for position in range(1, len(sys.argv) - 2)]
    try:
        if prove:
            prove(device)
    except GraphferryError as error:
        ipc.send_all(sockets[0], ipc.failed(0, error, _measures()))
        sys.exit(0)
    free = free_gpu_memory(device)
    ipc.send_all(sockets[0], ipc.plain(ipc.READY, 0, _measures(free=free)))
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
    return ipc.MEASURES.pack(seconds, grown, loaded, short, -1 if free is None else free)


class _Lane:
    def __init__(self, messages: socket.socket, descriptors: socket.socket, worker: _Worker) -> None:
        self._messages, self._descriptors, self._worker = messages, descriptors, worker
        # Unlike the time of day, a thread's own time does not depend on what else the machine is doing.
        self._clock = time.thread_time if worker.device == "cpu" else time.perf_counter
        self._splitter, self.progress = FrameDecoder(), Progress()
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
            os._exit(ipc.DEVICE_LOST)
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
                return splitter.feed(data) if (data := self._messages.recv(ipc.LARGE)) else None
            except BlockingIOError:
                if not has_rested:
                    malloc.give_back()
                has_rested = True

    def _answer(self, messages: list[Message]) -> None:
        answers = []  # a trip of several runs is short, so none waits long for the others
        for message in messages:
            if message.kind == ipc.RUN:
                answers += self._run(message)
                self.progress.number += 1
            elif message.kind == ipc.LOAD:
                roles, setup = orjson.loads(message.label)
                self._load(message.ticket, roles, Setup(*setup))
            else:
                del self._worker.sessions[message.ticket]
                malloc.give_back()
        if answers:
            ipc.send_all(self._messages, answers)

    def _load(self, number: int, roles: list[str], setup: Setup) -> None:
        worker, descriptors = self._worker, socket.recv_fds(self._descriptors, 1, _MOST_FILES)[1]
        malloc.give_back()
        before, free = malloc.resident(), free_gpu_memory(worker.device)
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
        malloc.give_back()
        self._just_loaded = malloc.resident() - before, free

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
            return ipc.tensors(ipc.RESULT, 0, _measures(seconds, *self._growth()), outputs, session.device)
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
        return ipc.failed(0, error, _measures(0, *self._growth(), loaded=loaded, short=short))

    def _growth(self) -> tuple[int, int | None]:
        """After a session's first run: the memory that it took, and what the GPU has left."""
        if self._just_loaded is None:
            return 0, None
        (grown, was_free), self._just_loaded = self._just_loaded, None
        # A session on a GPU keeps the working memory of its runs, so that counts too.
        free = free_gpu_memory(self._worker.device)
        return (grown, None) if free is None or was_free is None else (was_free - free, free)
