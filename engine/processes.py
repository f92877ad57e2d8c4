"""Starting the service's child processes, so that none outlives its parent."""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def spawn(module: str, sockets: list[socket.socket], *arguments: str) -> subprocess.Popen[bytes]:
    """Runs `module` with the sockets' descriptors as its first arguments, and closes them here."""
    descriptors = [each.fileno() for each in sockets]
    environment = dict(os.environ)
    root = Path(__file__).resolve().parent.parent
    if not root.name.endswith("-packages"):  # a checkout, which may not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
    try:
        # -P keeps an app.py or engine.py in the working folder from shadowing ours. In a session of its own,
        # the child does not get the terminal's Ctrl-C, and so keeps working while the server drains.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, descriptors), *arguments],
            pass_fds=descriptors, env=environment, stdin=subprocess.DEVNULL, start_new_session=True,
        )  # fmt: skip
    finally:
        for each in sockets:
            each.close()


def begin_child() -> None:
    """Children leave when their socket closes. On Linux, a busy one is also killed along with its parent."""
    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT)
    logging.getLogger("graphferry").setLevel(logging.INFO)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # A child that wakes then lets the sender finish its turn, so that messages travel in groups.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def wake_promptly() -> None:
    """For a thread of a child whose delay matters more than grouping does."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def inherited_socket(position: int) -> socket.socket:
    return socket.socket(fileno=int(sys.argv[position]))


def crashed(exit_code: int | None) -> bool:
    """Whether native code faulted, as opposed to the process being killed from outside."""
    return exit_code is not None and -exit_code in _CRASHES


def ending(exit_code: int | None) -> str:
    return f"signal {signal.Signals(-exit_code).name}" if exit_code and exit_code < 0 else f"exit code {exit_code}"
