"""Starts the forkserver. It imports no libraries, so that PyTorch can begin to load before the server's imports do."""

from __future__ import annotations

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from engine.process.spawn import spawn_untrusted
from engine.settings import EngineSettings

OPERATORS_FILE = "operators.json"
Forkserver = tuple[subprocess.Popen[bytes], socket.socket]
_prestarted: dict[EngineSettings, Forkserver] = {}


def start_forkserver(settings: EngineSettings) -> Forkserver:
    """Returns its process and control socket. One that `prestart` has started is used first."""
    if settings in _prestarted:
        return _prestarted.pop(settings)
    control, theirs = socket.socketpair()
    return spawn_untrusted("engine.convert.service.forkserver", [theirs], settings.to_json()), control


@contextmanager
def prestart(settings: EngineSettings) -> Iterator[None]:
    """Does nothing for a store that has been used before, which may need no converter."""
    if not (settings.data_dir and os.path.exists(settings.data_dir.expanduser() / OPERATORS_FILE)):  # noqa: PTH110
        _prestarted[settings] = start_forkserver(settings)
    try:
        yield
    finally:
        if unused := _prestarted.pop(settings, None):
            unused[0].kill()
            unused[0].wait()
            unused[1].close()
