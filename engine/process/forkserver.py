"""The loop of a forkserver: a process that does its imports once and forks a child for each job.

It never reads an upload itself. Each job arrives as a socket that holds its request, perhaps with further descriptors
for the child. The reply on that socket is the child's exit code. Shutting the socket down kills the child.
"""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

from engine.sandbox.linux.libc import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, prctl

log = logging.getLogger("graphferry")
_MAX_DESCRIPTORS = 16

Work = Callable[[bytes, list[int]], int]
"""Runs in the child. It takes the request and the further descriptors, and returns the exit code."""


class _Child(NamedTuple):
    pid: int
    """It leads a process group, which holds its forks."""
    job: socket.socket
    sentinel: socket.socket
    """It becomes readable when the child ends."""

    def end(self) -> None:
        """Kills the group, and replies once all of it has exited, so that nothing writes to its folder afterwards."""
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses for a group that has exited
            os.killpg(self.pid, signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-self.pid, 0)
        with suppress(OSError), self.job, self.sentinel:
            self.job.sendall(b"%d\n" % exit_code)


def serve_forks(control: socket.socket, work: Work) -> None:
    """Runs until `control` closes."""
    if sys.platform == "linux":
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        prctl(PR_SET_PDEATHSIG, 0)  # it now sees the server exit by itself, and ends its children first
    running: list[_Child] = []
    while True:
        ready = wait(_sockets(control, running))
        for child in [each for each in running if each.job in ready or each.sentinel in ready]:
            running.remove(child)
            child.end()
        if control in ready:
            _, descriptors, _, _ = socket.recv_fds(control, 1, _MAX_DESCRIPTORS)
            if not descriptors:
                break
            job = socket.socket(fileno=descriptors.pop(0))
            try:
                running.append(_fork(job, descriptors, work, _sockets(control, running)))
            except OSError as error:  # out of processes or memory, which should not end the other children
                log.warning("A process could not be forked: %s", error.strerror)
                job.close()
            for descriptor in descriptors:
                os.close(descriptor)
    for child in running:
        child.end()


def _sockets(control: socket.socket, running: list[_Child]) -> list[socket.socket]:
    return [control, *(each for child in running for each in (child.job, child.sentinel))]


def _fork(job: socket.socket, descriptors: list[int], work: Work, others: list[socket.socket]) -> _Child:
    request = job.recv(1 << 16)
    sentinel, held = socket.socketpair()
    with held:
        if not (pid := os.fork()):
            exit_code = 1
            try:
                os.setpgid(0, 0)
                for inherited in (*others, job, sentinel):
                    inherited.close()
                exit_code = work(request, descriptors)
            except Exception:
                log.exception("A forked process could not start")
            finally:
                os._exit(exit_code)
    with suppress(OSError):
        os.setpgid(pid, pid)  # the child does this too, since either may run first
    return _Child(pid, job, sentinel)
