"""Starts and stops the whole service."""

from __future__ import annotations

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from app.api import create_app
from app.exchange import Inference
from app.exposure import decide_access, within_descriptors
from app.fronts import Fronts
from app.http_server import HttpServer
from app.log_writer import start_front_logging
from app.reviews import Reviews
from app.settings import Settings
from engine.catalogue import Catalogue
from engine.cluster.converters import ClusterConverters
from engine.cluster.pool import ClusterPool
from engine.cluster.terms import Terms
from engine.convert.revision import revision
from engine.convert.runner import Converters
from engine.errors import GraphferryError
from engine.jobs import Jobs
from engine.pool import heap
from engine.pool.devices import usable_cores
from engine.pool.pool import Pool
from engine.store.store import Store, StoreError

log = logging.getLogger("graphferry")
_CORES_FOR_A_FRONT, _MOST_FRONTS = 4, 8


def serve(settings: Settings, listener: socket.socket | None = None, load: Sequence[str] = ()) -> str | None:
    """Runs until SIGTERM or Ctrl-C, with the models in `load` loaded first. Gives the reason if it cannot start."""
    start_front_logging()
    heap.keep_freed_memory()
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
        front = within_descriptors(settings.front)
        pool, converters = _back_end(settings, store.root / "operators.json")
        catalogue = Catalogue(store, converters, pool)
        reviews = Reviews(store, revision(), settings.queue_timeout, catalogue.rebuild_now)
        inference = Inference(store, pool.scheduler, front, reviews)
        fronts = Fronts(store.root, pool.scheduler, front, access, reviews)
        jobs = Jobs(store.root / "jobs", settings.max_jobs, settings.keep_jobs)
        app = create_app(catalogue, settings, inference, fronts, jobs)
        server = HttpServer(app, inference, access, fronts, fronts.drain)
        # uvicorn raises the signal again after draining. With the default handler, that would skip our clean-up.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))

        if store.watcher.descriptor >= 0:
            asyncio.get_running_loop().add_reader(store.watcher.descriptor, catalogue.check_changed)
            stack.callback(asyncio.get_running_loop().remove_reader, store.watcher.descriptor)
        stack.callback(converters.stop)
        stack.callback(catalogue.stop)
        for work in (_keep_converting(converters), _rebuild(catalogue)):
            stack.callback(asyncio.create_task(work).cancel)
        await pool.start()
        stack.push_async_callback(pool.stop)
        stack.push_async_callback(jobs.stop)
        stack.callback(inference.codecs.stop)
        for reference in load:
            await pool.run(store.find(reference).servable, None)
        count = settings.fronts or min(max(1, usable_cores() // _CORES_FOR_A_FRONT), _MOST_FRONTS)
        fronts.start(count - 1, server.adopt)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Listening on http://%s:%d, with Swagger UI at /docs", host, listener.getsockname()[1])
        gc.freeze()  # what the imports made would otherwise be scanned again and again
        await server.serve([listener])


def _back_end(settings: Settings, memo: Path) -> tuple[Pool, Converters]:
    if settings.ray:
        terms = Terms(*(getattr(settings, name) for name in Terms._fields))
        cluster = ClusterPool(settings.pool, terms)
        return cluster, ClusterConverters(cluster, terms, memo, settings.policy)
    limits = settings.conversions, settings.convert_timeout, settings.converter_idle
    return Pool(settings.pool), Converters(*limits, memo, settings.policy, settings.max_conversion_queue)


async def _keep_converting(converters: Converters) -> None:
    """While no converter can start the server is not ready, so no request may come to try again."""
    while True:
        try:
            if not converters.operators:
                await converters.warm()
        except (GraphferryError, OSError) as error:
            log.warning("%s", error)
        await asyncio.sleep(1)


async def _rebuild(catalogue: Catalogue) -> None:
    # A cluster converts on its nodes, which may come much later.
    while not catalogue.converters.operators or catalogue.pool.trouble():
        await asyncio.sleep(0.1)
    log.info("Ready to convert")
    await catalogue.rebuild_stale()
