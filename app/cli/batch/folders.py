"""Finds the models in folders."""

from __future__ import annotations

import os
import zipfile
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from app.cli.batch import triton_versions
from app.cli.errors import usage
from app.cli.files.processing import files_beside
from app.cli.sources import MODEL_SUFFIXES, ModelSource, model_name, source_of, with_digest
from engine.tensors.protobuf import fields
from graphferry._uploads import weights_of

_OTHER_FRAMEWORKS = (".ckpt", ".safetensors", ".pkl", ".h5", ".keras", ".pb", ".tflite", ".plan", ".engine", ".gguf")
"""Such files are sent too, since the server's error says how to export each kind."""


def find_sources(
    words: Sequence[str], arguments: Namespace, *, named: bool, output: Path | None = None
) -> list[ModelSource]:
    """Searches folders, and gives each model a unique stem and name. The `output` folder is not searched."""
    sources: list[ModelSource] = []
    for word in dict.fromkeys(words):
        folder = Path(word)
        if os.path.isdir(folder):  # noqa: PTH112 - pathlib raises for a name that is too long
            visited = {output.resolve()} - {folder.resolve()} if output else set()
            sources += _search(folder, Path(folder.resolve().name if len(words) > 1 else ""), visited)
        else:
            sources.append(source_of(word))
    if not any(source.is_model for source in sources):
        raise usage(f"There is no model in {', '.join(words)}. Expected TorchScript, .pt2 or ONNX files.")
    if arguments.name and len({source.version_of or source.label for source in sources if source.is_model}) > 1:
        raise usage("--name is for one model. Several are named after their files.")
    return [source.with_flags(arguments, named=named) for source in _distinct(sources)]


def _search(folder: Path, place: Path, visited: set[Path]) -> Iterator[ModelSource]:
    if (real := folder.resolve()) in visited:  # the output folder, or a link to a folder seen before
        return
    visited.add(real)
    try:
        if triton_versions.is_model(folder):
            yield from triton_versions.versions(folder, place if place.name else Path(real.name))
            return
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        files = [path for path in entries if not path.is_dir()]
    except OSError as error:
        yield ModelSource(str(folder), None, place, skip_reason=f"It cannot be read: {error.strerror}.")
        return
    models = {path: _examples(path) for path in files if _is_model(path)}
    companions = {
        other
        for path, examples in models.items()
        for other in (*examples, *_weights(path), *files_beside(path).values())
    }
    for path in (path for path in files if path not in companions):
        source = ModelSource(str(path), path, place / path.stem, model_name("-".join((*place.parts, path.stem))))
        if path not in models:
            yield replace(source, skip_reason="It is not a model.", is_model=False)
        elif not path.is_file():
            yield replace(source, skip_reason="It is a broken link, or not a regular file.")
        else:
            yield replace(source, examples=models[path])
    for path in sorted({*entries} - {*files}):
        yield from _search(path, place / path.name, visited)


def _is_model(path: Path) -> bool:
    """Judges by the suffix or else by the content."""
    if path.suffix.lower() in (*MODEL_SUFFIXES, *_OTHER_FRAMEWORKS):
        return True
    with suppress(OSError, zipfile.BadZipFile):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(4096)
            if head.startswith(b"PK"):
                with zipfile.ZipFile(path) as archive:
                    return any(name.endswith(("/data.pkl", "/archive_format")) for name in archive.namelist())
            numbers = [number for number, _ in fields(memoryview(head))]
            return head.startswith(b"\x08") and 7 in numbers and numbers == sorted(numbers)  # ONNX's version and graph
    return False


def _examples(path: Path) -> tuple[Path, ...]:
    return tuple(file for file in map(path.with_suffix, (".npz", ".npy")) if file != path and file.is_file())


def _weights(path: Path) -> list[Path]:
    with suppress(OSError):  # converting it reports that
        return list(weights_of(path).values()) if path.is_file() else []
    return []


def _distinct(sources: Sequence[ModelSource]) -> list[ModelSource]:
    """If several sources would share a name or stem, all of them get another, so that their order does not matter."""
    owners = {_owner(source): source for source in sources if not source.skip_reason or source.version}
    places = {owner: _place(source) for owner, source in owners.items()}
    stems = _make_unique({owner: str(place) for owner, place in places.items()}, owners, str.casefold)
    names = _make_unique({owner: source.name for owner, source in owners.items()}, owners, str)

    def renamed(source: ModelSource) -> ModelSource:
        if (owner := _owner(source)) not in owners:
            return source
        stem = Path(stems[owner], source.stem.relative_to(places[owner]))
        return replace(source, stem=stem, name=names[owner] and model_name(names[owner]))

    return list(map(renamed, sources))


def _owner(source: ModelSource) -> str:
    """What a name and stem belong to: a file, or the folder of a Triton model with all its versions."""
    path = source.version_of or source.path
    return os.path.abspath(path) if path else source.label  # noqa: PTH100 - a link keeps its own name


def _place(source: ModelSource) -> Path:
    return source.stem.parent.parent if source.version else source.stem


def _make_unique(
    wanted: dict[str, str], owners: Mapping[str, ModelSource], key: Callable[[str], str]
) -> dict[str, str]:
    """Tells duplicates apart by their suffix (net.pt, net.onnx), else by a digest of the relative or absolute path."""
    chosen = dict(wanted)
    for attempt in range(3):
        counts = Counter(map(key, chosen.values()))
        for owner in [owner for owner, text in chosen.items() if text and counts[key(text)] > 1]:
            source, (folder, name) = owners[owner], os.path.split(wanted[owner])
            suffix = source.path.suffix if source.path and not source.version else ""
            options = name + suffix, with_digest(name, f"{_place(source)}{suffix}"), with_digest(name, owner)
            chosen[owner] = str(Path(folder, options[attempt]))
    return chosen
