"""The main process's further fronts. It accepts every connection, and deals out those that ask for inference."""

from __future__ import annotations

import asyncio
import logging
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from app.auth.access import Access
from app.dataplane.build_guard import BuildGuard
from app.frontends.fd_passing import DRAIN, REBUILD, REPORT, Handover
from app.settings import HttpLimits
from app.telemetry.access_log import FrontendStats
from engine.pool.remote import Relay
from engine.process.spawn import describe_exit, spawn
from engine.scheduler.scheduler import Scheduler

log = logging.getLogger("graphferry")
_REPORT_SECONDS = 2


class Fronts:
    def __init__(
        self, root: Path, scheduler: Scheduler, config: HttpLimits, access: Access, build_guard: BuildGuard
    ) -> None:
        self._root, self._scheduler, self._build_guard = root, scheduler, build_guard
        self._brief = orjson.dumps([config, access, build_guard.revision, build_guard.max_seconds])
        """It goes by socket, since any user of the machine can read a process's arguments."""
        self._turns: deque[Handover | None] = deque([None])
        """None is the main process's own turn."""
        self._keepers: list[asyncio.Task[None]] = []
        self._handovers: dict[Handover, asyncio.Event] = {}
        """With the sign that it has reported."""
        self._reports: dict[Handover, FrontendStats] = {}
        self._ended: list[FrontendStats] = []
        """Their counts stay in the sums, which must never fall."""
        self._draining = False

    def start(self, count: int, adopt: Callable[[socket.socket, bytes], None]) -> None:
        self._keepers = [asyncio.create_task(self._keep(adopt)) for _ in range(count)]

    @property
    def are_up(self) -> bool:
        return len(self._turns) > len(self._keepers)

    @property
    def restarts(self) -> int:
        return len(self._ended)

    async def reports(self) -> list[FrontendStats]:
        """A front that does not answer in time counts with its last."""
        for handover, reported in self._handovers.items():
            reported.clear()
            handover.say(REPORT)
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_SECONDS):
                for handover in filter(None, list(self._turns)):
                    if handover in self._handovers:
                        await self._handovers[handover].wait()
        return [*self._ended, *self._reports.values()]

    async def drain(self) -> None:
        self._draining, self._turns = True, deque([None])
        for handover in self._handovers:
            handover.say(DRAIN)
        await asyncio.gather(*self._keepers)

    def before_shortcut(self, transport: Any, data: bytes) -> bool:
        self._turns.rotate()
        front = self._turns[0]
        return front is not None and front.give(transport, data)

    def before_uvicorn(self, transport: Any, data: bytes) -> bool:
        return False

    async def _keep(self, adopt: Callable[[socket.socket, bytes], None]) -> None:
        while not self._draining:
            process = await self._serve(adopt)
            process.kill()
            exit_code = await asyncio.to_thread(process.wait)
            if not self._draining:
                log.warning("A front ended (%s). Starting another.", describe_exit(exit_code))
                await asyncio.sleep(1)

    async def _serve(self, adopt: Callable[[socket.socket, bytes], None]) -> subprocess.Popen[bytes]:
        """Returns when the front that it starts has gone."""
        (pool, messages, descriptors, briefing), theirs = zip(*(socket.socketpair() for _ in range(4)), strict=True)
        process, gone = spawn("app.frontends.process", list(theirs), str(self._root)), asyncio.Event()
        with briefing, suppress(ConnectionError):
            briefing.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(briefing, self._brief)
        Relay(pool, self._scheduler, gone.set)
        handover: Handover = Handover(messages, descriptors, adopt, lambda word: self._hear(handover, word))
        self._handovers[handover] = asyncio.Event()
        if self._draining:
            handover.say(DRAIN)
        await gone.wait()
        self._handovers.pop(handover).set()
        self._ended.append(FrontendStats(self._reports.pop(handover, FrontendStats([])).latencies))
        if handover in self._turns:
            self._turns.remove(handover)
        return process

    def _hear(self, handover: Handover, word: bytes) -> None:
        if word.startswith(REBUILD):
            self._build_guard.rebuild_now(word.removeprefix(REBUILD).decode())
        elif reported := self._handovers.get(handover):
            if handover not in self._reports and not self._draining:
                self._turns.append(handover)
            self._reports[handover] = FrontendStats(*orjson.loads(word))
            reported.set()
