"""A node's content-addressed file cache. A model in use is a folder of hard links, which prevent eviction."""

from __future__ import annotations

import asyncio
import fcntl
import os
from collections.abc import Awaitable, Callable, Iterable
from itertools import count
from pathlib import Path
from weakref import WeakValueDictionary

from engine.cluster.transport.files import Manifest, identify, place_in
from engine.store.folder import flush
from engine.store.quota import remove_tree

Fetch = Callable[[str, int, Path], Awaitable[None]]
"""Writes the file with a digest and a size to a path."""


def default_root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "graphferry" / "node"
    return Path(os.environ.get("GRAPHFERRY_NODE_DIR") or cache).expanduser().absolute()


class FileCache:
    """Past `max_bytes`, it evicts the least recently used files. Those in use stay, so a larger model still runs."""

    def __init__(self, root: Path, max_bytes: int, fetch: Fetch) -> None:
        self._max_bytes, self._fetch = max_bytes, fetch
        self.root = _lock_folder(root)
        self._files, self._in_use = self.root / "files", self.root / "staging"  # workers' folders are there too
        remove_tree(self._in_use)
        for folder in (self._files, self._in_use):
            folder.mkdir(exist_ok=True)
        self._fetch_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._incoming_bytes = 0
        self._unwanted: set[str] = set()
        self._make_room()

    def file(self, digest: str) -> Path:
        return self._files / bytes.fromhex(digest).hex()

    def folder(self, lease: int) -> Path:
        return self._in_use / str(lease)

    async def assemble(self, lease: int, manifest: Manifest) -> Path:
        """Links the manifest's files into the lease's folder, fetching those that are not cached."""
        (folder := self.folder(lease)).mkdir()
        # Cached files are linked first, or making room for the rest could evict them.
        for name, (digest, size) in sorted(manifest.items(), key=lambda item: not self.file(item[1][0]).exists()):
            path = place_in(folder, name)
            self._unwanted.discard(digest)
            async with self._fetch_locks.setdefault(digest, asyncio.Lock()):
                if self.file(digest).exists():
                    os.link(self.file(digest), path)
                    os.utime(path)
                    continue
                self._incoming_bytes += size
                try:
                    self._make_room()
                    await self._fetch(digest, size, path)
                    await self._add(path, digest)
                finally:
                    self._incoming_bytes -= size
        return folder

    async def adopt(self, folder: Path) -> Manifest:
        """Caches a converter's output, to save copying it back. The folder must have been checked for links."""
        manifest = {}
        for path in filter(Path.is_file, list(folder.rglob("*"))):
            manifest[str(path.relative_to(folder))] = entry = await asyncio.to_thread(identify, path)
            await self._add(path, entry[0])
        return manifest

    async def release(self, lease: int) -> None:
        await asyncio.to_thread(remove_tree, self.folder(lease))
        self._make_room()

    def forget(self, digests: Iterable[str]) -> None:
        """Removes each file once it is not in use. Another model with the same file would fetch it again."""
        self._unwanted.update(digest for digest in digests if self.file(digest).exists())
        self._make_room()

    async def _add(self, path: Path, digest: str) -> None:
        await asyncio.to_thread(flush, path)  # or a power cut could leave other content under this name
        if self.file(digest).exists():
            path.unlink()
            os.link(self.file(digest), path)
        else:
            os.link(path, self.file(digest))

    def _make_room(self) -> None:
        files = sorted(((path.stat(), path) for path in self._files.iterdir()), key=lambda each: each[0].st_mtime_ns)
        excess = self._incoming_bytes + sum(status.st_size for status, _ in files) - self._max_bytes
        for status, path in files:
            if (excess > 0 or path.name in self._unwanted) and status.st_nlink == 1:
                path.unlink()
                self._unwanted.discard(path.name)
                excess -= status.st_size


def _lock_folder(root: Path) -> Path:
    """Locks the first subfolder that no other node on this machine has locked, until this process exits."""
    root.mkdir(parents=True, exist_ok=True)
    for folder in (root / str(number) for number in count()):
        folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(descriptor)
    return folder
