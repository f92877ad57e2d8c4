"""Starts the template. This imports no library, so that PyTorch can begin to load before a server's own libraries."""

from __future__ import annotations

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from engine.confine.policy import Policy
from engine.processes import spawn_guarded

Template = tuple[subprocess.Popen[bytes], socket.socket]
_early: dict[Policy, Template] = {}


def start_template(policy: Policy) -> Template:
    """Its process and its socket. One that has had a head start is used first."""
    if policy in _early:
        return _early.pop(policy)
    control, theirs = socket.socketpair()
    return spawn_guarded("engine.convert.template", [theirs], policy.to_text()), control


@contextmanager
def head_start(policy: Policy) -> Iterator[None]:
    _early[policy] = start_template(policy)
    try:
        yield
    finally:
        if unused := _early.pop(policy, None):
            unused[0].kill()
            unused[0].wait()
            unused[1].close()
