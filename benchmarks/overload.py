"""Offers a server with default settings ten times its capacity, and sees what it still gets done.

Capacity is the best rate that 16, 64 or 128 clients reach who each wait for their reply. The overload comes on a
fixed schedule, whatever the replies, and is measured from the first 503.

python -m benchmarks.overload --write docs/deploying.md
"""

from __future__ import annotations

import asyncio
import io
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import httptools
import httpx
import numpy as np
import torch
import uvloop

from benchmarks.pages import command_line, figure, hardware, publish, table
from benchmarks.serving.load import rate, reply_times
from tests.support.protocols import NATIVE, V2_BINARY, Request, request
from tests.support.service import Service, serving, succeeded

_FACTOR, _KEPT = 10, 0.8
_CLIENTS = (16, 64, 128)
_TICK, _PROBE_SECONDS, _LONGEST_FILL = 0.02, 0.25, 60
_FRESH_SECONDS = 2
"""The server closes a connection that has been idle for 5."""
_DROPPED = 0
_HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


class _Client(asyncio.Protocol):
    """It shares the cores with the server, so it does as little as it can."""

    def __init__(self, message: bytes, sent: float, on_reply: Callable[[_Client, int], None]) -> None:
        self._message, self._on_reply, self._parser = message, on_reply, httptools.HttpResponseParser(self)
        self.sent, self._waits = sent, True
        self.transport: Any = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.write(self._message)

    def ask_again(self) -> None:
        self.sent, self._waits = time.monotonic(), True
        self.transport.write(self._message)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._waits = False
        self._on_reply(self, self._parser.get_status_code())

    def connection_lost(self, exc: Exception | None) -> None:
        if self._waits:
            self._on_reply(self, _DROPPED)


class _Stream:
    """One request at a steady rate, on as many connections as that takes."""

    def __init__(self, port: int, message: bytes, a_second: float, *, reuse: bool) -> None:
        self._port, self._message, self._a_second, self._reuse = port, message, a_second, reuse
        self._idle: list[_Client] = []
        self._opened: list[asyncio.Task[Any]] = []
        self._start, self.count = time.monotonic(), 0
        self.replies: list[tuple[float, int, float]] = []
        """When, with what status, and after how long."""
        self.is_shed = False

    def send_due(self) -> None:
        now, loop = time.monotonic(), asyncio.get_running_loop()
        while self.count < (now - self._start) * self._a_second:
            self.count += 1
            if self._idle and now - self._idle[-1].sent < _FRESH_SECONDS:
                self._idle.pop().ask_again()
            else:
                opening = loop.create_connection(
                    lambda: _Client(self._message, now, self._heard), "127.0.0.1", self._port
                )
                self._opened.append(loop.create_task(opening))

    def _heard(self, client: _Client, status: int) -> None:
        now = time.monotonic()
        self.replies.append((now, status, now - client.sent))
        self.is_shed |= status == httpx.codes.SERVICE_UNAVAILABLE
        if self._reuse and status != _DROPPED:
            client.sent = now
            self._idle.append(client)

    async def close(self) -> None:
        for transport, _ in await asyncio.gather(*self._opened):
            transport.abort()


async def _flood(port: int, sent: Request, capacity: float, seconds: int) -> tuple[list[str], bool]:
    """A column of the table, and whether the targets are met."""
    fields = "".join(f"{name}: {value}\r\n" for name, value in sent.headers.items())
    head = f"POST {httpx.URL(sent.url).path} HTTP/1.1\r\nHost: localhost\r\n{fields}Content-Length: {len(sent.body)}"
    load = _Stream(port, f"{head}\r\n\r\n".encode() + sent.body, _FACTOR * capacity, reuse=True)
    probes = _Stream(port, _HEALTH, 1 / _PROBE_SECONDS, reuse=False)

    async def keep_on(seconds: float, until: Callable[[], bool], *streams: _Stream) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end and not until():
            for stream in streams:
                stream.send_due()
            await asyncio.sleep(_TICK)

    await keep_on(_LONGEST_FILL, lambda: load.is_shed, load, probes)
    first, offered = len(load.replies), load.count
    await keep_on(seconds, lambda: False, load, probes)
    moments, statuses, waits = np.array(load.replies[first:]).T
    await keep_on(seconds, lambda: len(probes.replies) == probes.count)
    healthy = [wait for _, status, wait in probes.replies if status == httpx.codes.OK]
    await asyncio.gather(load.close(), probes.close())
    answered, shed = statuses == httpx.codes.OK, statuses == httpx.codes.SERVICE_UNAVAILABLE
    kept, others = rate(moments[answered]) / capacity, np.count_nonzero(~answered & ~shed)
    column = [
        figure(capacity),
        figure((load.count - offered) / seconds),
        f"{figure(kept * capacity)} ({kept:.0%})",
        figure(np.count_nonzero(shed) / seconds),
        figure(float(np.median(waits[shed])) * 1e3) if shed.any() else "",
        str(others),
        f"{len(healthy)} of {probes.count}, {figure(max(healthy, default=0) * 1e3)} ms at worst",
    ]
    return column, kept >= _KEPT and bool(shed.any()) and not others and len(healthy) == probes.count


def _convolutions(count: int) -> list[torch.nn.Module]:
    layers = [layer for _ in range(count) for layer in (torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.ReLU())]
    return [*layers, torch.nn.AdaptiveAvgPool2d(1)]


def _stored(service: Service, name: str, model: torch.nn.Module, row: tuple[int, ...], form: Any) -> Request:
    x, file = torch.rand(1, *row), io.BytesIO()
    torch.jit.save(torch.jit.trace(model.eval(), x), file)
    succeeded(service.convert(file.getvalue(), name=name, signature=[{"name": "x", "shape": ["batch", *row]}]))
    return request(form, service.url, name, {"x": x.numpy()})


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seconds", type=int, default=15, help="of overload, for each model; default: 15")
    options = parser.parse_args()
    torch.manual_seed(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (16384, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    small = torch.nn.Sequential(torch.nn.Conv2d(1, 64, 1), torch.nn.Upsample(56), *_convolutions(4))
    image = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 4, 4), *_convolutions(16))
    results = {}
    with serving() as service:
        requests = {
            "64 numbers, as JSON": _stored(service, "small", small, (1, 8, 8), NATIVE),
            "a 600 KB image, in binary": _stored(service, "image", image, (3, 224, 224), V2_BINARY),
        }
        for title, sent in requests.items():
            capacity = max(rate(reply_times(sent, clients, max(1, options.seconds // 3))) for clients in _CLIENTS)
            results[title] = uvloop.run(_flood(service.client.base_url.port or 0, sent, capacity, options.seconds))
    labels = (
        "capacity, requests/s", "offered, requests/s", "answered, requests/s", "refused with 503, requests/s",
        "median time to a 503, ms", "other replies, or none", "`/healthz` answered",
    )  # fmt: skip
    rows = zip(labels, *(column for column, _ in results.values()), strict=True)
    publish(table([f"{options.seconds} s on {hardware()}", *results], rows), options.write, "overload")
    sys.exit(0 if all(is_met for _, is_met in results.values()) else "A target was missed.")


if __name__ == "__main__":
    main()
