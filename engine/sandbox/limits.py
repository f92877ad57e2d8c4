"""The caps on what an upload may hold, whatever its format. Each is checked before the work that it bounds."""

from __future__ import annotations

import io
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from engine.errors import Code, GraphferryError, excerpt
from engine.sandbox.policy import in_force

_ENTRY_MARK = b"PK\x01\x02"
_PYTORCH_SHARE = 8
"""PyTorch compresses only a file's code, so its files get this fraction of what a zip of weights may expand to."""
_ORDINARY_RATIO = 4
_NAMESPACES = (
    "aten", "prim", "prims", "rngprims", "quantized", "_quantized", "quantized_decomposed", "quantization", "sparse",
    "mkl", "mkldnn", "mkldnn_prepacked", "onednn", "prepacked", "profiler", "export", "onnx",
)  # fmt: skip
_REACHING_OUT = re.compile(r"aten::(save|from_file)|prim::rpc_\w+")


def read_directory(path: Path) -> list[zipfile.ZipInfo]:
    """A zip's entries, unless there are too many or one is named to land outside it."""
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
    """zipfile takes its directory in one read, and then spends far longer on each entry than counting them does."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        # Its first reads look for the directory's end, and may take in the end of a zip that is stored inside.
        if data.startswith(_ENTRY_MARK) and data.count(_ENTRY_MARK) > (most := in_force.get().max_entries):
            detail = f"The archive has more than {most} entries. Send only the model's files, or raise --max-entries."
            raise GraphferryError(Code.LIMIT_EXCEEDED, detail)
        return data


def leaves_its_folder(name: str) -> bool:
    return bool(re.match(r"[/\\]|[A-Za-z]:", name)) or posixpath.normpath(name.replace("\\", "/")).split("/")[0] == ".."


def check_expansion(size: int, packed: int, *, is_pytorch: bool = False) -> None:
    """`size` bytes come of an upload of `packed` bytes."""
    most = max(
        (in_force.get().max_expanded_mb << 20) // (_PYTORCH_SHARE if is_pytorch else 1), _ORDINARY_RATIO * packed
    )
    if size > most:
        raise GraphferryError(
            Code.TOO_LARGE,
            f"The upload would expand to {size / 2**20:,.1f} MiB, and the limit for it is {most / 2**20:,.1f} MiB. "
            "Send it uncompressed, or raise --max-expanded-mb.",
        )


def check_nodes(count: int) -> None:
    if count > (most := in_force.get().max_nodes):
        raise GraphferryError(
            Code.LIMIT_EXCEEDED,
            f"The model has more than {most} nodes, counting a function's for each call. "
            "Script its loops rather than tracing them, or raise --max-nodes.",
        )


def check_nesting(depth: int) -> None:
    if depth > (most := in_force.get().max_nesting):
        raise GraphferryError(
            Code.LIMIT_EXCEEDED,
            f"The model's branches and loops nest more than {most} deep. Flatten them, or raise --max-nesting.",
        )


def is_allowed(operator: str) -> bool:
    """Whether one of PyTorch's own operators, such as `aten::add`, only computes."""
    return operator.partition("::")[0] in _NAMESPACES and not _REACHING_OUT.fullmatch(operator)


def refuse_operators(operators: Iterable[str]) -> None:
    """One entry for each use of an operator that is not allowed."""
    if counts := Counter(operators):
        raise GraphferryError(
            Code.UNSUPPORTED_OP,
            f"The model uses {', '.join(list(counts)[:20])}. Operators that reach files or other processes are not "
            "run here, under either runtime: take those calls out of the model, and save it again.",
            unsupported=[{"op": name, "count": count, "module": "", "source": ""} for name, count in counts.items()],
        )
