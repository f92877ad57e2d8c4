"""Converts a file in memory, with the converter for its format. Tests, benchmarks and rebuilds also start here."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from engine.convert.formats.metadata import with_metadata
from engine.convert.formats.unpack import unpacked
from engine.convert.onnx_import.convert import convert_onnx
from engine.convert.pytorch_import.convert import convert_pytorch
from engine.convert.stages import Stage, enter
from engine.graph.converted import Converted
from engine.options import Options


def convert(path: Path, options: Options | None = None, examples: Sequence[bytes] = ()) -> Converted:
    """Loading a TorchScript file runs its code in this process, so an upload needs the sandbox first."""
    enter(Stage.DETECT)
    with unpacked(path) as model:
        if model.format == "onnx":
            converted = convert_onnx(model.path, options or Options(), examples)
        else:
            converted = convert_pytorch(model.path, model.format, options or Options(), examples)
        converted.description["warnings"] = [*model.warnings, *converted.description["warnings"]]
        return with_metadata(converted, model)
