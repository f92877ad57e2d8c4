"""Validates the namespace that a user asks for, which is the only outside text that reaches a header."""

from __future__ import annotations

import re
from pathlib import Path

from engine.errors import Code, GraphferryError, excerpt

DEFAULT_NAMESPACE = "graphferry"
_MAX_LENGTH = 200
_KEYWORDS, _TAKEN, _GLOBALS = (
    frozenset(words.split()) for words in Path(__file__).with_name("reserved.txt").read_text().split("\n\n")
)
"""C++'s keywords; `std` and the standard headers' macros; and what the C library declares outside any namespace."""
_MACROS = re.compile(
    r"(BIG|BYTE|EXIT|FD|FILENAME|FOPEN|FP|HUGE|U?INT(\d+|MAX|PTR)?|L|LITTLE|M|MATH|MB|P|PDP|PTRDIFF|RAND|RENAME|SEEK|SIG"
    r"|SIZE|TMP|WCHAR|WINT)_\w+|SNAN\w*"
)
_VARIANT = re.compile(r"(f(32|64|128)x?|[fl])?(_r|_l|_unlocked)?$")
"""The suffixes of the C library's variants of a function, such as `sinf` and `getc_unlocked`."""


def checked_namespace(given: str | None) -> str:
    namespace = (given or "").strip() or DEFAULT_NAMESPACE
    names = namespace.split("::")
    faults = (_fault(name, is_global=not depth) for depth, name in enumerate(names))
    too_long = f"it is longer than {_MAX_LENGTH} characters"
    if fault := too_long if len(namespace) > _MAX_LENGTH else next(filter(None, faults), ""):
        raise GraphferryError(
            Code.BAD_REQUEST,
            f"'namespace' cannot be {excerpt(namespace)}: {fault}. Use a C++ name such as my_net, or physics::tagger.",
        )
    return namespace


def _fault(name: str, *, is_global: bool) -> str | None:
    if not (name.isascii() and name.isidentifier()):
        return "each part must be ASCII letters, digits and underscores, and not start with a digit"
    if name in _KEYWORDS:
        return f"{name} is a keyword"
    if "__" in name or re.match("_" if is_global else "_[A-Z]", name):
        return f"C++ reserves {name}, for its underscores"
    is_declared = name in _GLOBALS or _VARIANT.sub("", name, count=1) in _GLOBALS or name.endswith("_t")
    if name in _TAKEN or _MACROS.fullmatch(name) or (is_global and is_declared):
        return f"the standard library uses the name {name}"
    return None
