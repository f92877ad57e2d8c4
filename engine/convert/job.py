"""One conversion, in a converter process: from a model's folder to a build folder in staging."""

from __future__ import annotations

import errno
import logging
from pathlib import Path

import orjson

from engine.convert.pipeline import convert
from engine.convert.recognise import recognise
from engine.convert.revision import revision
from engine.convert.runner import ERROR_FILE
from engine.errors import Code, GraphferryError, disk_full, summarise
from engine.options import Options
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, ModelFolder


def run_job(folder: ModelFolder, build: Path) -> None:
    try:
        _write_build(folder, build)
        return
    except GraphferryError as error:
        failure = error
    except MemoryError:
        failure = GraphferryError(Code.LIMIT_EXCEEDED, "The conversion ran out of memory. Use a smaller example.")
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            failure = disk_full()
        else:
            logging.getLogger("graphferry").exception("A conversion failed")
            failure = GraphferryError(
                Code.INTERNAL_ERROR, f"The converter failed: {summarise(error)}. Please report it."
            )
    (build / ONNX_FILE).unlink(missing_ok=True)
    (build / ERROR_FILE).write_bytes(orjson.dumps(failure.to_json()))


def _write_build(folder: ModelFolder, build: Path) -> None:
    request = folder.read_request()
    examples = [folder.example(number).read_bytes() for number in range(len(request["examples"]))]
    converted = convert(folder.source, Options.from_json(request["options"]), examples)
    source = {"format": recognise(folder.source), "sha256": request["sha256"], "bytes": folder.source.stat().st_size}
    (build / ONNX_FILE).write_bytes(converted.onnx)
    description = {"runtime": "onnxruntime", "source": source, **converted.description, "revision": revision()}
    (build / DESCRIPTION_FILE).write_bytes(orjson.dumps(description))
