"""Detects a file's format from its content, without running any of it."""

from __future__ import annotations

import io
import re
from pathlib import Path

from engine.convert.formats import hints
from engine.convert.formats.archive import UploadZip
from engine.convert.formats.pickles import outline
from engine.errors import Code, GraphferryError
from engine.sandbox.limits import check_expansion
from engine.tensors.protobuf import parts

_HEAD_BYTES = 4096
_MAX_PICKLE_BYTES = 1 << 22
"""Enough for the structure of any real model, since `torch.save` stores tensor data outside the pickle."""
_FIRST_ONNX_FIELDS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42"
_LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_UPLOAD = "The file"
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\(dp\d\n|c[\w.]+\n[\w.]+\n[pq]|}q[\x00\x01]")


def detect_format(path: Path, subject: str = _UPLOAD, packed: int | None = None) -> str:
    """Returns `torchscript`, `pt2` or `onnx` (perhaps zipped). Otherwise raises, saying what `subject` looks like.

    `packed` is the size of the upload that the file was unpacked from, by which its own expansion is then limited.
    """
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if what := hints.by_magic(head):
        raise _not_a_model(what, subject)
    if head.startswith(b"PK"):
        with UploadZip(path) as archive:
            kind = _detect_zip(archive, subject)
        check_expansion(archive.expanded, packed or path.stat().st_size, is_pytorch=kind != "onnx")
        return kind
    if _PICKLE_START.match(head):
        raise _not_a_model(_describe_pickle(path), subject)
    _refuse_unless_onnx(head, subject)
    return "onnx"


def _refuse_unless_onnx(head: bytes, subject: str) -> None:
    what = hints.by_magic(head) or hints.by_text(head) or _other_protobuf(memoryview(head))
    if what or head[0] not in _FIRST_ONNX_FIELDS:
        raise _not_a_model(what or hints.unknown(head), subject)


def _other_protobuf(head: memoryview) -> str | None:
    """Recognises TensorFlow and Core ML. In ONNX, field 1 is a number and field 2 is the producer's name."""
    if any(parts(node, 1) and parts(node, 2) for node in parts(head, 1)[:1]):
        return hints.FROZEN_GRAPH
    if head[0] == 0x08 and any(bytes(second[:1]) in (b"\x0a", b"\x12") for second in parts(head, 2)[:1]):
        return hints.SAVED_MODEL if head[1] == 1 else hints.CORE_ML
    return None


def _describe_pickle(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_MAX_PICKLE_BYTES)
    stream = io.BytesIO(content)
    if _LEGACY_TORCH_MAGIC in content[:32]:
        for _ in ("magic number", "protocol", "system"):
            outline(stream)
    return hints.by_pickle(outline(stream))


def pytorch_format(archive: UploadZip) -> str | None:
    """The format of a zip that is itself a PyTorch program."""
    inner = {name.partition("/")[2] for name in archive.entries}
    if {"constants.pkl", "data.pkl"} <= inner or {"model.json", "version"} <= inner:
        return "torchscript"
    if "archive_format" in inner or any(name.endswith("serialized_exported_program.json") for name in archive.entries):
        return "pt2"
    return None


def _detect_zip(archive: UploadZip, subject: str) -> str:
    if kind := pytorch_format(archive):
        return kind
    if pickled := next(
        (entry for name, entry in archive.entries.items() if name.partition("/")[2] == "data.pkl"), None
    ):
        raise _not_a_model(hints.by_pickle(outline(io.BytesIO(archive.head(pickled, _MAX_PICKLE_BYTES)))), subject)
    if not archive.onnx_files:
        raise _not_a_model(hints.by_entries(list(archive.entries)), subject)
    _refuse_unless_onnx(archive.head(archive.onnx_file(), _HEAD_BYTES), "The ONNX file in the zip")
    return "onnx"


def _not_a_model(what: str, subject: str) -> GraphferryError:
    text, code = hints.text_and_code(what)
    extra = {"snippet": code} if code and subject == _UPLOAD else {}
    return GraphferryError(Code.NOT_A_MODEL, f"{subject} is {text}", **extra)
