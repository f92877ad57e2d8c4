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

from app.cli.errors import usage
from app.cli.files.sources import MODEL_SUFFIXES, Source, source_of, storable, with_digest
from app.cli.files.uploads import weights_of
from app.cli.triton import repository
from engine.tensors.protobuf import fields

_OTHER_FRAMEWORKS = (".ckpt", ".safetensors", ".pkl", ".h5", ".keras", ".pb", ".tflite", ".plan", ".engine", ".gguf")
"""They are sent too, since the server's refusal says how to export each."""


def gather(words: Sequence[str], arguments: Namespace, *, named: bool, output: Path | None = None) -> list[Source]:
    """Every source, each with a stem and a name of its own. `output` is not searched."""
    sources: list[Source] = []
    for word in dict.fromkeys(words):
        folder = Path(word)
        if os.path.isdir(folder):  # noqa: PTH112 - pathlib raises for a name that is too long
            passed = {output.resolve()} - {folder.resolve()} if output else set()
            sources += _search(folder, Path(folder.resolve().name if len(words) > 1 else ""), passed)
        else:
            sources.append(source_of(word))
    if not any(source.is_model for source in sources):
        raise usage(f"There is no model in {', '.join(words)}. Expected TorchScript, .pt2 or ONNX files.")
    if arguments.name and len({source.version_of or source.label for source in sources if source.is_model}) > 1:
        raise usage("--name is for one model. Several are named after their files.")
    return [source.with_flags(arguments, named=named) for source in _distinct(sources)]


def _search(folder: Path, place: Path, passed: set[Path]) -> Iterator[Source]:
    if (real := folder.resolve()) in passed:  # the output, or a link that leads back
        return
    passed.add(real)
    try:
        if repository.is_model(folder):
            yield from repository.versions(folder, place if place.name else Path(real.name))
            return
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        files = [path for path in entries if not path.is_dir()]
    except OSError as error:
        yield Source(str(folder), None, place, obstacle=f"It cannot be read: {error.strerror}.")
        return
    models = {path: _examples(path) for path in files if _is_model(path)}
    companions = {other for path, examples in models.items() for other in (*examples, *_weights(path))}
    for path in (path for path in files if path not in companions):
        source = Source(str(path), path, place / path.stem, storable("-".join((*place.parts, path.stem))))
        if path not in models:
            yield replace(source, obstacle="It is not a model.", is_model=False)
        elif not path.is_file():
            yield replace(source, obstacle="It is a broken link, or not a regular file.")
        else:
            yield replace(source, examples=models[path])
    for path in sorted({*entries} - {*files}):
        yield from _search(path, place / path.name, passed)


def _is_model(path: Path) -> bool:
    """By its suffix or, whatever that is, by its content."""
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


def _distinct(sources: Sequence[Source]) -> list[Source]:
    """No name or stem depends on the order of the sources: where several would share one, none of them gets it."""
    owners = {_owner(source): source for source in sources if not source.obstacle or source.version}
    places = {owner: _place(source) for owner, source in owners.items()}
    stems = _set_apart({owner: str(place) for owner, place in places.items()}, owners, str.casefold)
    names = _set_apart({owner: source.name for owner, source in owners.items()}, owners, str)

    def renamed(source: Source) -> Source:
        if (owner := _owner(source)) not in owners:
            return source
        stem = Path(stems[owner], source.stem.relative_to(places[owner]))
        return replace(source, stem=stem, name=names[owner] and storable(names[owner]))

    return list(map(renamed, sources))


def _owner(source: Source) -> str:
    """The versions of a Triton model share theirs."""
    path = source.version_of or source.path
    return os.path.abspath(path) if path else source.label  # noqa: PTH100 - a link keeps its own name


def _place(source: Source) -> Path:
    return source.stem.parent.parent if source.version else source.stem


def _set_apart(wanted: dict[str, str], owners: Mapping[str, Source], key: Callable[[str], str]) -> dict[str, str]:
    """net.pt and net.onnx keep their suffixes. Others get a digest of their place, or else of their path."""
    chosen = dict(wanted)
    for attempt in range(3):
        counts = Counter(map(key, chosen.values()))
        for owner in [owner for owner, text in chosen.items() if text and counts[key(text)] > 1]:
            source, (folder, name) = owners[owner], os.path.split(wanted[owner])
            suffix = source.path.suffix if source.path and not source.version else ""
            options = name + suffix, with_digest(name, f"{_place(source)}{suffix}"), with_digest(name, owner)
            chosen[owner] = str(Path(folder, options[attempt]))
    return chosen
