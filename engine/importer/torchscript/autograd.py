"""Finds whether a scripted method uses autograd, and what it differentiates by."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from engine.importer.interpreter import operators
from engine.importer.interpreter.visitor import Visitor
from engine.importer.ir.autograd import AUTOGRAD_CALLS, AutogradUse
from engine.importer.ir.script import Script, ScriptNode, class_name

_DETACHES = ("aten::detach", "prim::data", "prim::grad")


def find_autograd(script: Script, functions: Mapping[str, Any]) -> AutogradUse | None:
    """`functions` are the file's own, by qualified name. None if the method reaches no call to autograd."""
    users = {name for name, own in functions.items() if any(map(own.graph.findAllNodes, AUTOGRAD_CALLS))}
    if not users or users.isdisjoint(_reachable(f"{class_name(script.module)}.{script.method}", functions)):
        return None
    finder = _SourceFinder(script)
    finder.walk([frozenset([position]) for position in range(len(script.arguments))])
    return AutogradUse(
        frozenset(source for source in finder.differentiated - finder.flagged if isinstance(source, int)),
        frozenset(source for source in finder.differentiated if isinstance(source, str)),
        frozenset(source for source in finder.accumulating if isinstance(source, str)),
    )


def _reachable(entry: str, functions: Mapping[str, Any]) -> set[str]:
    found, stack = set(), [entry]
    while stack:
        if (name := stack.pop()) in found or name not in functions:
            continue
        found.add(name)
        graph = functions[name].graph
        stack += (node.inputsAt(0).type().annotation_str for node in graph.findAllNodes("prim::CallFunction"))
        for node in graph.findAllNodes("prim::CallMethod"):
            owner, method = node.inputsAt(0).type(), f".{node.s('name')}"
            if owner.kind() == "InterfaceType":  # any class may be behind it
                stack += (other for other in functions if other.endswith(method) and other != entry)
            else:
                stack.append(owner.annotation_str + method)
    return found


class _SourceFinder(Visitor):
    """Represents a value as the set of argument positions and attribute paths that it may be, or be a view of."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.differentiated: set[int | str] = set()
        self.accumulating: set[int | str] = set()
        self.flagged: set[int | str] = set()
        """What the model calls `requires_grad_` on."""

    def attribute(self, path: str, value: Any) -> Any:
        return frozenset([path])

    def visit(self, node: ScriptNode, args: list[Any], scope: dict[int, Any], module: str) -> list[Any]:
        sources = [arg if isinstance(arg, frozenset) else frozenset() for arg in args]
        match node.kind:
            case "aten::grad":
                self.differentiated |= sources[1]
            case "prim::grad":
                self.differentiated |= sources[0]
                self.accumulating |= sources[0]
            case "aten::requires_grad_":
                self.flagged |= sources[0]
            case "prim::If":
                sides = [self.block(block, [], scope, module) for block in node.blocks]
                return list(map(_either, *sides))
            case "prim::Loop":
                results = self.block(node.blocks[0], [frozenset(), *args[2:]], scope, module)
                return list(map(_either, args[2:], results[1:]))
        if node.kind in _DETACHES or (node.op and not operators.shares_memory(node.op)):
            sources = []
        return [_either(*sources[: 1 if node.op else None])] * len(node.outputs)


def _either(*values: Any) -> frozenset[int | str]:
    return frozenset().union(*(value for value in values if isinstance(value, frozenset)))
