"""ONNX uploads for tests: written as text, zipped, and converted in this process."""

import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx

from engine.backends.onnxruntime.session import Session
from engine.convert.pipeline import convert
from engine.options import Options


def parsed(graph, opset=21, ir_version=10, domains=""):
    text = f'<ir_version: {ir_version}, opset_import: ["" : {opset}{domains}]> test {graph}'
    return onnx.parser.parse_model(text).SerializeToString()


def with_weights(graph, opset=21, **weights):
    """An output may be given by its name alone."""
    model = onnx.load_from_string(parsed(graph, opset))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return onnx.shape_inference.infer_shapes(model).SerializeToString()


def zipped(entries, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return file.getvalue()


def converted(file, examples=(), **options):
    with tempfile.NamedTemporaryFile() as scratch:
        Path(scratch.name).write_bytes(file)
        return convert(Path(scratch.name), Options(**options), examples)


def run(model, **inputs):
    return Session(model.onnx, threads=1).run(inputs)
