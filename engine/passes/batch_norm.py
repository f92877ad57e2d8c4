"""Folds batch normalisation into the weights of the convolution or linear layer before it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.nodes import constant_array, inputs_of
from engine.passes.rewriter import attributes_of, bypass
from engine.tensors.dtypes import Array

_MAX_OFFSET = 1000
"""The largest mean to fold, in standard deviations. The new bias has to cancel it, which loses that many digits."""


def fold_batch_norm(model: ir.Model) -> None:
    """Folds only in float32, since PyTorch rounds a half-precision result before normalising it.

    A weight is never copied, so a shared one is folded only if the same normalisation follows each of its uses.
    """
    readers: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
    for node in model.graph.all_nodes():  # a value's own list of uses includes nodes of discarded bodies
        for value in node.inputs:
            readers[value].append(node)
    build = Builder(model.graph, model.opset_imports[""], "folded_")
    for weight in list(model.graph.initializers.values()):
        layers = readers[weight]
        norms = [norm for layer in layers if (norm := _norm_after(layer, weight, readers))]
        if not norms or len(norms) < len(layers) or any(_settings(n) != _settings(norms[0]) for n in norms):
            continue
        if any(_settings(layer) != _settings(layers[0]) for layer in layers):
            continue
        if folded := _folded(layers[0], norms[0]):
            weight.const_value = ir.Tensor(folded[0], name=weight.name)
            bias = build.constant(folded[1], name=f"{weight.name}.bias")
            for layer, norm in zip(layers, norms, strict=True):
                layer.resize_inputs(3)
                layer.replace_input_with(2, bias)
                bypass(norm, layer.outputs[0])


def _settings(node: ir.Node) -> object:
    return node.op_type, node.inputs[1:], attributes_of(node)


def _norm_after(layer: ir.Node, weight: ir.Value, readers: dict[ir.Value | None, list[ir.Node]]) -> ir.Node | None:
    """The normalisation that is the only reader of the layer's result, if all their parameters are constant."""
    if layer.op_type not in ("Conv", "ConvTranspose", "Gemm") or layer.inputs[1] is not weight:
        return None
    result = layer.outputs[0]
    if result.is_graph_output() or [node.op_type for node in readers[result]] != ["BatchNormalization"]:
        return None
    (norm,) = readers[result]
    parameters = [*filter(None, layer.inputs[1:]), *filter(None, norm.inputs[1:])]
    is_constant = all(value.is_initializer() and value.dtype == ir.DataType.FLOAT for value in parameters)
    is_linear_layer = layer.op_type != "Gemm" or attributes_of(layer) == {"transB": 1}
    return norm if is_constant and is_linear_layer and layer.inputs[0] is not weight else None


def _folded(layer: ir.Node, norm: ir.Node) -> tuple[Array, Array] | None:
    """The layer's new weight and bias. None if they would overflow or lose accuracy."""
    weight, bias = map(constant_array, inputs_of(layer, 3)[1:])
    assert weight is not None
    gain, shift, mean, variance = (np.asarray(constant_array(value), np.float64) for value in norm.inputs[1:])
    # A transposed convolution's weight is [inputs, outputs per group, ...], and the others' is [outputs, ...].
    groups = layer.attributes.get_int("group", 1)
    is_transposed = layer.op_type == "ConvTranspose"
    grouped = weight.reshape(groups, len(weight) // groups, *weight.shape[1:]) if is_transposed else weight
    channels = (groups, 1, weight.shape[1]) if is_transposed else (len(weight),)
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        offset = ((0 if bias is None else bias) - mean) / deviation
        factors = (gain / deviation).reshape(*channels, *[1] * (weight.ndim - 1 - is_transposed))
        new_weight = (grouped * factors).astype(np.float32).reshape(weight.shape)
        new_bias = (offset * gain + shift).astype(np.float32)
    is_safe = (np.abs(offset) <= _MAX_OFFSET).all() and np.isfinite(new_weight).all() and np.isfinite(new_bias).all()
    return (new_weight, new_bias) if is_safe else None
