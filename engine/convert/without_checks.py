"""Writes a stored model's graph without its checks. A stored graph is untrusted, so this runs in a converter."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

from engine.backends.onnxruntime.session import OnnxFiles
from engine.graph.maps import HiddenMaps
from engine.passes.checks import remove_checks
from engine.store.folder import ONNX_FILE


def write_graph(source: Path, output: Path, build: str) -> None:
    """Writes nothing if there is nothing to remove. The build's data file is not read, and fits the new graph too."""
    proto = onnx.load_model_from_string((source / build / ONNX_FILE).read_bytes())
    maps = HiddenMaps.hide(proto)
    model = ir.from_proto(proto)
    if remove_checks(model):
        maps.restore_nodes(model)
        (output / ONNX_FILE).write_bytes(maps.restore_ports(OnnxFiles(ir.to_proto(model).SerializeToString())).graph)
