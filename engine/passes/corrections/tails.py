"""Corrects functions whose kernels have an absolute error of about 1e-7, which is too much for a tiny result."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from engine.graph.builder import Builder
from engine.passes.corrections.ranges import is_quantised_next
from engine.passes.corrections.registry import Values, corrects, final
from engine.passes.nodes import MOVES, constant_array, constant_tensor, defining_op, inputs_of, producer_if
from engine.passes.rewriter import attributes_of

_T = ir.DataType
_FULL = (_T.FLOAT, _T.DOUBLE)
_SELU = {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875}
_PI_IN_PARTS = (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16)
"""The first two parts have trailing zero bits, so their products with a small integer are exact."""
_MAX_VISITED = 200
_MIN_BIAS, _MAX_GAIN = 1e-3, 100
_LAYERS = frozenset(("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "LayerNormalization"))
_KEEP_THE_SCALE = MOVES | {
    "Concat", "Pad", "Resize", "Dropout", "Cast", "Neg", "Relu", "LeakyRelu", "PRelu", "Tanh", "Gelu", "Sum", "Add",
    "Sub", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "DepthToSpace", "SpaceToDepth",
}  # fmt: skip
_INSENSITIVE = frozenset(("Shape", "Size", "Exp", "Sigmoid", "HardSigmoid", "Softmax", "LogSoftmax", "QuantizeLinear"))
"""An absolute error of 1e-7 in their input causes a relative error of at most 1e-7 in their result."""


def _reaches(start: ir.Value, visit: Callable[[ir.Node, int], bool | None], *, outputs: bool) -> bool:
    """Searches forward from `start`. `visit` returns True for a match, False to prune the path, or None to go on.

    With `outputs`, reaching a graph output or the limit of the search also counts as a match.
    """
    stack, seen = [start], {start}
    while stack:
        value = stack.pop()
        if outputs and (value.is_graph_output() or len(seen) > _MAX_VISITED):
            return True
        for user, position in value.uses():
            if verdict := visit(user, position):
                return True
            if verdict is None:
                stack += [result for result in user.outputs if result not in seen]
                seen.update(user.outputs)
    return False


def _is_absorbed(value: ir.Value) -> bool:
    """Whether every path from `value` adds a bias or another layer's result before a small error can be magnified."""
    return value.dtype == _T.FLOAT and not _reaches(value, _magnifies, outputs=True)


def _magnifies(user: ir.Node, position: int) -> bool | None:
    if user.domain:
        return True
    others = [each for at, each in enumerate(user.inputs) if at != position and each is not None]
    if user.op_type in _INSENSITIVE or (user.op_type in ("Add", "Sub", "Sum") and any(map(_is_sizeable, others))):
        return False
    if user.op_type in _LAYERS - {"LayerNormalization"} and position == 0:
        return False if any(map(_is_sizeable, filter(None, user.inputs[2:4]))) else None
    if user.op_type == "Mul":
        gains = [array for each in others if (array := constant_array(each)) is not None]
        is_raw = any(each.is_graph_input() for each in others)
        return True if is_raw or any(np.abs(gain).max(initial=0) > _MAX_GAIN for gain in gains) else None
    return None if user.op_type in _KEEP_THE_SCALE else True


def _is_sizeable(value: ir.Value) -> bool:
    """Whether `value` is a constant well away from zero, or a sum that includes a layer's result or an embedding."""
    stack = [value]
    for _ in range(_MAX_VISITED):
        if not stack:
            break
        op_type, inputs = defining_op(value := stack.pop())
        if (array := constant_array(value)) is not None:
            if array.size and np.median(np.abs(array)) >= _MIN_BIAS:
                return True
        elif op_type in _LAYERS or constant_tensor(value) is not None:
            return True
        elif op_type in ("Add", "Sub", "Sum"):
            stack += inputs
        elif op_type in MOVES or op_type == "Relu":
            stack.append(inputs[0])
    return False


def _inverse_of_sigmoid(b: Builder, x: ir.Value) -> ir.Value:
    return b.Add(b.Exp(b.Neg(x)), 1)


