"""Notices writes to stored files through Linux's inotify. Workers map those files, so a write changes answers."""

from __future__ import annotations

import ctypes
import logging
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from engine.store.folder import CHECKSUMS_FILE, REVIEW_FILE

log = logging.getLogger("graphferry")
_MODIFY, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _DELETE = 0x2, 0x8, 0x40, 0x80, 0x200
_OVERFLOW, _REMOVED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_EVENT = struct.Struct("iIII")
_WRITTEN_BY_US = (CHECKSUMS_FILE, REVIEW_FILE, "no-batching", "keep", "name-pending")


class Watcher:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        """Becomes readable when a watched file changes. It is -1 where inotify is unavailable."""
        self._ids: dict[int, str] = {}
        self._has_warned = False

    def watch(self, folder: Path) -> None:
        """Watches a model's folder and its subfolders."""
        mask = _MODIFY | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _DELETE
        for path, _, _ in os.walk(folder):
            number = (
                -1 if self.descriptor < 0 else self._libc.inotify_add_watch(self.descriptor, os.fsencode(path), mask)
            )
            if number >= 0:
                self._ids[number] = folder.name
            elif not self._has_warned:
                self._has_warned = True
                log.warning("The store cannot be watched with inotify, so damage is found only at the next start.")

    def changed(self) -> set[str]:
        """The ids of the models whose files have changed since the last call."""
        ids: set[str] = set()
        for number, mask, name in self._events():
            if mask & _OVERFLOW:
                ids.update(self._ids.values())
            elif mask & _REMOVED:
                self._ids.pop(number, None)
            elif number in self._ids and not name.startswith(_WRITTEN_BY_US) and mask != _MOVED_TO | _IS_FOLDER:
                ids.add(self._ids[number])
        return ids

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with suppress(BlockingIOError):
            events, start = os.read(self.descriptor, 1 << 16), 0
            while start < len(events):
                number, mask, _, length = _EVENT.unpack_from(events, start)
                start += _EVENT.size + length
                yield number, mask, os.fsdecode(events[start - length : start].rstrip(b"\0"))
