"""The messages between front, pool and workers: a fixed head, a short label, and a payload."""

from __future__ import annotations

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

import orjson

from engine.errors import GraphferryError
from engine.pool.gathering import GatheringTransport

HEAD = struct.Struct("<BIIQ")
"""Kind, ticket, and the lengths of the label and the payload."""

RUN, RESULT, FAILED, LOAD, FORGET, STATUS = range(6)
"""RUN, LOAD and FORGET are labelled with a model; RUN and RESULT carry a frame of tensors, FAILED and STATUS JSON."""


class Message(NamedTuple):
    kind: int
    ticket: int = 0
    label: bytes = b""
    payload: bytes = b""

    def parts(self) -> list[bytes]:
        return [HEAD.pack(self.kind, self.ticket, len(self.label), len(self.payload)) + self.label, self.payload]

    def error(self) -> GraphferryError:
        return GraphferryError.from_json(orjson.loads(self.payload))

    def raise_if_failed(self) -> None:
        if self.kind == FAILED:
            raise self.error()


def failed(ticket: int, error: GraphferryError) -> Message:
    return Message(FAILED, ticket, b"", orjson.dumps(error.to_json()))


class Splitter:
    """Cuts a stream of bytes into messages."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._missing = HEAD.size

    def feed(self, data: bytes) -> list[Message]:
        self._chunks.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return []
        data, start, messages = b"".join(self._chunks), 0, []
        while (end := start + HEAD.size) <= len(data):
            kind, ticket, label_length, payload_length = HEAD.unpack_from(data, start)
            middle = end + label_length
            end = middle + payload_length
            if end > len(data):
                break
            messages.append(Message(kind, ticket, data[start + HEAD.size : middle], data[middle:end]))
            start = end
        self._chunks, self._missing = [data[start:]] if start < len(data) else [], end - len(data)
        return messages


class Channel(asyncio.Protocol):
    """Messages over a socket, in an event loop."""

    def __init__(self, on_message: Callable[[Message], None], on_close: Callable[[], None]) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._transport: GatheringTransport
        self._splitter = Splitter()

    async def open(self, connection: socket.socket) -> Channel:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)
        return self

    def send(self, message: Message) -> None:
        self._transport.writelines(message.parts())

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = GatheringTransport(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        for message in self._splitter.feed(data):
            self._on_message(message)
