"""The files of one model. An upload is staged in the same layout, and then renamed into the store."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import orjson

from engine.options import PROCESSING_FIELDS, Options

ONNX_FILE, WEIGHTS_FILE, DESCRIPTION_FILE = "model.onnx", "model.onnx.data", "model.json"
SERVED_FILE = "served.onnx"
"""The graph with fused operators, for CPU workers."""
CUDA_FILE, PROBES_FILE = "cuda.onnx", "probes"
"""For GPU workers: the graph with its corrections for CUDA, and the inputs and results to check the model with."""
UNPACKED_FILE = "unpacked"
"""The file that PyTorch runs, if the upload is a zip around it."""
REVIEW_FILE, CHECKSUMS_FILE = "review.json", "checksums.json"
_BUILD = re.compile(r"build-([1-9][0-9]*)")


@dataclass(frozen=True)
class Review:
    """The outcome of the latest attempt to rebuild a model. It is stored in the build that serves afterwards."""

    revision: str
    """Of the converter that made the attempt."""
    fault: str | None = None
    """Set if the model's ONNX graph was shown to be wrong: why no correct one could be built."""

    def write(self, build: Path) -> None:
        write_atomically(build / REVIEW_FILE, orjson.dumps(self))
        flush(build)

    @classmethod
    def read(cls, build: Path) -> Review | None:
        try:
            return cls(**orjson.loads((build / REVIEW_FILE).read_bytes()))
        except FileNotFoundError:
            return None


@dataclass(frozen=True)
class BuildSpec:
    """Everything that a conversion depends on. It is stored as request.json, and the model's id is its digest."""

    source_sha256: str
    example_sha256s: list[str]
    options: Options
    processing_sha256s: dict[str, str] = field(default_factory=dict)
    """By a key of `PROCESSING_FIELDS`."""

    def text(self) -> bytes:
        fields = {"sha256": self.source_sha256, "examples": self.example_sha256s, "options": self.options.to_json()}
        fields |= {"processing": self.processing_sha256s} if self.processing_sha256s else {}
        return orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)

    @property
    def id(self) -> str:
        return hashlib.sha256(self.text()).hexdigest()[:16]

    def canonical(self) -> BuildSpec:
        """The spec to store a model under if it converts to ONNX, so that `runtime=auto` does not change its id."""
        return replace(self, options=replace(self.options, runtime=None)) if self.options.runtime == "auto" else self


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    @property
    def source(self) -> Path:
        return self.path / "source"

    @property
    def request(self) -> Path:
        return self.path / "request.json"

    @property
    def no_batching(self) -> Path:
        """If it exists, the model's requests are never batched."""
        return self.path / "no-batching"

    @property
    def keep(self) -> Path:
        """If it exists, the model was stored without a name, so deleting its names does not delete it."""
        return self.path / "keep"

    @property
    def name_pending(self) -> Path:
        """Exists from just before a new model is renamed into the store until its first name is committed."""
        return self.path / "name-pending"

    def example(self, number: int) -> Path:
        return self.path / f"example-{number}"

    def processing_file(self, name: str) -> Path:
        """`name` is a key of `PROCESSING_FIELDS`."""
        return self.path / name

    def processing_files(self) -> list[Path]:
        return [path for path in map(self.processing_file, PROCESSING_FIELDS) if path.exists()]

    def build(self, number: int) -> Path:
        return self.path / f"build-{number}"

    def builds(self) -> list[int]:
        """The builds' numbers, oldest first. Other entries, such as `build-1.bak`, are ignored."""
        matches = (_BUILD.fullmatch(path.name) for path in self.path.glob("build-*") if path.is_dir())
        return sorted(int(match[1]) for match in matches if match)

    def latest_build(self) -> Path:
        """The build that serves. If there is none, a path that does not exist."""
        return self.build(max(self.builds(), default=0))

    def link_upload(self, other: ModelFolder) -> None:
        """Hard-links the uploaded files into `other`, where they outlive this folder and take no more space."""
        for path in (self.source, *self.path.glob("example-*"), *self.processing_files()):
            os.link(path, other.path / path.name)

    def write_request(self, spec: BuildSpec) -> None:
        self.request.write_bytes(spec.text())

    def read_request(self) -> dict[str, Any]:
        return dict(orjson.loads(self.request.read_bytes()))


def flush(path: Path) -> None:
    """Forces a file, or a folder's own entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f"{path.name}.new")
    unfinished.write_bytes(content)
    flush(unfinished)
    unfinished.rename(path)


def flush_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        flush(path)
