"""Starts the template. This imports no library, so that PyTorch can begin to load before a server's own libraries."""

from __future__ import annotations

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from engine.process.spawn import spawn_untrusted
from engine.settings import EngineSettings

Template = tuple[subprocess.Popen[bytes], socket.socket]
_early: dict[EngineSettings, Template] = {}


def start_template(settings: EngineSettings) -> Template:
    """Its process and its socket. One that has had a head start is used first."""
    if settings in _early:
        return _early.pop(settings)
    control, theirs = socket.socketpair()
    return spawn_untrusted("engine.convert.service.forkserver", [theirs], settings.to_json()), control


@contextmanager
def prestart(settings: EngineSettings) -> Iterator[None]:
    _early[settings] = start_template(settings)
    try:
        yield
    finally:
        if unused := _early.pop(settings, None):
            unused[0].kill()
            unused[0].wait()
            unused[1].close()
