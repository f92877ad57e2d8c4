"""A front's log is written by a thread, so that a stalled reader loses lines instead of stopping the server."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from contextlib import suppress

from engine.logs import start_logging

_MOST_WAITING = 4096
_FLUSH_SECONDS = 1.0


class _Writer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_WAITING)
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode(errors="replace"))

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):
                while line:
                    line = line[os.write(2, line) :]
            self._lines.task_done()


def start_front_logging() -> None:
    start_logging(_Writer())
    # They warn of each malformed request, which the journal has already, within its allowance of lines.
    for name in ("uvicorn.error", "python_multipart"):
        logging.getLogger(name).setLevel(logging.ERROR)
