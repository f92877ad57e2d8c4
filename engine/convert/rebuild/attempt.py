"""The messages between the rebuilder and a converter. They are files, so that they also reach a cluster's nodes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import orjson

from engine.store.folder import ModelFolder

REFUTES = "refutes_earlier_build"
"""A key in a converter's error, set if the input that failed also gets a wrong answer from the earlier graph."""
_FILE, _COMPARISON_FILE = "attempt.json", "comparison.json"
_MAX_COMPARISON_BYTES = 1 << 12


@dataclass(frozen=True)
class RebuildAttempt:
    method: Literal["convert", "correct", "pytorch"] = "convert"
    """Whether to convert the source, correct the earlier graph's kernels, or serve the source with PyTorch."""
    exhaustive: bool = False
    """Whether verification runs every probe, whatever the work."""
    cause: str = ""
    """Why an earlier attempt could not convert the source."""

    def write(self, folder: ModelFolder) -> None:
        (folder.path / _FILE).write_bytes(orjson.dumps(self))

    @classmethod
    def read(cls, folder: ModelFolder) -> RebuildAttempt | None:
        path = folder.path / _FILE
        return cls(**orjson.loads(path.read_bytes())) if path.exists() else None


@dataclass(frozen=True)
class BuildComparison:
    """The result of comparing a new build with the one that it would replace."""

    may_replace: bool
    detail: str

    def write(self, build: Path) -> None:
        (build / _COMPARISON_FILE).write_bytes(orjson.dumps(self))

    @classmethod
    def read(cls, build: Path) -> BuildComparison | None:
        try:
            with (build / _COMPARISON_FILE).open("rb") as file:
                fields = orjson.loads(file.read(_MAX_COMPARISON_BYTES))
            return cls(fields["may_replace"] is True, str(fields["detail"]))
        except (OSError, ValueError, TypeError, KeyError):
            return None


def earlier_file(folder: ModelFolder, name: str) -> Path:
    """The path at which the converter finds the earlier build's file `name`."""
    return folder.path / f"earlier-{name}"
