"""A closed-loop load generator: each connection sends its next request when the last is answered.

It writes prepared bytes to a socket, since httpx takes many times longer for a request than the server does.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import httptools
import httpx
import orjson
import uvloop

from app.cli.bench.requests import Request
from app.cli.errors import CommandError, Exit


@dataclass
class Round:
    latencies: list[float] = field(default_factory=list)
    """In seconds, of the requests that succeeded."""
    failed: int = 0
    failure: CommandError | None = None
    seconds: float = 0
    client_seconds: float = 0
    """This process's CPU time."""


def run_round(url: str, key: str, requests: Sequence[Request], connections: int, seconds: float) -> Round:
    """Each connection sends at least one request. The round ends when the last is answered."""
    address = httpx.URL(url)
    messages = cycle([_message(address, key, request) for request in requests])
    try:
        return uvloop.run(_round(address, messages, connections, seconds))
    except (OSError, httptools.HttpParserError) as error:
        detail = f"The connection to {url} broke ({error}). Retry, perhaps with fewer --connections."
        raise CommandError(Exit.SERVER, "unreachable", detail) from None


def _message(address: httpx.URL, key: str, request: Request) -> bytes:
    headers = {"Host": address.netloc.decode(), "Content-Length": str(len(request.body)), **request.headers}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    lines = [f"POST {address.raw_path.decode().rstrip('/')}{request.path} HTTP/1.1"]
    return "\r\n".join([*lines, *map(": ".join, headers.items()), "", ""]).encode() + request.body


async def _round(address: httpx.URL, messages: Iterator[bytes], count: int, seconds: float) -> Round:
    result, loop, is_secure = Round(), asyncio.get_running_loop(), address.scheme == "https"
    port, context = address.port or (443 if is_secure else 80), httpx.create_ssl_context() if is_secure else None

    async def connect() -> _Connection:
        connection = _Connection(messages, result)
        await loop.create_connection(lambda: connection, address.host, port, ssl=context)
        return connection

    async def keep_busy(connection: _Connection) -> None:
        await connection.send_until(deadline)
        while time.perf_counter() < deadline:  # the server or a proxy has closed it after a reply
            await (await connect()).send_until(deadline)

    connections = await asyncio.gather(*(connect() for _ in range(count)))
    started, cpu_started = time.perf_counter(), time.process_time()
    deadline = started + seconds
    await asyncio.gather(*map(keep_busy, connections))
    result.seconds, result.client_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    return result


class _Connection(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, messages: Iterator[bytes], result: Round) -> None:
        self._messages, self._result = messages, result
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        """A failure is its result, since asyncio logs each exception that is set and never awaited."""
        self._problem = b""
        self._sent = self._deadline = 0.0

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    async def send_until(self, deadline: float) -> None:
        self._deadline = deadline
        try:
            if not self._done.done():
                self._send()
            if failure := await self._done:
                raise failure
        finally:
            self._transport.abort()

    def _send(self) -> None:
        self._sent = time.perf_counter()
        self._transport.write(next(self._messages))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        if self._parser.get_status_code() != httpx.codes.OK:
            self._problem += body

    def on_message_complete(self) -> None:
        now, result = time.perf_counter(), self._result
        if (status := self._parser.get_status_code()) == httpx.codes.OK:
            result.latencies.append(now - self._sent)
        else:
            result.failed, result.failure = result.failed + 1, result.failure or _failure(status, self._problem)
            self._problem = b""
        if now < self._deadline and self._parser.should_keep_alive():
            self._send()
        elif not self._done.done():
            self._done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._done.done():
            self._done.set_result(exc or ConnectionError("it was closed before a reply"))


def _failure(status: int, body: bytes) -> CommandError:
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        problem = orjson.loads(body)
        detail = problem.get("detail") or problem["error"]
        return CommandError(Exit.SERVER if httpx.codes.is_server_error(status) else Exit.MODEL, problem["code"], detail)
    return CommandError(Exit.SERVER, "unreachable", f"The server answered {status}, and not as graphferry does.")
