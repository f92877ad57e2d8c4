"""Inserts barriers in the patterns that ONNX Runtime's optimiser fuses wrongly. docs/optimiser.md lists them.

A guard takes a node and yields the node inputs that need a barrier. Its docstring names the faulty optimiser pass.
A pattern that is fused correctly gets no barrier.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from engine.passes.optimiser_guards.barriers import Place, insert_barriers, takes_barrier
from engine.passes.optimiser_guards.patterns import constant, made_by, operand, origin, rank, readers, scalar
from engine.passes.rewriter import Rewrites

_T = ir.DataType
_GUARDS = Rewrites()
_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze")
_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_STOP_TRANSPOSES = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LayerNormalization", "Shape", "Einsum", "Attention")
"""The optimiser does not push a Transpose down past these operators."""
_MAX_TRANSPOSE_DISTANCE = 16


def guard_fusions(model: ir.Model) -> None:
    """Applies every guard. Shape inference must have run on the model."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type in _GUARDS and not node.domain]
    places = [place for node in nodes for place in _GUARDS[node.op_type](node)]
    insert_barriers(model, ((node, at) for node, at in places if (value := node.inputs[at]) and takes_barrier(value)))


@_GUARDS.of("Sqrt")
def near_norm(root: ir.Node) -> Iterator[Place]:
    """LayerNormFusion and SimplifiedLayerNormFusion match the operators, but not all operands, attributes or shapes."""
    if not (add := made_by(root.inputs[0], "Add")) or not (found := operand(add, "ReduceMean")):
        return
    variance, epsilon = found
    if not (power := made_by(variance.inputs[0], "Pow")):
        return
    is_variance = _keeps_axes(variance) and scalar(power.inputs[1]) == 2 and scalar(epsilon) is not None
    divisions = [node for node in readers(root.outputs[0]) if node.op_type == "Div"]
    if not all(is_variance and _is_norm(power, root, division) for division in divisions):
        yield root, 0


def _keeps_axes(mean: ir.Node) -> bool:
    return mean.attributes.get_int("keepdims", 1) == 1


def _is_norm(power: ir.Node, root: ir.Node, division: ir.Node) -> bool:
    """Whether the nodes after the standard deviation compute what the fused kernel does."""
    x = origin(power.inputs[0])
    if origin(division.inputs[1]) is not root.outputs[0] or rank(x) in (0, 1):
        return False
    sides = (x, division.inputs[0])
    subtractions = [sub for side in sides if (sub := made_by(side, "Sub", past=("Cast",)))]
    centrings = [(sub, *found) for sub in subtractions if (found := operand(sub, "ReduceMean"))]
    if not all(_keeps_axes(mean) and other is sub.inputs[0] for sub, mean, other in centrings):
        return False
    quotients = [division.outputs[0]]
    if scalar(division.inputs[0]) == 1:  # DivMulFusion makes one division of it
        quotients = [node.outputs[0] for node in readers(division.outputs[0]) if node.op_type == "Mul"]
    quotients += [node.outputs[0] for value in quotients for node in readers(value) if node.op_type == "Cast"]
    products = [(node, value) for value in quotients for node in readers(value) if node.op_type == "Mul"]
    gains = [gain for node, value in products for gain in node.inputs if origin(gain) is not value]
    # The fusion drops the casts around a layer norm, whose kernel then needs one dtype for the data and the gain.
    data = [cast.inputs[0] if (cast := made_by(given, "Cast")) else given for _, _, given in centrings]
    is_mixed = any(value and gain and value.dtype != gain.dtype for value in data for gain in gains)
    return not is_mixed and all(rank(gain) != 1 or _spans_last_axis(gain, x) for gain in gains)


def _spans_last_axis(weight: ir.Value | None, x: ir.Value | None) -> bool:
    """Whether `weight` is a vector as long as the last axis of `x`.

    An axis of unknown size is assumed not to be 1, since the fused kernels refuse such an input at run time.
    """
    if weight is None or rank(weight) != 1 or not weight.shape or not isinstance(size := weight.shape[0], int):
        return False
    last = x.shape[-1] if x and x.shape else None
    return size == last if isinstance(last, int) else size > 1


@_GUARDS.of("LayerNormalization")
def norm_after_sum(norm: ir.Node) -> Iterator[Place]:
    """SkipLayerNormFusion ignores `axis`, and its kernel broadcasts neither the gain nor the bias."""
    x, *weights = norm.inputs
    if made_by(x, "Add") and rank(weights[0]) in (1, None):
        is_last = norm.attributes.get_int("axis", -1) in (-1, (rank(x) or 0) - 1)
        if not is_last or not all(_spans_last_axis(weight, x) for weight in weights if weight):
            yield norm, 0


@_GUARDS.of("Div")
def reciprocal(division: ir.Node) -> Iterator[Place]:
    """DivMulFusion turns `1 / x * y` into `y / x`, even for integers, and loses any axes that the 1 adds."""
    one, (result,) = constant(division.inputs[0]), division.outputs
    if one is None or one.size != 1 or one.item() != 1:
        return
    if one.dtype.kind in "iu" or one.ndim > (rank(division.inputs[1]) or 0):
        for node in readers(result):
            if node.op_type == "Mul":
                yield from ((node, at) for at, value in enumerate(node.inputs) if origin(value) is result)


