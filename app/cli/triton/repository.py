"""Finds the versions of one model of a Triton repository."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from app.cli.files.sources import Source, storable
from app.cli.triton.config import CONFIG_FILE, Config, read_config
from app.cli.triton.forward import Forward, read_forward

_FILES = {"pytorch": ("model.pt", "model.pt2"), "onnxruntime": ("model.onnx",)}
_PLATFORMS = {"pytorch_libtorch": "pytorch", "torch_aoti": "AOTInductor", "onnxruntime_onnx": "onnxruntime"}
_VERSION = re.compile("0|[1-9][0-9]*")
"""Triton passes over a folder whose name has leading zeros."""


@dataclass(frozen=True)
class Version:
    folder: Path
    """The model's, which holds the config."""
    config: Config
    number: int
    is_served: bool
    forward: Forward | None = None
    """None for an ONNX file."""


def is_model(folder: Path) -> bool:
    """Triton needs no config.pbtxt for some back ends. The folder then holds only versions, and perhaps labels."""
    if (folder / CONFIG_FILE).is_file():
        return True
    found = [folder / str(number) for number in version_numbers(folder)]
    others = [path for path in {*folder.iterdir()} - {*found} if path.suffix != ".txt" and path.name[0] != "."]
    return all(path.name.isdigit() for path in others) and any(any(version.glob("model.*")) for version in found)


def version_numbers(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.iterdir() if _VERSION.fullmatch(path.name) and path.is_dir())


def versions(folder: Path, place: Path) -> list[Source]:
    """Oldest first, or the one source that says why the model cannot be used."""
    whole = Source(str(folder), None, place, storable(place.name), version_of=folder)
    try:
        return _versions(whole, folder, read_config(folder))
    except ValueError as error:
        return [replace(whole, obstacle=f"Its {CONFIG_FILE} cannot be used: {error!s:.200}".rstrip(".") + ".")]


def _versions(whole: Source, folder: Path, config: Config) -> list[Source]:
    platform, numbers = config.text.text("platform"), version_numbers(folder)
    backend = _PLATFORMS.get(platform) or config.text.text("backend") or platform
    if backend == "ensemble":
        obstacle = "It is an ensemble, which has no file of its own. Its steps convert one by one."
    elif backend and backend not in _FILES:
        obstacle = f"It is for Triton's {backend} back end. Only PyTorch and ONNX files convert."
    elif settings := config.unsupported():
        obstacle = f"Its {CONFIG_FILE} sets {', '.join(settings)}, which can change answers and cannot be honoured."
    elif not numbers:
        obstacle = "It has no version folder, such as 1/."
    elif not (served := config.served(numbers)):
        obstacle = f"Its version_policy serves none of its versions, which are {', '.join(map(str, numbers))}."
    else:
        usual = _FILES.get(backend) or [name for each in _FILES.values() for name in each]
        names = [name] if (name := config.text.text("default_model_filename")) else usual
        return [_source(whole, Version(folder, config, n, n in served), backend, names) for n in numbers]
    return [replace(whole, obstacle=obstacle, is_for_other_backend=backend not in ("", *_FILES))]


def _source(whole: Source, version: Version, backend: str, names: Sequence[str]) -> Source:
    folder = version.folder / str(version.number)
    source = replace(whole, label=str(folder), stem=whole.stem / folder.name / "model", version=version)
    entries = {path.name: path for path in folder.iterdir()}  # so a name from the config cannot lead elsewhere
    found = [entries[name] for name in names if name in entries]
    found = [path / "model.onnx" if path.is_dir() else path for path in found]  # as a large ONNX model is laid out
    if not (path := next(filter(Path.is_file, found), None)):
        others = f", only {', '.join(sorted(entries)[:3])}" if entries else ""
        return replace(source, obstacle=f"It has no {' or '.join(names)}{others}.")
    source = replace(source, label=str(path), path=path)
    if path.suffix == ".onnx" or backend == "onnxruntime":  # which has its own signature
        return source
    forward = read_forward(path)
    fields = {"signature": json.dumps(version.config.signature(forward))} if version.config.inputs else {}
    return replace(source, fields=fields, version=replace(version, forward=forward))
