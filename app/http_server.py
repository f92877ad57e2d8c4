"""uvicorn, as every front runs it."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from app.connection import Connection, Mover
from app.exchange import Inference
from engine.pool import heap

_DRAIN_SECONDS = 30
_TICKS_BETWEEN_TRIMS = 10
"""uvicorn ticks ten times a second."""


class HttpServer(uvicorn.Server):
    """`drain_others` runs while this server drains."""

    def __init__(
        self,
        app: ASGIApp,
        inference: Inference,
        mover: Mover,
        drain_others: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._connection, self._drain_others = partial(Connection, inference, mover), drain_others
        self._adopting: set[asyncio.Task[None]] = set()
        super().__init__(
            uvicorn.Config(
                app,
                http=cast("Any", self._connection),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
        )

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_BETWEEN_TRIMS == 0:
            heap.give_back()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), *([self._drain_others()] if self._drain_others else []))

    def adopt(self, client: socket.socket, data: bytes) -> None:
        """Takes over a connection from another front, which has read `data` from it."""
        connection = self._connection(config=self.config, server_state=self.server_state, app_state={})
        connection.adopted(data)

        async def open_it() -> None:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client)
            if self.should_exit:
                connection.shutdown()

        task = asyncio.create_task(open_it())
        self._adopting.add(task)
        task.add_done_callback(self._adopting.discard)
