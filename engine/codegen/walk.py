"""Walks a graph, applies each node's rule, folds constants, and decides which results are stored in buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.backends.onnxruntime.session import Session
from engine.codegen.ir.expressions import type_name, value_of
from engine.codegen.ir.kernels import Recording, store, stored
from engine.codegen.ir.tensors import MAX_LISTED, LazyTensor, constant, listed
from engine.codegen.refusals import NoCppFormError, Refusals
from engine.codegen.rules import RULES
from engine.codegen.rules.context import POINTWISE, CodegenContext
from engine.errors import GraphferryError
from engine.graph.builder import RANDOM_OPS
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.passes.nodes import operator_name, subgraphs

_READ_SIZES = ("Shape", "Size")
_REPEAT = ("Expand", "Tile", "ConstantOfShape")
"""Folding these would put repeated numbers in the header."""
_MAX_FOLDED_ELEMENTS = 1 << 14
"""The most elements that folding may grow a constant to. The header computes a larger one at run time."""
_MAX_FUSED_DEPTH = 48
"""The longest chain of operators that is fused into one expression."""


class GraphWalker:
    """Builds a lazy tensor for each value. A value that is missing from `tensors` depends on a refused node."""

    def __init__(
        self, model: ir.Model, inputs: Mapping[ir.Value, LazyTensor], recording: Recording, refusals: Refusals
    ):
        self._model, self._recording, self._refusals = model, recording, refusals
        self.tensors = dict(inputs)

    def graph(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                self.tensors[value] = constant(value.const_value.numpy())
        shared = _shared_values(graph)
        for node in graph:
            try:
                results = self._node(node)
            except NoCppFormError as error:
                self._refuse(node, str(error), error.remedy)
                continue
            for value, x in zip(node.outputs, results, strict=False):
                self.tensors[value] = store(x) if x.depth > _MAX_FUSED_DEPTH else stored(x) if value in shared else x
        self._recording.op = ""

    def _refuse(self, node: ir.Node, reason: str = "", remedy: str = "") -> None:
        op, origin = operator_name(node), node.metadata_props
        source = origin.get(SOURCE_OP) or node.name or ""
        self._refusals.add(op, reason, module=origin.get(SOURCE_MODULE, ""), source=source, remedy=remedy)
        for inner in _nested(node):
            if inner.op_type != "Constant" and not _has_rule(inner):
                self._refuse(inner)

    def _node(self, node: ir.Node) -> Sequence[LazyTensor]:
        if node.op_type in RANDOM_OPS:
            raise NoCppFormError("draws random numbers")
        if any(value and value not in self.tensors for value in node.inputs):
            if not _has_rule(node):
                raise NoCppFormError
            return []
        inputs = [self.tensors[value] if value else None for value in node.inputs]
        ctx = CodegenContext(node, inputs, self._model.opset_imports.get("", 0))
        if node.op_type == "If" and not node.domain:
            return self._branch(ctx)
        if node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            return [constant(tensor.numpy())]
        foldable = not node.domain and not _nested(node) and all(x.array is not None for x in ctx.tensors)
        try:
            return self._apply(ctx, foldable)
        except NoCppFormError:
            if not foldable or node.op_type == "Dropout":
                raise
            return self._fold(ctx)

    def _apply(self, ctx: CodegenContext, foldable: bool) -> Sequence[LazyTensor]:
        if not _has_rule(ctx.node):
            raise NoCppFormError
        self._recording.op = ctx.op
        try:
            result = RULES[ctx.op](ctx)
        except (ValueError, IndexError):  # ONNX Runtime loads graphs whose sizes turn out not to fit
            raise NoCppFormError("fails at these sizes") from None
        results = [result] if isinstance(result, LazyTensor) else result
        if all(x.array is not None for x in results):
            return results
        limit = MAX_LISTED if ctx.op in _REPEAT else max([_MAX_FOLDED_ELEMENTS, *(x.size for x in ctx.tensors)])
        if foldable and all(x.size <= limit for x in results):
            return self._fold(ctx)
        for x in (*ctx.tensors, *results):
            type_name(x.dtype)
        if all(x.known for x in ctx.tensors):
            return [listed(x.elements(), x.shape, x.dtype) if _is_listable(x) else x for x in results]
        return results

    def _branch(self, ctx: CodegenContext) -> Sequence[LazyTensor]:
        if ctx[0].rows or (condition := value_of(ctx[0].elements()[0])) is None:
            raise NoCppFormError("chooses its branch at run time")
        body = ctx.attribute("then_branch" if condition else "else_branch")
        self.graph(body)
        results = [self.tensors[value] for value in body.outputs if value in self.tensors]
        return results if len(results) == len(body.outputs) else []

    def _fold(self, ctx: CodegenContext) -> list[LazyTensor]:
        """Folds a node with ONNX Runtime, so that any operator on constants works, and gives the server's result."""
        arrays: dict[str, Any] = {f"x{at}": x.array for at, x in enumerate(ctx.inputs) if x}
        weights = {name: ir.Value(name=name, const_value=ir.tensor(array)) for name, array in arrays.items()}
        outputs = [ir.Value(name=f"y{at}") for at in range(len(ctx.node.outputs))]
        inputs = [weights.get(f"x{at}") for at in range(len(ctx.inputs))]
        node = ir.Node("", ctx.op, inputs, ctx.node.attributes.values(), outputs=outputs)
        graph = ir.Graph([], outputs, nodes=[node], initializers=[*weights.values()], opset_imports={"": ctx.opset})
        content = ir.to_proto(ir.Model(graph, ir_version=max(self._model.ir_version, 4))).SerializeToString()
        try:
            results = Session(content, threads=1, optimise=False).run({})
        except GraphferryError:
            raise NoCppFormError("fails at these sizes") from None
        if len(folded := [constant(x) for x in results.values() if isinstance(x, np.ndarray)]) < len(results):
            raise NoCppFormError
        return folded


def _has_rule(node: ir.Node) -> bool:
    return not node.domain and node.op_type in RULES


def _is_listable(x: LazyTensor) -> bool:
    return x.size <= MAX_LISTED and not x.rows


def _nested(node: ir.Node) -> list[ir.Node]:
    return [inner for body in subgraphs(node) for inner in body]


def _shared_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that several kernels read. A chain of element-wise nodes is one kernel, even if it forks and joins."""
    kernel_of: dict[ir.Node, ir.Node] = {}
    shared = set()
    for node in reversed(graph):
        kernel_of[node] = node
        for value in node.outputs:
            users = [user for user in value.consumers() if user.op_type not in _READ_SIZES]
            kernels = {kernel_of.get(user, user) for user in users}
            if len(kernels) + value.is_graph_output() > 1:
                shared.add(value)
            elif kernels and node.op_type in POINTWISE:
                kernel_of[node] = kernels.pop()
    return shared
