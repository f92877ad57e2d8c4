"""Walks a graph and replaces nodes. Every rewriting pass is built on this."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.graph.builder import Builder
from engine.passes.nodes import operator_name

Replacement = Callable[[Builder, ir.Node], Sequence[ir.Value]]
"""Returns new values for a node's outputs, or an empty sequence to keep the node."""
_Input = TypeVar("_Input")
_F = TypeVar("_F", bound=Callable[..., Any])


class Rewrites(dict[str, Callable[..., Any]]):
    """A registry of functions by operator name. `@rewrites.of("Add")` registers one."""

    def of(self, *op_types: str) -> Callable[[_F], _F]:
        def register(function: _F) -> _F:
            self.update(dict.fromkeys(op_types, function))
            return function

        return register


@dataclass(frozen=True)
class NodeContext(Generic[_Input]):
    """What a rule is given: a node, and what its pass knows about each input. An omitted input is None."""

    node: ir.Node
    inputs: Sequence[_Input | None]
    opset: int

    @property
    def op(self) -> str:
        return operator_name(self.node)

    def optional(self, position: int) -> _Input | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def infer_shapes(model: ir.Model) -> None:
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def replace_nodes(model: ir.Model, replacement: Replacement) -> bool:
    """Calls `replacement` on every node, including the nodes that it adds. Returns whether any was replaced."""
    build = Builder(model.graph, model.opset_imports.get("", 0), unused_prefix(model))
    changed = False
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        build.metadata = node.metadata_props
        with build.scope() as nodes:
            results = replacement(build, node)
        if results:
            assert node.graph is not None
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, results)
            changed = True
    return changed


def bypass(node: ir.Node, source: ir.Value) -> None:
    """Removes a node with one result, whose readers get `source` instead. The graph's outputs keep their names."""
    (result,) = node.outputs
    if not result.is_graph_output():
        result.replace_all_uses_with(source)
    elif source.producer() and source.graph is result.graph and not source.is_graph_output():
        source.name, result.name = result.name, source.name
        source.type, source.shape = result.type, result.shape
        result.replace_all_uses_with(source, replace_graph_outputs=True)
    else:  # each output must be a distinct value that a node of its own graph produces
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, source)
        return
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def remove_unused(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)
    # That pass keeps the constants of discarded bodies, whose nodes still count as uses.
    graph = model.graph
    used = {*graph.inputs, *graph.outputs, *(value for node in graph.all_nodes() for value in node.inputs)}
    for name in [name for name, value in graph.initializers.items() if value not in used]:
        del graph.initializers[name]


def by_operator(rewrites: Mapping[str, Replacement]) -> Replacement:
    return lambda build, node: (
        rewrites[node.op_type](build, node) if node.op_type in rewrites and not node.domain else []
    )


def unused_prefix(model: ir.Model) -> str:
    """A prefix for new names. The model may already have some from an earlier pass, or from before its upload."""
    names = (*model.graph.initializers, *(value.name for node in model.graph.all_nodes() for value in node.outputs))
    taken = {name.partition("_")[0] for name in names if name}
    return next(stem for n in itertools.count() if (stem := f"legal{n or ''}") not in taken) + "_"
