"""Reads a graph as ONNX Runtime's fusions see it: after constant folding and the removal of no-op nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from engine.passes.nodes import constant_array
from engine.tensors.dtypes import Array

NEUTRAL_OPERAND = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def constant(value: ir.Value | None) -> Array | None:
    """Like `constant_array`, but folds casts. None for strings."""
    if value and (node := value.producer()) and node.op_type in ("Identity", "Cast", "CastLike"):
        data = constant(node.inputs[0])
        return None if data is None or value.dtype is None else data.astype(value.dtype.numpy())
    data = constant_array(value)
    return None if data is None or data.dtype.kind in "OSTU" else data


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of shape () or (1,), which adds no axis to a tensor that it is broadcast with."""
    data = constant(value) if rank(value) in (0, 1, None) else None
    return float(data.item()) if data is not None and data.shape in ((), (1,)) else None


def _no_op_input(node: ir.Node) -> ir.Value | None:
    """The input that the node returns unchanged, or None if the node is not a no-op."""
    if node.op_type in ("Identity", "Dropout"):
        return node.inputs[0]
    if node.op_type in ("Cast", "CastLike") and (x := node.inputs[0]) and x.dtype and x.dtype == node.outputs[0].dtype:
        return x
    if node.op_type in NEUTRAL_OPERAND:
        orders = (node.inputs, node.inputs[::-1]) if node.op_type in ("Add", "Mul") else (node.inputs,)
        return next((x for x, other in orders if scalar(other) == NEUTRAL_OPERAND[node.op_type]), None)
    return None


def origin(value: ir.Value | None) -> ir.Value | None:
    """Follows `value` back through no-op nodes."""
    while value and (node := value.producer()) and not value.index() and (earlier := _no_op_input(node)):
        value = earlier
    return value


def made_by(value: ir.Value | None, *op_types: str, past: Collection[str] = ()) -> ir.Node | None:
    """The producer of `value`, if it is one of `op_types`. Skips no-op nodes and the operators in `past`."""
    while (value := origin(value)) and (node := value.producer()):
        if node.op_type in op_types:
            return node
        if node.op_type not in past:
            break
        value = next((x for x in node.inputs if x and scalar(x) is None), None)
    return None


def operand(node: ir.Node, op_type: str) -> tuple[ir.Node, ir.Value | None] | None:
    """For a binary node: the `op_type` node that produces one of its inputs, and the other input."""
    pairs = (node.inputs, node.inputs[::-1])
    return next(((source, other) for value, other in pairs if (source := made_by(value, op_type))), None)


def readers(value: ir.Value, past: Collection[str] = ()) -> Iterator[ir.Node]:
    """The consumers of `value`. Skips no-op nodes and the operators in `past`."""
    stack = [value]
    while stack:
        for node in (current := stack.pop()).consumers():
            if node.op_type in past or _no_op_input(node) is current:
                stack.append(node.outputs[0])
            else:
                yield node
