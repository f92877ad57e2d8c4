"""Builds and formats the entries of an `unsupported_op` error."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

NOT_AVAILABLE = "an operator that no runtime here has"


def not_available(name: str) -> str:
    """The message of the exception that stands in for a call of a missing operator."""
    return f"this input needs {name}, {NOT_AVAILABLE}"


def finding(op: str, module: str = "", source: str = "", reason: str = "", count: int = 1) -> dict[str, Any]:
    return {"op": op, "count": count, "module": module, "source": source} | ({"reason": reason} if reason else {})


def by_operator(findings: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merges the findings for each operator, keeping the first location and the first reason."""
    found: dict[str, dict[str, Any]] = {}
    for entry in findings:
        first = found.get(entry["op"], entry | {"count": 0})
        found[entry["op"]] = entry | first | {"count": first["count"] + entry["count"]}
    return list(found.values())


def format_location(module: str, source: str) -> str:
    return (f"module {module!r}" if module else "the top module") + (f" ({source})" if source else "")


def listed(findings: Iterable[Mapping[str, Any]]) -> str:
    return "; ".join(
        entry["op"]
        + (f" in {format_location(entry['module'], entry['source'])}" if "::" in entry["op"] else "")
        + (f": {entry['reason']}" if "reason" in entry else "")
        for entry in findings
    )
