"""Python classes for an archive's own classes and enums. PyTorch hands out no such value unless it knows one."""

from __future__ import annotations

import ast
import enum
import re
import zipfile
from typing import Any

from engine.importer.torchscript.archive import Archive
from engine.torch_private import register_class

_PLAIN_CLASS = re.compile(r"^class (\w+):\n((?:  \w+ : .+\n)*)", re.MULTILINE)
_ENUM = re.compile(r"^class (\w+)\(Enum\):\n((?:  \w+ = .+\n)+)", re.MULTILINE)


class Record:
    """A copy of an object of a scripted class. PyTorch sets its attributes, and reads them to take it back."""

    qualified_name = ""

    def getattr(self, name: str) -> Any:
        return vars(self)[name]

    def setattr(self, name: str, value: Any) -> None:
        vars(self)[name] = value


def declare_classes(archive: Archive) -> None:
    for record, code in archive.code.items():
        prefix = record.removeprefix("code/").removesuffix(".py").replace("/", ".")
        for name, lines in _PLAIN_CLASS.findall(code):
            record_class = type(name, (Record,), {"qualified_name": f"{prefix}.{name}"})
            register_class(f"{prefix}.{name}", record_class, [line.split()[0] for line in lines.splitlines()])
        for name, lines in _ENUM.findall(_with_text(archive, record) if "(Enum):" in code else ""):
            members = (line.strip().partition(" = ") for line in lines.splitlines())
            register_class(
                f"{prefix}.{name}", enum.Enum(name, [(key, ast.literal_eval(text)) for key, _, text in members])
            )


def _with_text(archive: Archive, record: str) -> str:
    with zipfile.ZipFile(archive.path) as file, file.open(file.namelist()[archive.records.index(record)]) as source:
        return source.read(2 * len(archive.code[record]) + (1 << 20)).decode(errors="replace")
