"""What a converter is told about a model that is stored already. It is a file, so it reaches a cluster's nodes too."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import orjson

from engine.store.folder import ModelFolder

REFUTES = "refutes_earlier_build"
"""A key of a converter's error: what it found shows that the earlier graph is wrong too."""
_FILE, _COMPARISON_FILE = "attempt.json", "comparison.json"
_MAX_COMPARISON_BYTES = 1 << 12


@dataclass(frozen=True)
class Attempt:
    method: Literal["convert", "correct", "pytorch"] = "convert"
    """Converts the source, corrects the earlier graph's kernels, or describes the source for PyTorch to run."""
    exhaustive: bool = False
    """Verification leaves no probe out."""
    cause: str = ""
    """Why the source did not convert."""

    def write(self, folder: ModelFolder) -> None:
        (folder.path / _FILE).write_bytes(orjson.dumps(self))

    @classmethod
    def read(cls, folder: ModelFolder) -> Attempt | None:
        path = folder.path / _FILE
        return cls(**orjson.loads(path.read_bytes())) if path.exists() else None


@dataclass(frozen=True)
class Comparison:
    """Of a new build with the one that it is to replace."""

    may_replace: bool
    detail: str

    def write(self, build: Path) -> None:
        (build / _COMPARISON_FILE).write_bytes(orjson.dumps(self))

    @classmethod
    def read(cls, build: Path) -> Comparison | None:
        try:
            with (build / _COMPARISON_FILE).open("rb") as file:
                fields = orjson.loads(file.read(_MAX_COMPARISON_BYTES))
            return cls(fields["may_replace"] is True, str(fields["detail"]))
        except (OSError, ValueError, TypeError, KeyError):
            return None


def earlier_file(folder: ModelFolder, name: str) -> Path:
    """Where the converter finds that file of the earlier build."""
    return folder.path / f"earlier-{name}"
