"""The process that PyTorch workers are forked from, so that each starts with PyTorch imported, and shares its memory.

It runs nothing in PyTorch: neither CUDA nor a thread pool would survive a fork.
"""

from __future__ import annotations

import ctypes
import logging
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import orjson

from engine.process.forkserver import serve_forks
from engine.process.spawn import inherited_socket, init_child
from engine.sandbox.enter import confine_to
from engine.worker import torch_worker

_ARGUMENTS_FIELD = 45
"""The field of /proc/self/stat, counted from after the process's name, where the command line's addresses begin."""


def _work(request: bytes, descriptors: list[int]) -> int:
    """Runs in the fork. The descriptors are the worker's standard error and its sockets."""
    (sandbox, *arguments), (errors, *sockets) = orjson.loads(request), descriptors
    os.dup2(errors, 2)
    os.close(errors)
    sys.argv[1:] = [*map(str, sockets), *arguments]
    _set_title(torch_worker.__name__)
    confine_to(sandbox)
    torch_worker.main()


def _set_title(module: str) -> None:
    """Overwrites the command line on Linux, so that `ps` and the metrics can tell a worker from the forkserver."""
    with suppress(OSError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2])
        title = os.fsencode(f"{sys.executable}\0{module}")
        if len(title) < end - start:
            ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")  # the server's log adds the rest
    init_child()
    warnings.simplefilter("ignore")  # PyTorch's deprecation notices are not the operator's to act on
    with suppress(ConnectionError):
        serve_forks(inherited_socket(1), _work)
    os._exit(0)  # tearing PyTorch down takes a second
