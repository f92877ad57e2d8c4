"""Inside a worker: stops the runs that nobody waits for."""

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
_PATIENCE_SECONDS = 2
"""For an interrupted run to end. ONNX Runtime looks between nodes, and PyTorch never does."""


class Progress:
    """Which run one lane is at. Runs are numbered from 1, in the order in which they were sent."""

    def __init__(self) -> None:
        self.number = 1
        """Of the run that is under way, or else of the next."""
        self._lock = Lock()
        self._interrupt: Callable[[], None] | None = None
        """Set only while the lane computes. Loading is never cut short, or an impatient client could prevent it."""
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
        """Interrupts the present run if it is cancelled. Gives whether any run is left to watch."""
        with self._lock:
            interrupt, number, now = self._interrupt, self.number, time.monotonic()
            if interrupt and number in self._cancelled:
                since = self._cancelled[number] = self._cancelled[number] or now
                if now - since > _PATIENCE_SECONDS:
                    os._exit(ipc.ABANDONED)
                interrupt()
        self._cancelled = {each: since for each, since in self._cancelled.items() if each >= number}
        return bool(self._cancelled)


def watch(cancellations: socket.socket, lanes: Sequence[Progress]) -> None:
    """Until the pool has gone. It has a socket of its own, since a lane that computes reads nothing."""
    while True:
        pending = [lane.enforce() for lane in lanes]
        cancellations.settimeout(_POLL_SECONDS if any(pending) else None)
        try:
            message = cancellations.recv(ipc.CANCELLATION.size)
        except TimeoutError:
            continue
        if not message:
            return
        lane, number = ipc.CANCELLATION.unpack(message)
        lanes[lane].cancel(number)
