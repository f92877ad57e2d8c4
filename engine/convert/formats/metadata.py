"""The text that a file carries beside its program: PyTorch's extra files, and ONNX's `metadata_props`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from engine.convert.formats.archive import UploadZip
from engine.convert.formats.unpack import ModelFile
from engine.errors import GraphferryError, excerpt
from engine.graph.converted import Converted
from engine.tensors.protobuf import field, parts

_METADATA_PROPS, _KEY, _VALUE = 14, 1, 2
"""Field numbers in ONNX's `ModelProto` and `StringStringEntryProto`."""
_MAX_MB = 4
"""For all of a model's entries together, since the server keeps descriptions in memory."""
_MAX_ENTRIES = 1024
_MAX_NAMED = 8


class _Entry(NamedTuple):
    name: bytes
    size: int
    read: Callable[[], bytes]


def with_metadata(converted: Converted, model: ModelFile) -> Converted:
    """Adds `metadata` to the description. A graph that was converted from PyTorch gets it as `metadata_props`."""
    onnx = converted.onnx
    if model.format == "onnx":
        assert onnx is not None
        metadata, left_out = _texts(_properties(onnx.graph))
    else:
        with UploadZip(model.path) as archive:
            metadata, left_out = _texts(_extra_files(archive))
        if onnx and metadata:  # fields that are appended to a protobuf message become part of it
            entries = (field(_KEY, name.encode()) + field(_VALUE, text.encode()) for name, text in metadata.items())
            onnx = onnx._replace(graph=onnx.graph + b"".join(field(_METADATA_PROPS, entry) for entry in entries))
    warnings = [*converted.description["warnings"], *([_left_out_warning(left_out)] if left_out else ())]
    return replace(
        converted, onnx=onnx, description=converted.description | {"metadata": metadata, "warnings": warnings}
    )


def _properties(graph: bytes) -> list[_Entry]:
    entries = parts(memoryview(graph), _METADATA_PROPS)
    pairs = ((b"".join(parts(entry, _KEY)), b"".join(parts(entry, _VALUE))) for entry in entries)
    return [_Entry(name, len(value), partial(bytes, value)) for name, value in pairs]


def _extra_files(archive: UploadZip) -> list[_Entry]:
    """They are in `ROOT/extra/`, or in `extra_files/` in a .pt2 file from before PyTorch 2.8."""
    found = []
    for path, entry in archive.entries.items():
        root, _, rest = path.partition("/")
        if root == "extra_files" or rest.startswith("extra/"):
            name = (rest if root == "extra_files" else rest.removeprefix("extra/")).encode(errors="surrogateescape")
            found.append(_Entry(name, entry.file_size, partial(archive.head, entry, entry.file_size)))
    return found


def _texts(entries: list[_Entry]) -> tuple[dict[str, str], list[bytes]]:
    """The entries that are text, and the names of the rest. The smallest are taken first, up to the limits."""
    kept: dict[bytes, tuple[str, str]] = {}
    room = _MAX_MB << 20
    for entry in sorted(entries, key=lambda entry: len(entry.name) + entry.size)[:_MAX_ENTRIES]:
        with suppress(UnicodeDecodeError, GraphferryError):  # the model is usable without a damaged entry
            if (size := len(entry.name) + entry.size) <= room and b"\0" not in (content := entry.read()):
                kept[entry.name] = entry.name.decode(), content.decode()
                room -= size
    names = [entry.name for entry in entries]
    return dict(kept[name] for name in names if name in kept), [name for name in names if name not in kept]


def _left_out_warning(names: list[bytes]) -> dict[str, str]:
    shown = ", ".join(excerpt(name.decode(errors="replace")) for name in names[:_MAX_NAMED])
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    detail = (
        f"'metadata' leaves out {shown}{more}. It holds only UTF-8 text, up to {_MAX_MB} MiB and {_MAX_ENTRIES} "
        "entries in all. Read the rest from the original file."
    )
    return {"code": "metadata_omitted", "detail": detail}
