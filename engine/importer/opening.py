"""Opens a TorchScript or `.pt2` file as a `Script`."""

from __future__ import annotations

from pathlib import Path

from engine.importer.ir.script import Script
from engine.importer.pt2.program import ExportedProgram
from engine.importer.torchscript.program import TorchScript


def open_script(path: Path, file_format: str, method: str | None, device: str = "cpu") -> Script:
    return ExportedProgram(path, method) if file_format == "pt2" else TorchScript(path, method, device)
