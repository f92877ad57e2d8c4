"""Visits all of a program's nodes without running them, following calls into submodules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from engine.importer.interpreter import operators
from engine.importer.interpreter.interpreter import Instance, Interpreter
from engine.importer.ir.script import Block, Script, ScriptNode


class Visitor(ABC):
    """A subclass chooses how values are represented. Modules and function names represent themselves."""

    def __init__(self, script: Script) -> None:
        self._script, self._interpreter = script, Interpreter(script)

    def walk(self, arguments: list[Any]) -> None:
        root = self._interpreter.root
        self._call(f"{root.class_name}.{self._script.method}", [root, *arguments], "")

    @abstractmethod
    def attribute(self, path: str, value: Any) -> Any: ...

    @abstractmethod
    def visit(self, node: ScriptNode, args: list[Any], scope: dict[int, Any], module: str) -> list[Any]:
        """Handles any node other than a resolved call or attribute read. It must call `block` for the node's blocks."""

    def block(self, block: Block, arguments: list[Any], scope: dict[int, Any], module: str) -> list[Any]:
        scope = scope | dict(zip(block.inputs, arguments, strict=True))
        for node in block.nodes:
            results = self._node(node, [scope[value] for value in node.inputs], scope, module)
            scope.update(zip(node.outputs, results, strict=False))
        return [scope[value] for value in block.outputs]

    def _call(self, function: str, arguments: list[Any], module: str) -> list[Any] | None:
        block = self._script.function(function)
        return self.block(block, arguments, {}, module) if block else None

    def _node(self, node: ScriptNode, args: list[Any], scope: dict[int, Any], module: str) -> list[Any]:
        results = None
        match node.kind, args:
            case "prim::GetAttr", [Instance() as owner]:
                value = self._interpreter.get_attribute(owner, node.detail)
                results = [value if isinstance(value, Instance) else self.attribute(owner.path_of(node.detail), value)]
            case "prim::Constant", _ if isinstance(node.detail, str) and self._script.function(node.detail):
                results = [node.detail]
            case "prim::CallMethod", [Instance() as owner, *_]:
                results = self._call(f"{owner.class_name}.{node.detail}", args, owner.path)
            case "prim::CallFunction", [function, *rest]:
                results = self._call(function, rest, module)
        return results or self.visit(node, args, scope, module)


def changeable_attributes(script: Script) -> list[str]:
    """The paths of the attributes that the code both reads and may change."""
    return list(attribute_writers(script))


def attribute_writers(script: Script) -> dict[str, set[ScriptNode]]:
    """The nodes that may change each of the `changeable_attributes`."""
    finder = _ChangeFinder(script)
    finder.walk([frozenset()] * len(script.arguments))
    return {path: finder.writers[path] for path in finder.read if path in finder.writers and path in script.attributes}


class _ChangeFinder(Visitor):
    """Represents a value as the set of attributes that it may alias."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.read: dict[str, Any] = {}
        self.writers: dict[str, set[ScriptNode]] = defaultdict(set)

    def attribute(self, path: str, value: Any) -> Any:
        self.read[path] = value
        return frozenset([path])

    def visit(self, node: ScriptNode, args: list[Any], scope: dict[int, Any], module: str) -> list[Any]:
        shared = [arg if isinstance(arg, frozenset) else frozenset() for arg in args]
        if node.kind == "prim::SetAttr" and isinstance(args[0], Instance):
            self.writers[args[0].path_of(node.detail)].add(node)
        parameters = operators.parameters(node.op) if node.op else ()
        for paths, parameter in zip(shared, parameters, strict=False):
            for path in paths if parameter.written else ():
                self.writers[path].add(node)
        blocks = node.blocks
        if node.kind == "prim::If" and [path.rpartition(".")[2] for path in shared[0]] == ["training"]:
            blocks = [blocks[0 if self.read[min(shared[0])] else 1]]
        everything = frozenset().union(*shared[2 if node.kind == "prim::Loop" else node.kind == "prim::If" :])
        for block in blocks:
            results = self.block(block, [everything] * len(block.inputs), scope, module)
            everything = everything.union(*(result for result in results if isinstance(result, frozenset)))
        if node.op and node.kind != "prim::data":  # a view, an item or an in-place result aliases the first argument
            everything = shared[0] if shared and operators.shares_memory(node.op) else frozenset()
        return [everything] * len(node.outputs)
