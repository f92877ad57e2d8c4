"""The process that converters are forked from, so that each starts with PyTorch imported and warm."""

from __future__ import annotations

import gc
import logging
import os
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import orjson
import torch

import engine.convert.cpu_cache  # noqa: F401 - the usual task, which each converter would otherwise import
from engine.convert.onnx_import.opsets import served_opsets
from engine.convert.pipeline import convert
from engine.convert.revision import revision
from engine.convert.service.sandboxed_task import perform
from engine.lower.support import listing
from engine.process.forkserver import serve_forks
from engine.process.spawn import inherited_socket, init_child
from engine.sandbox.threads import affordable_threads
from engine.settings import EngineSettings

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


def _work(settings: EngineSettings, order: bytes, _: list[int]) -> int:
    os.nice(_NICENESS)
    torch.set_num_threads(affordable_threads(settings))
    function, source, output, arguments = orjson.loads(order)
    return perform(settings, function, Path(source), Path(output), arguments)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")  # the server's log adds the rest
    init_child()
    warnings.simplefilter("ignore")  # PyTorch's deprecation notices are not the operator's to act on
    _warm_up()
    connection = inherited_socket(1)
    with suppress(ConnectionError):
        connection.sendall(orjson.dumps(listing()) + b"\n")
        serve_forks(connection, partial(_work, EngineSettings.from_json(sys.argv[2])))
    os._exit(0)  # tearing PyTorch down takes a second
