"""The files of one model. An upload is staged in the same layout, and then renamed into the store."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson

from engine.options import Options

ONNX_FILE, WEIGHTS_FILE, DESCRIPTION_FILE = "model.onnx", "model.onnx.data", "model.json"
SERVED_FILE = "served.onnx"
"""A fused copy, for workers on the CPU."""
REVIEW_FILE, CHECKSUMS_FILE = "review.json", "checksums.json"
_BUILD = re.compile(r"build-([1-9][0-9]*)")


@dataclass(frozen=True)
class Review:
    """The outcome of the latest try to rebuild a model. It lies in the build that came out of that try, or stayed."""

    revision: str
    """Of the converter that tried."""
    fault: str | None = None
    """Why the model has no right ONNX graph, if its graph was shown to be wrong."""

    def write(self, build: Path) -> None:
        unfinished = build / f"{REVIEW_FILE}.new"
        unfinished.write_bytes(orjson.dumps(self))
        flush(unfinished)
        unfinished.rename(build / REVIEW_FILE)
        flush(build)

    @classmethod
    def read(cls, build: Path) -> Review | None:
        try:
            return cls(**orjson.loads((build / REVIEW_FILE).read_bytes()))
        except FileNotFoundError:
            return None


@dataclass(frozen=True)
class BuildSpec:
    """What was asked for. A model's id depends on that alone."""

    source_sha256: str
    example_sha256s: list[str]
    options: Options

    def text(self) -> bytes:
        fields = {"sha256": self.source_sha256, "examples": self.example_sha256s, "options": self.options.to_json()}
        return orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)

    @property
    def id(self) -> str:
        return hashlib.sha256(self.text()).hexdigest()[:16]

    def settled(self) -> BuildSpec:
        """The order under which a model is stored if it converts: `auto` then leaves no mark on the id."""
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
        """If it exists, the model's requests are never merged."""
        return self.path / "no-batching"

    @property
    def keep(self) -> Path:
        """If it exists, the model was stored without a name, and so outlasts any name that it is given."""
        return self.path / "keep"

    def example(self, number: int) -> Path:
        return self.path / f"example-{number}"

    def build(self, number: int) -> Path:
        return self.path / f"build-{number}"

    def builds(self) -> list[int]:
        """Oldest first. The last one serves. Anything else, such as `build-1.bak`, is left alone."""
        matches = (_BUILD.fullmatch(path.name) for path in self.path.glob("build-*") if path.is_dir())
        return sorted(int(match[1]) for match in matches if match)

    def link_upload(self, other: ModelFolder) -> None:
        """Gives `other` this source and its examples. They then outlive this folder, and take no more space."""
        for path in (self.source, *self.path.glob("example-*")):
            os.link(path, other.path / path.name)

    def write_request(self, order: BuildSpec) -> None:
        self.request.write_bytes(order.text())

    def read_request(self) -> dict[str, Any]:
        return dict(orjson.loads(self.request.read_bytes()))


def flush(path: Path) -> None:
    """Forces a file, or a folder's own entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        flush(path)
