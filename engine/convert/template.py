"""The process that converters are forked from, so that each starts with PyTorch imported and warm.

It never reads an upload itself. Each job comes as a socket, over which it answers with the converter's exit code;
shutting that socket ends the job.
"""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import sys
import tempfile
import warnings
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple, NoReturn

import orjson
import torch

import engine.convert.prepare  # noqa: F401 - the usual task, which each converter would otherwise import
from engine.confine.kernel import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, prctl
from engine.confine.policy import Policy
from engine.confine.threads import affordable_threads
from engine.convert.onnx_model.opsets import served_opsets
from engine.convert.pipeline import convert
from engine.convert.revision import revision
from engine.convert.task import perform
from engine.lower.support import listing
from engine.processes import begin_child, inherited_socket

_NICENESS = 10
"""Inference gets the cores first."""


def _warm_up() -> None:
    """One small conversion fills the caches and lazy imports that every job would otherwise pay for."""
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    layers = [torch.nn.Conv1d(2, 2, 2), torch.nn.GELU(), torch.nn.Flatten(), torch.nn.Linear(4, 2), torch.nn.Softmax(1)]
    with tempfile.NamedTemporaryFile() as file:
        torch.jit.trace(torch.nn.Sequential(*layers), torch.ones(1, 2, 3)).save(file.name)
        convert(Path(file.name))
    revision()
    served_opsets()
    gc.freeze()


class _Converter(NamedTuple):
    pid: int
    """It leads a process group, which holds its forks."""
    job: socket.socket
    sentinel: socket.socket
    """It becomes readable when the converter ends."""

    def end(self) -> None:
        """Answers once the whole group is gone, so that nothing writes to the folder afterwards."""
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses for a group that has exited
            os.killpg(self.pid, signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-self.pid, 0)
        with suppress(OSError), self.job, self.sentinel:
            self.job.sendall(b"%d\n" % exit_code)


def _fork(job: socket.socket, policy: Policy, others: list[socket.socket]) -> _Converter:
    order = job.recv(1 << 16)
    sentinel, held = socket.socketpair()
    with held:
        if not (pid := os.fork()):
            _work(order, policy, [*others, job, sentinel])
    with suppress(OSError):
        os.setpgid(pid, pid)  # both do, since either may run first
    return _Converter(pid, job, sentinel)


def _work(order: bytes, policy: Policy, inherited: list[socket.socket]) -> NoReturn:
    exit_code = 1
    try:
        os.setpgid(0, 0)
        for connection in inherited:
            connection.close()
        os.nice(_NICENESS)
        torch.set_num_threads(affordable_threads(policy))
        function, source, output, arguments = orjson.loads(order)
        exit_code = perform(policy, function, Path(source), Path(output), arguments)
    except Exception:
        logging.getLogger("graphferry").exception("A converter could not start")
    finally:
        os._exit(exit_code)


def serve(control: socket.socket, policy: Policy) -> None:
    if sys.platform == "linux":
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        prctl(PR_SET_PDEATHSIG, 0)  # from here it notices the server's end at once, and ends its converters first
    running: list[_Converter] = []
    while True:
        sockets = [control, *(each for converter in running for each in (converter.job, converter.sentinel))]
        ready = wait(sockets)
        for converter in [each for each in running if each.job in ready or each.sentinel in ready]:
            running.remove(converter)
            converter.end()
        if control in ready:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:
                break
            running.append(_fork(socket.socket(fileno=descriptors[0]), policy, sockets))
    for converter in running:
        converter.end()


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")  # the server's log adds the rest
    begin_child()
    warnings.simplefilter("ignore")  # PyTorch's deprecation notices are not the operator's to act on
    _warm_up()
    connection = inherited_socket(1)
    with suppress(ConnectionError):
        connection.sendall(orjson.dumps(listing()) + b"\n")
        serve(connection, Policy.from_text(sys.argv[2]))
    os._exit(0)  # tearing PyTorch down takes a second
