"""A build's description without its graph. It is kept in memory, since a large graph takes long to parse."""

from __future__ import annotations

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


def read_summary(build: Path) -> Summary:
    status = (build / DESCRIPTION_FILE).stat()
    return _parse(build, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def summary_from_checksums(build: Path) -> Summary:
    try:
        summary = Summary(orjson.loads((build / CHECKSUMS_FILE).read_bytes())["summary"].encode())
        summary.fields()
    except UNREADABLE:
        return LOST_SUMMARY
    return summary


@lru_cache(maxsize=1 << 14)
def _parse(build: Path, _version: tuple[int, ...]) -> Summary:
    fields = orjson.loads((build / DESCRIPTION_FILE).read_bytes())
    nodes = fields.pop("graph")["nodes"]
    return Summary(orjson.dumps(fields), any(node["op_type"] in _LOOPS for node in nodes))
