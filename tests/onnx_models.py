"""ONNX uploads for tests: written as text, zipped, and converted in this process."""

import io
import tempfile
import zipfile
from pathlib import Path

import onnx

from engine.convert.pipeline import convert
from engine.options import Options
from engine.runtimes.onnx_runtime import Session


def parsed(graph, opset=21, ir_version=10, domains=""):
    text = f'<ir_version: {ir_version}, opset_import: ["" : {opset}{domains}]> test {graph}'
    return onnx.parser.parse_model(text).SerializeToString()


def zipped(entries, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return file.getvalue()


def converted(file, **options):
    with tempfile.NamedTemporaryFile() as scratch:
        Path(scratch.name).write_bytes(file)
        return convert(Path(scratch.name), Options(**options))


def run(model, **inputs):
    return Session(model.onnx, threads=1).run(inputs)
