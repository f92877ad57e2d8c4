"""The converter's revision. A stored model with another revision is rebuilt."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

_ENGINE = Path(__file__).resolve().parent.parent
_SOURCES = (
    "convert/**/*.py",
    "export/**/*.py",
    "lower/**/*.py",
    "verify/**/*.py",
    "tune/**/*.py",
    "precision/**/*.py",
    "runtimes/onnx_runtime.py",
    "describe.py",
)
_LIBRARIES = ("torch", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu")


@cache
def revision() -> str:
    """A digest of the converter's source and its libraries' versions, so that nobody has to remember to raise it."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _SOURCES for path in _ENGINE.glob(pattern)):
        digest.update(path.read_bytes())
    for library in _LIBRARIES:
        digest.update(str([found.version for found in metadata.distributions(name=library)][:1]).encode())
    return digest.hexdigest()[:12]
