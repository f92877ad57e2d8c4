"""Converts int8 weights to uint8, because without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits.

That sum saturates, which gives wrong answers.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.passes.optimiser_guards.patterns import constant, made_by

_WEIGHT_POSITIONS = {
    "MatMulInteger": (1, 3), "QLinearMatMul": (3, 5), "QLinearConv": (3, 5), "QGemm": (3, 5), "QAttention": (1, 7),
    "MatMulIntegerToFloat": (1, 5), "DynamicQuantizeMatMul": (1, 3),
}  # fmt: skip
"""The input positions of the weights and of their zero point."""
_FUSED = ("MatMul", "Gemm", "Conv")
"""ONNX Runtime's optimiser turns these into integer products if both operands are dequantised."""
_SAFE = 64
"""The sum of two products of 255 and this value fits in 16 bits."""
_SHIFTED = "graphferry.was_int8"
"""The metadata key that marks a converted initializer."""


def unsign_weights(model: ir.Model, skip: Collection[str]) -> set[str]:
    """Adds 128 to each weight and zero point, which keeps their difference. Returns the operators that it changed."""
    changed = set()
    shifted: dict[ir.Value | None, ir.Value] = {}
    for node in [node for node in model.graph.all_nodes() if node.op_type not in skip]:
        if (
            node.op_type in _WEIGHT_POSITIONS
            and _has_unsigned_data(node)
            and _shift(node, *_WEIGHT_POSITIONS[node.op_type], shifted)
        ):
            changed.add(node.op_type)
        elif node.op_type in _FUSED and not node.domain:
            x, weights = (made_by(v, "DequantizeLinear", past=("Transpose", "Reshape")) for v in node.inputs[:2])
            if x and weights:
                _shift(weights, 0, 2, shifted)
    if shifted:
        passes.RemoveUnusedNodesPass()(model)
        passes.NameFixPass()(model)
    return changed


def with_signed_weights(graph: bytes) -> bytes:
    """Undoes `unsign_weights` for a processor with VNNI, which never saturates and gains nothing from uint8 weights."""
    if _SHIFTED.encode() not in graph:
        return graph
    model = ir.from_proto(onnx.load_model_from_string(graph))
    for value in (value for each in model.graphs() for value in each.initializers.values()):
        if (tensor := value.const_value) and _SHIFTED in tensor.metadata_props and tensor.dtype == ir.DataType.UINT8:
            value.const_value = ir.tensor(np.asarray(tensor.numpy() ^ np.uint8(128)).view(np.int8), name=value.name)
            value.dtype = ir.DataType.INT8
    return bytes(ir.to_proto(model).SerializeToString())


def _has_unsigned_data(node: ir.Node) -> bool:
    return node.inputs[0] is not None and node.inputs[0].dtype != ir.DataType.INT8


def _shift(node: ir.Node, weights_at: int, zero_at: int, shifted: dict[ir.Value | None, ir.Value]) -> bool:
    weights, zero = node.inputs[weights_at], node.inputs[zero_at] if zero_at < len(node.inputs) else None
    if weights is None or weights.dtype != ir.DataType.INT8 or (data := constant(weights)) is None:
        return False
    scale = node.inputs[1] if node.op_type == "DequantizeLinear" else None
    like = constant(zero or scale) if zero or scale else np.zeros((), np.int8)
    if like is None or (data.min(initial=0) >= -_SAFE and data.max(initial=0) <= _SAFE):
        return False
    node.resize_inputs(max(len(node.inputs), zero_at + 1))
    zeros = like if zero else np.zeros(like.shape, np.int8)
    for at, old, array in ((weights_at, weights, data), (zero_at, zero, zeros)):
        if old is None or old not in shifted:
            name = f"{weights.name}_unsigned_{len(shifted)}_{node.outputs[0].name}"
            tensor = ir.tensor(np.asarray(array.view(np.uint8) ^ np.uint8(128)), name=name)
            tensor.metadata_props[_SHIFTED] = "1"
            shifted[old] = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
            _owning_graph(node, old).register_initializer(shifted[old])
        node.replace_input_with(at, shifted[old])
    return True


def _owning_graph(node: ir.Node, old: ir.Value | None) -> ir.Graph:
    """The graph that owns the constant being replaced, since nodes in several subgraphs may share it."""
    graph = (old or node).graph
    assert isinstance(graph, ir.Graph)
    return graph
