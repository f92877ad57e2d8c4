"""Finds the models in folders."""

from __future__ import annotations

import os
import zipfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from app.commands import triton
from app.commands.failures import usage
from app.commands.sources import MODEL_SUFFIXES, Source, source_of, storable
from app.commands.uploads import weights_of
from engine.protobuf import fields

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
    if arguments.name and sum(source.is_model for source in sources) > 1:
        raise usage("--name is for one model. Several are named after their files.")
    return [source.with_flags(arguments, named=named) for source in _distinct(sources)]


def _search(folder: Path, place: Path, passed: set[Path]) -> Iterator[Source]:
    if (real := folder.resolve()) in passed:  # the output, or a link that leads back
        return
    passed.add(real)
    try:
        if triton.is_model(folder):
            yield from triton.versions(folder, place if place.name else Path(real.name))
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


def _distinct(sources: Sequence[Source]) -> Iterator[Source]:
    """net.pt and net.onnx keep their suffixes, and a/net.pt and b/net.pt are numbered."""
    stems = Counter(str(source.stem).casefold() for source in sources if not source.obstacle)
    taken: set[str] = set()
    owners: dict[str, Path] = {}
    for source in sources:
        if source.obstacle:
            yield source
            continue
        base = source.stem
        if stems[str(base).casefold()] > 1 and source.path:
            base = base.with_name(base.name + source.path.suffix)
        stem, number = base, 1
        while str(stem).casefold() in taken:
            stem = base.with_name(f"{base.name}-{(number := number + 1)}")
        taken.add(str(stem).casefold())
        owner = source.version_of or stem
        name, number = storable(source.name + stem.name.removeprefix(source.stem.name)), 1
        while owners.setdefault(name, owner) != owner:
            name = f"{source.name}-{(number := number + 1)}"
        yield replace(source, stem=stem, name=name)
