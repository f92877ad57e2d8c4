"""Forwards a sandboxed process's standard error to the server's log, escaped and at a limited rate."""

from __future__ import annotations

import logging
import time
from threading import Thread
from typing import IO

log = logging.getLogger("graphferry")
_MAX_LINE_BYTES, _MAX_LINES, _PERIOD = 1000, 200, 60.0


def forward_to_log(pipe: IO[bytes], source: str) -> None:
    """Forwards in a thread, until the pipe's last writer has closed it."""
    Thread(target=_copy, args=(pipe, source), daemon=True).start()


def _copy(pipe: IO[bytes], source: str) -> None:
    count, since = 0, time.monotonic()
    with pipe:
        while line := pipe.readline(_MAX_LINE_BYTES):
            if time.monotonic() - since > _PERIOD:
                count, since = 0, time.monotonic()
            count += 1
            if count <= _MAX_LINES:
                log.warning("%s: %s", source, _printable(line))
                continue
            if count == _MAX_LINES + 1:
                log.warning("%s wrote over %d lines in a minute, and the rest are dropped", source, _MAX_LINES)
            pipe.read1(1 << 16)  # type: ignore[attr-defined]
            time.sleep(0.01)  # a flood then stalls its writer, and not the server


def _printable(line: bytes) -> str:
    text = line.decode(errors="replace").rstrip()
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
