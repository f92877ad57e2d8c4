"""Which nodes compute each row of their result from the same row of their inputs."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import helper

Shapes = Mapping[str, tuple[int, ...]]

_DOMAINS = ("", "com.microsoft")
_PRODUCTS = frozenset(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "MatMulNBits"))
_MIXING_ATTRIBUTES = ("transA", "transBatchA", "transBatchB")
_NORMS = frozenset(("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"))
_ELEMENTWISE = frozenset((
    "Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Exp", "Erf", "Tanh", "Sigmoid", "Clip",
    "Relu", "LeakyRelu", "Elu", "Selu", "Softplus", "HardSigmoid", "HardSwish", "Gelu", "BiasGelu", "FastGelu",
    "QuickGelu", "Identity", "Cast",
))  # fmt: skip


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def _is_one_row(shape: tuple[int, ...]) -> bool:
    return all(size == 1 for size in shape[:-1])


def is_linear(node: onnx.NodeProto, constants: Shapes) -> bool:
    """Whether it multiplies its first input by a constant matrix, and perhaps adds a constant row."""
    if node.domain not in _DOMAINS or node.op_type not in _PRODUCTS:
        return False
    x, *others = filter(None, node.input)
    if x in constants or any(name not in constants for name in others):
        return False
    if node.op_type == "MatMulNBits":  # its other inputs are the packed matrix, its scales and a bias
        return True
    matrix, *bias = (constants[name] for name in others)
    is_transposed = any(_attribute(node, name, 0) for name in _MIXING_ATTRIBUTES)
    return len(matrix) == 2 and all(map(_is_one_row, bias)) and not is_transposed


def is_row_wise(node: onnx.NodeProto, constants: Shapes, shapes: Shapes) -> bool:
    """Whether it is a norm over the last axis, or an element-wise node that broadcasts only constant rows.

    `shapes` are those of one trial. They only choose the nodes: each run checks its own shapes before it joins rows.
    """
    results = [*filter(None, node.output)]
    if node.domain not in _DOMAINS or len(results) != 1 or not (shape := shapes.get(results[0])):
        return False
    variables = [name for name in node.input if name and name not in constants]
    if node.op_type in _NORMS:
        is_known = variables == node.input[:1] and _attribute(node, "axis", -1) in (-1, len(shape) - 1)
    else:
        is_known = node.op_type in _ELEMENTWISE and (
            node.op_type not in ("BiasGelu", "FastGelu") or len(variables) == 1
        )
    has_row_constants = all(_is_one_row(constants[name]) for name in node.input if name in constants)
    return is_known and has_row_constants and all(shapes.get(name) == shape for name in variables)


def for_any_rank(node: onnx.NodeProto) -> onnx.NodeProto:
    """A row-wise node as it must be written to take rows as [rows, features]."""
    if node.op_type not in _NORMS:
        return node
    general = helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain, axis=-1)
    general.attribute.extend(each for each in node.attribute if each.name != "axis")
    return general
