"""Carries a confined process's standard error into the server's log, as text and at a bounded rate."""

from __future__ import annotations

import logging
import time
from threading import Thread
from typing import IO

log = logging.getLogger("graphferry")
_LONGEST_LINE, _MOST_LINES, _PERIOD = 1000, 200, 60.0


def relay(pipe: IO[bytes], speaker: str) -> None:
    """Until the last writer has gone."""
    Thread(target=_copy, args=(pipe, speaker), daemon=True).start()


def _copy(pipe: IO[bytes], speaker: str) -> None:
    count, since = 0, time.monotonic()
    with pipe:
        while line := pipe.readline(_LONGEST_LINE):
            if time.monotonic() - since > _PERIOD:
                count, since = 0, time.monotonic()
            count += 1
            if count <= _MOST_LINES:
                log.warning("%s: %s", speaker, _printable(line))
                continue
            if count == _MOST_LINES + 1:
                log.warning("%s wrote over %d lines in a minute, and the rest are dropped", speaker, _MOST_LINES)
            pipe.read1(1 << 16)  # type: ignore[attr-defined]
            time.sleep(0.01)  # a flood then stalls its writer, and not the server


def _printable(line: bytes) -> str:
    text = line.decode(errors="replace").rstrip()
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
