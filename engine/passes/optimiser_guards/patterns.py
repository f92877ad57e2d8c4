"""Reads a graph as the optimiser's fusions see it: after constants are folded and idle nodes are removed."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from engine.tensors.dtypes import Array

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_STOP_TRANSPOSES = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LayerNormalization", "Shape", "Einsum", "Attention")
"""The optimiser moves no Transpose down across these."""
_FARTHEST_MOVED = 16
"""Nodes."""


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def constant(value: ir.Value | None) -> Array | None:
    """None also for an upload's large tensors, which are set aside."""
    if value is None:
        return None
    if (node := value.producer()) and node.op_type in ("Identity", "Cast", "CastLike"):
        data = constant(node.inputs[0])
        return None if data is None or value.dtype is None else data.astype(value.dtype.numpy())
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """A constant number that adds no axis to a tensor."""
    data = constant(value) if rank(value) in (0, 1, None) else None
    return float(data.item()) if data is not None and data.shape in ((), (1,)) else None


def _passed_on(node: ir.Node) -> ir.Value | None:
    """The input that an idle node gives back."""
    if node.op_type in ("Identity", "Dropout"):
        return node.inputs[0]
    if node.op_type in ("Cast", "CastLike") and (x := node.inputs[0]) and x.dtype and x.dtype == node.outputs[0].dtype:
        return x
    if node.op_type in _NEUTRAL:
        orders = (node.inputs, node.inputs[::-1]) if node.op_type in ("Add", "Mul") else (node.inputs,)
        return next((x for x, other in orders if scalar(other) == _NEUTRAL[node.op_type]), None)
    return None


def origin(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and not value.index() and (earlier := _passed_on(node)):
        value = earlier
    return value


def made_by(value: ir.Value | None, *op_types: str, past: Collection[str] = ()) -> ir.Node | None:
    """The node that makes the value, if it is one of these. Operators in `past` may lie between."""
    while (value := origin(value)) and (node := value.producer()):
        if node.op_type in op_types:
            return node
        if node.op_type not in past:
            break
        value = next((x for x in node.inputs if x and scalar(x) is None), None)
    return None


def operand(node: ir.Node, op_type: str) -> tuple[ir.Node, ir.Value | None] | None:
    """For a node with two inputs: the node of that type that makes one of them, and the other input."""
    pairs = (node.inputs, node.inputs[::-1])
    return next(((source, other) for value, other in pairs if (source := made_by(value, op_type))), None)


def readers(value: ir.Value, past: Collection[str] = ()) -> Iterator[ir.Node]:
    waiting = [value]
    while waiting:
        for node in (current := waiting.pop()).consumers():
            if node.op_type in past or _passed_on(node) is current:
                waiting.append(node.outputs[0])
            else:
                yield node


def transposes_before(value: ir.Value | None) -> set[ir.Node]:
    """The Transposes that the optimiser may move down to the value."""
    found, level = set(), {value}
    for _ in range(_FARTHEST_MOVED):
        nodes = {node for each in level if each and (node := each.producer())}
        found |= {node for node in nodes if node.op_type == "Transpose"}
        level = {x for node in nodes if node.op_type not in _STOP_TRANSPOSES for x in node.inputs}
    return found
