"""A worker process: one runtime on one device. Models arrive as descriptors; it never opens the store."""

from __future__ import annotations

import socket
import sys
import time

from engine.errors import Code, GraphferryError
from engine.pool import wire
from engine.pool.wire import Message, Splitter
from engine.processes import begin_child, inherited_socket
from engine.runtimes.onnx_runtime import OnnxFiles, Session, prove
from engine.tensors.frames import pack, unpack

_ONE_READ = 1 << 16


class Worker:
    def __init__(self, messages: socket.socket, descriptors: socket.socket, device: str, threads: int) -> None:
        self._messages, self._descriptors = messages, descriptors
        self._device, self._threads = device, threads
        self._sessions: dict[bytes, Session | GraphferryError] = {}

    def serve(self) -> None:
        try:
            prove(self._device)
        except GraphferryError as error:
            self._send(wire.failed(0, error))
            return
        self._send(Message(wire.STATUS))
        splitter = Splitter()
        while data := self._messages.recv(_ONE_READ):
            answers = []  # several arrive together only if all are quick, so none waits long for the others
            for kind, ticket, model, payload in splitter.feed(data):
                if kind == wire.RUN:
                    answers.append(self._run(ticket, model, payload))
                elif kind == wire.LOAD:
                    self._load(model)
                else:
                    self._sessions.pop(model, None)
            self._send(*answers)

    def _load(self, model: bytes) -> None:
        files = [open(each, "rb") for each in socket.recv_fds(self._descriptors, 1, 2)[1]]  # noqa: PTH123, SIM115
        try:
            self._sessions[model] = Session(OnnxFiles(files[0].read(), *files[1:]), self._device, self._threads)
        except GraphferryError as error:
            self._sessions[model] = error

    def _run(self, ticket: int, model: bytes, frame: bytes) -> Message:
        session = self._sessions[model]
        if isinstance(session, GraphferryError):
            return wire.failed(ticket, session)._replace(label=b"unloaded")
        started = time.perf_counter()
        try:
            result = pack(session.run(*unpack(frame)), session.device)
        except GraphferryError as error:
            return wire.failed(ticket, error)
        except MemoryError:
            return wire.failed(
                ticket, GraphferryError(Code.LIMIT_EXCEEDED, "The result does not fit in memory. Send less.")
            )
        return Message(wire.RESULT, ticket, b"%f" % (time.perf_counter() - started), result)

    def _send(self, *messages: Message) -> None:
        if messages:
            self._messages.sendall(b"".join([part for message in messages for part in message.parts()]))


if __name__ == "__main__":
    begin_child()
    try:
        Worker(inherited_socket(1), inherited_socket(2), sys.argv[3], int(sys.argv[4])).serve()
    except ConnectionError:
        sys.exit(0)
