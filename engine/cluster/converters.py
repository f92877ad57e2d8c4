"""Runs conversions on the cluster's nodes, and starts one again elsewhere if its node is lost."""

from __future__ import annotations

import asyncio
import logging
import shutil
from pathlib import Path

from engine.cluster.node import NodeHandle
from engine.cluster.pool import ClusterPool
from engine.cluster.transport.rpc import LostError
from engine.convert.service.converters import Converters
from engine.errors import Code, GraphferryError
from engine.settings import EngineSettings
from engine.store.folder import ModelFolder

log = logging.getLogger("graphferry")
_TRIES = 3
_POLL_SECONDS = 0.1


class ClusterConverters(Converters):
    """`--conversions` counts for each node. Other tasks, such as listing the operators, still run on this machine."""

    def __init__(self, pool: ClusterPool, settings: EngineSettings, memo: Path) -> None:
        super().__init__(settings, memo)
        self._pool, self._node_lock = pool, asyncio.Lock()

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
                log.warning("The node %s was lost during a conversion, which starts again.", node.info.name)
            finally:
                node.conversions -= 1
            await asyncio.to_thread(shutil.rmtree, build)
        raise GraphferryError(Code.WORKER_CRASHED, f"{_TRIES} nodes in turn were lost while converting this. Retry.")

    async def _free_node(self) -> NodeHandle:
        """Waits for a node with room, and takes the least busy. Among equals, the first is most likely to be warm."""
        self._pool.waiting_conversions += 1
        try:
            async with self._node_lock:
                while not (
                    free := [node for node in self._pool.nodes() if node.conversions < self._settings.conversions]
                ):
                    if refusal := self._pool.refusal():
                        raise refusal
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._pool.waiting_conversions -= 1
        node = min(free, key=lambda node: node.conversions)
        node.conversions += 1
        return node
