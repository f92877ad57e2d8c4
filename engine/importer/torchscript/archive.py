"""Reads the source code inside a TorchScript archive without loading it."""

from __future__ import annotations

import ast
import contextlib
import enum
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from engine.importer.ir.attributes import Record
from engine.importer.unsupported import by_operator, finding
from engine.torch_private import is_operator, register_class

_STRING_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_CALL = re.compile(r"(?<![\w.])(?:ops\.(\w+)|torch)\.(\w+)\(|\b__torch__\.torch\.classes\.(\w+)\.(\w+)")
_PLAIN_CLASS = re.compile(r"^class (\w+):\n((?:  \w+ : .+\n)*)", re.MULTILINE)
_ENUM = re.compile(r"^class (\w+)\(Enum\):\n((?:  \w+ = .+\n)+)", re.MULTILINE)
_MAX_CODE_BYTES = 1 << 26
CLASS_FIELDS: dict[str, tuple[str, ...]] = {}
"""The attribute names of each declared class, which PyTorch's types do not tell."""


class TorchScriptArchive:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def records(self) -> list[str]:
        """The names of its records, without the top-level folder."""
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(self.path) as file:
            return [name.partition("/")[2] for name in file.namelist()]
        return []

    @property
    def is_old(self) -> bool:
        """Whether it was saved before PyTorch 2.1, which began to record the byte order."""
        return "byteorder" not in self.records

    @cached_property
    def code(self) -> dict[str, str]:
        """The source of each code record, with string literals emptied. Damaged or oversized code is left out."""
        found, room = {}, _MAX_CODE_BYTES
        with contextlib.suppress(Exception), zipfile.ZipFile(self.path) as file:
            for name in file.namelist():
                if name.endswith(".py") and room > 0:
                    with file.open(name) as record:
                        text = record.read(room)
                    room -= len(text)
                    found[name.partition("/")[2]] = _STRING_LITERAL.sub('""', text.decode(errors="replace"))
        return found

    def mentions(self, text: str) -> bool:
        return any(text in code for code in self.code.values())

    def operators(self) -> list[str]:
        """The operator name of each call in the code."""
        return [name for code in self.code.values() for name in operators_in(code)]

    def missing(self) -> list[dict[str, Any]]:
        """Each operator and C++ class that the code names and this PyTorch lacks, as entries of `unsupported`."""
        return by_operator(finding(name, source=source) for name, source in self._unknown_names())

    def declare_classes(self) -> None:
        """Registers a Python class for each scripted class and enum. PyTorch cannot return their values otherwise."""
        for record, code in self.code.items():
            prefix = record.removeprefix("code/").removesuffix(".py").replace("/", ".")
            for name, lines in _PLAIN_CLASS.findall(code):
                record_class = type(name, (Record,), {"qualified_name": f"{prefix}.{name}"})
                fields = CLASS_FIELDS[f"{prefix}.{name}"] = tuple(line.split()[0] for line in lines.splitlines())
                register_class(f"{prefix}.{name}", record_class, fields)
            for name, lines in _ENUM.findall(self._with_literals(record) if "(Enum):" in code else ""):
                members = (line.strip().partition(" = ") for line in lines.splitlines())
                values = [(key, ast.literal_eval(text)) for key, _, text in members]
                register_class(f"{prefix}.{name}", enum.Enum(name, values))

    def rewritten(self, change: Callable[[str, bytes], bytes], added: Mapping[str, str]) -> io.BytesIO:
        """A copy in which each record has been through `change(name, data)`, with more records."""
        result = io.BytesIO()
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(result, "w") as new:
            for name in old.namelist():
                new.writestr(name, change(name, old.read(name)))
            for name, text in added.items():
                new.writestr(f"{old.namelist()[0].partition('/')[0]}/{name}", text)
        result.seek(0)
        return result

    def _with_literals(self, record: str) -> str:
        with zipfile.ZipFile(self.path) as file, file.open(file.namelist()[self.records.index(record)]) as source:
            return source.read(2 * len(self.code[record]) + (1 << 20)).decode(errors="replace")

    def _unknown_names(self) -> Iterator[tuple[str, str]]:
        for record, code in self.code.items():
            for number, line in enumerate(code.splitlines(), 1):
                for namespace, name, library, kind in _CALL.findall(line):
                    if kind and not _is_class(library, kind):
                        yield f"torch.classes.{library}.{kind}", f"{record}:{number}"
                    elif name and namespace != "prim" and not is_operator(operator := f"{namespace or 'aten'}::{name}"):
                        yield operator, f"{record}:{number}"


def operators_in(code: str) -> list[str]:
    calls = _CALL.findall(_STRING_LITERAL.sub('""', code))
    return [f"{namespace or 'aten'}::{name}" for namespace, name, _, _ in calls if name]


def _is_class(library: str, name: str) -> bool:
    try:
        getattr(getattr(torch.classes, library), name)
    except (RuntimeError, AttributeError):
        return False
    return True
