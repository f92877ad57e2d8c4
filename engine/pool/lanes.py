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
from threading import Thread
from typing import Any, NoReturn, Protocol

import orjson

from engine.errors import Code, GraphferryError
from engine.pool import heap, wire
from engine.pool.wire import Message, Splitter
from engine.processes import begin_child, inherited_socket, wake_promptly
from engine.runtimes.setup import Setup
from engine.tensors.ports import Datum

_ONE_READ = 1 << 18
_MOST_FILES = 8
_REST_SECONDS = 1
"""After this long without work, freed memory goes back to the system."""


class Runnable(Protocol):
    device: str

    def run(self, inputs: Mapping[str, Datum], outputs: Sequence[str] | None, /) -> dict[str, Datum]: ...


Opener = Callable[[dict[str, int], Setup], Runnable]
"""Makes a session from descriptors by their role."""


def work(open_session: Opener, prove: Callable[[str], None] | None = None) -> NoReturn:
    """The arguments of the process are two sockets for each lane, and then the device."""
    begin_child()
    heap.keep_freed_memory()
    device, sockets = sys.argv[-1], [inherited_socket(position) for position in range(1, len(sys.argv) - 1)]
    try:
        if prove:
            prove(device)
    except GraphferryError as error:
        wire.send_all(sockets[0], wire.failed(0, error))
        sys.exit(0)
    wire.send_all(sockets[0], wire.plain(wire.READY))
    sessions: dict[int, tuple[Runnable | GraphferryError, int]] = {}
    first, *others = (
        _Lane(messages, descriptors, device, open_session, sessions)
        for messages, descriptors in zip(sockets[::2], sockets[1::2], strict=True)
    )
    for lane in others:
        Thread(target=lane.serve, kwargs={"overtakes": True}, daemon=True).start()
    first.serve(overtakes=False)


class _Lane:
    def __init__(
        self,
        messages: socket.socket,
        descriptors: socket.socket,
        device: str,
        open_session: Opener,
        sessions: dict[int, tuple[Runnable | GraphferryError, int]],
    ) -> None:
        self._messages, self._descriptors = messages, descriptors
        self._device, self._open_session, self._sessions = device, open_session, sessions
        # Unlike the time of day, a thread's own time does not depend on what else the machine is doing.
        self._clock = time.thread_time if device == "cpu" else time.perf_counter
        self._grown = 0

    def serve(self, *, overtakes: bool) -> NoReturn:
        if overtakes:
            wake_promptly()
        # Python's own timeouts would cost a further system call for each message.
        self._messages.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _REST_SECONDS, 0))
        splitter = Splitter()
        try:
            while data := self._receive():
                self._answer(splitter.feed(data))
        except ConnectionError:
            pass
        except Exception:
            logging.getLogger("graphferry").exception("A worker failed")
            os._exit(1)
        os._exit(0)

    def _receive(self) -> bytes:
        has_rested = False
        while True:
            try:
                return self._messages.recv(_ONE_READ)
            except BlockingIOError:
                if not has_rested:
                    heap.give_back()
                has_rested = True

    def _answer(self, messages: list[Message]) -> None:
        answers = []  # several arrive together only if all are quick, so none waits long for the others
        for message in messages:
            if message.kind == wire.RUN:
                answers += self._run(message)
            elif message.kind == wire.LOAD:
                roles, setup = orjson.loads(message.label)
                self._load(message.ticket, roles, Setup(*setup))
            else:
                del self._sessions[message.ticket]
                heap.give_back()
        if answers:
            wire.send_all(self._messages, answers)

    def _load(self, number: int, roles: list[str], setup: Setup) -> None:
        descriptors = socket.recv_fds(self._descriptors, 1, _MOST_FILES)[1]
        heap.give_back()
        before = heap.resident()
        session: Runnable | GraphferryError
        try:
            session = self._open_session(dict(zip(roles, descriptors, strict=True)), setup)
        except GraphferryError as error:
            session = error.with_traceback(None)
        except MemoryError:
            session = GraphferryError(Code.LIMIT_EXCEEDED, "The model does not fit in memory. Lower --memory-mb.")
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._sessions[number] = session, setup.threads if self._device == "cpu" else 1
        heap.give_back()
        self._grown = heap.resident() - before

    def _run(self, request: Message) -> list[Any]:
        session, threads = self._sessions[request.ticket]
        grown, self._grown = self._grown, 0
        if isinstance(session, GraphferryError):
            return wire.failed(0, session, wire.MEASURES.pack(0, 0, False))
        try:
            arguments = request.values() if request.payload else None
            started = self._clock()
            outputs = session.run(*arguments) if arguments else {}
            measures = wire.MEASURES.pack((self._clock() - started) * threads, grown, True)
            return wire.tensors(wire.RESULT, 0, measures, outputs, session.device)
        except GraphferryError as error:
            return wire.failed(0, error, wire.MEASURES.pack(0, grown, True))
        except MemoryError:
            too_much = GraphferryError(Code.LIMIT_EXCEEDED, "The result does not fit in memory. Send less.")
            return wire.failed(0, too_much, wire.MEASURES.pack(0, grown, True))
