"""The main loop of a worker process. Models arrive as file descriptors, so it never opens the store.

Each execution slot is a thread with sockets of its own. The backends release the GIL while they compute, so one slot
can answer a fast model while the other runs a slow one.
"""

from __future__ import annotations

import logging
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import Lock, Thread
from typing import Any, NoReturn

import orjson

from engine.backends.base import ModelSession, SessionConfig
from engine.backends.state import STEPS, StatePlan
from engine.devices import GPU_MEMORY_FRACTION, DeviceCheck, free_gpu_memory
from engine.errors import DeviceLostError, GraphferryError, OutOfMemoryError
from engine.process import ipc, malloc
from engine.process.ipc import FrameDecoder, Message
from engine.process.spawn import inherited_socket, init_child, wake_promptly
from engine.sandbox.limits import current_settings
from engine.scheduler.types import check_size
from engine.settings import EngineSettings
from engine.worker.device_check import open_checked
from engine.worker.sequences import SequenceSession
from engine.worker.watchdog import Progress, watch

log = logging.getLogger("graphferry")
_MAX_FILES = 8
_TRIM_SECONDS = 1
"""After this long without work, freed memory goes back to the system."""

SessionOpener = Callable[[dict[str, int], SessionConfig], ModelSession]
"""Opens a session from the descriptors of its files, by role."""


@dataclass(frozen=True)
class _Loaded:
    """A session, or the error that loading it raised."""

    session: ModelSession | GraphferryError
    cores: int
    for_sequences: SequenceSession | None
    lock: Lock = field(default_factory=Lock)
    """Both slots may have a request for it. One decodes or replies while the other computes."""


