"""A readers-writer lock that keeps the other slot off the GPU while ONNX Runtime captures a CUDA graph.

ONNX Runtime captures in CUDA's global mode, in which a call from any other thread spoils the capture.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, Lock


class CaptureLock:
    def __init__(self) -> None:
        self._entry = Lock()
        self._released = Condition()
        self._holders = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Held for ordinary use of the GPU, by any number of threads."""
        with self._entry, self._released:
            self._holders += 1
        try:
            yield
        finally:
            with self._released:
                self._holders -= 1
                self._released.notify()

    @contextmanager
    def exclusive(self, seconds: float) -> Iterator[bool]:
        """Yields whether the shared holders all left within `seconds`. The other slot's run may be a long one."""
        with self._entry:
            with self._released:
                is_empty = self._released.wait_for(lambda: not self._holders, seconds)
            yield is_empty
