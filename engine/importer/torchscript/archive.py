"""The code inside a TorchScript archive, read without loading it."""

from __future__ import annotations

import contextlib
import re
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from engine.torch_private import is_operator

_TEXT = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_CALL = re.compile(r"(?<![\w.])(?:ops\.(\w+)|torch)\.(\w+)\(|\b__torch__\.torch\.classes\.(\w+)\.(\w+)")
_CODE_LIMIT = 1 << 26


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def records(self) -> list[str]:
        """Without the folder that holds them all."""
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(self.path) as file:
            return [name.partition("/")[2] for name in file.namelist()]
        return []

    @property
    def is_old(self) -> bool:
        """Whether it was saved before PyTorch 2.1, which began to record the byte order."""
        return "byteorder" not in self.records

    @cached_property
    def code(self) -> dict[str, str]:
        """By record, with string constants emptied. What is damaged, or past a limit on size, is left out."""
        found, room = {}, _CODE_LIMIT
        with contextlib.suppress(Exception), zipfile.ZipFile(self.path) as file:
            for name in file.namelist():
                if name.endswith(".py") and room > 0:
                    with file.open(name) as record:
                        text = record.read(room)
                    room -= len(text)
                    found[name.partition("/")[2]] = _TEXT.sub('""', text.decode(errors="replace"))
        return found

    def mentions(self, text: str) -> bool:
        return any(text in code for code in self.code.values())

    def operators(self) -> list[str]:
        """One for each call."""
        calls = (call for code in self.code.values() for call in _CALL.findall(code))
        return [f"{namespace or 'aten'}::{name}" for namespace, name, _, _ in calls if name]

    def missing(self) -> list[dict[str, Any]]:
        """Each operator and C++ class that the code names and this PyTorch lacks, as entries of `unsupported`."""
        found: dict[str, dict[str, Any]] = {}
        for name, source in self._unknown_names():
            found.setdefault(name, {"op": name, "count": 0, "module": "", "source": source})["count"] += 1
        return list(found.values())

    def _unknown_names(self) -> Iterator[tuple[str, str]]:
        for record, code in self.code.items():
            for number, line in enumerate(code.splitlines(), 1):
                for namespace, name, library, kind in _CALL.findall(line):
                    if kind and not _is_class(library, kind):
                        yield f"torch.classes.{library}.{kind}", f"{record}:{number}"
                    elif name and namespace != "prim" and not is_operator(operator := f"{namespace or 'aten'}::{name}"):
                        yield operator, f"{record}:{number}"


def _is_class(library: str, name: str) -> bool:
    try:
        getattr(getattr(torch.classes, library), name)
    except (RuntimeError, AttributeError):
        return False
    return True
