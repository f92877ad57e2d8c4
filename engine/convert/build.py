"""One conversion, in a converter process: from a model's folder to a build folder in staging."""

from __future__ import annotations

import os
from pathlib import Path

import orjson

from engine.convert.formats.detect import detect_format
from engine.convert.pipeline import convert
from engine.convert.rebuild.attempt import Attempt
from engine.convert.rebuild.rebuild import compare_with_earlier, rebuild
from engine.convert.revision import revision
from engine.convert.stages import Stage, enter, reporting_to
from engine.errors import Code, GraphferryError
from engine.optimise.aside import tune_aside
from engine.optimise.cuda_kernels import cuda_support
from engine.optimise.optimiser import Optimiser
from engine.options import Options
from engine.store.checksums import file_sha256
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, SERVED_FILE, WEIGHTS_FILE, ModelFolder


def run_job(folder: ModelFolder, build: Path) -> None:
    with reporting_to(build):
        _write_build(folder, build)


def _write_build(folder: ModelFolder, build: Path) -> None:
    request = folder.read_request()
    examples = [folder.example(number).read_bytes() for number in range(len(request["examples"]))]
    options, attempt = Options.from_json(request["options"]), Attempt.read(folder)
    if not (attempt and attempt.method == "correct") and file_sha256(folder.source) != request["sha256"]:
        raise GraphferryError(Code.MODEL_DAMAGED, "The stored source does not match its checksum. Upload it again.")
    converted = rebuild(attempt, folder, options, examples) if attempt else convert(folder.source, options, examples)
    if (
        attempt
        and attempt.method == "convert"
        and (found := compare_with_earlier(converted, folder, options, examples))
    ):
        found.write(build)
    source = converted.description.get("source") or {
        "format": detect_format(folder.source),
        "sha256": request["sha256"],
        "bytes": folder.source.stat().st_size,
    }
    if converted.onnx:
        (build / ONNX_FILE).write_bytes(converted.onnx.graph)
        if converted.onnx.weights:
            os.link(converted.onnx.weights.name, build / WEIGHTS_FILE)
    runtime = "onnxruntime" if converted.onnx else "torch"
    description = {"runtime": runtime, "source": source, **converted.description, "revision": revision()}
    if converted.onnx:
        description["cuda"] = cuda_support(description)
    enter(Stage.TUNE)
    description["batching"] = tune_aside(
        Optimiser(converted.onnx, converted.description, examples), build / SERVED_FILE
    )
    (build / DESCRIPTION_FILE).write_bytes(orjson.dumps(description))
