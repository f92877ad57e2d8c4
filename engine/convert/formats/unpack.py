"""Finds the model in an upload: the file itself, or the one PyTorch file in a zip or a TorchServe archive (.mar)."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.convert.formats.archive import UploadZip
from engine.convert.formats.detect import detect_format, pytorch_format
from engine.errors import Code, GraphferryError, excerpt
from engine.sandbox.limits import check_expansion

_ZIP_START = b"PK\x03\x04"
_MANIFEST = "MAR-INF/MANIFEST.json"
_MAX_MANIFEST_BYTES = 1 << 20
_SUFFIXES = (".pt", ".pth", ".pt2", ".ptl", ".ts", ".torchscript", ".jit")
_MAX_CANDIDATES = 64


@dataclass(frozen=True)
class ModelFile:
    path: Path
    format: str
    warnings: list[dict[str, str]] = field(default_factory=list)


@contextmanager
def unpacked(upload: Path) -> Iterator[ModelFile]:
    """A file that was unpacked exists until the context ends. A zip of an ONNX file stays as it is."""
    with upload.open("rb") as file:
        is_zip = file.read(len(_ZIP_START)) == _ZIP_START
    if not is_zip:
        yield ModelFile(upload, detect_format(upload))
        return
    with TemporaryDirectory() as scratch:
        with UploadZip(upload) as archive:
            manifest = _read_manifest(archive)
            inner = _extract_model(archive, manifest, upload.stat().st_size, Path(scratch))
        model = inner or ModelFile(upload, detect_format(upload))
        yield replace(model, warnings=[_handler_warning(manifest)]) if manifest else model


def _read_manifest(archive: UploadZip) -> dict[str, str]:
    """The text fields that describe a TorchServe archive's model. Empty for any other zip."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        model = json.loads(archive.head(archive.entries[_MANIFEST], _MAX_MANIFEST_BYTES))["model"]
        return {key: value for key, value in model.items() if isinstance(value, str)}
    return {}


def _handler_warning(manifest: dict[str, str]) -> dict[str, str]:
    named = f" {excerpt(manifest['handler'])}" if "handler" in manifest else ""
    detail = (
        f"The TorchServe handler{named} is not applied. Requests go straight to the model, "
        "so do the handler's preprocessing and postprocessing in the client."
    )
    return {"code": "handler_ignored", "detail": detail}


def _candidates(archive: UploadZip, manifest: dict[str, str]) -> list[zipfile.ZipInfo]:
    """The entries that may be PyTorch files. An ONNX file comes before them, unless a manifest says otherwise."""
    if pytorch_format(archive):
        return []
    if (name := manifest.get("serializedFile", "")) in archive.entries and not name.lower().endswith(".onnx"):
        return [archive.entries[name]]
    if any(name.lower().endswith(".onnx") for name in archive.entries):
        return []
    named = [entry for name, entry in archive.entries.items() if name.lower().endswith(_SUFFIXES)]
    return named or archive.starting_with(_ZIP_START)


def _extract_model(archive: UploadZip, manifest: dict[str, str], packed: int, folder: Path) -> ModelFile | None:
    candidates = _candidates(archive, manifest)
    if len(candidates) > _MAX_CANDIDATES:
        raise _several(candidates)
    check_expansion(sum(entry.file_size for entry in candidates), packed, is_pytorch=True)
    models: dict[zipfile.ZipInfo, ModelFile] = {}
    refusals: list[GraphferryError] = []
    for number, entry in enumerate(candidates):
        archive.extract(entry, entry.file_size, path := folder / str(number))
        try:
            subject = f"In the {'TorchServe archive' if manifest else 'zip'}, {excerpt(entry.filename, 200)}"
            if (file_format := detect_format(path, subject, packed)) != "onnx":
                models[entry] = ModelFile(path, file_format)
        except GraphferryError as error:
            if error.code != Code.NOT_A_MODEL:
                raise
            if manifest or entry.filename.lower().endswith(_SUFFIXES):
                refusals.append(error)
    if len(models) > 1:
        raise _several(list(models))
    if not models and "modelFile" in manifest:
        cause = (
            f"The TorchServe archive holds an eager model, whose code ({excerpt(manifest['modelFile'])}) is never run."
        )
        raise GraphferryError(Code.NOT_A_MODEL, f"{cause} {refusals[0].detail if refusals else 'Send TorchScript.'}")
    if not models and refusals and not archive.onnx_files:
        raise refusals[0]
    return next(iter(models.values()), None)


def _several(entries: list[zipfile.ZipInfo]) -> GraphferryError:
    names = ", ".join(excerpt(entry.filename) for entry in entries[:5])
    return GraphferryError(Code.INVALID_MODEL, f"The zip holds {len(entries)} PyTorch files ({names}). Send one.")
