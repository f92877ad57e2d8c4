"""The uvicorn server of each frontend, with its periodic work and its graceful shutdown."""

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
from app.http.fast_path import ConnectionBalancer, FastPathProtocol, HeaderCache
from app.http.middleware import AccessMiddleware
from engine.process import malloc

_DRAIN_SECONDS = 30
_TICKS_PER_SECOND, _TICKS_BETWEEN_TRIMS = 10, 300


class HttpServer(uvicorn.Server):
    """`drain_others` drains the other frontends, at the same time as this server drains its own connections."""

    def __init__(
        self,
        app: ASGIApp,
        dataplane: DataPlane,
        access: Access,
        balancer: ConnectionBalancer,
        drain_others: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.middleware = AccessMiddleware(app, dataplane, access, lambda: len(self.server_state.connections))
        self._new_protocol = partial(FastPathProtocol, self.middleware, HeaderCache(dataplane.limits, access), balancer)
        self._access_log = dataplane.access_log
        self._drain_others, self._inference_seconds = drain_others, 0.0
        self._adopting: set[asyncio.Task[None]] = set()
        self._listeners: list[socket.socket] = []
        super().__init__(
            uvicorn.Config(
                self.middleware,
                http=cast("Any", self._new_protocol),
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
        self._access_log.flush()
        if counter % _TICKS_PER_SECOND == 0:
            self._trim_heap(counter)
            self._access_log.next_second()
            for connection in self._connections():
                connection.check_timeouts()
        return await super().on_tick(counter)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listeners = sockets or []

    def _accept_backlog(self) -> None:
        """libuv accepts one connection for each turn of the loop. In a flood, /healthz would wait behind thousands."""
        for listener in self._listeners:
            with suppress(OSError):  # the backlog is empty, or file descriptors have run out
                for _ in range(self.config.backlog):
                    self.adopt(listener.accept()[0], b"")

    def _trim_heap(self, tick: int) -> None:
        """Returns freed memory to the system. Rarely under load, since the next large body faults it in again."""
        before, self._inference_seconds = self._inference_seconds, self._access_log.seconds_in_inference()
        if before == self._inference_seconds or tick % _TICKS_BETWEEN_TRIMS == 0:
            malloc.trim()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.middleware.is_draining = True
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Keeps listening until the open requests have ended, so that /healthz and /readyz still answer."""
        self.middleware.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await asyncio.gather(self._drain(), *([self._drain_others()] if self._drain_others else []))
        await super().shutdown(sockets)
        self._access_log.flush()

    async def _drain(self) -> None:
        earlier = self._connections()
        for connection in earlier:
            connection.shutdown()
        for counter in count(1):
            if self.force_exit or self.server_state.connections.isdisjoint(earlier):
                return
            await asyncio.sleep(1 / _TICKS_PER_SECOND)
            await self.on_tick(counter)

    def _connections(self) -> list[FastPathProtocol]:
        return cast("list[FastPathProtocol]", list(self.server_state.connections))

    def adopt(self, client: socket.socket, data: bytes) -> None:
        """Takes over a connection. `data` is what another frontend has read from it."""
        connection = self._new_protocol(config=self.config, server_state=self.server_state, app_state={})
        connection.pending = data

        async def connect() -> None:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client)
            if self.should_exit and data:
                connection.shutdown()

        task = asyncio.create_task(connect())
        self._adopting.add(task)
        task.add_done_callback(self._adopting.discard)
