"""Conversions on the cluster's nodes."""

from __future__ import annotations

import asyncio
import logging
import shutil
from pathlib import Path

from engine.cluster.node import Node
from engine.cluster.pool import ClusterPool
from engine.cluster.transport.rpc import LostError
from engine.convert.service.converters import Converters
from engine.errors import Code, GraphferryError
from engine.settings import EngineSettings
from engine.store.folder import ModelFolder

log = logging.getLogger("graphferry")
_TRIES = 3
_LOOK_SECONDS = 0.1


class ClusterConverters(Converters):
    """`--conversions` counts for each node. Other tasks, such as listing the operators, still run on this machine."""

    def __init__(self, pool: ClusterPool, settings: EngineSettings, memo: Path) -> None:
        super().__init__(settings, memo)
        self._pool, self._turn = pool, asyncio.Lock()

    def _is_full(self) -> bool:
        free = sum(self._settings.conversions - node.conversions for node in self._pool.nodes())
        return self._pool.waiting_conversions >= free + self._settings.max_conversion_queue or super()._is_full()

    async def convert(self, folder: ModelFolder, build: Path) -> None:
        self.check_room()
        for _ in range(_TRIES):
            build.mkdir()
            node = await self._free_node()
            try:
                return await node.convert(folder, build)
            except LostError:
                log.warning("The node %s went during a conversion, which starts again.", node.member.name)
            finally:
                node.conversions -= 1
            await asyncio.to_thread(shutil.rmtree, build)
        raise GraphferryError(Code.WORKER_CRASHED, f"{_TRIES} nodes in turn were lost while converting this. Retry.")

    async def _free_node(self) -> Node:
        """The least busy. Among equals the first, whose converter is most likely warm."""
        self._pool.waiting_conversions += 1
        try:
            async with self._turn:
                while not (
                    free := [node for node in self._pool.nodes() if node.conversions < self._settings.conversions]
                ):
                    if refusal := self._pool.refusal():
                        raise refusal
                    await asyncio.sleep(_LOOK_SECONDS)
        finally:
            self._pool.waiting_conversions -= 1
        node = min(free, key=lambda node: node.conversions)
        node.conversions += 1
        return node
