"""Turns each call of an operator that this PyTorch lacks into an exception, so that the rest of the file loads.

Its result's type is unknown, so the rest of its block goes too. The compiler needs no values from a block that raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from engine.importer.torchscript.archive import operators_in
from engine.importer.torchscript.compat.graphs import sites
from engine.importer.unsupported import NOT_AVAILABLE, not_available

_MARK = "\x01"
"""Starts a placeholder for the message, which is short so that the archive's source offsets stay valid."""


def with_exceptions(code: str, names: Sequence[str]) -> str:
    lines = code.split("\n")
    depths = [len(line) - len(line.lstrip(" ")) if line.strip() else None for line in lines]
    numbers = {name: number for number, name in enumerate(names)}

    def end_of(start: int, depth: int) -> int:
        """The first line from `start` on that is indented less than `depth`."""
        return next((i for i in range(start, len(lines)) if (own := depths[i]) is not None and own < depth), len(lines))

    def cut(start: int, end: int) -> int | None:
        """Ends a block at its first statement that always calls such an operator. Returns the operator's number."""
        earlier = None
        while start < end:
            if (depth := depths[start]) is None:
                start += 1
                continue
            word, stop = lines[start].split()[0], end_of(start + 1, depth + 1)
            found = next((numbers[name] for name in operators_in(lines[start]) if name in numbers), None)
            if found is None:
                inner = cut(start + 1, stop)
                found = inner if word == "with" or (word == "else:" and earlier is not None) else None
                earlier = inner if word == "if" else None
                start = stop if found is not None else start
            if found is not None:
                if start < end:
                    lines[start:end] = _raising(lines[start:end], depth, found)
                return found
            start = stop
        return None

    cut(0, len(lines))
    return "\n".join(lines)


def _raising(lines: Sequence[str], depth: int, number: int) -> list[str]:
    """As many lines and bytes, if the statement fits."""
    statement = f'{" " * depth}assert False,"{_MARK}{number}"'
    return [statement.ljust(sum(len(line.encode()) for line in lines)), *[""] * (len(lines) - 1)]


def write_messages(unit: Any, names: Sequence[str]) -> None:
    messages = {str(number): not_available(name) for number, name in enumerate(names)}
    for site in sites(unit):
        if site.kind == "prim::RaiseException":
            number = str(site.node.inputsAt(0).toIValue()).partition(_MARK)[2]
            if number in messages:
                site.set_argument("msg", messages[number])


def is_always_reached(unit: Any, entry: str) -> bool:
    """Whether the function named `entry` reaches one of these exceptions outside any branch or loop."""
    functions = {function.qualified_name: function for function in unit.get_functions()}

    @cache
    def reaches(name: str) -> bool:
        return name in functions and any(map(raises, functions[name].graph.nodes()))

    def raises(node: Any) -> bool:
        match node.kind():
            case "prim::RaiseException":
                return NOT_AVAILABLE in str(node.inputsAt(0).toIValue())
            case "prim::CallMethod":
                return reaches(f"{node.inputsAt(0).type().annotation_str}.{node.s('name')}")
            case "prim::CallFunction":
                return reaches(node.inputsAt(0).type().annotation_str)
        return False

    return reaches(entry)
