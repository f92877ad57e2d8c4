"""Caches the digests of the store's files, so that a model is hashed once, however many nodes it goes to."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from pathlib import Path

from engine.cluster.transport.files import identify

_MAX_FILES = 1 << 14


class Digests:
    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, asyncio.Task[tuple[str, int]]] = OrderedDict()

    async def of(self, path: Path) -> tuple[str, int]:
        """The file's SHA-256 and size."""
        status = path.stat()
        key = path, status.st_ino, status.st_size, status.st_mtime_ns
        if key not in self._known:
            self._known[key] = asyncio.create_task(asyncio.to_thread(identify, path))
            if len(self._known) > _MAX_FILES:
                self._known.popitem(last=False)
        self._known.move_to_end(key)
        try:
            return await asyncio.shield(self._known[key])
        except OSError:
            self._known.pop(key, None)
            raise
