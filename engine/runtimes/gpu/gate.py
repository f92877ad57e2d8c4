"""Keeps the other lane off the GPU while ONNX Runtime records: it captures in the mode that binds every thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock


class Gate:
    def __init__(self) -> None:
        self._entrance = Lock()
        self._inside: list[None] = []

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Any number may be inside at once."""
        with self._entrance:
            self._inside.append(None)
        try:
            yield
        finally:
            self._inside.pop()

    @contextmanager
    def closed(self) -> Iterator[bool]:
        """Gives whether it is empty. It does not wait for that, since the other lane's run may be a long one."""
        with self._entrance:
            yield not self._inside
