"""Finds attention that is built from primitive operators and that ONNX Runtime's fused kernels can compute.

The kernels broadcast less than the nodes that they replace, so the shapes must be proved to fit at every input size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from engine.optimise.batchability.context import small_constant
from engine.optimise.batchability.facts import Size, broadcasts_to
from engine.passes.nodes import defining_op, producer_if

Shapes = Mapping[ir.Value, tuple[Size, ...]]
_HEADS_FIRST, _KEYS_LAST = (0, 2, 1, 3), (0, 2, 3, 1)


@dataclass(frozen=True)
class Attention:
    """`query`, `key`, `value` and `result` are [batch, length, heads, width]."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    scale: float
    bias: ir.Value | None
    unmasked_rows: ir.Value | None
    """False for a query whose keys are all masked. Its result is zero, as in PyTorch."""
    result: ir.Value
    multiplies: bool = False
    """Whether such rows are zeroed by multiplication, which keeps a NaN. The mask then unmasks them for the softmax."""

    @property
    def has_boolean_mask(self) -> bool:
        """Whether the bias is `where(mask, 0, -inf)` and `unmasked_rows` is `mask.any(-1)`, for one boolean mask."""
        op_type, where = defining_op(self.bias)
        if op_type != "Where" or self.unmasked_rows is None:
            return False
        flags = where[0]
        if self.multiplies:
            op_type, sides = defining_op(flags)
            if op_type != "Or" or defining_op(sides[1]) != ("Not", (self.unmasked_rows,)):
                return False
            flags = sides[0]
        return [*map(_number, where[1:])] == [0, -math.inf] and _any_of(self.unmasked_rows) is flags


def find_attention(graph: ir.Graph, shapes: Shapes) -> list[Attention]:
    found = [_match(node) for node in graph if node.op_identifier() == ("", "Softmax", "")]
    return [attention for attention in found if attention and _fits(attention, shapes)]


def _only_user(value: ir.Value, *ops: str) -> ir.Node | None:
    users = value.consumers()
    if len(value.uses()) != 1 or value.is_graph_output() or users[0].graph is not value.graph:
        return None
    return users[0] if not users[0].domain and users[0].op_type in ops else None


def operands_of(value: ir.Value, *ops: str) -> list[Any]:
    """The inputs of the node that produces `value`, if it is one of `ops` and `value` has a single use."""
    op_type, inputs = defining_op(value)
    return list(inputs) if op_type in ops and len(value.uses()) == 1 else []


def _number(value: ir.Value | None) -> float | None:
    tensor = None if value is None else small_constant(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 and len(tensor.shape) <= 4 else None


def _any_of(flags: ir.Value) -> ir.Value | None:
    """The `x` for which `flags` is `x.any(-1, keepdim=True)`, or None."""
    inner: ir.Value | None = flags
    for op in ("Cast", "ReduceMax", "Cast"):
        if inner is None or (node := producer_if(inner, op)) is None:
            return None
        if op == "ReduceMax" and not _reduces_last_axis(node):
            return None
        inner = node.inputs[0]
    return inner


def _reduces_last_axis(node: ir.Node) -> bool:
    """Whether the node reduces the last of at most four axes, with `keepdims`."""
    return len(node.inputs) == 2 and _number(node.inputs[1]) in (-1, 3) and node.attributes.get_int("keepdims", 1) == 1


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    if (operands := operands_of(value, "Mul", "Div")) and (factor := _number(operands[1])):
        return operands[0], factor if producer_if(value, "Mul") else 1 / factor
    return value, 1.0


def _untransposed(value: ir.Value, order: tuple[int, ...]) -> ir.Value | None:
    node = producer_if(value, "Transpose")
    return node.inputs[0] if node and tuple(node.attributes.get_ints("perm", ())) == order else None


def _match(softmax: ir.Node) -> Attention | None:
    scores, bias = softmax.inputs[0], None
    mix = _only_user(softmax.outputs[0], "MatMul")
    if scores is None or mix is None or mix.inputs[0] is not softmax.outputs[0] or mix.inputs[1] is None:
        return None
    if operands := operands_of(scores, "Add"):
        scores, bias = operands
    scores, scale = _unscaled(scores)
    if not (operands := operands_of(scores, "MatMul")) or softmax.attributes.get_int("axis") not in (-1, 3):
        return None
    (queries, query_scale), (keys, key_scale) = map(_unscaled, operands)
    mixed, unmasked_rows, multiplies = mix.outputs[0], None, False
    if (where := _only_user(mixed, "Where")) and where.inputs[1] is mixed and _number(where.inputs[2]) == 0:
        mixed, unmasked_rows = where.outputs[0], where.inputs[0]
    elif (product := _only_user(mixed, "Mul")) and product.inputs[0] is mixed and product.inputs[1]:
        op_type, sources = defining_op(product.inputs[1])
        if op_type == "Cast" and sources[0].dtype == ir.DataType.BOOL:
            mixed, unmasked_rows, multiplies = product.outputs[0], sources[0], True
    merge = _only_user(mixed, "Transpose")
    if merge is None or merge.outputs[0].is_graph_output() or not _untransposed(merge.outputs[0], _HEADS_FIRST):
        return None
    query, key = _untransposed(queries, _HEADS_FIRST), _untransposed(keys, _KEYS_LAST)
    value, scale = _untransposed(mix.inputs[1], _HEADS_FIRST), scale * query_scale * key_scale
    if query is None or key is None or value is None or query.dtype != ir.DataType.FLOAT:
        return None
    usable = math.isfinite(scale) and scale > 1e-20  # the kernel takes 0 to mean its default
    return Attention(query, key, value, scale, bias, unmasked_rows, merge.outputs[0], multiplies) if usable else None


def _fits(attention: Attention, shapes: Shapes) -> bool:
    query, key, value = (shapes.get(each, ()) for each in (attention.query, attention.key, attention.value))
    if not len(query) == len(key) == len(value) == 4 or key[:3] != value[:3] or query[2:] != key[2:]:
        return False
    if query[0] != key[0] or not all(size.is_Integer and size > 0 for size in (*query[2:], value[3])):
        return False
    batch, length, heads, _ = query
    wanted = ((attention.bias, (batch, heads, length, key[1])), (attention.unmasked_rows, (batch, 1, length, 1)))
    return all(
        each in shapes and len(shapes[each]) <= 4 and all(map(broadcasts_to, shapes[each][::-1], shape[::-1]))
        for each, shape in wanted
        if each is not None
    )