def sigmoid_argument(divisor: ir.Value | None) -> ir.Value | None:
    """If `divisor` is `exp(-x) + 1` as the corrections write it, x."""
    total = producer_if(divisor, "Add")
    one = constant_array(total.inputs[1]) if total else None
    if not total or one is None or one.ndim or one != 1 or not (power := producer_if(total.inputs[0], "Exp")):
        return None
    return negation.inputs[0] if (negation := producer_if(power.inputs[0], "Neg")) else None


def _as_silu(sigmoid: ir.Node) -> ir.Value | None:
    """The product, if the only use is `x * sigmoid(x)` or `x * sigmoid(k * x)`, whose error stays under 2e-6."""
    x, (gate,) = inputs_of(sigmoid, 1)[0], sigmoid.outputs
    users = gate.consumers()
    if gate.is_graph_output() or len(users) != 1 or users[0].op_identifier() != ("", "Mul", ""):
        return None
    op_type, factors = defining_op(x)
    is_scaled = op_type == "Mul" and any(constant_array(each) is not None for each in factors)
    sources = {x, *(each for each in factors if is_scaled and constant_array(each) is None)}
    return users[0].outputs[0] if sources.intersection(users[0].inputs) else None


@corrects("Sigmoid", dtypes=_FULL)
def sigmoid(b: Builder, node: ir.Node) -> Values:
    """The kernel is 7% off at -14, and returns 0 from -18 down."""
    if is_quantised_next(node.outputs[0]) or ((silu := _as_silu(node)) and _is_absorbed(silu)):
        return []
    return [b.Reciprocal(_inverse_of_sigmoid(b, inputs_of(node, 1)[0]))]


@corrects("Swish", "com.microsoft::QuickGelu", dtypes=_FULL)
def swish(b: Builder, node: ir.Node) -> Values:
    x, slope = inputs_of(node, 1)[0], node.attributes.get_float("alpha", 1.702 if node.domain else 1.0)
    return [] if _is_absorbed(node.outputs[0]) else [b.Div(x, _inverse_of_sigmoid(b, b.Mul(x, slope)))]


@corrects("Elu", "Selu", "Celu", dtypes=_FULL)
def exponential_unit(b: Builder, node: ir.Node) -> Values:
    """The kernels compute exp(x) - 1, which cancels near 0. This uses the equal tanh(x / 2) * (exp(x) + 1)."""
    if _is_absorbed(node.outputs[0]):
        return []
    x = inputs_of(node, 1)[0]
    attrs = (_SELU if node.op_type == "Selu" else {"alpha": 1.0}) | attributes_of(node)
    below = b.Min(x, 0)
    below = b.Div(below, attrs["alpha"]) if node.op_type == "Celu" else below
    result = b.Add(b.Max(x, 0), b.Mul(b.Mul(b.Tanh(b.Mul(below, 0.5)), b.Add(b.Exp(below), 1)), attrs["alpha"]))
    return [b.Mul(result, attrs["gamma"]) if "gamma" in attrs else result]


@corrects("Softmax", dtypes=(_T.FLOAT,))
def softmax_below_the_normal_range(b: Builder, node: ir.Node) -> Values:
    """The kernel returns 0 for a probability under 1e-38. That matters if its logarithm or its rank is used."""

    def needs_it(user: ir.Node, _: int) -> bool | None:
        return None if user.op_type in MOVES else user.op_type in ("Log", "TopK", "ArgMin")

    if not _reaches(node.outputs[0], needs_it, outputs=False):
        return []
    return [b.Exp(b.LogSoftmax(*node.inputs, **attributes_of(node)))]


@corrects("Sin", "Cos", dtypes=(_T.DOUBLE,))
def sine_near_its_zeros(b: Builder, node: ir.Node) -> Values:
    """For |x| < 16 the kernels reduce by pi to only 16 digits, so sin(pi) is 0 and tan(pi / 2) is infinite."""
    x, is_cosine = inputs_of(node, 1)[0], node.op_type == "Cos"
    turns = b.Round(b.Add(b.Div(x, math.pi), 0.5 * is_cosine))
    rest = x
    for part in _PI_IN_PARTS:
        rest = b.Sub(rest, b.Mul(b.Sub(turns, 0.5 * is_cosine), part))
    sign = b.Sub(1, b.Mul(b.Abs(b.Mod(turns, 2, fmod=1)), 2))
    return [b.Where(b.Less(b.Abs(x), 16), b.Mul(final(b.Sin(rest)), sign), final(b.single(node.op_type, x)))]