@dataclass(frozen=True)
class _Worker:
    """What the slots share."""

    device: str
    settings: EngineSettings
    gpu_memory: int | None
    open_session: SessionOpener
    sessions: dict[int, _Loaded] = field(default_factory=dict)
    states: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Of sequences, by handle."""
    busy: set[_Slot] = field(default_factory=set)
    """A slot that finds the device lost stays in here until the process exits."""


def serve(open_session: SessionOpener, check_device: Callable[[str], None] | None = None) -> NoReturn:
    """Runs a worker. The process's arguments are two sockets for each slot, the watchdog's socket and the device.

    `check_device` raises `GraphferryError` if the backend cannot run a model there.
    """
    init_child()
    malloc.keep_freed_memory()
    settings, device = current_settings.get(), sys.argv[-1]
    *sockets, cancellations = [inherited_socket(position) for position in range(1, len(sys.argv) - 1)]
    try:
        if check_device:
            check_device(device)
    except GraphferryError as error:
        ipc.send_all(sockets[0], ipc.failed(0, error, _stats()))
        sys.exit(0)
    free = free_gpu_memory(device)
    ipc.send_all(sockets[0], ipc.plain(ipc.READY, 0, _stats(free=free)))
    gpu_memory = settings.gpu_memory_mb << 20 if settings.gpu_memory_mb else free and int(GPU_MEMORY_FRACTION * free)
    worker = _Worker(device, settings, None if device == "cpu" else gpu_memory, open_session)
    first, *others = (_Slot(*pair, worker) for pair in zip(sockets[::2], sockets[1::2], strict=True))
    Thread(target=watch, args=(cancellations, [slot.progress for slot in (first, *others)]), daemon=True).start()
    for slot in others:
        Thread(target=slot.serve, kwargs={"overtakes": True}, daemon=True).start()
    first.serve(overtakes=False)


def _stats(
    seconds: float = 0,
    load_bytes: int = 0,
    free: int | None = None,
    *,
    loaded: bool = True,
    out_of_memory: bool = False,
) -> bytes:
    return ipc.RUN_STATS.pack(seconds, load_bytes, loaded, out_of_memory, -1 if free is None else free)


class _Slot:
    def __init__(self, messages: socket.socket, descriptors: socket.socket, worker: _Worker) -> None:
        self._messages, self._descriptors, self._worker = messages, descriptors, worker
        # Unlike wall time, a thread's CPU time does not depend on what else the machine is doing.
        self._clock = time.thread_time if worker.device == "cpu" else time.perf_counter
        self._decoder, self.progress = FrameDecoder(), Progress()
        self._just_loaded: tuple[int, int | None] | None = None
        """The bytes that the latest load added to this process, and what the GPU had free before it."""

    def serve(self, *, overtakes: bool) -> NoReturn:
        if overtakes:
            wake_promptly()
        # Python's own timeouts would cost a further system call for each message.
        self._messages.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _TRIM_SECONDS, 0))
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
        decoder, has_trimmed = self._decoder, False
        while True:
            try:
                if space := decoder.space():
                    return decoder.filled(count) if (count := self._messages.recv_into(space)) else None
                return decoder.feed(data) if (data := self._messages.recv(ipc.LARGE)) else None
            except BlockingIOError:
                if not has_trimmed:
                    malloc.trim()
                has_trimmed = True

    def _answer(self, messages: list[Message]) -> None:
        self._worker.busy.add(self)
        answers = []  # a dispatch of several runs is short, so none waits long for the others
        for message in messages:
            if message.kind == ipc.RUN:
                answers += self._run(message)
                self.progress.number += 1
            elif message.kind == ipc.LOAD:
                roles, session_config, checks = orjson.loads(message.label)
                self._load(message.id, roles, SessionConfig(*session_config), checks)
            elif message.kind == ipc.RELEASE:
                for handle in orjson.loads(message.label):
                    self._worker.states.pop(handle, None)
            else:
                del self._worker.sessions[message.id]
                malloc.trim()
        self._worker.busy.remove(self)
        if answers:
            ipc.send_all(self._messages, answers)

    def _load(self, number: int, roles: list[str], session_config: SessionConfig, checks: dict[str, str]) -> None:
        worker, descriptors = self._worker, socket.recv_fds(self._descriptors, 1, _MAX_FILES)[1]
        malloc.trim()
        before, free = malloc.resident(), free_gpu_memory(worker.device)
        session: ModelSession | GraphferryError
        try:
            files = dict(zip(roles, descriptors, strict=True))
            config = session_config._replace(gpu_memory=worker.gpu_memory)
            report = partial(self._report_check, number)
            session = open_checked(worker.open_session, files, config, checks, report, lambda: worker.busy == {self})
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
        for_sequences = None
        if session_config.state and not isinstance(session, GraphferryError):
            for_sequences = SequenceSession(session, StatePlan.from_json(session_config.state), worker.states)
        cores = session_config.threads if worker.device == "cpu" else 1
        worker.sessions[number] = _Loaded(session, cores, for_sequences)
        malloc.trim()
        self._just_loaded = malloc.resident() - before, free

    def _report_check(self, number: int, check: DeviceCheck) -> None:
        ipc.send_all(self._messages, ipc.plain(ipc.CHECKED, number, orjson.dumps(tuple(check))))

    def _run(self, request: Message) -> list[Any]:
        loaded = self._worker.sessions[request.id]
        session = loaded.session
        if isinstance(session, GraphferryError):
            return self._failed(session, loaded=False)
        try:
            arguments = request.values() if request.payload else None
            if loaded.for_sequences and arguments and STEPS in arguments[0]:
                runner: Any = loaded.for_sequences
                inputs: Any = arguments[0]
            else:
                runner, inputs = session, session.stage(arguments[0]) if arguments else {}
            with loaded.lock:
                started = self._clock()
                outputs = self.progress.run(runner, inputs, arguments[1]) if arguments else {}
                seconds = (self._clock() - started) * loaded.cores
            check_size(outputs, self._worker.settings.max_output_mb)
            return ipc.tensors(ipc.RESULT, 0, _stats(seconds, *self._load_memory()), outputs, session.device)
        except DeviceLostError:
            raise
        except GraphferryError as error:
            return self._failed(error)
        except MemoryError:
            return self._failed(
                OutOfMemoryError("The result does not fit in memory. Send less, or raise --process-memory-mb.")
            )

    def _failed(self, error: GraphferryError, *, loaded: bool = True) -> list[Any]:
        out_of_memory = isinstance(error, OutOfMemoryError)
        return ipc.failed(0, error, _stats(0, *self._load_memory(), loaded=loaded, out_of_memory=out_of_memory))

    def _load_memory(self) -> tuple[int, int | None]:
        """After a session's first run: the memory that it took, and what the GPU has free. Later, (0, None)."""
        if self._just_loaded is None:
            return 0, None
        (load_bytes, was_free), self._just_loaded = self._just_loaded, None
        # A session on a GPU keeps the working memory of its runs, so that counts too.
        free = free_gpu_memory(self._worker.device)
        return (load_bytes, None) if free is None or was_free is None else (was_free - free, free)
