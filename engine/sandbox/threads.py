"""Keeps threads within the memory limit, which counts the whole of each one's stack, touched or not."""

from __future__ import annotations

import ctypes
import mmap

from engine.resources import usable_cores
from engine.settings import EngineSettings

STACK_BYTES = 8 << 20
_STACKS_DIVISOR = 32
"""One thread pool's stacks may fill 1/32 of the limit. A converter has several pools, and the model too."""


def fix_stack_size() -> None:
    """By default the size follows `ulimit -s`, which GPU containers and clusters raise many times over."""
    libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(STACK_BYTES))
    libc.pthread_setattr_default_np(attributes)


def affordable_threads(settings: EngineSettings) -> int:
    """The size of one of a converter's thread pools."""
    return max(1, min(usable_cores(), settings.process_memory // (_STACKS_DIVISOR * STACK_BYTES)))


def has_room(threads: int, besides: int) -> bool:
    """Whether `threads` stacks and `besides` bytes fit. ONNX Runtime hangs if it can start only some of its threads."""
    try:
        mmap.mmap(-1, threads * STACK_BYTES + besides, mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True
