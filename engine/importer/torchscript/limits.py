"""Limits a TorchScript file's node count and nesting, and refuses operators that reach outside the process."""

from __future__ import annotations

from typing import Any

from engine.importer.torchscript.archive import TorchScriptArchive
from engine.sandbox.limits import check_nesting, check_nodes, is_allowed, refuse_operators
from engine.torch_private import is_operator

_CALLS = ("prim::CallMethod", "prim::CallFunction")
_FREE = ("prim::Constant", "prim::GetAttr", "prim::ListConstruct")


def check_code(archive: TorchScriptArchive) -> None:
    """Checks the source before loading, which is slow for a large file and runs the file's `__setstate__`."""
    operators = archive.operators()
    check_nodes(len(operators))
    refuse_operators(name for name in operators if not is_allowed(name) and is_operator(name))


def check_graphs(unit: Any) -> None:
    """Checks again after loading: source can disguise a call, and a few short functions can expand to billions."""
    measurer = _Measurer(unit)
    for name in measurer.functions:
        measurer.function(name)
    refuse_operators(measurer.refused)


class _Measurer:
    """Measures the node count and nesting depth that each function would have with every call inlined."""

    def __init__(self, unit: Any) -> None:
        self.functions = {function.qualified_name: function for function in unit.get_functions()}
        self.refused: list[str] = []
        self._sizes: dict[str, tuple[int, int]] = {}

    def function(self, name: str) -> tuple[int, int]:
        if name in self.functions and name not in self._sizes:
            self._sizes[name] = self._block(self.functions[name].graph)
        return self._sizes.get(name, (0, 0))

    def _block(self, block: Any) -> tuple[int, int]:
        count = depth = 0
        for node in block.nodes():
            if (kind := node.kind()) in _FREE:
                continue
            if not is_allowed(kind) and is_operator(kind):
                self.refused.append(kind)
            bodies = [node.g("Subgraph")] if kind == "prim::fork" else node.blocks()
            parts = [(nodes, inner + 1) for nodes, inner in map(self._block, bodies)]
            if kind in _CALLS:
                owner = node.inputsAt(0).type().annotation_str
                parts.append(self.function(f"{owner}.{node.s('name')}" if kind == "prim::CallMethod" else owner))
            count += 1 + sum(nodes for nodes, _ in parts)
            depth = max([depth, *(inner for _, inner in parts)])
        check_nodes(count)
        check_nesting(depth)
        return count, depth
