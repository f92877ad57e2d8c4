"""A build's description without its graph. It is kept in memory, since a large graph takes long to parse."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from engine.store.folder import CHECKSUMS_FILE, DESCRIPTION_FILE

UNREADABLE = (OSError, ValueError, TypeError, LookupError, AttributeError)
"""What reading a damaged file can raise."""
_LOOPS = ("Loop", "If", "prim::Loop", "prim::If")
"""Branches count too, since their bodies may hold loops."""


class Summary(NamedTuple):
    text: bytes
    has_loops: bool = True

    def fields(self) -> dict[str, Any]:
        return dict(orjson.loads(self.text))


LOST_SUMMARY = Summary(
    orjson.dumps(
        {
            "runtime": "onnxruntime", "source": {"format": "onnx", "sha256": "", "bytes": 0}, "revision": "",
            "inputs": [], "outputs": [], "constraints": [], "warnings": [],
            "verification": {"status": "withdrawn", "runs": 0, "detail": "The model's description is damaged."},
        }
    )
)  # fmt: skip
"""Stands in for a description that is lost, so that the model can still be listed and deleted."""


@dataclass(frozen=True)
class _FileVersion:
    """The path is not compared, so a description that was parsed in staging is not parsed again in the store."""

    identity: tuple[int, ...]
    path: Path = field(compare=False)


def read_summary(build: Path) -> Summary:
    status = (path := build / DESCRIPTION_FILE).stat()
    return _parse(_FileVersion((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns), path))


def summary_from_checksums(build: Path) -> Summary:
    try:
        summary = Summary(orjson.loads((build / CHECKSUMS_FILE).read_bytes())["summary"].encode())
        summary.fields()
    except UNREADABLE:
        return LOST_SUMMARY
    return summary


@lru_cache(maxsize=1 << 14)
def _parse(file: _FileVersion) -> Summary:
    fields = orjson.loads(file.path.read_bytes())
    nodes = fields.pop("graph")["nodes"]
    return Summary(orjson.dumps(fields), any(node["op_type"] in _LOOPS for node in nodes))
