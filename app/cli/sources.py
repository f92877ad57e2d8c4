"""A model that a command works on: a file or a stored model, with the conversion flags as `/convert`'s fields."""

from __future__ import annotations

import hashlib
import json
import os
import re
import unicodedata
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.cli.errors import usage
from app.cli.files.processing import processing_of
from engine.store.names import ID_PATTERN
from engine.store.publication import NAME_PATTERN, TEXT_FIELDS

if TYPE_CHECKING:
    from app.cli.triton.config import Version

MODEL_SUFFIXES = (".pt", ".pth", ".pt2", ".ptl", ".ts", ".torchscript", ".jit", ".onnx", ".zip", ".mar")
_MAX_STEM = 110
"""Leaves room in a name for a digest and `-gradient`."""
_REFERENCE = re.compile(rf"{NAME_PATTERN.pattern}(?::[0-9]+)?")


@dataclass(frozen=True)
class ModelSource:
    label: str
    """The path or reference as it is shown to the user."""
    path: Path | None
    """None for a model that the server has already, whose reference is the label."""
    stem: Path
    """The result's path in an output folder, without the suffix. It comes from file names, never from content."""
    name: str = ""
    """The name to store it under, unless --name is given."""
    fields: dict[str, str] = field(default_factory=dict)
    examples: tuple[Path, ...] = ()
    files: dict[str, Path] = field(default_factory=dict)
    """Its tokenizer, preprocessor and labels, by field."""
    found: frozenset[str] = frozenset()
    """The fields and files that come from its folder, and not from a flag."""
    skip_reason: str | None = None
    is_model: bool = True
    version_of: Path | None = None
    """The folder of the Triton model that it is a version of."""
    version: Version | None = None
    is_for_other_backend: bool = False

    @property
    def is_withheld(self) -> bool:
        """Whether its Triton model's version_policy leaves it out."""
        return self.version is not None and not self.version.is_served

    @property
    def is_stored(self) -> bool:
        return self.path is None and not self.skip_reason

    def named(self, name: str | None) -> ModelSource:
        fields = {field: value for field, value in self.fields.items() if field != "name"}
        return replace(self, fields=fields | ({"name": name} if name else {}))

    def without(self, name: str) -> ModelSource:
        """Without one of the `found` fields, and those that depend on it."""
        gone = self.found & {name, *(("pooling", "max_tokens") if name == "tokenizer" else ())}
        fields = {key: value for key, value in self.fields.items() if key not in gone}
        files = {key: path for key, path in self.files.items() if key not in gone}
        return replace(self, fields=fields, files=files, found=self.found - gone)

    def with_flags(self, arguments: Namespace, *, named: bool) -> ModelSource:
        """Flags win over what a folder or a config.pbtxt says."""
        fields = {name: value for name in TEXT_FIELDS if (value := getattr(arguments, name))}
        if signature := _signature(arguments):
            fields["signature"] = signature
        files, more = processing_of(None if self.version_of or self.skip_reason else self.path, arguments)
        fields, found = more | fields, frozenset(name for name in files | more if not getattr(arguments, name))
        if self.is_stored and (fields or files or arguments.example):
            flag = next(iter(fields | files), "example").replace("_", "-")
            raise usage(f"--{flag} applies to a file as it is converted, but {self.label} is a stored model.")
        defaults = {"runtime": arguments.default_runtime} | ({"name": self.name} if named and self.name else {})
        examples = tuple(arguments.example or self.examples)
        for path in (*examples, *files.values()):
            path.stat()
        return replace(self, fields=defaults | self.fields | fields, examples=examples, files=files, found=found)


def source_of(word: str) -> ModelSource:
    """A file if there is one, else a stored model."""
    path = Path(word)
    if os.path.isfile(path):  # noqa: PTH113 - pathlib raises for a name that is too long
        return ModelSource(word, path, Path(path.stem), model_name(path.stem))
    if _REFERENCE.fullmatch(word) and path.suffix.lower() not in MODEL_SUFFIXES:
        return ModelSource(word, None, Path(word.replace(":", "-")))
    raise usage(f"{word} is not a regular file." if os.path.lexists(path) else f"There is no file {word}.")


def model_name(text: str) -> str:
    """Turns text into a valid name. If that loses letters, a digest of the text keeps the name distinct."""
    if NAME_PATTERN.fullmatch(text) and not ID_PATTERN.fullmatch(text):
        return text
    text = unicodedata.normalize("NFC", text)  # file systems differ in how they store accents
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", text).lstrip("._-").rstrip("-")
    if not name or not text.isascii() or len(name) > _MAX_STEM:
        return with_digest(name or "model", text)
    return f"model-{name}" if ID_PATTERN.fullmatch(name) else name


def with_digest(name: str, text: str) -> str:
    digest = hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", text))).hexdigest()
    return f"{name[:_MAX_STEM]}-{digest[:8]}"


def _signature(arguments: Namespace) -> str | None:
    if arguments.shape:
        return json.dumps([_declared(text) for text in arguments.shape])
    if not (text := arguments.signature) or text.lstrip().startswith(("[", "{")):
        return text or None
    try:
        return json.dumps(json.loads(Path(text.removeprefix("@")).read_bytes()))
    except ValueError as error:
        raise usage(f"{text} is not JSON: {error}.") from None


def _declared(text: str) -> dict[str, Any]:
    """Parses one --shape. Sizes stay text, which the server accepts."""
    shape, _, dtype = text.partition(":")
    shape = re.sub(r"(?<=[0-9])x(?=[0-9])", ",", shape.strip("[]() "))  # 1x3x224x224
    axes = [None if axis == "?" else axis for axis in re.split(r"[,\s]+", shape) if axis]
    if "..." in axes:
        raise usage(f"--shape {text} still has '...'. Put the sizes of the other axes there.")
    return {"shape": axes, "dtype": dtype or None}
