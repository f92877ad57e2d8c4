"""The task that a converter process runs: builds a model's uploaded source into the files that are stored."""

from __future__ import annotations

import hashlib
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from engine.backends.openvino.parts import PARTS_FILE
from engine.backends.state import StatePlan
from engine.convert.cpu_cache import write_cpu_cache
from engine.convert.declared_state import declared_state
from engine.convert.formats.unpack import unpacked
from engine.convert.gpu_files import write_gpu_files
from engine.convert.pipeline import convert_unpacked
from engine.convert.processing.files import ProcessingFiles
from engine.convert.rebuild.attempt import RebuildAttempt
from engine.convert.rebuild.rebuild import compare_with_earlier, earlier_as_upload, rebuild
from engine.convert.revision import revision
from engine.convert.stages import Stage, enter, reporting_to
from engine.errors import Code, GraphferryError
from engine.optimise.cuda_kernels import cuda_support
from engine.optimise.optimiser import UNANALYSED, Optimiser
from engine.options import Options
from engine.process.forked import try_forked
from engine.store.checksums import file_sha256
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, SERVED_FILE, UNPACKED_FILE, WEIGHTS_FILE, ModelFolder
from engine.tensors.tables import explaining_tables

_OPTIMISE_TIMEOUT = 60


def build(model_folder: Path, output: Path) -> None:
    """Converts the source, optimises the graph, writes the build to `output`, and caches it for this CPU."""
    folder = ModelFolder(model_folder)
    request, attempt = folder.read_request(), RebuildAttempt.read(folder)  # there is an attempt only in a rebuild
    options, method = Options.from_json(request["options"]), attempt and attempt.method
    examples = [folder.example(number).read_bytes() for number in range(len(request["examples"]))]
    # A one-step inference's inputs are staged as the example, but the model is stored under another digest.
    is_private = request["examples"] != [hashlib.sha256(example).hexdigest() for example in examples]
    if method != "correct" and file_sha256(folder.source) != request["sha256"]:  # correcting does not read the source
        raise GraphferryError(Code.MODEL_DAMAGED, "The stored source does not match its checksum. Upload it again.")

    processing = ProcessingFiles(folder, request.get("processing", {}), options)
    with reporting_to(output):
        enter(Stage.DETECT)
        upload = earlier_as_upload(folder) if method == "correct" else nullcontext(folder.source)
        with upload as path, unpacked(path) as model:
            make = partial(rebuild, attempt, folder) if attempt else convert_unpacked
            with explaining_tables(examples):
                result, examples = processing.convert(model, partial(make, model, options), examples)
            if method == "convert" and (comparison := compare_with_earlier(result, folder, model, options, examples)):
                comparison.write(output)
            if not result.onnx and model.path != path:
                os.link(model.path, output / UNPACKED_FILE)
        if options.state and not options.gradient:
            result.description.update(declared_state(result.description, options.state, examples))
        enter(Stage.OPTIMISE)
        optimiser = Optimiser(result.onnx, result.description, examples)
        batching, fused_graph = _optimise(optimiser)
        if result.onnx and StatePlan.of(result.description):
            axes = try_forked("The batching analysis of sequences", optimiser.sequence_axes, _OPTIMISE_TIMEOUT)
            result.description["state_plan"] = result.description.get("state_plan", {}) | (axes or {})

    source = result.description.get("source") or {  # a corrected graph keeps the earlier build's
        "format": model.format,
        "sha256": request["sha256"],
        "bytes": folder.source.stat().st_size,
    }
    description = {"runtime": result.runtime, "source": source, **result.description, "revision": revision()}
    if result.onnx:
        description["cuda"] = cuda_support(description)
        (output / ONNX_FILE).write_bytes(result.onnx.graph)
        if result.onnx.weights:
            os.link(result.onnx.weights.name, output / WEIGHTS_FILE)
    if result.openvino:
        (output / PARTS_FILE).write_bytes(result.openvino)
    processing.write(output)
    if fused_graph:
        (output / SERVED_FILE).write_bytes(fused_graph)
    (output / DESCRIPTION_FILE).write_bytes(orjson.dumps(description | {"batching": batching}))

    example = result.example or next(iter(examples), None)
    del result, optimiser, fused_graph  # the next steps load their own copies of the weights
    write_cpu_cache(output)
    write_gpu_files(output, folder.source, example, is_private=is_private)


def _optimise(optimiser: Optimiser) -> tuple[dict[str, Any], bytes | None]:
    """Returns whether the model can be batched, and its fused graph if it has one.

    This is forked, so that a crash on synthetic inputs or a slow analysis loses only the optimisation. Both steps share
    one child, and so one parsed graph and one session. If that child fails, the batching analysis is retried alone.
    """
    if both := try_forked("Optimising", lambda: (optimiser.batching(), optimiser.fused_graph()), _OPTIMISE_TIMEOUT):
        return both
    batching = try_forked("The batching analysis", optimiser.batching, _OPTIMISE_TIMEOUT)
    return batching or {"possible": False, "reason": UNANALYSED}, None
