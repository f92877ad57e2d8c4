"""Opens either of PyTorch's kinds of file."""

from __future__ import annotations

from pathlib import Path

from engine.importer.ir.script import Script
from engine.importer.pt2.program import Exported
from engine.importer.torchscript.program import TorchScript


def open_script(path: Path, file_format: str, method: str | None, device: str = "cpu") -> Script:
    return Exported(path, method) if file_format == "pt2" else TorchScript(path, method, device)
