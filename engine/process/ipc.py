"""Messages between processes. Each has a fixed-size header, a short label and a payload."""

from __future__ import annotations

import asyncio
import math
import socket
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from engine.errors import GraphferryError
from engine.tensors.frames import to_buffers, unpack
from engine.tensors.ports import Datum

HEADER = struct.Struct("<BIIQ")
"""The kind, an id, and the lengths of the label and the payload. The id is that of a request, session or worker."""
RUN_STATS = struct.Struct("<dq??q")
"""The label of a worker's message: the numbers of a `RunResult`, and its GPU's free memory or -1."""
CANCELLATION = struct.Struct("<BQ")
"""A slot, and the number of one of its runs."""
LARGE = 1 << 16
"""From this many bytes, copying a buffer costs more than an extra system call."""

DEVICE_LOST = 69
"""The exit code of a worker whose GPU only a new process can use."""
ABANDONED = 70
"""The exit code of a worker that had no other way to stop a cancelled run."""
RUN, RESULT, FAILED, LOAD, DROP, READY, STOP, CHECKED, RELEASE = range(9)
"""RUN and RESULT carry tensors, and FAILED an error. DROP ends a session or a request, and STOP a run on a node.

CHECKED carries a `DeviceCheck`, and RELEASE frees states of sequences.
"""


@dataclass(slots=True)
class Message:
    kind: int
    id: int
    label: bytes
    payload: Any

    def error(self) -> GraphferryError:
        return GraphferryError.from_json(orjson.loads(self.payload))

    def values(self) -> tuple[dict[str, Datum], Any]:
        """The values and metadata that `tensors` encoded. Raises `ValueError` for any other payload."""
        return unpack(self.payload)


def plain(kind: int, message_id: int = 0, label: bytes = b"", payload: bytes = b"") -> list[Any]:
    """Encodes a message as buffers to send."""
    return [HEADER.pack(kind, message_id, len(label), len(payload)) + label + payload]


def failed(message_id: int, error: GraphferryError, label: bytes = b"") -> list[Any]:
    return plain(FAILED, message_id, label, orjson.dumps(error.to_json()))


def tensors(kind: int, message_id: int, label: bytes, values: Mapping[str, Datum], metadata: Any = None) -> list[Any]:
    """Encodes a message with tensors. A large array is sent without a copy."""
    buffers = to_buffers(values, metadata)
    length = sum(map(len, buffers))
    buffers[0] = HEADER.pack(kind, message_id, len(label), length) + label + buffers[0]
    return [b"".join(buffers)] if length < LARGE else [*filter(len, buffers)]


def run(message_id: int, label: bytes, inputs: Mapping[str, Datum] | None, outputs: Any) -> list[Any]:
    """Encodes a run for a worker. With no inputs the payload is empty, and the model is only loaded."""
    return plain(RUN, message_id, label) if inputs is None else tensors(RUN, message_id, label, inputs, outputs)


class FrameDecoder:
    """Cuts a stream of bytes into messages. It raises `ValueError` for one that claims more than `max_bytes`."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self._max_bytes = max_bytes
        self._partial = b""
        self._large: Message | None = None
        """Its payload is filled in as it arrives, so that there is never one long copy."""
        self._filled = 0

    def space(self) -> memoryview | None:
        """The unfilled part of a large payload, which may be read into directly. Then call `filled` with the count."""
        return self._large.payload[self._filled :] if self._large else None

    def filled(self, count: int) -> list[Message]:
        self._filled += count
        if (large := self._large) is None or self._filled < len(large.payload):
            return []
        self._large = None
        return [large]

    def feed(self, data: bytes) -> list[Message]:
        messages, start = [], 0
        if self._partial:
            data, self._partial = self._partial + data, b""
        while start < len(data):
            if self._large and (space := self.space()):
                piece = memoryview(data)[start : start + len(space)]
                space[: len(piece)] = piece
                start += len(piece)
                messages += self.filled(len(piece))
                continue
            if (label_start := start + HEADER.size) > len(data):
                break
            kind, message_id, label_length, length = HEADER.unpack_from(data, start)
            middle = label_start + label_length
            if middle + length <= len(data):
                start = middle + length
                messages.append(Message(kind, message_id, data[label_start:middle], data[middle:start]))
            elif label_length + length > self._max_bytes:
                raise ValueError(f"A message claims {label_length + length} bytes")
            elif length >= LARGE and middle <= len(data):
                self._large = Message(kind, message_id, data[label_start:middle], np.empty(length, np.uint8).data)
                start, self._filled = middle, 0
            else:
                break
        self._partial = data[start:]
        return messages


class Channel(asyncio.Protocol):
    """Sends and receives messages on a socket, in an event loop. What is sent before it has connected is buffered."""

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Message], None],
        on_close: Callable[[], None],
        max_bytes: float = math.inf,
    ) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._decoder = FrameDecoder(max_bytes)
        self._transport: Any = None
        self._unsent: list[Any] = []
        self._loop = asyncio.get_running_loop()
        self._opening = self._loop.create_task(self._loop.create_unix_connection(lambda: self, sock=connection))

    def send(self, buffers: list[Any]) -> None:
        self._unsent += buffers
        self._flush()

    def send_soon(self, buffers: list[Any]) -> None:
        """Sends at the end of this turn of the loop, since waking the receiver costs more than a small message."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += buffers

    def _flush(self) -> None:
        if self._transport:
            buffers, self._unsent = self._unsent, []
            if self._transport.is_closing():
                return
            if len(buffers) == 1:
                self._transport.write(buffers[0])
            elif buffers:
                self._transport.writelines(buffers)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            self._on_message(message)


def send_all(connection: socket.socket, buffers: list[Any]) -> None:
    """For a process without an event loop."""
    for buffer in [b"".join(buffers)] if sum(map(len, buffers)) < LARGE else buffers:
        connection.sendall(buffer)
