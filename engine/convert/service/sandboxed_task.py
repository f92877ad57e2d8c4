"""One task in a converter process: it confines itself, does the work, and leaves a file that says why if it fails."""

from __future__ import annotations

import errno
import logging
import os
import pkgutil
import re
import tempfile
from pathlib import Path
from typing import Any

import orjson

from engine.convert.service.validate_artifacts import DISK_FULL_EXIT, ERROR_FILE, too_much_written
from engine.errors import Code, GraphferryError, disk_full, summarise
from engine.sandbox.enter import confine
from engine.settings import EngineSettings

_NO_MEMORY = re.compile(r"can't allocate memory|(Failed|Unable) to allocate|bad_alloc|Cannot allocate memory")


def perform(settings: EngineSettings, function: str, source: Path, output: Path, arguments: list[Any]) -> int:
    """Gives the process's exit code."""
    confine(settings, [source], [output], forks=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(output)  # on the store's disk, and swept with the job
    try:
        pkgutil.resolve_name(function)(source, output, *arguments)
        return 0
    except Exception as error:
        failure = _explain(error, settings)
    try:
        (output / ERROR_FILE).write_bytes(orjson.dumps(failure.to_json()))
    except OSError:
        return DISK_FULL_EXIT
    return 0


def _explain(error: Exception, settings: EngineSettings) -> GraphferryError:
    """A limit is named as the cause even where the code that met it blamed the model or its input."""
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
