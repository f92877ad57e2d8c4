"""Tunes in a forked process, so that a crash on made-up inputs, or a slow analysis, costs only the tuning."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from engine.optimise.optimiser import UNANALYSED, Optimiser
from engine.process.spawn import init_child

_MOST_SECONDS = 60


def tune_aside(tuner: Optimiser, served: Path) -> dict[str, Any]:
    """Gives the verdict on batching, and writes the served copy where there is one."""
    unfinished = served.with_suffix(".unfinished")
    reading, writing = os.pipe()
    try:
        child = os.fork()
    except OSError:
        child = None
    if child == 0:
        try:
            init_child()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_MOST_SECONDS)
            os.write(writing, orjson.dumps(tuner.batching()))
            if copy := tuner.served_copy():
                unfinished.write_bytes(copy)
                unfinished.rename(served)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        verdict = pipe.read()
    if child:
        with suppress(ChildProcessError):  # where SIGCHLD is ignored
            os.waitpid(child, 0)
    unfinished.unlink(missing_ok=True)
    return dict(orjson.loads(verdict)) if verdict else {"possible": False, "reason": UNANALYSED}