@_GUARDS.of("MatMul")
def transposed_operand(product: ir.Node) -> Iterator[Place]:
    """MatmulTransposeFusion's kernel ignores the transposition where the right operand is a vector.

    The pass also crashes if it moves a Cast before a Transpose of the batch axes and the operands' ranks differ.
    """
    left, right = product.inputs
    for at, value in enumerate(product.inputs):
        orders = [list(node.attributes.get_ints("perm") or ()) for node in _transposes_before(value)]
        swaps_last = any(order[:-2] == list(range(len(order) - 2)) for order in orders)
        if at == 0 and ((orders and rank(right) == 1) or (swaps_last and rank(right) is None)):
            yield product, at
        moves_batch = any(len(order) > 2 and order[0] != 0 for order in orders)
        ranks_may_differ = rank(left) is None or rank(left) != rank(right)
        if moves_batch and ranks_may_differ and made_by(value, "Cast", past=("Mul", "Div")):
            yield product, at


def _transposes_before(value: ir.Value | None) -> set[ir.Node]:
    """The Transposes that the optimiser may push down to `value`."""
    found, level = set(), {value}
    for _ in range(_MAX_TRANSPOSE_DISTANCE):
        nodes = {node for each in level if each and (node := each.producer())}
        found |= {node for node in nodes if node.op_type == "Transpose"}
        level = {x for node in nodes if node.op_type not in _STOP_TRANSPOSES for x in node.inputs}
    return found


@_GUARDS.of("Transpose")
def transposed_output(transpose: ir.Node) -> Iterator[Place]:
    """GemmTransposeFusion removes a Gemm whose result is also an output of the graph."""
    if (product := made_by(transpose.inputs[0], "Gemm")) and product.outputs[0].is_graph_output():
        yield transpose, 0


@_GUARDS.of(*_RESHAPING)
def reshaped_shape(node: ir.Node) -> Iterator[Place]:
    """ReshapeFusion mistakes a node that reshapes the `shape` or `axes` input for one that reshapes the data."""
    shape = node.outputs[0].shape
    if len(node.inputs) > 1 and made_by(node.inputs[1], *_RESHAPING) and (shape is None or shape.is_static()):
        yield node, 1


@_GUARDS.of("Gather")
def gathered_range(gather: ir.Node) -> Iterator[Place]:
    """GatherToSliceFusion uses a Range's bounds as a Slice's, but negative bounds mean something else there."""
    if steps := made_by(gather.inputs[1], "Range"):
        start, _, delta = (scalar(value) for value in steps.inputs)
        if start is None or delta is None or start < 0 or delta < 0 or any(map(rank, steps.inputs)):
            yield gather, 1


@_GUARDS.of("Clip")
def clipped_relu(clip: ir.Node) -> Iterator[Place]:
    """FuseReluClip fails unless the lower bound is float32 or float16."""
    if made_by(x := clip.inputs[0], "Relu") and x and x.dtype not in (_T.FLOAT, _T.FLOAT16, None):
        yield clip, 0


@_GUARDS.of(_Q)
def quantised_twice(second: ir.Node) -> Iterator[Place]:
    """DoubleQDQPairsRemover replaces two roundings with a single one, at a scale that it chooses."""
    if (between := made_by(second.inputs[0], _DQ)) and made_by(between.inputs[0], _Q):
        grids = [[scalar(value) for value in node.inputs[1:]] for node in (between, second)]
        if grids[0] != grids[1]:
            yield second, 0


@_GUARDS.of("Softmax")
def quantised_softmax(softmax: ir.Node) -> Iterator[Place]:
    """QLinearSoftmax rounds the reciprocal of the output's scale down to an integer."""
    scales = [scalar(node.inputs[1]) for node in readers(softmax.outputs[0]) if node.op_type == _Q]
    if made_by(softmax.inputs[0], _DQ) and any(scale and abs(1 / scale - round(1 / scale)) > 0.01 for scale in scales):
        yield softmax, 0


@_GUARDS.of("Conv", "ConvTranspose", "Gemm")
def partly_quantised_layer(layer: ir.Node) -> Iterator[Place]:
    """WeightBiasQuantization quantises float weights, and QGemm ignores its bias's scale and zero point."""
    x, weight, bias = (made_by(value, _DQ) for value in [*layer.inputs, None][:3])
    if x and not weight and any(node.op_type == _Q for node in readers(layer.outputs[0], past=("Relu", "Clip"))):
        yield layer, 0
    elif x and weight and bias:
        first, second, own = (constant(node.inputs[1]) for node in (x, weight, bias))
        zero = constant(bias.inputs[2]) if len(bias.inputs) > 2 else None
        if first is not None and second is not None and own is not None and first.size == 1:
            fits = second.size in (1, own.size) and np.allclose(first.item() * second.ravel(), own.ravel(), 1e-4, 0)
            if not fits or np.any(zero):
                yield layer, 0


@_GUARDS.of(_DQ)
def quantised_weights_alone(weights: ir.Node) -> Iterator[Place]:
    """Quantised weights times float data become a MatMulNBits, which rounds the data to 8 bits."""
    if (stored := origin(weights.inputs[0])) and (stored.is_initializer() or made_by(stored, "Constant")):
        for node in readers(weights.outputs[0]):
            is_weight = node.op_type in ("MatMul", "Gemm") and origin(node.inputs[1]) is weights.outputs[0]
            if is_weight and not made_by(node.inputs[0], _DQ, past=(*_RESHAPING, "Transpose")):
                yield node, 1


@_GUARDS.of("Mul")
def scaled_integer_product(scaling: ir.Node) -> Iterator[Place]:
    """MatMulIntegerToFloatFusion misplaces the bias, or changes the shape, where a scale has two axes or more."""
    cast, scales = operand(scaling, "Cast") or (None, None)
    if cast and made_by(cast.inputs[0], "MatMulInteger") and (factors := made_by(scales, "Mul")):
        ranks = [rank(value) or 0 for value in factors.inputs]
        if max(ranks) > 1:
            yield from ((scaling, at) for at, value in enumerate(scaling.inputs) if value is scales)
