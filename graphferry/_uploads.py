"""Opens a model's file for uploading. An ONNX file with external weights is zipped together with them."""

from __future__ import annotations

import mmap
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_LOCATION = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])")
"""A tensor's external-data entry, up to its value's length. A search also finds those of subgraphs and attributes."""


def weights_of(path: Path) -> dict[str, Path]:
    """An ONNX model's external data files, by the names that it uses. Files outside its folder are left out."""
    with path.open("rb") as file:
        if file.read(2) in (b"PK", b""):
            return {}
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            spans = [(found.end(), _varint(found[1])) for found in _LOCATION.finditer(content)]
            names = {os.fsdecode(content[start : start + length]) for start, length in spans}
    homes = (path.parent.resolve(), path.resolve().parent)  # a model hub's cache links each file to a common folder
    plain = (name for name in sorted(names) if name.isprintable() and not {"..", "/"} & {*Path(name).parts})
    files = {name: path.parent / name for name in plain if os.path.isfile(path.parent / name)}  # noqa: PTH113
    return {name: file for name, file in files.items() if any(map(file.resolve().is_relative_to, homes))}


def _varint(encoded: bytes) -> int:
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(encoded))


@contextmanager
def open_model(path: Path) -> Iterator[IO[bytes]]:
    if not (weights := weights_of(path)):
        with path.open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile() as bundle:
        with zipfile.ZipFile(bundle, "w") as archive:
            for name, member in {"model.onnx": path, **weights}.items():
                entry = zipfile.ZipInfo(name)  # with no date, so that the same files get the same id
                with member.open("rb") as file, archive.open(entry, "w", force_zip64=True) as packed:
                    shutil.copyfileobj(file, packed)
        yield bundle
