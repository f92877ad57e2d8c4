"""Finds the keys of a dict argument in the code that reads it."""

from __future__ import annotations

from typing import Any

from engine.importer.interpreter.visitor import Visitor
from engine.importer.ir.script import Script, ScriptNode


def dict_keys(script: Script) -> list[tuple[int, Any]]:
    """Each constant key that the code looks up outside any branch or loop, with its argument's position."""
    finder = _KeyFinder(script)
    finder.walk([_Dict(i) if each.type.kind == "Dict" else None for i, each in enumerate(script.arguments)])
    return finder.keys


class _Dict(int):
    """A dict argument, by its position."""


class _KeyFinder(Visitor):
    """Represents a constant by itself, and any value other than that or a dict argument by None."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.keys: list[tuple[int, Any]] = []

    def attribute(self, path: str, value: Any) -> Any:
        return value if isinstance(value, str) else None

    def visit(self, node: ScriptNode, args: list[Any], scope: dict[int, Any], module: str) -> list[Any]:
        if node.kind == "aten::__getitem__" and isinstance(args[0], _Dict) and type(args[1]) in (str, int):
            self.keys.append((int(args[0]), args[1]))
        return [node.detail if node.kind == "prim::Constant" else None] * len(node.outputs)
