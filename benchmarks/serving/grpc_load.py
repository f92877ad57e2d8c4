"""Load over gRPC, with the same meaning as `load.py`'s.

grpcio's client takes as much CPU time as a server does for a small model, and h2load sends only one body. So this
speaks the little HTTP/2 (RFC 9113) that one call at a time on each connection needs.
"""

from __future__ import annotations

import asyncio
import struct
import time
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import cast

import numpy as np
import uvloop

from benchmarks.serving.load import fewest_replies
from engine.tensors.dtypes import Array
from tests.support.grpc_requests import METHOD, GrpcRequest

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5
_DEFAULT_WINDOW, _LARGE_WINDOW = 65535, 1 << 30
_FRAME_HEAD, _MESSAGE_HEAD = struct.Struct(">IBI"), struct.Struct(">BI")
"""A frame's first number holds its length and its type."""


def reply_times(requests: GrpcRequest | Sequence[GrpcRequest], connections: int, seconds: int) -> Array:
    """Each connection sends the next of the requests as soon as it has a reply. Any failure is an error."""
    requests = [requests] if isinstance(requests, GrpcRequest) else requests
    times = uvloop.run(_load(requests, connections, seconds))
    if len(times) < fewest_replies(connections):
        return reply_times(requests, connections, 2 * seconds)
    return np.array(times)


async def _load(requests: Sequence[GrpcRequest], connections: int, seconds: int) -> list[float]:
    loop, address = asyncio.get_running_loop(), requests[0].address
    host, _, port = address.rpartition(":")
    messages = cycle([_MESSAGE_HEAD.pack(0, len(each.body)) + each.body for each in requests])
    times: list[float] = []
    failure: asyncio.Future[str] = loop.create_future()
    opened = [
        await loop.create_connection(lambda: _Connection(address, messages, times, failure), host, int(port))
        for _ in range(connections)
    ]
    await asyncio.wait([failure], timeout=seconds)
    has_failed = not failure.cancel()
    for transport, _ in opened:
        transport.abort()
    if has_failed:
        raise RuntimeError(f"A call to {address} failed: {failure.result()}")
    return times


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


class _Connection(asyncio.Protocol):
    """It does not decode trailers. A call has succeeded if it ends after a message that is not empty."""

    def __init__(
        self, address: str, messages: Iterator[bytes], times: list[float], failure: asyncio.Future[str]
    ) -> None:
        self._messages, self._times, self._failure = messages, times, failure
        fields = {":method": "POST", ":scheme": "http", ":path": METHOD, ":authority": address}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        # The first call adds the fields to HPACK's table, whose entries begin at 62, and later calls refer to them.
        self._headers = b"".join(b"\x40%c%b%c%b" % (len(k), k.encode(), len(v), v.encode()) for k, v in fields.items())
        self._indexed_headers = bytes(0x80 | 62 + age for age in reversed(range(len(fields))))
        self._settings = {_INITIAL_WINDOW_SIZE: _DEFAULT_WINDOW, _MAX_FRAME_SIZE: 16384}
        self._window, self._stream, self._stream_credit = _DEFAULT_WINDOW, -1, 0
        self._unread, self._unsent, self._reply_bytes, self._unreturned_credit = b"", memoryview(b""), 0, 0
        self._output: list[bytes | memoryview] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._output += [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _LARGE_WINDOW)),
            _frame(_WINDOW_UPDATE, 0, 0, _LARGE_WINDOW.to_bytes(4)),
        ]
        self._begin_call()
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(f"the connection closed ({exc})")

    def data_received(self, data: bytes) -> None:
        data, start = self._unread + data, 0
        while (payload := start + _FRAME_HEAD.size) <= len(data):
            first, flags, stream = _FRAME_HEAD.unpack_from(data, start)
            if (end := payload + (first >> 8)) > len(data):
                break
            self._on_frame(first & 0xFF, flags, stream, data[payload:end])
            start = end
        self._unread = data[start:]
        self._flush()

    def _on_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            self._reply_bytes += len(payload)
        elif kind == _HEADERS and flags & _END_STREAM:
            if self._reply_bytes <= _MESSAGE_HEAD.size:
                self._fail(f"its trailers are {payload!r}")
            self._times.append(time.monotonic())
            self._begin_call()
        elif kind == _WINDOW_UPDATE and not stream:
            self._window += int.from_bytes(payload)
        elif kind == _WINDOW_UPDATE and stream == self._stream:
            self._stream_credit += int.from_bytes(payload)
        elif kind == _SETTINGS and not flags & _ACK:
            self._settings.update(struct.iter_unpack(">HI", payload))
            self._output.append(_frame(_SETTINGS, _ACK, 0))
        elif kind == _PING and not flags & _ACK:
            self._output.append(_frame(_PING, _ACK, 0, payload))
        elif kind == _GOAWAY or (kind == _RST_STREAM and stream == self._stream):
            self._fail(f"the server ended it with {payload!r}")

    def _begin_call(self) -> None:
        self._unreturned_credit += self._reply_bytes
        if self._unreturned_credit > _LARGE_WINDOW // 2:
            self._output.append(_frame(_WINDOW_UPDATE, 0, 0, self._unreturned_credit.to_bytes(4)))
            self._unreturned_credit = 0
        self._stream, self._stream_credit, self._reply_bytes = self._stream + 2, 0, 0
        self._output.append(_frame(_HEADERS, _END_HEADERS, self._stream, self._headers))
        self._headers, self._unsent = self._indexed_headers, memoryview(next(self._messages))

    def _flush(self) -> None:
        """Sends as much of the message as flow control allows."""
        while self._unsent:
            stream_window = self._settings[_INITIAL_WINDOW_SIZE] + self._stream_credit
            if (size := min(len(self._unsent), self._window, stream_window, self._settings[_MAX_FRAME_SIZE])) <= 0:
                break
            chunk, self._unsent = self._unsent[:size], self._unsent[size:]
            self._window, self._stream_credit = self._window - size, self._stream_credit - size
            flags = 0 if self._unsent else _END_STREAM
            self._output += [_FRAME_HEAD.pack(size << 8 | _DATA, flags, self._stream), chunk]
        output, self._output = self._output, []
        self._transport.writelines(output)

    def _fail(self, reason: str) -> None:
        if not self._failure.done():
            self._failure.set_result(reason)
