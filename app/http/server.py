"""uvicorn, as every front runs it."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from types import FrameType
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from app.auth.access import Access
from app.dataplane.handler import DataPlane
from app.http.fast_path import ConnectionBalancer, FastPathProtocol
from app.http.header_cache import Heads
from app.http.middleware import AccessMiddleware
from engine.process import malloc

_DRAIN_SECONDS = 30
_TICKS_A_SECOND, _TICKS_BETWEEN_TRIMS = 10, 300


class HttpServer(uvicorn.Server):
    """`drain_others` runs while this server drains."""

    def __init__(
        self,
        app: ASGIApp,
        inference: DataPlane,
        access: Access,
        mover: ConnectionBalancer,
        drain_others: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.gate = AccessMiddleware(
            app, inference.config, access, inference.buffers, lambda: len(self.server_state.connections)
        )
        self._connection = partial(FastPathProtocol, self.gate, Heads(inference.config, access), inference, mover)
        self._drain_others, self._inferred = drain_others, 0.0
        self._adopting: set[asyncio.Task[None]] = set()
        self._listeners: list[socket.socket] = []
        super().__init__(
            uvicorn.Config(
                self.gate,
                http=cast("Any", self._connection),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_graceful_shutdown=1,
            )
        )

    async def on_tick(self, counter: int) -> bool:
        self._accept_backlog()
        self.gate.journal.write_lines()
        if counter % _TICKS_A_SECOND == 0:
            self._trim(counter)
            self.gate.journal.next_second()
            for connection in self._connections():
                connection.check_pace()
        return await super().on_tick(counter)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listeners = sockets or []

    def _accept_backlog(self) -> None:
        """libuv accepts one connection for each turn of the loop. In a flood, /healthz would wait behind thousands."""
        for listener in self._listeners:
            with suppress(OSError):  # there are no more, or no descriptors
                for _ in range(self.config.backlog):
                    self.adopt(listener.accept()[0], b"")

    def _trim(self, tick: int) -> None:
        """Under load only now and then, since the next large body has to fault those pages in again."""
        before, self._inferred = self._inferred, self.gate.journal.seconds_in_inference()
        if before == self._inferred or tick % _TICKS_BETWEEN_TRIMS == 0:
            malloc.give_back()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.gate.is_draining = True
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """It listens until its requests have ended, so that /healthz and /readyz can say how things stand."""
        self.gate.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await asyncio.gather(self._drain(), *([self._drain_others()] if self._drain_others else []))
        await super().shutdown(sockets)
        self.gate.journal.write_lines()

    async def _drain(self) -> None:
        earlier = self._connections()
        for connection in earlier:
            connection.shutdown()
        for counter in count(1):
            if self.force_exit or self.server_state.connections.isdisjoint(earlier):
                return
            await asyncio.sleep(1 / _TICKS_A_SECOND)
            await self.on_tick(counter)

    def _connections(self) -> list[FastPathProtocol]:
        return cast("list[FastPathProtocol]", list(self.server_state.connections))

    def adopt(self, client: socket.socket, data: bytes) -> None:
        """Takes over a connection. `data` is what another front has read from it."""
        connection = self._connection(config=self.config, server_state=self.server_state, app_state={})
        connection.adopted(data)

        async def open_it() -> None:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client)
            if self.should_exit and data:
                connection.shutdown()

        task = asyncio.create_task(open_it())
        self._adopting.add(task)
        task.add_done_callback(self._adopting.discard)
