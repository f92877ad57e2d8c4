"""Keeps the other lane off the GPU while ONNX Runtime records: it captures in the mode that binds every thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, Lock


class CaptureLock:
    def __init__(self) -> None:
        self._entrance = Lock()
        self._leaving = Condition()
        self._inside = 0

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Any number may be inside at once."""
        with self._entrance, self._leaving:
            self._inside += 1
        try:
            yield
        finally:
            with self._leaving:
                self._inside -= 1
                self._leaving.notify()

    @contextmanager
    def closed(self, seconds: float) -> Iterator[bool]:
        """Gives whether it emptied within `seconds`. The other lane's run may be a long one."""
        with self._entrance:
            with self._leaving:
                is_empty = self._leaving.wait_for(lambda: not self._inside, seconds)
            yield is_empty
