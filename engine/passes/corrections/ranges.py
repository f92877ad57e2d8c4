"""Static bounds on values and sizes, read from the producing nodes. They show where a correction is not needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir

from engine.passes.nodes import MOVES, Axes, constant_array, constant_tensor, defining_op

MAX_AXIS_SIZE = 2**28
"""The assumed maximum size of an axis. With it, a sum of a few sizes still fits in 32 bits."""
_MAX_DEPTH = 32
_MAGNITUDE = "graphferry.magnitude"
_SIZES = frozenset(("Shape", "Size", "NonZero", "ArgMax", "ArgMin"))
_NO_LARGER = MOVES | {"Abs", "Neg", "Relu", "Div", "Cast", "ReduceMax", "ReduceMin", "Trilu"}
_FROM_OPERANDS: dict[str, Callable[[Iterable[float]], float]] = {
    **dict.fromkeys(("Where", "Concat", "Max", "Min", "Clip"), max), "Add": sum, "Sub": sum, "Mul": math.prod,
}  # fmt: skip
_ELEMENT_WISE = frozenset(("Add", "Sub", "Mul", "Div", "Pow"))
_SAME_SHAPE = frozenset(("Cast", "Identity", "Dropout", "Relu", "Abs", "Neg", "Exp", "Sqrt", "Tanh", "Gelu"))


def magnitude(value: ir.Value, depth: int = _MAX_DEPTH) -> float:
    """An upper bound on the absolute values in an integer tensor. Infinity for other tensors."""
    if (dtype := value.dtype) == ir.DataType.BOOL:
        return 1
    if dtype is None or not dtype.is_integer() or not depth:
        return math.inf
    if _MAGNITUDE not in value.meta:
        limit, found = max(-dtype.min, dtype.max), _magnitude(value, depth - 1)
        wraps = not dtype.is_signed() and constant_array(value) is None and defining_op(value)[0] not in MOVES
        value.meta[_MAGNITUDE] = found if found < limit and not wraps else limit
    return float(value.meta[_MAGNITUDE])


def _magnitude(value: ir.Value, depth: int) -> float:
    if (array := constant_array(value)) is not None:
        return max(-int(array.min(initial=0)), int(array.max(initial=0)))
    op_type, inputs = defining_op(value)
    if op_type in _SIZES or (op_type == "TopK" and value.index() == 1):
        return MAX_AXIS_SIZE
    if op_type in _NO_LARGER:
        return magnitude(inputs[0], depth)
    if op_type in _FROM_OPERANDS:
        return _FROM_OPERANDS[op_type](magnitude(each, depth) for each in inputs if each is not None)
    if op_type == "Range":
        return max(magnitude(each, depth) for each in inputs[:2])
    if op_type in ("ReduceSum", "CumSum"):
        return magnitude(inputs[0], depth) * MAX_AXIS_SIZE
    return magnitude(inputs[1], depth) if op_type == "Mod" else math.inf


def is_single(value: ir.Value) -> bool:
    """Whether it always has one element."""
    return value.shape is not None and all(size == 1 for size in value.shape)


def holds_sizes(value: ir.Value, depth: int = 8) -> bool:
    """Whether `value` is built only from tensor shapes and constants."""
    op_type, inputs = defining_op(value)
    if op_type in ("Shape", "Size"):
        return True
    if not depth or op_type not in MOVES | {"Concat", "Cast"}:
        return False
    sources = inputs if op_type == "Concat" else inputs[:1]
    return all(constant_tensor(each) is not None or holds_sizes(each, depth - 1) for each in sources)


def is_finite(value: ir.Value) -> bool:
    """Whether `value` is known to be finite, because it was converted from integers."""
    op_type, inputs = defining_op(value)
    while op_type in MOVES:
        op_type, inputs = defining_op(inputs[0])
    if op_type not in ("Cast", "DequantizeLinear") or (dtype := inputs[0].dtype) is None:
        return False
    return not dtype.is_floating_point() and dtype != ir.DataType.STRING and value.dtype != ir.DataType.FLOAT16


def is_never_negative(value: ir.Value, depth: int = 4) -> bool:
    op_type, inputs = defining_op(value)
    if op_type == "Clip":
        low = constant_array(inputs[1]) if len(inputs) > 1 else None
        return low is not None and bool(low >= 0) and (len(inputs) < 3 or is_never_negative(inputs[2], 0))
    if depth and op_type in ("Concat", "Add", "MaxPool"):
        return all(is_never_negative(each, depth - 1) for each in inputs)
    array = constant_array(value)
    return op_type in ("Relu", "Abs", "Exp", "HardSigmoid") or (array is not None and bool((array >= 0).all()))


def size_of(value: ir.Value, axis: int, depth: int = _MAX_DEPTH) -> int | None:
    """The static size of an axis, or None. Exported files often have no shapes, but a weight gives the last axis."""
    shape: Any = value.shape
    if shape is not None and -len(shape) <= axis < len(shape) and isinstance(shape[axis], int):
        return int(shape[axis])
    op_type, inputs = defining_op(value)
    if not depth:
        return None
    if op_type in _SAME_SHAPE:
        return size_of(inputs[0], axis, depth - 1)
    if axis != -1 and (shape is None or axis != len(shape) - 1):
        return None
    if op_type == "MatMul":
        return size_of(inputs[1], -1, 0) if len(inputs[1].shape or ()) > 1 else None
    if op_type in _ELEMENT_WISE:
        sizes = (size_of(each, -1, min(depth - 1, 8)) for each in inputs)
        return next((size for size in sizes if size is not None and size > 1), None)
    return None


def element_count(value: ir.Value, axes: Axes) -> float:
    """The number of elements along `axes`, or infinity if any of them is dynamic."""
    if isinstance(axes, ir.Value) or (axes is None and value.shape is None):
        return math.inf
    sizes = [size_of(value, axis) for axis in (range(len(value.shape or ())) if axes is None else axes)]
    return math.prod(size for size in sizes if size is not None) if None not in sizes else math.inf


def is_quantised_next(value: ir.Value) -> bool:
    """Whether only QuantizeLinear reads `value`. That hides a small error, and lets ONNX Runtime fuse the two nodes."""
    users = value.consumers()
    return bool(users) and not value.is_graph_output() and all(user.op_type == "QuantizeLinear" for user in users)
