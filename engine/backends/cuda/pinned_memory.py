"""Copies a request into pinned memory. Pinning is slow, so each buffer is used again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from engine.backends.cuda.cuda_graphs import is_numeric
from engine.tensors.dtypes import Array

_ALIGNMENT = 256
_MIN_BYTES, _MAX_BYTES = 1 << 20, 1 << 28
"""A smaller copy gains nothing, and a larger buffer would be held for good."""


class Staged(dict[str, Any]):
    """Inputs in pinned memory, valid until their thread stages others. `sent` has their copies on the GPU, if any."""

    sent: Any = None


class PinnedBuffers(threading.local):
    """Each slot's thread has its own buffer, so that it can fill it while the other slot computes."""

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self._allocate = allocate
        self._buffer: Array = np.empty(0, np.uint8)

    def hold(self, inputs: Mapping[str, Any]) -> Staged | None:
        """Copies the inputs into the buffer, or returns None if they are better passed as they are."""
        if not all(map(is_numeric, inputs.values())):
            return None
        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in inputs.values()]
        if not _MIN_BYTES <= sum(sizes) <= _MAX_BYTES:
            return None
        if len(self._buffer) < sum(sizes):
            self._buffer = self._allocate(1 << (sum(sizes) - 1).bit_length())
        staged, start = Staged(), 0
        for (name, array), size in zip(inputs.items(), sizes, strict=True):
            staged[name] = self._buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            np.copyto(staged[name], array)
            start += size
        return staged
