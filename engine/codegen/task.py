"""Writes a stored model's header. A stored graph is untrusted, so this runs in a converter process."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import orjson
import torch

from engine.codegen.header import header_text
from engine.codegen.plan import MAX_WEIGHT_BYTES, plan_header, refuse_weights
from engine.codegen.refusals import Refusals
from engine.convert.formats.unpack import ModelFile, unpacked
from engine.errors import GraphferryError
from engine.importer.interface.discovery import discover
from engine.importer.interface.gradient import gradient_name
from engine.importer.interface.interface import Interface
from engine.importer.interface.outputs import name_outputs, pick
from engine.importer.opening import open_script
from engine.lower.signature.outputs import flatten
from engine.options import Options
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, WEIGHTS_FILE, ModelFolder
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.ports import TensorSpec

_MAX_READ_BYTES = 16 * MAX_WEIGHT_BYTES
"""A graph up to this size is read even if it is too large, so that the error lists its other problems too."""


def write_header(source: Path, output: Path, build: str, namespace: str, filename: str) -> None:
    folder = ModelFolder(source)
    graph, weights = source / build / ONNX_FILE, source / build / WEIGHTS_FILE
    if (size := sum(path.stat().st_size for path in (graph, weights) if path.exists())) > _MAX_READ_BYTES:
        refusals = Refusals()
        refuse_weights(size, refusals)
        refusals.raise_any()
    description = orjson.loads((source / build / DESCRIPTION_FILE).read_bytes())
    inputs, outputs = ([TensorSpec.from_json(entry) for entry in description[side]] for side in ("inputs", "outputs"))
    free = {(at, axis) for spec in inputs for at, axis in enumerate(spec.shape or ()) if not isinstance(axis, int)}
    needs_sizes = len(free) > 1 or any(at for at, _ in free)
    model = ir.from_proto(onnx.load_model_from_string(graph.read_bytes()))
    sizes = {}
    if needs_sizes:
        with unpacked(folder.source) as file:
            sizes = _example_sizes(folder, file, inputs)
    try:
        plan = plan_header(model, inputs, outputs, sizes)
    except GraphferryError as error:
        if (precision := description.get("precision")) not in ("float16", "int8"):
            raise
        cause = f"A header is float32, and this model is {precision}. Convert its file again without 'precision'."
        raise GraphferryError(error.code, f"{cause} {error.detail}", **error.extra) from None
    (output / filename).write_text(header_text(plan, namespace))


def _example_sizes(
    folder: ModelFolder, file: ModelFile, inputs: Sequence[TensorSpec]
) -> dict[str, Sequence[int | None]]:
    """The example's shapes, or those that the file was traced with. None for an axis that is declared dynamic."""
    request = folder.read_request()
    options = Options.from_json(request["options"])
    examples = [folder.example(0).read_bytes()] if request["examples"] else []
    if file.format == "onnx":
        return _of_example(examples[0], inputs) if examples else {}
    interface = discover(open_script(file.path, file.format, options.method), options.signature, examples)
    sizes: dict[str, Sequence[int | None]] = {}
    for entry, example in zip(interface.inputs, interface.examples[0], strict=True):
        if isinstance(example, torch.Tensor):
            sizes[entry.name] = [axis if isinstance(axis, int) else None for axis in entry.axes or example.shape]
    return (_of_upstream_gradients(interface) if options.gradient else {}) | sizes


def _of_upstream_gradients(interface: Interface) -> dict[str, Sequence[int | None]]:
    result = interface.example_result
    labels = {path: label for path, (label, _) in flatten(result).items()}
    outputs = name_outputs(labels, result, [entry.name for entry in interface.inputs])
    values = {gradient_name(output.name): pick(result, output.path) for output in outputs}
    return {name: value.shape for name, value in values.items() if isinstance(value, torch.Tensor)}


def _of_example(content: bytes, inputs: Sequence[TensorSpec]) -> dict[str, Sequence[int | None]]:
    with suppress(GraphferryError):
        given = read_inputs(inputs, read_arguments(content, [spec.name for spec in inputs], "Example"))
        return {name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)}
    return {}
