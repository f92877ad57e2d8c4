"""Converts a file in memory, with the converter for its format. Tests and benchmarks start here."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from engine.convert.formats.metadata import with_metadata
from engine.convert.formats.unpack import ModelFile, unpacked
from engine.convert.onnx_import.convert import convert_onnx
from engine.convert.pytorch_import.convert import convert_pytorch
from engine.graph.converted import Converted
from engine.options import Options


def convert(path: Path, options: Options | None = None, examples: Sequence[bytes] = ()) -> Converted:
    with unpacked(path) as model:
        return convert_unpacked(model, options or Options(), examples)


def convert_unpacked(model: ModelFile, options: Options, examples: Sequence[bytes]) -> Converted:
    """Loading a TorchScript file runs its code in this process, so an upload needs the sandbox first."""
    if model.format == "onnx":
        converted = convert_onnx(model.path, options, examples)
    else:
        converted = convert_pytorch(model.path, model.format, options, examples)
    converted.description["warnings"] = [*model.warnings, *converted.description["warnings"]]
    return with_metadata(converted, model)
