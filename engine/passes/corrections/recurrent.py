"""Corrects recurrent kernels, which turn a NaN into the largest float as they add the bias, and so lose it."""

from __future__ import annotations

import math

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.corrections.registry import Values, corrects, final
from engine.passes.nodes import SHORT_FLOATS, along, inputs_of, padded
from engine.passes.rewriter import attributes_of

_T = ir.DataType
_WITH_ALPHA = frozenset(("affine", "leakyrelu", "thresholdedrelu", "scaledtanh", "hardsigmoid", "elu"))


@corrects("RNN", "GRU", "LSTM")
def batch_first(b: Builder, node: ir.Node) -> Values:
    """The kernels take only sequence-first tensors."""
    if not node.attributes.get_int("layout"):
        return []
    data_and_states = (0, 5, 6)
    inputs = [b.Transpose(x, perm=[1, 0, 2]) if x and i in data_and_states else x for i, x in enumerate(node.inputs)]
    results = b.node(node.op_type, inputs, attributes_of(node) | {"layout": None}, len(node.outputs))
    return [
        b.Transpose(new, perm=[1, 0, 2] if i else [2, 0, 1, 3]) if old.name else new
        for i, (old, new) in enumerate(zip(node.outputs, results, strict=True))
    ]


@corrects("LSTM", "GRU", dtypes=SHORT_FLOATS)
def fold_bias_into_weights(b: Builder, node: ir.Node) -> Values:
    """Moves the bias into the weights, as the weight of an extra input feature that is always 1."""
    x, weights, recurrence, bias, *rest = inputs_of(node, max(4, len(node.inputs)))
    if bias is None or node.attributes.get_int("linear_before_reset"):
        return []
    both = final(along(b, "ReduceSum", b.Reshape(bias, [0, 2, -1, 1]), [1], keepdims=0))
    inputs = [padded(b, x, [0, 0, 0, 0, 0, 1], 1.0), b.Concat(weights, both, axis=2), recurrence, None, *rest]
    return b.node(node.op_type, inputs, attributes_of(node), len(node.outputs))


@corrects("GRU", dtypes=SHORT_FLOATS)
def restore_nan(b: Builder, node: ir.Node) -> Values:
    """Adds the NaN to the results, for a GRU whose bias cannot move because the reset gate multiplies it (PyTorch's).

    A sequence is NaN from the first step that has a NaN, or two infinities: those cancel to NaN in some gate.
    """
    x, _, _, bias, lengths, state = inputs_of(node, 6)
    if bias is None:
        return []
    steps, last = b.node("GRU", node.inputs, attributes_of(node), 2)
    final(steps)
    infinities = final(along(b, "ReduceSum", b.cast(b.IsInf(b.cast(x, _T.FLOAT)), _T.FLOAT), [2], keepdims=1))
    faults = b.Or(_has_nan(b, x), b.Greater(infinities, 1))  # [time, batch, 1]
    if lengths is not None:
        times = b.CumSum(b.Expand(b.constant(1, _T.INT32), b.Shape(faults)), 0, exclusive=1)
        running = b.Less(times, along(b, "Unsqueeze", lengths, [1]))
        faults = b.And(faults, running)
    faults = along(b, "Unsqueeze", b.cast(faults, _T.FLOAT), [1])  # with an axis for the direction
    directions = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[
        node.attributes.get_string("direction", "forward")
    ]
    so_far = b.Greater(b.Concat(*(final(b.CumSum(faults, 0, reverse=each)) for each in directions), axis=1), 0)
    at_all = b.Greater(final(along(b, "ReduceSum", faults, [0], keepdims=0)), 0)
    if state is not None:
        so_far, at_all = (b.Or(each, _has_nan(b, state)) for each in (so_far, at_all))
    if lengths is not None:
        so_far = b.And(so_far, along(b, "Unsqueeze", running, [1]))
    nan = b.constant(math.nan, x.dtype)
    return [b.Add(steps, b.Where(so_far, nan, 0)), b.Add(last, b.Where(at_all, nan, 0))][: len(node.outputs)]


def _has_nan(b: Builder, x: ir.Value) -> ir.Value:
    return b.IsNaN(final(along(b, "ReduceL1", x, [2], keepdims=1)))


@corrects("RNN", "GRU", "LSTM", dtypes=SHORT_FLOATS)
def relu_as_elu(b: Builder, node: ir.Node) -> Values:
    """The kernel's Relu activation loses NaN. Elu with an alpha of 0 is the same function, and keeps it."""
    attrs = attributes_of(node)
    names = [name.lower() for name in attrs.get("activations", ())]
    if "relu" not in names or _WITH_ALPHA.intersection(names):
        return []
    attrs["activations"] = ["Elu" if name.lower() == "relu" else name for name in attrs["activations"]]
    attrs["activation_alpha"] = [0.0] * names.count("relu")
    return b.node(node.op_type, node.inputs, attrs, len(node.outputs))
