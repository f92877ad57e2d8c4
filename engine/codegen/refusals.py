"""Collects the reasons why a model cannot be written as C++, so that one error lists them all."""

from __future__ import annotations

from typing import Any

from engine.errors import Code, GraphferryError, excerpt

_MAX_IN_DETAIL = 40
_OTHERWISE = "docs/cpp.md lists what a header can hold; the model's ONNX file has no such limits."


class NoCppFormError(Exception):
    """The message is a predicate that follows the node's name, as in "<the node> works across the batch axis"."""

    remedy = ""


class AcrossBatchError(NoCppFormError):
    remedy = (
        "A header works on one row of the batch at a time: convert with a 'signature' that gives that axis a fixed "
        'size, and calls the axis whose rows are independent "batch".'
    )

    def __init__(self) -> None:
        super().__init__("works across the batch axis")


class Refusals:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], dict[str, Any]] = {}
        self._remedies: dict[str, None] = {}

    def add(self, op: str, reason: str = "", *, module: str = "", source: str = "", remedy: str = "") -> None:
        entry = {"op": op, "count": 0, "module": module, "source": source, "reason": reason or "has no C++ form"}
        self._entries.setdefault((op, reason), entry)["count"] += 1
        self._remedies[remedy] = None

    def raise_any(self) -> None:
        if not (entries := list(self._entries.values())):
            return
        faults = [
            f"{entry['op'][:80]}{f' in module {excerpt(module)}' if (module := entry['module']) else ''} "
            f"{entry['reason']}"
            for entry in entries[:_MAX_IN_DETAIL]
        ]
        remedies = " ".join(filter(None, [*self._remedies, _OTHERWISE]))
        detail = f"This model cannot be written as C++: {'; '.join(faults)}. {remedies}"
        raise GraphferryError(Code.UNSUPPORTED_OP, detail, unsupported=entries)
