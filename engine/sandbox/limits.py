"""The limits on what an upload may hold, whatever its format. Each is checked before the work that it bounds."""

from __future__ import annotations

import io
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path

from engine.errors import Code, GraphferryError, excerpt
from engine.settings import EngineSettings

_DEFAULTS = EngineSettings()
current_settings: ContextVar[EngineSettings] = ContextVar("current_settings", default=_DEFAULTS)
"""The settings that this process entered the sandbox with."""
_ENTRY_MARK = b"PK\x01\x02"
_PYTORCH_DIVISOR = 8
"""PyTorch compresses only a file's code, so its files get this fraction of what a zip of weights may expand to."""
_ORDINARY_RATIO = 4
_NAMESPACES = (
    "aten", "prim", "prims", "rngprims", "quantized", "_quantized", "quantized_decomposed", "quantization", "sparse",
    "mkl", "mkldnn", "mkldnn_prepacked", "onednn", "prepacked", "profiler", "export", "onnx", "torchvision",
)  # fmt: skip
_DOES_IO = re.compile(r"aten::(save|from_file)|prim::rpc_\w+")


def read_directory(path: Path) -> list[zipfile.ZipInfo]:
    """Lists a zip's entries. Raises if there are too many, or if one has a path outside the archive's folder."""
    with _CountingFile(path) as file, zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
    for entry in entries:
        if leaves_its_folder(entry.filename):
            raise GraphferryError(
                Code.INVALID_MODEL,
                f"The archive has the entry {excerpt(entry.filename, 200)}, which points outside its own folder. "
                "Save the model again, or zip its files from within their folder.",
            )
    return entries


class _CountingFile(io.FileIO):
    """Counts the entries as zipfile reads the central directory, since parsing them takes far longer."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        # zipfile's first reads look for the directory's end, and may include the end of a nested zip.
        if data.startswith(_ENTRY_MARK) and data.count(_ENTRY_MARK) > (limit := current_settings.get().max_entries):
            detail = f"The archive has more than {limit} entries. Send only the model's files, or raise --max-entries."
            raise GraphferryError(Code.LIMIT_EXCEEDED, detail)
        return data


def leaves_its_folder(name: str) -> bool:
    return bool(re.match(r"[/\\]|[A-Za-z]:", name)) or posixpath.normpath(name.replace("\\", "/")).split("/")[0] == ".."


def check_expansion(size: int, packed: int, *, is_pytorch: bool = False) -> None:
    """Raises if an upload of `packed` bytes may not expand to `size` bytes."""
    allowed = (current_settings.get().max_expanded_mb << 20) // (_PYTORCH_DIVISOR if is_pytorch else 1)
    if size > (limit := max(allowed, _ORDINARY_RATIO * packed)):
        raise GraphferryError(
            Code.TOO_LARGE,
            f"The upload would expand to {size / 2**20:,.1f} MiB, and the limit for it is {limit / 2**20:,.1f} MiB. "
            "Send it uncompressed, or raise --max-expanded-mb.",
        )


def check_nodes(count: int) -> None:
    if count > (limit := current_settings.get().max_nodes):
        raise GraphferryError(
            Code.LIMIT_EXCEEDED,
            f"The model has more than {limit} nodes, counting a function's for each call. "
            "Script its loops rather than tracing them, or raise --max-nodes.",
        )


def check_nesting(depth: int) -> None:
    if depth > (limit := current_settings.get().max_nesting):
        raise GraphferryError(
            Code.LIMIT_EXCEEDED,
            f"The model's branches and loops nest more than {limit} deep. Flatten them, or raise --max-nesting.",
        )


def is_allowed(operator: str) -> bool:
    """Whether one of PyTorch's own operators, such as `aten::add`, only computes."""
    return operator.partition("::")[0] in _NAMESPACES and not _DOES_IO.fullmatch(operator)


def refuse_operators(operators: Iterable[str]) -> None:
    """Raises unless `operators` is empty. It has one entry for each use of an operator that is not allowed."""
    if counts := Counter(operators):
        raise GraphferryError(
            Code.UNSUPPORTED_OP,
            f"The model uses {', '.join(list(counts)[:20])}. Operators that reach files or other processes are not "
            "run here, under either runtime: take those calls out of the model, and save it again.",
            unsupported=[{"op": name, "count": count, "module": "", "source": ""} for name, count in counts.items()],
        )
