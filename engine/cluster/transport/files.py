"""Copies files between the server and a node. Files are named by their digest, and the receiver asks for each piece."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections import OrderedDict, deque
from collections.abc import Hashable
from pathlib import Path
from typing import BinaryIO

from engine.cluster.transport.rpc import Peer
from engine.errors import Code, GraphferryError

PIECE = 1 << 20
_WINDOW = 4
"""How many pieces may be in flight, which bounds the memory at both ends."""

Manifest = dict[str, tuple[str, int]]
"""The SHA-256 and the size of each file, by its path within a folder."""
_MAX_FILES = 1 << 14


def identify(path: Path) -> tuple[str, int]:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), file.tell()


def read_piece(path: Path, offset: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), PIECE, offset)


def place_in(folder: Path, name: str) -> Path:
    """Where a manifest's file goes. A converter chose the name, so it is not trusted."""
    if any(part in ("", ".", "..") for part in name.split("/")):
        raise GraphferryError(Code.INTERNAL_ERROR, "A file from a node has a name outside its folder.")
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    return path


async def fetch(peer: Peer, digest: str, size: int, target: Path) -> None:
    """Copies a file from the peer to `target`, and raises unless what arrived has that digest."""
    seen = hashlib.sha256()
    asked: deque[asyncio.Task[bytes]] = deque()

    def keep(file: BinaryIO, piece: bytes) -> None:
        seen.update(piece)
        file.write(piece)

    try:
        with target.open("wb") as file:
            for offset in range(0, size, PIECE):
                asked.append(asyncio.create_task(peer.call("read", digest, offset)))
                while len(asked) >= (_WINDOW if offset + PIECE < size else 1):
                    await asyncio.to_thread(keep, file, await asked.popleft())
    finally:
        for task in asked:
            task.cancel()
        await asyncio.gather(*asked, return_exceptions=True)
    if seen.hexdigest() != digest:
        raise GraphferryError(Code.WORKER_CRASHED, "A model's file changed on its way to or from a node. Retry.")


class Digests:
    """Caches the digests of the store's files, so that a model is hashed once, however many nodes it goes to."""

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
