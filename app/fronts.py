"""The main process's further fronts. It accepts every connection, and deals out those that ask for inference."""

from __future__ import annotations

import asyncio
import logging
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from app.handover import Handover
from engine.pool.remote import Relay
from engine.pool.scheduler import Scheduler
from engine.processes import ending, spawn

log = logging.getLogger("graphferry")


class Fronts:
    def __init__(self, root: Path, scheduler: Scheduler, limit_mb: int) -> None:
        self._arguments, self._scheduler = (str(root), str(limit_mb)), scheduler
        self._turns: deque[Handover | None] = deque([None])
        """None is the main process's own turn."""
        self._keepers: list[asyncio.Task[None]] = []
        self._handovers: set[Handover] = set()
        self._draining = False

    def start(self, count: int, adopt: Callable[[socket.socket, bytes], None]) -> None:
        self._keepers = [asyncio.create_task(self._keep(adopt)) for _ in range(count)]

    @property
    def are_up(self) -> bool:
        return len(self._turns) > len(self._keepers)

    async def drain(self) -> None:
        self._draining, self._turns = True, deque([None])
        for handover in self._handovers:
            handover.say()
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
                log.warning("A front ended (%s). Starting another.", ending(exit_code))
                await asyncio.sleep(1)

    async def _serve(self, adopt: Callable[[socket.socket, bytes], None]) -> subprocess.Popen[bytes]:
        """Returns when the front that it starts has gone."""
        (pool, messages, descriptors), theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        process, gone = spawn("app.front", list(theirs), *self._arguments), asyncio.Event()
        Relay(pool, self._scheduler, gone.set)
        handover = Handover(
            messages, descriptors, adopt, lambda: None if self._draining else self._turns.append(handover)
        )
        self._handovers.add(handover)
        await gone.wait()
        self._handovers.remove(handover)
        if handover in self._turns:
            self._turns.remove(handover)
        return process
