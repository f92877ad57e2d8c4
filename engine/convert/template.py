"""The process that converters are forked from, so that each starts with PyTorch imported and warm.

It never reads an upload itself. Each job comes as a socket, over which it answers with the converter's exit code;
closing that socket ends the job.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import socket
import tempfile
import warnings
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import orjson
import torch

from engine.convert.job import run_job
from engine.convert.onnx_model.opsets import served_opsets
from engine.convert.pipeline import convert
from engine.convert.prepare import prepare
from engine.convert.revision import revision
from engine.lower.support import listing
from engine.pool.devices import usable_cores
from engine.processes import begin_child, inherited_socket
from engine.store.folder import ModelFolder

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


def _converter(folder: str, build: str, inherited: list[socket.socket]) -> None:
    begin_child()
    for connection in inherited:
        connection.close()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a model may print, and LAPACK does for each probe that it dislikes
    os.nice(_NICENESS)
    torch.set_num_threads(usable_cores())
    run_job(ModelFolder(Path(folder)), Path(build))
    prepare(Path(build))


def serve(control: socket.socket) -> None:
    running: dict[socket.socket, BaseProcess] = {}
    while True:
        ready = wait([control, *running, *(process.sentinel for process in running.values())])
        for job, process in list(running.items()):
            if job in ready:
                process.kill()
            if job in ready or process.sentinel in ready:
                process.join()
                with job, suppress(OSError):
                    job.sendall(b"%d\n" % (process.exitcode or 0))
                running.pop(job).close()
        if control in ready:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:
                break
            job = socket.socket(fileno=descriptors[0])
            arguments = (*orjson.loads(job.recv(1 << 16)), [control, job, *running])
            running[job] = multiprocessing.get_context("fork").Process(target=_converter, args=arguments)
            running[job].start()
    for process in running.values():
        process.kill()
        process.join()


if __name__ == "__main__":
    begin_child()
    warnings.simplefilter("ignore")  # PyTorch's deprecation notices are not the operator's to act on
    _warm_up()
    connection = inherited_socket(1)
    with suppress(ConnectionError):
        connection.sendall(orjson.dumps(listing()) + b"\n")
        serve(connection)
    os._exit(0)  # tearing PyTorch down takes a second
