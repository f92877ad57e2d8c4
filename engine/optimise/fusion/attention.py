"""Replaces attention that is built from primitive operators with ONNX Runtime's fused kernels.

That saves four transposes and two passes over the scores. Without a mask, the score matrix is never stored whole.
The projections stay outside the kernel, so that the requests of a ragged batch can share them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.optimise.fusion.find_attention import Attention, Shapes, find_attention, operands_of

_DOMAIN = "com.microsoft"
STANDARD_OPSET, RAISED_OPSET = 23, 21
"""The first opset with `Attention`, and the oldest that can be raised to it without rewriting nodes."""
CHANGED_OPERATORS = frozenset(("AveragePool", "MaxPool", "QuantizeLinear", "DequantizeLinear"))
"""The operators whose meaning changes between those two opsets. All others only accept more dtypes."""


def fuse_attention(model: ir.Model, shapes: Shapes) -> int:
    """Returns the number of attention blocks fused. The replaced nodes stay in the graph, unused."""
    found = find_attention(model.graph, shapes)
    fuser = _Fuser(model, shapes)
    replacements = [pair for attention in found for pair in fuser.fuse(attention)]
    for old, new in replacements:
        old.replace_all_uses_with(new)
    if found:
        model.opset_imports[_DOMAIN] = 1
    return len(found)


class _Fuser:
    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self._build = Builder(model.graph, model.opset_imports.get("", 0), "served_")
        self._model, self._shapes = model, shapes
        self._biases: dict[Hashable, ir.Value] = {}
        self._conditions: dict[Hashable, ir.Value] = {}

    def fuse(self, attention: Attention) -> list[tuple[ir.Value, ir.Value]]:
        """Adds the fused nodes. Returns pairs of an old value and its replacement."""
        build = self._build
        batch, length, heads, width = (*self._shapes[attention.query][:2], *self._shapes[attention.value][2:])
        parts = [self._merge_heads(part) for part in (attention.query, attention.key, attention.value)]
        settings = {"num_heads": int(heads), "scale": attention.scale}
        if attention.has_boolean_mask and self._reach_standard_opset():
            result = self._standard(attention, parts, settings)
        else:
            bias = self._bias(attention, parts[0], parts[1])
            result = self._multi_head(parts, bias, settings)
        if attention.unmasked_rows is not None:  # faster before the heads are split, when one flag covers them all
            flags = build.Gather(build.Expand(attention.unmasked_rows, [1, 1, 1, 1]), 0, axis=1)
            factors = build.cast(flags, ir.DataType.FLOAT) if attention.multiplies else None
            result = build.Where(flags, result, 0.0) if factors is None else build.Mul(result, factors)
        split = build.Reshape(result, [0, 0, int(heads), int(width)])
        last = attention.result.producer()
        assert last is not None
        build.graph.insert_after(last, build.nodes)
        build.nodes = []
        merged = [
            user.outputs[0]
            for user in attention.result.consumers()
            if user.op_type == "Reshape" and self._shapes.get(user.outputs[0]) == (batch, length, heads * width)
        ]
        return [(attention.result, split), *((value, result) for value in merged if not value.is_graph_output())]

    def _reach_standard_opset(self) -> bool:
        """Raises the model's opset if that is harmless. Returns whether the opset has the standard `Attention`."""
        model, build = self._model, self._build
        is_near = RAISED_OPSET <= build.opset < STANDARD_OPSET and not model.functions
        if is_near and CHANGED_OPERATORS.isdisjoint(node.op_type for node in model.graph.all_nodes()):
            model.opset_imports[""] = build.opset = STANDARD_OPSET
        return build.opset >= STANDARD_OPSET

    def _standard(self, attention: Attention, parts: Sequence[ir.Value], settings: dict[str, Any]) -> ir.Value:
        """Uses the standard `Attention`, whose kernel reads the heads in place: a third faster on short sequences.

        It refuses empty inputs, hence the `If`. It treats the lowest float32 as masked, so it gets only boolean masks.
        """
        build, heads, bias = self._build, settings["num_heads"], self._bias(attention, parts[0], parts[1])
        with build.scope():
            result = build.Attention(*parts, bias, q_num_heads=heads, kv_num_heads=heads, scale=settings["scale"])
            usual = build.subgraph([], [result])
        with build.scope():
            empty = build.subgraph([], [self._multi_head(parts, bias, settings)])
        if (sizes := (self._shapes[attention.query], self._shapes[attention.key])) not in self._conditions:
            self._conditions[sizes] = build.Greater(build.Min(*map(build.Size, parts[:2])), 0)
        has_scores = self._conditions[sizes]
        return build.typed(ir.TensorType(ir.DataType.FLOAT), "If", has_scores, then_branch=usual, else_branch=empty)

    def _multi_head(self, parts: Sequence[ir.Value], bias: ir.Value | None, settings: dict[str, Any]) -> ir.Value:
        op, inputs = "MultiHeadAttention", [*parts, None, None, bias]
        node = ir.node(op, inputs, settings, domain=_DOMAIN, name=self._build.new_name(op))
        self._build.nodes.append(node)
        result = node.outputs[0]
        result.name, result.dtype = f"{node.name}_out", ir.DataType.FLOAT
        return result

    def _merge_heads(self, part: ir.Value) -> ir.Value:
        batch, length, heads, width = self._shapes[part]
        if (source := operands_of(part, "Reshape")) and self._shapes.get(source[0]) == (batch, length, heads * width):
            return source[0]  # type: ignore[no-any-return]
        return self._build.Reshape(part, [0, 0, int(heads * width)])

    def _bias(self, attention: Attention, queries: ir.Value, keys: ir.Value) -> ir.Value | None:
        """The bias, expanded to full size in its last two axes. It is cached, since layers usually share one."""
        if attention.bias is None:
            return None
        build, key = self._build, (attention.bias, self._shapes[attention.query][1], self._shapes[attention.key][1])
        if key not in self._biases:
            lengths = [build.Gather(build.Shape(part), [1]) for part in (queries, keys)]
            self._biases[key] = build.Expand(attention.bias, build.Concat([1, 1], *lengths, axis=0))
        return self._biases[key]
