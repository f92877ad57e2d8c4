"""An extra frontend process. It serves the fast path, and passes a connection back for any other request."""

from __future__ import annotations

import gc
import sys
from pathlib import Path
from typing import Any

import orjson
import uvloop
from starlette.types import Receive, Scope, Send

from app.auth.access import Access
from app.dataplane.build_guard import BuildGuard
from app.dataplane.handler import DataPlane
from app.frontends.fd_passing import REBUILD, REPORT, FrontendLink
from app.http.asgi import InferenceRoutes
from app.http.errors import problem
from app.http.server import HttpServer
from app.settings import HttpLimits
from app.telemetry.access_log import start_frontend_logging
from engine.errors import Code, GraphferryError
from engine.pool.remote import RemotePool
from engine.process import malloc
from engine.process.spawn import inherited_socket, init_child, wake_promptly
from engine.settings import EngineSettings
from engine.store.reader import StoreReader


class Frontend:
    def __init__(self, store: StoreReader) -> None:
        pool, messages, descriptors, config_socket = map(inherited_socket, (1, 2, 3, 4))
        with config_socket, config_socket.makefile("rb") as stream:
            limits, access, revision, max_seconds, settings = orjson.loads(stream.read())
        build_guard = BuildGuard(store, revision, max_seconds, self._request_rebuild)
        runner = RemotePool(pool, self._stop)
        dataplane = DataPlane(store, runner, HttpLimits(**limits), build_guard, EngineSettings.from_json(settings))
        self._server = HttpServer(InferenceRoutes(_refuse_as_busy, dataplane), dataplane, Access(**access), self)
        self._server.config.load()
        self._link = FrontendLink(messages, descriptors, self._server.adopt, self._on_control)

    async def serve(self) -> None:
        gc.freeze()
        self._on_control(REPORT)
        await self._server.serve([])

    def before_fast_path(self, transport: Any, data: bytes) -> bool:
        return False

    def before_asgi(self, transport: Any, data: bytes) -> bool:
        return self._link.pass_connection(transport, data)

    def _request_rebuild(self, model_id: str) -> None:
        self._link.send_control(REBUILD + model_id.encode())

    def _on_control(self, control: bytes) -> None:
        if control == REPORT:
            self._link.send_control(orjson.dumps(tuple(self._server.middleware.stats())))
        else:
            self._stop()

    def _stop(self) -> None:
        self._server.should_exit = True


async def _refuse_as_busy(scope: Scope, receive: Receive, send: Send) -> None:
    """For a request whose connection could not be passed back, because an earlier response was still being sent."""
    error = GraphferryError(Code.OVERLOADED, "This connection is busy with earlier replies. Retry on a new one.")
    response = problem(error, scope["path"])
    response.headers["connection"] = "close"
    await response(scope, receive, send)


async def _main() -> None:
    await Frontend(StoreReader(Path(sys.argv[5]))).serve()  # it must be made inside the event loop


if __name__ == "__main__":
    init_child()
    start_frontend_logging()
    wake_promptly()
    malloc.keep_freed_memory()
    uvloop.run(_main())
