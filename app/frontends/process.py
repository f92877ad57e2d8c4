"""A further front process. It answers ordinary inference, and gives a connection back for anything else."""

from __future__ import annotations

import gc
import socket
import sys
from pathlib import Path
from typing import Any

import orjson
import uvloop
from starlette.types import Receive, Scope, Send

from app.auth.access import Access
from app.dataplane.build_guard import BuildGuard
from app.dataplane.handler import DataPlane
from app.frontends.fd_passing import REBUILD, REPORT, Handover
from app.http.asgi import InferenceRoutes
from app.http.errors import is_v2, problem
from app.http.server import HttpServer
from app.settings import HttpLimits
from app.telemetry.log_writer import start_front_logging
from engine.errors import Code, GraphferryError
from engine.pool.remote import RemotePool
from engine.process import malloc
from engine.process.spawn import inherited_socket, init_child, wake_promptly
from engine.store.reader import StoreReader


class Front:
    def __init__(
        self, pool: socket.socket, messages: socket.socket, descriptors: socket.socket, store: StoreReader, brief: bytes
    ) -> None:
        config, access, revision, max_seconds = orjson.loads(brief)
        build_guard = BuildGuard(store, revision, max_seconds, self._ask_for_rebuild)
        inference = DataPlane(store, RemotePool(pool, self._leave), HttpLimits(**config), build_guard)
        self._server = HttpServer(InferenceRoutes(_stranded, inference), inference, Access(**access), self)
        self._server.config.load()
        self._handover = Handover(messages, descriptors, self._server.adopt, self._hear)

    async def serve(self) -> None:
        gc.freeze()
        self._hear(REPORT)
        await self._server.serve([])

    def before_shortcut(self, transport: Any, data: bytes) -> bool:
        return False

    def before_uvicorn(self, transport: Any, data: bytes) -> bool:
        return self._handover.give(transport, data)

    def _ask_for_rebuild(self, model_id: str) -> None:
        self._handover.say(REBUILD + model_id.encode())

    def _hear(self, word: bytes) -> None:
        if word == REPORT:
            self._handover.say(orjson.dumps(tuple(self._server.gate.report())))
        else:
            self._leave()

    def _leave(self) -> None:
        self._server.should_exit = True


async def _stranded(scope: Scope, receive: Receive, send: Send) -> None:
    """For a request whose connection could not be given back, since an earlier reply was still being sent."""
    response = problem(
        GraphferryError(Code.OVERLOADED, "This connection is busy with earlier replies. Retry on a new one."),
        v2=is_v2(scope["path"]),
    )
    response.headers["connection"] = "close"
    await response(scope, receive, send)


async def _main() -> None:
    pool, messages, descriptors, briefing = map(inherited_socket, (1, 2, 3, 4))
    with briefing, briefing.makefile("rb") as stream:
        brief = stream.read()
    await Front(pool, messages, descriptors, StoreReader(Path(sys.argv[5])), brief).serve()


if __name__ == "__main__":
    init_child()
    start_front_logging()
    wake_promptly()
    malloc.keep_freed_memory()
    uvloop.run(_main())
