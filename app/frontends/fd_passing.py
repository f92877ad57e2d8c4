"""The link between the main process and an extra frontend. It passes client connections and control messages."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

from engine.process import ipc
from engine.process.ipc import Channel, Message

DRAIN, REPORT, REBUILD = b"drain", b"report", b"rebuild "
Adopt = Callable[[socket.socket, bytes], None]
"""Takes over a client's connection, given the bytes that have been read from it."""


class FrontendLink:
    """`descriptors` carries each connection's file descriptor, and `messages` everything else."""

    def __init__(
        self, messages: socket.socket, descriptors: socket.socket, adopt: Adopt, on_control: Callable[[bytes], None]
    ) -> None:
        self._descriptors, self._adopt, self._on_control = descriptors, adopt, on_control
        self._channel = Channel(messages, self._on_message, descriptors.close)
        descriptors.setblocking(False)

    def pass_connection(self, transport: Any, data: bytes) -> bool:
        """Returns False, and leaves the connection here, if it has unsent data or the link is full."""
        if transport.get_write_buffer_size():
            return False
        try:
            socket.send_fds(self._descriptors, [b"."], [transport.get_extra_info("socket").fileno()])
        except OSError:
            return False
        self._channel.send(ipc.plain(ipc.RUN, payload=data))
        transport.close()
        return True

    def send_control(self, control: bytes) -> None:
        """The main process sends `DRAIN` or `REPORT`.

        An extra frontend sends `REBUILD` and a model's id, or its statistics. Its first statistics show that it is up.
        """
        self._channel.send(ipc.plain(ipc.READY, payload=control))

    def _on_message(self, message: Message) -> None:
        if message.kind == ipc.READY:
            self._on_control(bytes(message.payload))
            return
        for descriptor in socket.recv_fds(self._descriptors, 1, 1)[1]:  # empty if this process is out of descriptors
            self._adopt(socket.socket(fileno=descriptor), bytes(message.payload))
