"""Finds the versions of one model of a Triton repository."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from app.cli.sources import ModelSource, model_name
from app.cli.triton.config import CONFIG_FILE, Config, Version, read_config, version_numbers
from app.cli.triton.forward import read_forward

_FILES = {"pytorch": ("model.pt", "model.pt2"), "onnxruntime": ("model.onnx",)}
_PLATFORMS = {"pytorch_libtorch": "pytorch", "torch_aoti": "AOTInductor", "onnxruntime_onnx": "onnxruntime"}


def is_model(folder: Path) -> bool:
    """Triton needs no config.pbtxt for some back ends. The folder then holds only versions, and perhaps labels."""
    if (folder / CONFIG_FILE).is_file():
        return True
    found = [folder / str(number) for number in version_numbers(folder)]
    others = [path for path in {*folder.iterdir()} - {*found} if path.suffix != ".txt" and path.name[0] != "."]
    return all(path.name.isdigit() for path in others) and any(any(version.glob("model.*")) for version in found)


def versions(folder: Path, place: Path) -> list[ModelSource]:
    """A source for each version, oldest first, or else a single source whose `skip_reason` says why there are none."""
    whole = ModelSource(str(folder), None, place, model_name(place.name), version_of=folder)
    try:
        return _versions(whole, folder, read_config(folder))
    except ValueError as error:
        return [replace(whole, skip_reason=f"Its {CONFIG_FILE} cannot be used: {error!s:.200}".rstrip(".") + ".")]


def _versions(whole: ModelSource, folder: Path, config: Config) -> list[ModelSource]:
    platform, numbers = config.text.text("platform"), version_numbers(folder)
    backend = _PLATFORMS.get(platform) or config.text.text("backend") or platform
    if backend == "ensemble":
        skip_reason = "It is an ensemble, which has no file of its own. Its steps convert one by one."
    elif backend and backend not in _FILES:
        skip_reason = f"It is for Triton's {backend} back end. Only PyTorch and ONNX files convert."
    elif settings := config.unsupported():
        skip_reason = f"Its {CONFIG_FILE} sets {', '.join(settings)}, which can change answers and cannot be honoured."
    elif not numbers:
        skip_reason = "It has no version folder, such as 1/."
    elif not (served := config.served(numbers)):
        skip_reason = f"Its version_policy serves none of its versions, which are {', '.join(map(str, numbers))}."
    else:
        usual = _FILES.get(backend) or [name for each in _FILES.values() for name in each]
        names = [name] if (name := config.text.text("default_model_filename")) else usual
        return [_source(whole, Version(folder, config, n, n in served), backend, names) for n in numbers]
    return [replace(whole, skip_reason=skip_reason, is_for_other_backend=backend not in ("", *_FILES))]


def _source(whole: ModelSource, version: Version, backend: str, names: Sequence[str]) -> ModelSource:
    folder = version.folder / str(version.number)
    source = replace(whole, label=str(folder), stem=whole.stem / folder.name / "model", version=version)
    entries = {path.name: path for path in folder.iterdir()}  # a name from the config cannot leave the folder
    found = [entries[name] for name in names if name in entries]
    found = [path / "model.onnx" if path.is_dir() else path for path in found]  # as a large ONNX model is laid out
    if not (path := next(filter(Path.is_file, found), None)):
        others = f", only {', '.join(sorted(entries)[:3])}" if entries else ""
        return replace(source, skip_reason=f"It has no {' or '.join(names)}{others}.")
    source = replace(source, label=str(path), path=path)
    is_onnx = path.suffix == ".onnx" or backend == "onnxruntime"  # an ONNX file declares its own signature
    config, forward = version.config, None if is_onnx else read_forward(path)
    fields = {"signature": json.dumps(config.signature(forward))} if forward and config.inputs else {}
    if config.hidden and (state := config.state(forward)):
        fields["state"] = json.dumps(state)
    return replace(source, fields=fields, version=replace(version, forward=forward))
