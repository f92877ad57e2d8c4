"""Rewrites of nodes that ONNX Runtime's optimiser mistakes for no-ops and removes. Legalisation applies them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.optimiser_guards.patterns import NEUTRAL_OPERAND


def keep_near_no_op(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """The optimiser removes `x + 0` and `x * 1`, but compares the constant in float32, so `x + 1e-300` goes too."""
    if (neutral := NEUTRAL_OPERAND.get(node.op_type)) is None:
        return []
    tensors = [value.const_value for value in node.inputs if value and value.dtype == ir.DataType.DOUBLE]
    numbers = [tensor.numpy().item() for tensor in tensors if tensor is not None and tensor.size == 1]
    if not any(number != neutral and abs(number) < 2 and np.float32(number) == neutral for number in numbers):
        return []
    x, y = node.inputs
    if node.op_type in ("Add", "Sub"):
        return [b.Sum(x, y if node.op_type == "Add" else b.Neg(y))]
    return [b.single(node.op_type, b.Neg(x), b.Neg(y))]


def expand_to_empty(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """The optimiser removes an Expand from size 1 to size 0, so the empty result becomes a constant."""
    dtype, shape = node.outputs[0].dtype, node.outputs[0].shape
    if dtype in (None, ir.DataType.STRING) or not shape or not shape.is_static() or 0 not in shape:
        return []
    return [b.Identity(b.constant(np.zeros(shape.numpy()), dtype))]
