"""The way in."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from engine.convert.onnx_upload import convert_onnx
from engine.convert.recognise import recognise
from engine.convert.result import Converted
from engine.convert.torchscript import convert_torchscript
from engine.options import Options


def convert(path: Path, options: Options | None = None, examples: Sequence[bytes] = ()) -> Converted:
    """Converts the file in this process. Loading a TorchScript file runs its code."""
    converter = convert_torchscript if recognise(path) == "torchscript" else convert_onnx
    return converter(path, options or Options(), examples)
