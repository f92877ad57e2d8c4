"""Corrects the kernels that are wrong only on CUDA. Only GPUs get these nodes, so the CPU does not pay for them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import count

import onnx_ir as ir

from engine.backends.failures import check_name
from engine.errors import Code
from engine.graph.builder import Builder
from engine.passes.corrections.ranges import holds_sizes, is_finite, size_of
from engine.passes.corrections.registry import Values, final, is_final
from engine.passes.nodes import FLOATS, axes_of, constant_array, inputs_of, reduce_like, zero_if
from engine.passes.rewriter import attributes_of, replace_nodes

_T = ir.DataType
_INDEXING = ("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND")
_FIRST_CHECK = 10**9
"""Past the numbers of the checks that an upload has if it was once a conversion."""
CORRECTED_ON_CUDA = frozenset(("ReduceMax", "ReduceMin", "ArgMax", "ArgMin", *_INDEXING))


def correct_for_cuda(model: ir.Model, *, checks_indices: bool) -> bool:
    """Returns whether the model changed. `checks_indices` is for uploads, since conversions have such checks."""
    if model.opset_imports.get("", 0) < 9:  # it has no Where
        return False
    has_checks = checks_indices and replace_nodes(model, partial(_checked_indices, numbers=count(_FIRST_CHECK)))
    for node in model.graph.all_nodes():
        node.meta.clear()  # a scatter that was given a check may still need correcting
    return replace_nodes(model, _corrected) or has_checks


def _corrected(b: Builder, node: ir.Node) -> Values:
    if node.domain or is_final(node):
        return []
    if node.op_type == "ScatterElements":
        return _ordered_scatter(b, node)
    if node.op_type in ("ReduceMax", "ReduceMin", "ArgMax", "ArgMin"):
        x = inputs_of(node, 1)[0]
        if x.dtype in FLOATS and not is_finite(x):
            return _infinite_extreme(b, node) if node.op_type.startswith("Reduce") else _position_in_range(b, node)
    return []


def _infinite_extreme(b: Builder, node: ir.Node) -> Values:
    """The maximum of values that are all -inf comes out as the lowest finite number, and likewise the minimum."""
    if axes_of(node) == []:
        return []
    x, limit = inputs_of(node, 1)[0], -math.inf if node.op_type == "ReduceMax" else math.inf
    is_inside = b.Greater(x, limit) if limit < 0 else b.Less(x, limit)
    has_others = b.Greater(final(reduce_like(b, node, "ReduceMax", b.cast(is_inside, _T.FLOAT))), 0)
    return [b.Where(has_others, final(reduce_like(b, node, node.op_type, x)), limit)]


def _position_in_range(b: Builder, node: ir.Node) -> Values:
    """Among values that are all infinite, the kernel finds none, and gives the position 2^31 - 1."""
    if node.attributes.get_int("select_last_index"):  # it runs on the CPU
        return []
    position = final(b.single(node.op_type, *node.inputs, **attributes_of(node)))
    return [b.Where(b.Less(position, 2**31 - 1), position, 0)]


def _ordered_scatter(b: Builder, node: ir.Node) -> Values:
    """Repeated indices are written in any order, so each is given the last one's update."""
    (x, indices, updates), axis = inputs_of(node, 3), node.attributes.get_int("axis", 0)
    rank = next((len(value.shape) for value in (x, indices, updates) if value.shape is not None), None)
    is_single = 1 in (size_of(indices, axis, 0), size_of(updates, axis, 0))
    if node.attributes.get_string("reduction", "none") != "none" or b.opset < 18 or is_single or not rank:
        return []
    shape, layout = b.Shape(indices), [1] * rank
    layout[axis] = -1
    # In float64, since some versions of the kernel reduce integers as if their bits were floats.
    order = b.Expand(b.cast(b.Reshape(b.Range(0, b.Gather(shape, axis), 1), layout), _T.DOUBLE), shape)
    zeros = b.Expand(b.constant(0, _T.DOUBLE), b.Shape(x))
    last = b.GatherElements(b.ScatterElements(zeros, indices, order, axis=axis, reduction="max"), indices, axis=axis)
    agreed = b.GatherElements(updates, b.cast(last, _T.INT64), axis=axis)
    return [final(b.ScatterElements(x, indices, agreed, axis=axis))]


def _checked_indices(b: Builder, node: ir.Node, numbers: Iterator[int]) -> Values:
    """For an index out of range, Gather gives zeros, and the others report nothing either."""
    if node.domain or node.op_type not in _INDEXING or is_final(node):
        return []
    (x, indices), axis = inputs_of(node, 2), node.attributes.get_int("axis", 0)
    if holds_sizes(x) and constant_array(indices) is not None:  # ONNX Runtime computes with sizes on the CPU
        return []
    if node.op_type.endswith("ND"):
        first = node.attributes.get_int("batch_dims", 0)
        sizes = b.Slice(b.Shape(x), [first], b.Add(b.Gather(b.Shape(indices), [-1]), first))
    elif (size := size_of(x, axis, 0)) is None:
        sizes = b.Gather(b.Shape(x), axis)
    elif (array := constant_array(indices)) is not None and ((-size <= array) & (array < size)).all():
        return []
    else:  # a check that reads no weights can run before a CUDA graph's replay
        sizes = b.constant(size, _T.INT64)
    wide = b.cast(indices, _T.INT64)
    is_outside = b.Or(b.Less(b.Add(wide, sizes), 0), b.Not(b.Less(wide, sizes)))
    holds = b.Less(b.ReduceSum(b.cast(is_outside, _T.FLOAT), keepdims=0), 1)
    name = check_name(f"check_{next(numbers)}", Code.MODEL_FAILED, f"an index is out of range in {node.op_type}")
    checked = b.Add(wide, final(zero_if(b, holds, name)))
    return [final(b.single(node.op_type, x, checked, *node.inputs[2:], **attributes_of(node)))]
