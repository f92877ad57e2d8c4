"""Helpers for editing a loaded module's graphs. Edit them before its first call, which compiles them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from engine.torch_private import compile_script, parse_schema


@dataclass(frozen=True, eq=False)
class Site:
    """A node and the graph that holds it. New nodes are inserted just before it."""

    graph: Any
    node: Any

    @property
    def kind(self) -> str:
        return str(self.node.kind())

    @property
    def arguments(self) -> dict[str, Any]:
        """An operator's input values, by their names in its schema."""
        return dict(zip(_argument_names(self.node.schema()), self.node.inputs(), strict=False))

    def call(self, kind: str, *args: Any) -> Any:
        """Inserts an operator call. `args` are graph values or constants, and may omit defaults."""
        values = list(map(self._value, args))
        with self.graph.insert_point_guard(self.node):
            return self.graph.insert(kind, values)

    def inline(self, source: str, *values: Any) -> Any:
        """Inlines the TorchScript function in `source`, and returns its result."""
        unit = compile_script(source)
        with self.graph.insert_point_guard(self.node):
            return self.graph.insertGraph(unit.get_functions()[0].graph, list(values))[0]

    def set_argument(self, name: str, value: Any) -> None:
        self.node.replaceInput(list(self.arguments).index(name), self._value(value))

    def replace(self, value: Any) -> None:
        self.node.output().replaceAllUsesWith(self._value(value))
        self.node.destroy()

    def _value(self, given: Any) -> Any:
        if isinstance(given, torch.Value):
            return given
        with self.graph.insert_point_guard(self.node):
            return self.graph.insertConstant(given)


def sites(unit: Any) -> list[Site]:
    """Every node of every method and function in a compilation unit."""
    graphs = [function.graph for function in unit.get_functions()]
    return [Site(graph, node) for graph in graphs for node in _nodes(graph)]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


@cache
def _argument_names(schema: str) -> list[str]:
    return [] if schema == "(no schema)" else [argument.name for argument in parse_schema(schema).arguments]
