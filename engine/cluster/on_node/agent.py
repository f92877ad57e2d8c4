"""The agent that runs in one extra actor on each node. It keeps the node's model cache, and runs its converters."""

from __future__ import annotations

import asyncio
import socket
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from engine.backends.onnxruntime.optimised_cache import cache_folder_name
from engine.cluster.on_node.cache import FileCache, default_root
from engine.cluster.transport.files import Manifest, fetch, read_piece
from engine.cluster.transport.rpc import Peer
from engine.convert.service.converters import Converters
from engine.convert.stages import stage_of
from engine.errors import Code, GraphferryError
from engine.resources import usable_memory
from engine.sandbox.platform import unconfined_reason
from engine.settings import EngineSettings
from engine.store.folder import ModelFolder

_STAGE_SECONDS = 0.05


class NodeAgent:
    """A lease is a folder that holds one model's files until the server releases it."""

    def __init__(self, connection: socket.socket) -> None:
        handlers: Any = {
            "start": self._start, "assemble": self._assemble, "convert": self._convert, "read": self._read,
            "release": self._release, "forget": self._forget,
        }  # fmt: skip
        self._server = Peer(connection, handlers)

    async def _start(self, settings_json: str, must_confine: bool) -> tuple[Any, ...]:
        """Returns the node's folder, the name of the optimised cache for its CPU, and its memory."""
        settings = EngineSettings.from_json(settings_json)
        try:
            self._cache = FileCache(default_root(), settings.ray_cache_mb << 20, partial(fetch, self._server))
        except OSError as error:
            detail = (
                f"It cannot keep models ({error.strerror}). Set GRAPHFERRY_NODE_DIR there to a folder it may write."
            )
            raise GraphferryError(Code.DEVICE_UNAVAILABLE, detail) from None
        root = self._cache.root
        # The sandbox hides the node's folder as it hides the store. The server limits the queue of conversions.
        settings = replace(settings, data_dir=root, max_conversion_queue=sys.maxsize)
        if must_confine and (reason := unconfined_reason(settings)):
            detail = f"Models would run there with the cluster's rights, since {reason}. Use a newer Linux there."
            raise GraphferryError(Code.DEVICE_UNAVAILABLE, detail)
        self._converters = Converters(settings, root / "operators.json")
        return str(root), cache_folder_name(), usable_memory()

    async def _assemble(self, lease: int, manifest: Manifest) -> str:
        return str(await self._cache.assemble(lease, manifest))

    async def _convert(self, source: int, result: int) -> Manifest:
        """Converts the folder of the lease `source` into that of the lease `result`."""
        build = self._cache.folder(result)
        watching = asyncio.create_task(self._report_stages(result, build))
        try:
            await self._converters.convert(ModelFolder(self._cache.folder(source)), build)
        finally:
            watching.cancel()
        return await self._cache.adopt(build)

    async def _report_stages(self, lease: int, build: Path) -> None:
        reported = None
        while True:
            await asyncio.sleep(_STAGE_SECONDS)
            if (stage := stage_of(build)) not in (None, reported):
                self._server.tell("stage", lease, reported := stage)

    async def _read(self, digest: str, offset: int) -> bytes:
        return await asyncio.to_thread(read_piece, self._cache.file(digest), offset)

    async def _release(self, lease: int) -> None:
        await self._cache.release(lease)

    async def _forget(self, digests: list[str]) -> None:
        self._cache.forget(digests)
