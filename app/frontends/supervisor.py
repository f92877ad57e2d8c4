"""Starts and restarts the extra frontends, and spreads inference connections over all frontends in turn.

The main process accepts every connection, and is itself one of the frontends.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import subprocess
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from app.auth.access import Access
from app.dataplane.build_guard import BuildGuard
from app.frontends.fd_passing import DRAIN, REBUILD, REPORT, Adopt, FrontendLink
from app.settings import HttpLimits
from app.telemetry.access_log import FrontendStats
from engine.pool.remote import Relay
from engine.process.spawn import describe_exit, spawn
from engine.scheduler.scheduler import Scheduler
from engine.settings import EngineSettings

log = logging.getLogger("graphferry")
_REPORT_SECONDS = 2


class FrontendSupervisor:
    def __init__(
        self,
        root: Path,
        scheduler: Scheduler,
        limits: HttpLimits,
        access: Access,
        build_guard: BuildGuard,
        settings: EngineSettings,
    ) -> None:
        self._root, self._scheduler, self._build_guard = root, scheduler, build_guard
        self._config = orjson.dumps([limits, access, build_guard.revision, build_guard.max_seconds, settings.to_json()])
        """Sent over a socket, since any user of the machine can read a process's arguments."""
        self._rotation: deque[FrontendLink | None] = deque([None])
        """The frontends that take connections. None is the main process."""
        self._tasks: list[asyncio.Task[None]] = []
        self._links: dict[FrontendLink, asyncio.Event] = {}
        """Each event is set when that frontend has sent its statistics."""
        self._stats: dict[FrontendLink, FrontendStats] = {}
        self._final_stats: list[FrontendStats] = []
        """Of frontends that have exited. They stay in the sums, since a counter must never fall."""
        self._draining = False

    def start(self, count: int, adopt: Adopt) -> None:
        self._tasks = [asyncio.create_task(self._supervise(adopt)) for _ in range(count)]

    @property
    def are_up(self) -> bool:
        return len(self._rotation) > len(self._tasks)

    @property
    def restarts(self) -> int:
        return len(self._final_stats)

    async def stats(self) -> list[FrontendStats]:
        """Asks each frontend for its statistics. For one that does not answer in time, the previous ones are used."""
        for link, reported in self._links.items():
            reported.clear()
            link.send_control(REPORT)
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_SECONDS):
                for link in filter(None, list(self._rotation)):
                    if link in self._links:
                        await self._links[link].wait()
        return [*self._final_stats, *self._stats.values()]

    async def drain(self) -> None:
        self._draining, self._rotation = True, deque([None])
        for link in self._links:
            link.send_control(DRAIN)
        await asyncio.gather(*self._tasks)

    def before_fast_path(self, transport: Any, data: bytes) -> bool:
        self._rotation.rotate()
        link = self._rotation[0]
        return link is not None and link.pass_connection(transport, data)

    def before_asgi(self, transport: Any, data: bytes) -> bool:
        return False

    async def _supervise(self, adopt: Adopt) -> None:
        while not self._draining:
            process = await self._run_frontend(adopt)
            process.kill()
            exit_code = await asyncio.to_thread(process.wait)
            if not self._draining:
                log.warning("A frontend ended (%s). Starting another.", describe_exit(exit_code))
                await asyncio.sleep(1)

    async def _run_frontend(self, adopt: Adopt) -> subprocess.Popen[bytes]:
        """Starts a frontend, and returns when its connection to the pool has closed."""
        pairs = [socket.socketpair() for _ in range(4)]
        (pool, messages, descriptors, config_socket), theirs = zip(*pairs, strict=True)
        process, exited = spawn("app.frontends.process", list(theirs), str(self._root)), asyncio.Event()
        with config_socket, suppress(ConnectionError):
            config_socket.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(config_socket, self._config)
        Relay(pool, self._scheduler, exited.set)
        link: FrontendLink = FrontendLink(messages, descriptors, adopt, lambda control: self._on_control(link, control))
        self._links[link] = asyncio.Event()
        if self._draining:
            link.send_control(DRAIN)
        await exited.wait()
        self._links.pop(link).set()
        self._final_stats.append(FrontendStats(self._stats.pop(link, FrontendStats([])).latencies))
        if link in self._rotation:
            self._rotation.remove(link)
        return process

    def _on_control(self, link: FrontendLink, control: bytes) -> None:
        if control.startswith(REBUILD):
            self._build_guard.rebuild_now(control.removeprefix(REBUILD).decode())
        elif reported := self._links.get(link):
            if link not in self._stats and not self._draining:
                self._rotation.append(link)
            self._stats[link] = FrontendStats(*orjson.loads(control))
            reported.set()
