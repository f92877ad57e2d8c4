"""The forkserver that converters are forked from, so that each starts with PyTorch imported and warmed up.

A converter enters the sandbox and runs one task. If that fails, it writes the error to a file in its output folder.
"""

from __future__ import annotations

import errno
import gc
import logging
import os
import pkgutil
import re
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import orjson
import torch

import engine.convert.build  # noqa: F401 - the usual task, which each converter would otherwise import
from engine.convert.onnx_import.opsets import served_opsets
from engine.convert.pipeline import convert
from engine.convert.revision import revision
from engine.convert.service.validate_artifacts import DISK_FULL_EXIT, ERROR_FILE, too_much_written
from engine.errors import Code, GraphferryError, disk_full, summarise
from engine.lower.support import supported_operators
from engine.process.forkserver import serve_forks
from engine.process.spawn import inherited_socket, init_child
from engine.sandbox.enter import confine
from engine.sandbox.threads import affordable_threads
from engine.settings import EngineSettings
from engine.torch_private import trace

_NICENESS = 10
"""Gives inference priority over conversion."""
_NO_MEMORY = re.compile(r"can't allocate memory|(Failed|Unable) to allocate|bad_alloc|Cannot allocate memory")


def _warm_up() -> None:
    """Runs one small conversion, to fill the caches and do the lazy imports that every converter needs."""
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    layers = [torch.nn.Conv1d(2, 2, 2), torch.nn.GELU(), torch.nn.Flatten(), torch.nn.Linear(4, 2), torch.nn.Softmax(1)]
    with tempfile.NamedTemporaryFile() as file:
        # Checking the trace would import torch.distributed.tensor, which is slow.
        trace(torch.nn.Sequential(*layers), torch.ones(1, 2, 3), check_trace=False).save(file.name)
        convert(Path(file.name))
    revision()
    served_opsets()
    gc.freeze()


def _run_task(settings: EngineSettings, message: bytes, _: list[int]) -> int:
    """Runs in the forked converter, and returns its exit code."""
    os.nice(_NICENESS)
    torch.set_num_threads(affordable_threads(settings))
    function, source, output, arguments = orjson.loads(message)
    confine(settings, [Path(source)], [Path(output)], forks=True)
    tempfile.tempdir = os.environ["TMPDIR"] = output  # on the store's disk, and deleted with the task's folder
    try:
        pkgutil.resolve_name(function)(Path(source), Path(output), *arguments)
        return 0
    except Exception as error:
        failure = _explain(error, settings)
    try:
        Path(output, ERROR_FILE).write_bytes(orjson.dumps(failure.to_json()))
    except OSError:
        return DISK_FULL_EXIT
    return 0


def _explain(error: Exception, settings: EngineSettings) -> GraphferryError:
    """Reports a resource limit as the cause, even if the code that hit it blamed the model or its input."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return disk_full()
        if isinstance(cause, OSError) and cause.errno == errno.EFBIG:
            return too_much_written(settings)
        if isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)):
            return GraphferryError(
                Code.LIMIT_EXCEEDED,
                f"The model asked for more memory than the {settings.process_memory >> 20} MiB "
                "that a conversion may have. "
                "Use a smaller example, or raise --process-memory-mb.",
            )
        cause = cause.__context__
    if isinstance(error, RecursionError):
        detail = "The model's calls or values nest too deeply to follow, whatever --max-nesting is. Flatten them."
        return GraphferryError(Code.LIMIT_EXCEEDED, detail)
    if isinstance(error, GraphferryError):
        return error
    logging.getLogger("graphferry").error("A conversion failed", exc_info=error)
    return GraphferryError(Code.INTERNAL_ERROR, f"The converter failed: {summarise(error)}. Please report it.")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")  # the server's log adds the rest
    init_child()
    warnings.simplefilter("ignore")  # an operator can do nothing about PyTorch's deprecation notices
    _warm_up()
    connection = inherited_socket(1)
    with suppress(ConnectionError):
        connection.sendall(orjson.dumps(supported_operators()) + b"\n")
        serve_forks(connection, partial(_run_task, EngineSettings.from_json(sys.argv[2])))
    os._exit(0)  # tearing PyTorch down takes a second
