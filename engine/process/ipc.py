"""The messages between processes: a fixed head, a short label, and a payload."""

from __future__ import annotations

import asyncio
import math
import socket
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from engine.errors import GraphferryError
from engine.tensors.dtypes import DTYPES
from engine.tensors.frames import MALFORMED, count_of, pack, unpack
from engine.tensors.ports import Datum

HEAD = struct.Struct("<BIIQ")
"""Kind, ticket, and the lengths of the label and the payload."""
MEASURES = struct.Struct("<dq??q")
"""The label of a worker's message: a `Report`'s figures, and its GPU's free memory or -1."""
CANCELLATION = struct.Struct("<BQ")
"""A lane, and the number of one of its runs."""
LARGE = 1 << 16
"""Bytes from which a copy costs more than a further call."""
_LENGTH = struct.Struct("<I")
_ALIGNMENT = 16
_LONGEST_KEPT = 2048
_NUMERIC = {dtype: name for name, dtype in DTYPES.items() if name != "string"}

DEVICE_LOST = 69
"""The exit code of a worker whose GPU only a new process can use."""
ABANDONED = 70
"""The exit code of a worker that had no other way to stop a cancelled run."""
RUN, RESULT, FAILED, LOAD, DROP, READY, STOP = range(7)
"""RUN and RESULT carry tensors, and FAILED an error. DROP ends a session or a request, and STOP a run on a node."""


@dataclass(slots=True)
class Message:
    kind: int
    ticket: int
    label: bytes
    payload: Any

    def error(self) -> GraphferryError:
        return GraphferryError.from_json(orjson.loads(self.payload))

    def values(self) -> tuple[dict[str, Datum], Any]:
        """What `tensors` was given. It raises `ValueError` for anything else."""
        try:
            return self._values()
        except MALFORMED as error:
            raise ValueError(f"A message is malformed: {error!r}") from None

    def _values(self) -> tuple[dict[str, Datum], Any]:
        payload = self.payload
        start = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
        header = bytes(payload[_LENGTH.size : start])
        note, arrays, end = _kept_contents(header) if len(header) <= _LONGEST_KEPT else _contents(header)
        values: dict[str, Datum] = {}
        for name, dtype, shape, offset in arrays:
            values[name] = None if dtype is None else np.ndarray(shape, dtype, payload, offset)
        if end < len(payload):
            values.update(unpack(payload[end:])[0])
        return values, note


def _contents(header: bytes) -> tuple[Any, list[tuple[str, Any, Any, int]], int]:
    """The note, where each array lies, and where the last one ends."""
    note, entries = orjson.loads(header)
    arrays, offset = [], _LENGTH.size + len(header)
    for name, dtype, shape in entries:
        if type(name) is not str or dtype == "string":  # NumPy would take the sender's bytes as pointers to objects
            raise ValueError("Only named, numeric arrays travel as raw bytes")
        arrays.append((name, DTYPES.get(dtype), shape, offset))
        if dtype:
            offset += -(-count_of(shape) * DTYPES[dtype].itemsize // _ALIGNMENT) * _ALIGNMENT
    return note, arrays, offset


_kept_contents = lru_cache(maxsize=1024)(_contents)


def plain(kind: int, ticket: int = 0, label: bytes = b"", payload: bytes = b"") -> list[Any]:
    """A message, as buffers to send."""
    return [HEAD.pack(kind, ticket, len(label), len(payload)) + label + payload]


def failed(ticket: int, error: GraphferryError, label: bytes = b"") -> list[Any]:
    return plain(FAILED, ticket, label, orjson.dumps(error.to_json()))


def tensors(kind: int, ticket: int, label: bytes, values: Mapping[str, Datum], note: Any = None) -> list[Any]:
    """A header that repeats from call to call, the numeric arrays, and a frame with any other values.

    A large array goes to the socket from where it is.
    """
    others, length = {}, 0
    entries: list[Any] = []
    blocks: list[Any] = []
    for name, value in values.items():
        if type(value) is not np.ndarray or not (dtype := _NUMERIC.get(value.dtype)):
            entries.append((name, "", None))
            others[name] = value
            continue
        entries.append((name, dtype, value.shape))
        size = value.nbytes
        blocks.append(value.tobytes() if size < LARGE else value.ravel().view(np.uint8).data)
        if padding := -size % _ALIGNMENT:
            blocks.append(bytes(padding))
        length += size + padding
    if others:
        blocks.append(pack(others))
        length += len(blocks[-1])
    header = orjson.dumps((note, entries))
    header += b" " * (-(_LENGTH.size + len(header)) % _ALIGNMENT)
    head = HEAD.pack(kind, ticket, len(label), _LENGTH.size + len(header) + length)
    if length < LARGE:
        return [b"".join((head, label, _LENGTH.pack(len(header)), header, *blocks))]
    return [head + label + _LENGTH.pack(len(header)) + header, *filter(len, blocks)]


class FrameDecoder:
    """Cuts a stream of bytes into messages. It raises `ValueError` for one that claims more than `most` bytes."""

    def __init__(self, most: float = math.inf) -> None:
        self._most = most
        self._held = b""
        self._large: Message | None = None
        """Its payload is filled in as it arrives, so that there is never one long copy."""
        self._filled = 0

    def space(self) -> memoryview | None:
        """The rest of a large payload, which may be read into directly. `filled` is then told how much."""
        return self._large.payload[self._filled :] if self._large else None

    def filled(self, count: int) -> list[Message]:
        self._filled += count
        if (large := self._large) is None or self._filled < len(large.payload):
            return []
        self._large = None
        return [large]

    def feed(self, data: bytes) -> list[Message]:
        messages, start = [], 0
        if self._held:
            data, self._held = self._held + data, b""
        while start < len(data):
            if self._large and (space := self.space()):
                piece = memoryview(data)[start : start + len(space)]
                space[: len(piece)] = piece
                start += len(piece)
                messages += self.filled(len(piece))
                continue
            if (label_start := start + HEAD.size) > len(data):
                break
            kind, ticket, label_length, length = HEAD.unpack_from(data, start)
            middle = label_start + label_length
            if middle + length <= len(data):
                start = middle + length
                messages.append(Message(kind, ticket, data[label_start:middle], data[middle:start]))
            elif label_length + length > self._most:
                raise ValueError(f"A message claims {label_length + length} bytes")
            elif length >= LARGE and middle <= len(data):
                self._large = Message(kind, ticket, data[label_start:middle], np.empty(length, np.uint8).data)
                start, self._filled = middle, 0
            else:
                break
        self._held = data[start:]
        return messages


class Channel(asyncio.Protocol):
    """Messages over a socket, in an event loop. It can be written to at once."""

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Message], None],
        on_close: Callable[[], None],
        most: float = math.inf,
    ) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._splitter = FrameDecoder(most)
        self._transport: Any = None
        self._unsent: list[Any] = []
        self._loop = asyncio.get_running_loop()
        self._opening = self._loop.create_task(self._loop.create_unix_connection(lambda: self, sock=connection))

    def send(self, buffers: list[Any]) -> None:
        self._unsent += buffers
        self._flush()

    def send_soon(self, buffers: list[Any]) -> None:
        """With all else from this turn of the loop: waking the other process costs more than a small message."""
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
        for message in self._splitter.feed(data):
            self._on_message(message)


def send_all(connection: socket.socket, buffers: list[Any]) -> None:
    """For a process without an event loop."""
    for buffer in [b"".join(buffers)] if sum(map(len, buffers)) < LARGE else buffers:
        connection.sendall(buffer)
