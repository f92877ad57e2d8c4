"""A worker's thread that stops cancelled runs, by interrupting them or else by ending the process."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

from engine.errors import Code, GraphferryError
from engine.process import ipc

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2
"""How long an interrupted run may take to end. ONNX Runtime checks between nodes, and PyTorch never does."""


class Progress:
    """Which run one slot is at. Runs are numbered from 1, in the order in which they were sent."""

    def __init__(self) -> None:
        self.number = 1
        """The number of the current run, or else of the next."""
        self._lock = Lock()
        self._interrupt: Callable[[], None] | None = None
        """Set only while the slot computes. Loading is never interrupted, or short client timeouts could prevent it."""
        self._cancelled: dict[int, float | None] = {}
        """By the run's number: when it was first interrupted."""

    def run(self, session: Any, inputs: Any, outputs: Sequence[str] | None) -> Any:
        if self.number in self._cancelled:
            raise GraphferryError(Code.MODEL_FAILED, "The run was cancelled.")
        self._interrupt = session.interrupt
        try:
            return session.run(inputs, outputs)
        finally:
            with self._lock:
                self._interrupt = None

    def cancel(self, number: int) -> None:
        self._cancelled.setdefault(number, None)

    def enforce(self) -> bool:
        """Interrupts the current run if it is cancelled. Returns whether any cancelled run is still to end."""
        with self._lock:
            interrupt, number, now = self._interrupt, self.number, time.monotonic()
            if interrupt and number in self._cancelled:
                since = self._cancelled[number] = self._cancelled[number] or now
                if now - since > _GRACE_SECONDS:
                    os._exit(ipc.ABANDONED)
                interrupt()
        self._cancelled = {each: since for each, since in self._cancelled.items() if each >= number}
        return bool(self._cancelled)


def watch(cancellations: socket.socket, slots: Sequence[Progress]) -> None:
    """Runs until the pool has gone. It has its own socket, since a slot reads nothing while it computes."""
    while True:
        pending = [slot.enforce() for slot in slots]
        cancellations.settimeout(_POLL_SECONDS if any(pending) else None)
        try:
            message = cancellations.recv(ipc.CANCELLATION.size)
        except TimeoutError:
            continue
        if not message:
            return
        slot, number = ipc.CANCELLATION.unpack(message)
        slots[slot].cancel(number)
