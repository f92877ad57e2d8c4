"""The signature of a TorchScript file's `forward`, read as text. Nothing in the file is run."""

from __future__ import annotations

import pickletools
import re
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

_MAX_CODE_BYTES = 16 << 20


@dataclass(frozen=True)
class Forward:
    arguments: dict[str, str] = field(default_factory=dict)
    """Each argument's outermost type, such as `Tensor` or `Dict`."""
    result: str | None = None
    """None where the file does not say."""


def read_forward(path: Path) -> Forward:
    with suppress(OSError, LookupError, ValueError, RuntimeError, StopIteration, zipfile.BadZipFile, zlib.error):
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{root}/data.pkl") as file:
                opcodes = islice(pickletools.genops(file.read(4096)), 4)
                module, name = next(str(text) for opcode, text, _ in opcodes if opcode.name == "GLOBAL").split(" ")
            with archive.open(f"{root}/code/{module.replace('.', '/')}.py") as file:
                code = file.read(_MAX_CODE_BYTES).decode(errors="replace")
        method = code.partition(f"class {name}(")[2].partition("  def forward(self")[2]
        head, _, rest = method.partition(" -> ")
        result = re.match(r"\w+", rest)
        return Forward(dict(re.findall(r"^ +(\w+): (\w+)", head, re.MULTILINE)), result[0] if result else None)
    return Forward()
