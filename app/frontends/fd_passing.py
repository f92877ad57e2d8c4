"""Passes clients' connections between two fronts."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

from engine.process import ipc
from engine.process.ipc import Channel, Message

DRAIN, REPORT, REBUILD = b"drain", b"report", b"rebuild "


class Handover:
    """One socket carries each connection's descriptor, and the other what has been read from it."""

    def __init__(
        self,
        messages: socket.socket,
        descriptors: socket.socket,
        adopt: Callable[[socket.socket, bytes], None],
        on_word: Callable[[bytes], None],
    ) -> None:
        self._descriptors, self._adopt, self._on_word = descriptors, adopt, on_word
        self._channel = Channel(messages, self._received, descriptors.close)
        descriptors.setblocking(False)

    def give(self, transport: Any, data: bytes) -> bool:
        """False if it cannot be done just now."""
        if transport.get_write_buffer_size():
            return False
        try:
            socket.send_fds(self._descriptors, [b"."], [transport.get_extra_info("socket").fileno()])
        except OSError:
            return False
        self._channel.send(ipc.plain(ipc.RUN, payload=data))
        transport.close()
        return True

    def say(self, word: bytes) -> None:
        """From the main front, `DRAIN` or `REPORT`. From a further one, `REBUILD` and a model's id, or its report.

        The first report says that it is up.
        """
        self._channel.send(ipc.plain(ipc.READY, payload=word))

    def _received(self, message: Message) -> None:
        if message.kind == ipc.READY:
            self._on_word(bytes(message.payload))
            return
        for descriptor in socket.recv_fds(self._descriptors, 1, 1)[1]:  # none, if this process has run out of them
            self._adopt(socket.socket(fileno=descriptor), bytes(message.payload))
