"""Starts child processes so that none outlives its parent, and forwards their standard error to the log."""

from __future__ import annotations

import gc
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from threading import Thread
from typing import IO

from engine.logs import printable
from engine.sandbox.linux.libc import PR_SET_PDEATHSIG, prctl

log = logging.getLogger("graphferry")
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
_EXIT_SECONDS = 2
_INHERITED = re.compile(
    r"HOME|PATH|TMPDIR|TZ|LANG|(DY)?LD_LIBRARY_PATH|LD_PRELOAD|GLIBC_TUNABLES|NVIDIA_(TF32_OVERRIDE|VISIBLE_DEVICES)"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE|HASHSEED|UTF8|DONTWRITEBYTECODE|FAULTHANDLER|WARNINGS)"
    r"|(LC|MALLOC|OMP|GOMP|KMP|MKL|DNNL|ONEDNN|ATEN|PYTORCH|ORT|CUDA|CUDNN|CUBLAS)_\w+"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL")
_MAX_LINE_BYTES, _MAX_LINES, _PERIOD = 1000, 200, 60.0


def spawn_untrusted(
    module: str, sockets: list[socket.socket], *arguments: str, sandbox: str = ""
) -> subprocess.Popen[bytes]:
    """For a process that will handle uploads: it gets no secrets, and none of this process's output streams."""
    env = without_secrets(os.environ)
    # Standard output is discarded: a model may print, and LAPACK does for each invalid input.
    process = spawn(module, sockets, *arguments, sandbox=sandbox, env=env, stdout=DEVNULL, stderr=PIPE)
    assert process.stderr
    forward_to_log(process.stderr, f"{module}[{process.pid}]")
    return process


def spawn(
    module: str,
    sockets: list[socket.socket],
    *arguments: str,
    sandbox: str = "",
    env: Mapping[str, str] = os.environ,
    stdout: int | None = None,
    stderr: int | None = None,
) -> subprocess.Popen[bytes]:
    """Runs `module` with the sockets' descriptors as its first arguments, and closes the sockets here."""
    descriptors = [each.fileno() for each in sockets]
    try:
        # -P keeps an app.py or engine.py in the working folder from shadowing ours. In a session of its own,
        # the child does not get the terminal's Ctrl-C, and so keeps working while the server drains.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "engine.process.launch", str(os.getpid()), sandbox, module,
             *map(str, descriptors), *arguments],
            pass_fds=descriptors, env=with_our_packages(env), start_new_session=True,
            stdin=DEVNULL, stdout=stdout, stderr=stderr,
        )  # fmt: skip
    finally:
        for each in sockets:
            each.close()


def with_our_packages(env: Mapping[str, str]) -> dict[str, str]:
    """Puts `app` and `engine` first on a child's path. A wheel keeps them off it, and the user may have others."""
    root = str(Path(__file__).resolve().parents[2])
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [root, env.get("PYTHONPATH")]))}


def without_secrets(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that a converter or worker inherits. Any other might be a secret."""
    kept = {name: value for name, value in env.items() if _INHERITED.fullmatch(name) and not _SECRET.search(name)}
    # NumPy would start a thread for each core as it loads, with buffers that count against the memory limit.
    return kept | {"OPENBLAS_NUM_THREADS": "1"}


def forward_to_log(pipe: IO[bytes], source: str) -> None:
    """Logs each line, escaped and at a limited rate, in a thread that ends when the pipe's last writer closes it."""
    Thread(target=_forward, args=(pipe, source), daemon=True).start()


def _forward(pipe: IO[bytes], source: str) -> None:
    count, since = 0, time.monotonic()
    with pipe:
        while line := pipe.readline(_MAX_LINE_BYTES):
            if time.monotonic() - since > _PERIOD:
                count, since = 0, time.monotonic()
            count += 1
            if count <= _MAX_LINES:
                log.warning("%s: %s", source, printable(line.decode(errors="replace").rstrip()))
                continue
            if count == _MAX_LINES + 1:
                log.warning("%s wrote over %d lines in a minute, and the rest are dropped", source, _MAX_LINES)
            pipe.read1(1 << 16)  # type: ignore[attr-defined]
            time.sleep(0.01)  # a flood then stalls its writer, and not the server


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
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("graphferry").setLevel(logging.INFO)
    _set_policy("SCHED_BATCH")  # a woken child then does not preempt the sender, so that messages arrive in groups


def wake_promptly() -> None:
    """Undoes `init_child`'s batch scheduling, for a thread whose latency matters more."""
    _set_policy("SCHED_OTHER")


def _set_policy(name: str) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, getattr(os, name), os.sched_param(0))


def inherited_socket(position: int) -> socket.socket:
    return socket.socket(fileno=int(sys.argv[position]))


def crashed(exit_code: int | None) -> bool:
    """Whether native code faulted, as opposed to the process being killed from outside."""
    return exit_code is not None and -exit_code in _CRASHES


def describe_exit(exit_code: int | None) -> str:
    if not exit_code or exit_code > 0:
        return f"exit code {exit_code}"
    return f"signal {next((each.name for each in signal.Signals if each == -exit_code), -exit_code)}"
