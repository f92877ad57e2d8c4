"""Starts and stops the whole service."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import uvloop

from app.auth.bind_check import decide_access, fit_to_file_limit
from app.dataplane.build_guard import BuildGuard
from app.dataplane.handler import DataPlane
from app.frontends.supervisor import FrontendSupervisor
from app.http.server import HttpServer
from app.routes.application import create_app
from app.routes.core import check_parts
from app.settings import Settings
from app.telemetry.access_log import start_frontend_logging
from engine.cluster.converters import ClusterConverters
from engine.cluster.pool import ClusterPool
from engine.convert.revision import revision
from engine.convert.service.converters import Converters
from engine.convert.service.prestart import OPERATORS_FILE
from engine.errors import GraphferryError
from engine.pool.pool import Pool
from engine.process import malloc
from engine.registry.jobs import Jobs
from engine.registry.registry import ModelRegistry
from engine.resources import usable_cores
from engine.store.store import Store, StoreError

log = logging.getLogger("graphferry")
_CORES_PER_FRONTEND, _MAX_FRONTENDS = 4, 8


def serve(settings: Settings, listener: socket.socket | None = None, load: Sequence[str] = ()) -> str | None:
    """Runs until SIGTERM or Ctrl-C, with the models in `load` loaded first. Returns the reason if it cannot start."""
    start_frontend_logging()
    malloc.keep_freed_memory()
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = listener or socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        return (
            f"graphferry: cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        )
    try:
        with listener:
            uvloop.run(_serve(settings, listener, load))
    except (GraphferryError, StoreError) as error:
        return f"graphferry: {error}"
    return None


async def _serve(settings: Settings, listener: socket.socket, load: Sequence[str]) -> None:
    async with AsyncExitStack() as stack:
        store = Store(settings.data_dir, settings.max_store_mb)
        stack.callback(store.close)
        access = decide_access(settings, listener.getsockname()[0], store.root)
        limits = fit_to_file_limit(settings.http_limits, ports=1 if settings.grpc_port is None else 2)
        pool, converters = _pool_and_converters(settings, store.root / OPERATORS_FILE)
        registry = ModelRegistry(store, converters, pool)
        build_guard = BuildGuard(store, revision(), settings.queue_timeout, registry.rebuild_now)
        dataplane = DataPlane(store, pool.scheduler, limits, build_guard, settings)
        frontends = FrontendSupervisor(store.root, pool.scheduler, limits, access, build_guard, settings)
        jobs = Jobs(store.root / "jobs", settings.max_jobs, settings.keep_jobs)
        app = create_app(registry, settings, dataplane, frontends, jobs)
        drains = [frontends.drain]
        server = HttpServer(app, dataplane, access, frontends, partial(_drain, drains))
        grpc_server = None
        if settings.grpc_port is not None:
            os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # it would pause gRPC for a child that only starts a program
            os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or its own lines would break the log's format
            from app.grpc.server import GrpcServer  # noqa: PLC0415 - gRPC takes time and memory to load

            check_ready = partial(check_parts, registry, frontends, server.middleware)
            grpc_server = GrpcServer(dataplane, access, registry, check_ready)
            grpc_address = grpc_server.bind(listener.getsockname()[0], settings.grpc_port)
            drains.append(grpc_server.drain)
        # uvicorn raises the signal again after draining. With the default handler, that would skip our clean-up.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))

        if store.watcher.descriptor >= 0:
            asyncio.get_running_loop().add_reader(store.watcher.descriptor, registry.check_changed)
            stack.callback(asyncio.get_running_loop().remove_reader, store.watcher.descriptor)
        stack.callback(converters.stop)
        stack.callback(registry.stop)
        for work in (_keep_converter_ready(converters), _rebuild(registry)):
            stack.callback(asyncio.create_task(work).cancel)
        await pool.start()
        stack.push_async_callback(pool.stop)
        stack.push_async_callback(jobs.stop)
        stack.callback(dataplane.offloader.stop)
        stack.callback(dataplane.pipeline.stop)
        for reference in load:
            await pool.run(store.find(reference).servable, None)
        count = settings.fronts or min(max(1, usable_cores() // _CORES_PER_FRONTEND), _MAX_FRONTENDS)
        frontends.start(count - 1, server.adopt)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Listening on http://%s:%d, with Swagger UI at /docs", host, listener.getsockname()[1])
        if grpc_server:
            await grpc_server.start()
            stack.push_async_callback(grpc_server.stop)
            log.info("Listening for gRPC on %s", grpc_address)
        gc.freeze()  # or every full collection would scan the objects that the imports made
        await server.serve([listener])


async def _drain(drains: Sequence[Callable[[], Awaitable[None]]]) -> None:
    await asyncio.gather(*(drain() for drain in drains))


def _pool_and_converters(settings: Settings, operators_file: Path) -> tuple[Pool, Converters]:
    if settings.ray:
        cluster = ClusterPool(settings)
        return cluster, ClusterConverters(cluster, settings, operators_file)
    return Pool(settings), Converters(settings, operators_file)


async def _keep_converter_ready(converters: Converters) -> None:
    """Retries a converter that fails to start. The server is unready meanwhile, so no request would trigger a retry."""
    while True:
        try:
            if not converters.operators:
                await converters.warm()
        except (GraphferryError, OSError) as error:
            log.warning("%s", error)
        await asyncio.sleep(1)


async def _rebuild(registry: ModelRegistry) -> None:
    # A cluster converts on its nodes, which may join much later.
    while not registry.converters.operators or registry.pool.unready_reason():
        await asyncio.sleep(0.1)
    log.info("Ready to convert")
    await registry.rebuild_stale()
