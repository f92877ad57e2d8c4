"""Products and convolutions in float16. Sums, powers and whatever else overflows easily stay in float32.

ONNX Runtime's own converter turns every node, and clamps the constants that do not fit, such as an attention mask's.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.rewriter import attributes_of
from engine.precision.editing import Draft, float_constant
from engine.tensors.dtypes import Array

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
PRODUCTS = frozenset(("MatMul", "Gemm", "Conv", "ConvTranspose"))
WEIGHTED = PRODUCTS | {"Einsum", "LSTM", "GRU", "RNN"}
_FOLLOWERS = frozenset((
    "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Flatten", "Gelu", "GlobalAveragePool", "HardSigmoid",
    "LayerNormalization", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Relu", "Reshape", "Sigmoid", "Slice", "Softmax",
    "Split", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze",
))  # fmt: skip
"""These stay in float16 where their operands come from it, which saves the casts."""
_ROUNDING = 2**-9


def compute_in_float16(draft: Draft) -> bool:
    return draft.rewrite(_Halver(computes=True).replace)


def store_in_float16(draft: Draft) -> bool:
    """Only the weights. ONNX Runtime widens them once, as it loads the model."""
    return draft.rewrite(_Halver(computes=False).replace)


def joins_weights_and_bias(node: ir.Node) -> bool:
    """The correction of a recurrent layer appends the bias to its weights."""
    return node.op_type == "Concat" and any(user.op_type in ("LSTM", "GRU") for user in node.outputs[0].consumers())


class _Halver:
    def __init__(self, *, computes: bool) -> None:
        self._computes = computes
        self._constants: dict[ir.Value, ir.Value | None] = {}

    def replace(self, build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        if node.op_type == "Gather":
            table = self._constant(build, node.inputs[0], least_rank=2)
            return [build.cast(build.Gather(table, node.inputs[1], **attributes_of(node)), _FLOAT)] if table else []
        if self._computes and (inputs := self._half_inputs(build, node)):
            results = build.node(node.op_type, inputs, attributes_of(node), len(node.outputs))
            return [build.cast(result, _FLOAT) for result in results]
        is_weighted = node.op_type in WEIGHTED or joins_weights_and_bias(node)
        if is_weighted and any(halves := [self._constant(build, x, least_rank=2) for x in node.inputs]):
            inputs = [build.cast(half, _FLOAT) if half else x for half, x in zip(halves, node.inputs, strict=True)]
            return build.node(node.op_type, inputs, attributes_of(node), len(node.outputs))
        return []

    def _half_inputs(self, build: Builder, node: ir.Node) -> list[ir.Value | None]:
        """None at all, for a node that is to stay as it is."""
        if node.op_type not in PRODUCTS | _FOLLOWERS or (len(node.outputs) > 1 and node.op_type != "Split"):
            return []
        operands = [x for x in node.inputs if x is not None and x.dtype != ir.DataType.INT64]
        if not operands or any(x.dtype != _FLOAT for x in operands):
            return []
        variables = [x for x in operands if float_constant(x) is None]
        if not variables or (node.op_type in _FOLLOWERS and not all(map(_before_widening, variables))):
            return []
        halves = {x: self._constant(build, x) for x in operands if x not in variables}
        if not all(halves.values()):
            return []
        halves |= {x: _before_widening(x) or build.cast(x, _HALF) for x in variables}
        return [x and halves.get(x, x) for x in node.inputs]

    def _constant(self, build: Builder, value: ir.Value | None, least_rank: int = 0) -> ir.Value | None:
        """In float16, if it is a constant that fits."""
        if value is None or (array := float_constant(value)) is None or array.ndim < least_rank:
            return None
        if value not in self._constants:
            half = _narrowed(array)
            self._constants[value] = None if half is None else build.constant(half, name=f"{value.name}.float16")
        return self._constants[value]


def _narrowed(array: Array) -> Array | None:
    """None where it overflows, or is so small that it loses more than rounding should."""
    with np.errstate(all="ignore"):
        half = array.astype(np.float16, order="C")
        return half if np.abs(half - array).max() <= _ROUNDING * np.abs(array).max() else None


def _before_widening(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    source = node.inputs[0] if node and node.op_type == "Cast" else None
    return source if source is not None and source.dtype == _HALF else None
