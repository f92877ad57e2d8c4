"""Bounds an index from the nodes that produce it, so that ranges and constant tables need no run-time check."""

from __future__ import annotations

import onnx_ir as ir
from torch import Tensor

from engine.lower.symbolic.sizes import INT64, Size, maybe_static
from engine.lower.tracing.tracer import current
from engine.passes.nodes import constant_array
from engine.torch_private import expression

_MOVES = frozenset(("Unsqueeze", "Squeeze", "Reshape", "Expand", "Transpose", "Slice", "Gather", "GatherElements"))
"""Operators whose result contains only elements of their first input."""


def stays_within(index: Tensor, size: Size) -> bool:
    """Whether every element is in `range(size)`, for all inputs."""
    span = _span(current().value(index))
    # The margin must be a plain number: symbols are assumed positive, yet an axis may be empty.
    return span is not None and span[0] >= 0 and isinstance(margin := maybe_static(size - span[1]), int) and margin >= 0


def note_enumeration(index: Tensor, size: Size) -> None:
    """Records it if `index` counts from 0 up to a dynamic size, which suggests that `size` is meant to equal that."""
    if (span := _span(current().value(index))) and span[0] == 0:
        current().checks.enumerated.add((expression(span[1]), expression(size)))


def _span(value: ir.Value | None) -> tuple[int, Size] | None:
    """The smallest element, and one more than the largest. None if they are not known."""
    offset = 0
    while value is not None and (node := value.producer()):
        term = constant_array(node.inputs[1]) if node.op_type == "Add" else None
        if term is not None and term.size == 1 and value.dtype == INT64:
            offset += term.item()
        elif node.op_type not in _MOVES:
            break
        value = node.inputs[0]
    span = _own_span(value) if value is not None and value.dtype == INT64 else None
    return span and (span[0] + offset, span[1] + offset)


def _own_span(value: ir.Value) -> tuple[int, Size] | None:
    if value.const_value is not None:
        numbers = value.const_value.numpy()
        return (int(numbers.min()), int(numbers.max()) + 1) if numbers.size else None
    node, shape = value.producer(), current().shapes.get(value)
    if node is None or node.op_type != "Range" or shape is None:
        return None
    first, _, step = (
        each.const_value.numpy().item() if each and each.const_value is not None else None for each in node.inputs
    )
    return (first, first + shape[0]) if first is not None and step == 1 else None
