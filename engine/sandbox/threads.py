"""Threads under the cap on memory, which counts the whole of each one's stack, touched or not."""

from __future__ import annotations

import ctypes
import mmap

from engine.resources import usable_cores
from engine.settings import EngineSettings

STACK_BYTES = 8 << 20
_STACKS_IN_THE_CAP = 32
"""A converter has PyTorch's threads and those of a few sessions at once, and most of the cap is for the model."""


def fix_stack_size() -> None:
    """It would follow `ulimit -s`, which GPU containers and clusters raise many times over."""
    libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(STACK_BYTES))
    libc.pthread_setattr_default_np(attributes)


def affordable_threads(settings: EngineSettings) -> int:
    """For one of a converter's thread pools."""
    return max(1, min(usable_cores(), settings.process_memory // (_STACKS_IN_THE_CAP * STACK_BYTES)))


def has_room(threads: int, besides: int) -> bool:
    """For a pool of threads, and `besides` bytes. ONNX Runtime hangs if it can start only some of a pool."""
    try:
        mmap.mmap(-1, threads * STACK_BYTES + besides, mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True
