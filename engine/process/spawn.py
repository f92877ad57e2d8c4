"""Starting the service's child processes, so that none outlives its parent."""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Thread

from engine.process.log_forwarder import forward_to_log
from engine.sandbox.environment import without_secrets
from engine.sandbox.linux.libc import PR_SET_PDEATHSIG, prctl

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
_EXIT_SECONDS = 2
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def spawn(module: str, sockets: list[socket.socket], *arguments: str) -> subprocess.Popen[bytes]:
    """Runs `module` with the sockets' descriptors as its first arguments, and closes them here."""
    return _start("", module, sockets, arguments, os.environ, None, None)


def spawn_untrusted(
    module: str, sockets: list[socket.socket], *arguments: str, sandbox: str = ""
) -> subprocess.Popen[bytes]:
    """For a process that will handle uploads: it gets no secrets, and none of this process's output streams."""
    environment = without_secrets(os.environ)
    # Standard output is discarded: a model may print, and LAPACK does for each invalid input.
    process = _start(sandbox, module, sockets, arguments, environment, subprocess.DEVNULL, subprocess.PIPE)
    assert process.stderr
    forward_to_log(process.stderr, f"{module}[{process.pid}]")
    return process


def _start(
    sandbox: str,
    module: str,
    sockets: list[socket.socket],
    arguments: tuple[str, ...],
    environment: Mapping[str, str],
    stdout: int | None,
    stderr: int | None,
) -> subprocess.Popen[bytes]:
    descriptors = [each.fileno() for each in sockets]
    root = Path(__file__).resolve().parents[2]
    if not root.name.endswith("-packages"):  # a checkout, which may not be installed
        search_path = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
        environment = {**environment, "PYTHONPATH": search_path}
    try:
        # -P keeps an app.py or engine.py in the working folder from shadowing ours. In a session of its own,
        # the child does not get the terminal's Ctrl-C, and so keeps working while the server drains.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "engine.process.launch", str(os.getpid()), sandbox, module,
             *map(str, descriptors), *arguments],
            pass_fds=descriptors, env=environment, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr,
        )  # fmt: skip
    finally:
        for each in sockets:
            each.close()


def reap(process: subprocess.Popen[bytes]) -> None:
    """Waits in a non-daemon thread for a child that was told to exit, and kills it if it does not."""

    def wait() -> None:
        try:
            process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    Thread(target=wait, daemon=False).start()


def tie_to(parent: int) -> None:
    """Has Linux kill this process and its forks when the parent dies. Elsewhere, they exit when their socket closes."""

    def tie() -> None:
        nonlocal parent
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it has gone already
            os._exit(1)
        parent = os.getpid()

    if sys.platform == "linux":
        tie()
        os.register_at_fork(after_in_child=tie)


def init_child() -> None:
    """For a child to call once its imports are done."""
    gc.freeze()
    gc.enable()
    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT)
    logging.getLogger("graphferry").setLevel(logging.INFO)
    if sys.platform == "linux":
        # With SCHED_BATCH a woken child does not preempt the sender, so that messages arrive in groups.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def wake_promptly() -> None:
    """Undoes `init_child`'s batch scheduling, for a thread whose latency matters more."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def inherited_socket(position: int) -> socket.socket:
    return socket.socket(fileno=int(sys.argv[position]))


def crashed(exit_code: int | None) -> bool:
    """Whether native code faulted, as opposed to the process being killed from outside."""
    return exit_code is not None and -exit_code in _CRASHES


def describe_exit(exit_code: int | None) -> str:
    if not exit_code or exit_code > 0:
        return f"exit code {exit_code}"
    return f"signal {next((each.name for each in signal.Signals if each == -exit_code), -exit_code)}"
