"""Which nodes compute each row of their result from the same row of their inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from onnx import numpy_helper

Shapes = Mapping[str, tuple[int, ...]]
Constants = Mapping[str, onnx.TensorProto]

_DOMAINS = ("", "com.microsoft")
_PRODUCTS = frozenset(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "MatMulNBits"))
_MIXING_ATTRIBUTES = ("transA", "transBatchA", "transBatchB")
_NORMS = frozenset(("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"))
_REDUCTIONS = frozenset(("ReduceMean", "ReduceSum", "ReduceL2"))
_ELEMENTWISE = frozenset((
    "Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Exp", "Erf", "Tanh", "Sigmoid", "Clip",
    "Relu", "LeakyRelu", "Elu", "Selu", "Softplus", "HardSigmoid", "HardSwish", "Gelu", "BiasGelu", "FastGelu",
    "QuickGelu", "Mish", "Reciprocal", "Identity", "Cast",
))  # fmt: skip


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def _is_one_row(shape: Sequence[int]) -> bool:
    return all(size == 1 for size in shape[:-1])


def is_linear(node: onnx.NodeProto, constants: Constants) -> bool:
    """Whether it multiplies its first input by a constant matrix, and perhaps adds a constant row."""
    if node.domain not in _DOMAINS or node.op_type not in _PRODUCTS:
        return False
    x, *others = filter(None, node.input)
    if x in constants or any(name not in constants for name in others):
        return False
    if node.op_type == "MatMulNBits":  # its other inputs are the packed matrix, its scales and a bias
        return True
    matrix, *bias = (constants[name].dims for name in others)
    is_transposed = any(_attribute(node, name, 0) for name in _MIXING_ATTRIBUTES)
    return len(matrix) == 2 and all(map(_is_one_row, bias)) and not is_transposed


def is_row_wise(node: onnx.NodeProto, constants: Constants, shapes: Shapes) -> bool:
    """Whether it works along the last axis alone, or is an element-wise node that broadcasts only constant rows.

    `shapes` are those of one trial. They only choose the nodes: each run checks its own shapes before it joins rows.
    """
    results = [*filter(None, node.output)]
    variables = [name for name in node.input if name and name not in constants]
    tensors = [shapes.get(name, ()) for name in (*variables, *results)]
    if node.domain not in _DOMAINS or not all(tensors) or len({shape[:-1] for shape in tensors}) != 1:
        return False
    if not all(_is_one_row(constants[name].dims) for name in node.input if name in constants):
        return False
    if node.op_type in _ELEMENTWISE:
        return node.op_type not in ("BiasGelu", "FastGelu") or len(variables) == 1
    rank = len(tensors[0])  # joining gives a lone vector another axis, so its last one must be written as -1
    return variables == node.input[:1] and _axes(node, constants) in ([-1], [max(rank - 1, 1)])


def _axes(node: onnx.NodeProto, constants: Constants) -> list[int]:
    """The axes that a norm, a split, or a reduction that keeps its axes works along. Empty for any other node."""
    if node.op_type in _NORMS:
        return [_attribute(node, "axis", -1)]
    if node.op_type == "Split":
        return [_attribute(node, "axis", 0)]
    if node.op_type not in _REDUCTIONS or not _attribute(node, "keepdims", 1):
        return []
    as_input = (numpy_helper.to_array(constants[name]).ravel().tolist() for name in node.input[1:] if name)
    return next(as_input, [axis for each in node.attribute if each.name == "axes" for axis in each.ints])
