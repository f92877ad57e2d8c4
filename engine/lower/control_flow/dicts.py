"""Dicts whose keys depend on a branch or loop, or are known only at run time."""

from __future__ import annotations

import operator
import re
from functools import partial, reduce
from typing import Any

from engine.importer.interpreter.builtins import SYMBOLIC, ModelRaisedError, PartialText
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.branches import trace_if
from engine.lower.control_flow.values import ABSENT, Choice, SymbolicKey, narrowed
from engine.lower.symbolic.sizes import known, maybe_static
from engine.lower.tracing.tracer import current
from engine.torch_private import expression

_BY_KEY = ("aten::__getitem__", "aten::__contains__", "aten::get")
_IGNORES_KEYS = ("aten::__is__", "aten::__isnot__", "aten::clear")
_NUMBER = re.compile(r"(\.\.\.|(?<!\d)(?:0|[1-9]\d*)(?!\d))")
UNKNOWN_TEXT = "it uses text that is made of a value that only the request knows"


def as_key(key: Any) -> Any:
    key = maybe_static(key)
    if isinstance(key, PartialText):
        if key.count("...") != len(key.numbers):
            raise UnsupportedError(UNKNOWN_TEXT)
        return SymbolicKey(str(key), tuple(map(expression, key.numbers)), key.numbers)
    return SymbolicKey(None, (expression(key),), (key,)) if isinstance(key, SYMBOLIC) else key


def _split(key: Any) -> tuple[list[str], list[Any]]:
    """The numbers in a key, and the text around them."""
    text, own = (key.text, iter(key.numbers)) if isinstance(key, SymbolicKey) else (key, None)
    if not isinstance(text, str):
        return [], list(own or [key])
    pieces = _NUMBER.split(text if own else text.replace(".", "\0"))
    words = [word.replace("\0", ".") for word in pieces[::2]]
    numbers = [next(own) if own and piece == "..." else int(piece) for piece in pieces[1::2]]
    runs_together = not all(words[1:-1]) or any(character.isdigit() for word in words for character in word)
    if own and (runs_together or not all(known(number >= 0) for number in numbers)):
        raise UnsupportedError(UNKNOWN_TEXT)
    return words, numbers


def same_key(a: Any, b: Any) -> Any:
    """Whether two results of `as_key` are equal, which may be known only at run time."""
    if a == b or not (isinstance(a, SymbolicKey) or isinstance(b, SymbolicKey)):
        return a == b
    (words, numbers), (other_words, others) = _split(a), _split(b)
    return words == other_words and maybe_static(reduce(operator.and_, map(operator.eq, numbers, others), True))


def _reads_keys(kind: str, args: list[Any]) -> bool:
    return bool(args) and type(args[0]) is dict and kind.startswith("aten::") and kind not in _IGNORES_KEYS


def uncertain_key(kind: str, args: list[Any]) -> Any:
    """A key that this operator reads and that the dict has only on some paths. `ABSENT` if there is none."""
    if not _reads_keys(kind, args) or kind == "aten::_set_item":
        return ABSENT
    for key, value in args[0].items():
        options = value.options if isinstance(value, Choice) else [value]
        is_uncertain = any(option is ABSENT for option in options)
        if is_uncertain and (kind not in _BY_KEY or same_key(key, as_key(args[1])) is not False):
            if kind not in (*_BY_KEY, "aten::len", "aten::keys", "aten::values", "aten::items", "aten::copy"):
                raise UnsupportedError("the dict's keys depend on a branch or loop")
            return key
    return ABSENT


def with_item(items: dict[Any, Any], key: Any, value: Any) -> dict[Any, Any]:
    value = narrowed(value)
    return {own: value if own == key else item for own, item in items.items() if own != key or value is not ABSENT}


def by_symbolic_key(kind: str, args: list[Any]) -> Any:
    """Converts a call whose key is symbolic, or whose dict has such keys. Returns `NotImplemented` for any other."""
    if not _reads_keys(kind, args):
        return NotImplemented
    items, is_by_key = args[0], kind in (*_BY_KEY, "aten::_set_item")
    key = as_key(args[1]) if is_by_key else None
    if not any(isinstance(each, SymbolicKey) for each in (key, *items)):
        return NotImplemented
    if not is_by_key:
        raise UnsupportedError("the dict has a key that only the request knows")
    matches = {own: holds for own in items if (holds := same_key(key, own)) is not False}
    if kind == "aten::__contains__":
        return reduce(operator.or_, matches.values(), False)
    if kind == "aten::_set_item":
        for own, holds in (matches | {key: True}).items():  # keys that may be equal are kept in step
            trace_if(holds, partial(_store, items, own, args[2]), list)
        return items

    def among(keys: list[Any]) -> Any:
        if keys:
            return trace_if(matches[keys[0]], lambda: [items[keys[0]]], lambda: among(keys[1:]))
        if kind == "aten::get":
            return args[2:] or [None]
        raise ModelRaisedError(current().locate("KeyError"))

    return among(sorted(matches, key=lambda own: own != key))[0]


def _store(items: dict[Any, Any], key: Any, value: Any) -> list[Any]:
    current().mutations.write(current().mutations.container(items))
    items[key] = value
    return []
