"""Dicts whose keys depend on a branch or loop, or that are indexed by a key known only at run time."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

from engine.importer.interpreter.builtins import SYMBOLIC, ModelRaisedError
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.branches import trace_if
from engine.lower.control_flow.values import ABSENT, Choice, narrowed
from engine.lower.tracing.tracer import current

_BY_KEY = ("aten::__getitem__", "aten::__contains__", "aten::get")


def uncertain_key(kind: str, args: list[Any]) -> Any:
    """A key that this operator reads and that the dict has only on some paths. `ABSENT` if there is none."""
    if not args or type(args[0]) is not dict or kind in ("aten::_set_item", "aten::__is__", "aten::__isnot__"):
        return ABSENT
    for key, value in args[0].items():
        options = value.options if isinstance(value, Choice) else [value]
        is_read = kind not in _BY_KEY or isinstance(args[1], SYMBOLIC) or key == args[1]
        if is_read and any(option is ABSENT for option in options):
            if kind not in (*_BY_KEY, "aten::len", "aten::keys", "aten::values", "aten::items", "aten::copy"):
                raise UnsupportedError("the dict's keys depend on a branch or loop")
            return key
    return ABSENT


def with_item(items: dict[Any, Any], key: Any, value: Any) -> dict[Any, Any]:
    value = narrowed(value)
    return {own: value if own == key else item for own, item in items.items() if own != key or value is not ABSENT}


def by_symbolic_key(kind: str, args: list[Any]) -> Any:
    """Converts a lookup with a symbolic key. Returns `NotImplemented` for any other call."""
    if kind not in _BY_KEY or type(args[0]) is not dict or not isinstance(key := args[1], SYMBOLIC):
        return NotImplemented
    if kind == "aten::__contains__":
        return reduce(operator.or_, (key == own for own in args[0]), False)

    def among(pairs: list[tuple[Any, Any]]) -> Any:
        if pairs:
            return trace_if(key == pairs[0][0], lambda: [pairs[0][1]], lambda: among(pairs[1:]))
        if kind == "aten::get":
            return args[2:] or [None]
        raise ModelRaisedError(current().locate("KeyError"))

    return among(list(args[0].items()))[0]
