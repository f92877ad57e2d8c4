"""Limits the node count and nesting depth that a model will have once its functions are inlined, without inlining."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx

from engine.convert.onnx_import.errors import invalid
from engine.errors import excerpt
from engine.sandbox.limits import check_nesting, check_nodes

_GRAPH_KINDS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


class _Size(NamedTuple):
    nodes: int = 0
    depth: int = 0
    graph_parameters: int = 0
    """How many graph attributes a function takes from its caller. Each gets a copy of the caller's graph."""


def check_size(model: onnx.ModelProto) -> None:
    measurer = _Measurer(model.functions)
    measurer.nodes(model.graph.node)
    check_nodes(sum(len(function.node) for function in model.functions))  # unused functions are parsed too


class _Measurer:
    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._sizes: dict[tuple[str, str, str], _Size | None] = {}

    def nodes(self, nodes: Sequence[onnx.NodeProto]) -> _Size:
        check_nodes(count := len(nodes))
        depth = graph_parameters = 0
        for node in nodes:
            inner = self._bodies(node.attribute)
            called = self._function((node.domain, node.op_type, node.overload))
            copies = max(1, called.graph_parameters)
            count += called.nodes + copies * inner.nodes
            graph_parameters += copies * inner.graph_parameters
            depth = max(depth, called.depth + inner.depth)
            check_nodes(count)
        check_nesting(depth)
        return _Size(count, depth, graph_parameters)

    def _bodies(self, attributes: Iterable[onnx.AttributeProto]) -> _Size:
        count = depth = graph_parameters = 0
        for attribute in attributes:
            graph_parameters += bool(attribute.ref_attr_name) and attribute.type in _GRAPH_KINDS
            for graph in (attribute.g, *attribute.graphs) if attribute.HasField("g") else attribute.graphs:
                body = self.nodes(graph.node)
                count, depth, graph_parameters = (
                    count + body.nodes,
                    max(depth, body.depth + 1),
                    graph_parameters + body.graph_parameters,
                )
        return _Size(count, depth, graph_parameters)

    def _function(self, key: tuple[str, str, str]) -> _Size:
        if (function := self._functions.get(key)) is None:
            return _Size()
        if key not in self._sizes:
            self._sizes[key] = None
            body, defaults = self.nodes(function.node), self._bodies(function.attribute_proto)
            self._sizes[key] = _Size(
                body.nodes + body.graph_parameters * defaults.nodes, body.depth + defaults.depth, body.graph_parameters
            )
        if (size := self._sizes[key]) is None:
            raise invalid(f"The function {excerpt(function.name)} calls itself, which ONNX forbids. Use a Loop.")
        return size
