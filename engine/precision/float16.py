"""Runs products and convolutions in float16. Sums, powers and other operators that overflow easily stay in float32.

ONNX Runtime's converter is not used: it converts every node, and clamps constants that do not fit, such as a mask's.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.nodes import defining_op
from engine.passes.rewriter import attributes_of
from engine.precision.editing import EditableModel, float_constant
from engine.tensors.dtypes import Array

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
PRODUCTS = frozenset(("MatMul", "Gemm", "Conv", "ConvTranspose"))
WEIGHTED = PRODUCTS | {"Einsum", "LSTM", "GRU", "RNN"}
_FOLLOW_INPUT_DTYPE = frozenset((
    "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Flatten", "Gelu", "GlobalAveragePool", "HardSigmoid",
    "LayerNormalization", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Relu", "Reshape", "Sigmoid", "Slice", "Softmax",
    "Split", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze",
))  # fmt: skip
"""These run in float16 if their operands were computed in it, which saves casts."""
_ROUNDING = 2**-9


def compute_in_float16(editable: EditableModel) -> bool:
    return editable.rewrite(_Float16Rewriter(computes=True).replace)


def store_in_float16(editable: EditableModel) -> bool:
    """Stores the weights in float16 but computes in float32. ONNX Runtime widens them once, as it loads the model."""
    return editable.rewrite(_Float16Rewriter(computes=False).replace)


def joins_weights_and_bias(node: ir.Node) -> bool:
    """Whether this is the Concat with which the correction of a recurrent layer appends the bias to the weights."""
    return node.op_type == "Concat" and any(user.op_type in ("LSTM", "GRU") for user in node.outputs[0].consumers())


class _Float16Rewriter:
    def __init__(self, *, computes: bool) -> None:
        self._computes = computes
        self._constants: dict[ir.Value, ir.Value | None] = {}

    def replace(self, build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        if node.op_type == "Gather":
            table = self._constant(build, node.inputs[0], min_rank=2)
            return [build.cast(build.Gather(table, node.inputs[1], **attributes_of(node)), _FLOAT)] if table else []
        if self._computes and (inputs := self._half_inputs(build, node)):
            results = build.node(node.op_type, inputs, attributes_of(node), len(node.outputs))
            return [build.cast(result, _FLOAT) for result in results]
        is_weighted = node.op_type in WEIGHTED or joins_weights_and_bias(node)
        if is_weighted and any(halves := [self._constant(build, x, min_rank=2) for x in node.inputs]):
            inputs = [build.cast(half, _FLOAT) if half else x for half, x in zip(halves, node.inputs, strict=True)]
            return build.node(node.op_type, inputs, attributes_of(node), len(node.outputs))
        return []

    def _half_inputs(self, build: Builder, node: ir.Node) -> list[ir.Value | None]:
        """The node's inputs in float16, or an empty list if the node is to stay in float32."""
        if node.op_type not in PRODUCTS | _FOLLOW_INPUT_DTYPE or (len(node.outputs) > 1 and node.op_type != "Split"):
            return []
        operands = [x for x in node.inputs if x is not None and x.dtype != ir.DataType.INT64]
        if not operands or any(x.dtype != _FLOAT for x in operands):
            return []
        variables = [x for x in operands if float_constant(x) is None]
        if not variables or (node.op_type in _FOLLOW_INPUT_DTYPE and not all(map(_before_widening, variables))):
            return []
        halves = {x: self._constant(build, x) for x in operands if x not in variables}
        if not all(halves.values()):
            return []
        halves |= {x: _before_widening(x) or build.cast(x, _HALF) for x in variables}
        return [x and halves.get(x, x) for x in node.inputs]

    def _constant(self, build: Builder, value: ir.Value | None, min_rank: int = 0) -> ir.Value | None:
        """`value` in float16, if it is a constant that float16 can hold."""
        if value is None or (array := float_constant(value)) is None or array.ndim < min_rank:
            return None
        if value not in self._constants:
            half = _narrowed(array)
            self._constants[value] = None if half is None else build.constant(half, name=f"{value.name}.float16")
        return self._constants[value]


def _narrowed(array: Array) -> Array | None:
    """`array` in float16. None if it overflows, or is so small that underflow loses more than rounding would."""
    with np.errstate(all="ignore"):
        half = array.astype(np.float16, order="C")
        return half if np.abs(half - array).max() <= _ROUNDING * np.abs(array).max() else None


def _before_widening(value: ir.Value) -> ir.Value | None:
    op_type, inputs = defining_op(value)
    return inputs[0] if op_type == "Cast" and inputs[0].dtype == _HALF else None
