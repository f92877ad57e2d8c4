"""Finds damage to a model's files. These functions read whole files, so call them in a thread."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from engine.store.folder import (
    CHECKSUMS_FILE,
    DESCRIPTION_FILE,
    ONNX_FILE,
    REVIEW_FILE,
    ModelFolder,
    Review,
    write_atomically,
)
from engine.store.summary import UNREADABLE, read_summary

_UNCHECKED_FIELDS = ("revision", "verification")
"""Fields of the description that only record how a build was made. No answer depends on them."""


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(build: Path) -> None:
    """Also saves the summary, so that a model's inputs and outputs are still known if its description is damaged."""
    files = [path for path in build.rglob("*") if path.is_file()]
    names = [str(path.relative_to(build)) for path in files if not path.name.startswith((CHECKSUMS_FILE, REVIEW_FILE))]
    content = {"sha256": {name: _digest(build, name) for name in names}, "summary": read_summary(build).text.decode()}
    write_atomically(build / CHECKSUMS_FILE, orjson.dumps(content))


def damaged_build_file(folder: ModelFolder, build: Path) -> str | None:
    """The name of the first damaged file that answers depend on. Builds of formats 1 and 2 have no checksums."""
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
    """Checks request.json against the model's id, and the source and processing files against its digests."""
    path = folder.request
    try:
        if file_sha256(path).startswith(folder.path.name):
            request = folder.read_request()
            digests = {folder.processing_file(name): digest for name, digest in request.get("processing", {}).items()}
            for path, digest in {folder.source: request["sha256"], **digests}.items():
                if file_sha256(path) != digest:
                    return path.name
            return None
    except UNREADABLE:
        pass
    return path.name


def _digest(build: Path, name: str) -> str:
    if name != DESCRIPTION_FILE:
        return file_sha256(build / name)
    fields = orjson.loads((build / name).read_bytes())
    return hashlib.sha256(orjson.dumps({k: v for k, v in fields.items() if k not in _UNCHECKED_FIELDS})).hexdigest()
