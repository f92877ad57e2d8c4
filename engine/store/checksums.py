"""Finds damage to a model's files. These functions read whole files, so they are for threads."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from engine.store.folder import CHECKSUMS_FILE, DESCRIPTION_FILE, ONNX_FILE, REVIEW_FILE, ModelFolder, Review, flush
from engine.store.summary import UNREADABLE, read_summary

_UNCHECKED_FIELDS = ("revision", "verification")
"""They say how a build was made, and no answer depends on them."""


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(build: Path) -> None:
    """With a copy of the summary, so that a model whose description is damaged keeps its inputs and outputs."""
    files = [path for path in build.rglob("*") if path.is_file()]
    names = [str(path.relative_to(build)) for path in files if not path.name.startswith((CHECKSUMS_FILE, REVIEW_FILE))]
    content = {"sha256": {name: _digest(build, name) for name in names}, "summary": read_summary(build).text.decode()}
    unfinished = build / f"{CHECKSUMS_FILE}.new"
    unfinished.write_bytes(orjson.dumps(content))
    flush(unfinished)
    unfinished.rename(build / CHECKSUMS_FILE)


def damaged_build_file(folder: ModelFolder, build: Path) -> str | None:
    """The first file that answers depend on and that is not as it was written. Earlier formats have no checksums."""
    name = DESCRIPTION_FILE
    try:
        runs_source = read_summary(build).fields()["runtime"] == "torch"
        name = REVIEW_FILE
        Review.read(build)
        name = CHECKSUMS_FILE
        digests: dict[str, Any] = {}
        with suppress(FileNotFoundError):
            digests = orjson.loads((build / name).read_bytes())["sha256"]
        for name, digest in digests.items():
            if _digest(build, name) != digest:
                return name
    except UNREADABLE:
        return name
    if runs_source:
        return damaged_upload_file(folder)
    return None if (build / ONNX_FILE).is_file() else ONNX_FILE


def damaged_upload_file(folder: ModelFolder) -> str | None:
    """The id is the checksum of the request, which holds that of the source."""
    path = folder.request
    try:
        if file_sha256(path).startswith(folder.path.name):
            path = folder.source
            if file_sha256(path) == folder.read_request()["sha256"]:
                return None
    except UNREADABLE:
        pass
    return path.name


def _digest(build: Path, name: str) -> str:
    if name != DESCRIPTION_FILE:
        return file_sha256(build / name)
    fields = orjson.loads((build / name).read_bytes())
    return hashlib.sha256(orjson.dumps({k: v for k, v in fields.items() if k not in _UNCHECKED_FIELDS})).hexdigest()
