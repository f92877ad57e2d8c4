"""Tunes glibc's allocator, and measures this process's memory. Other C libraries are left as they are."""

from __future__ import annotations

import ctypes
import mmap
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Lets the next request reuse freed buffers, up to a limit: faulting in new pages costs more than filling them."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        _LIBC.mallopt(_M_ARENA_MAX, 1)  # `trim` cannot shrink the heaps of other threads


def trim() -> None:
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


def resident() -> int:
    """In bytes, or 0 where the system does not say."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
