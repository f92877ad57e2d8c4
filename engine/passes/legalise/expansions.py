"""Expands an operator into simpler ones, for the dtypes (mostly float64) that its kernel does not take."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import onnx_ir as ir

from engine.graph import series
from engine.graph.builder import Builder
from engine.passes.legalise import spatial
from engine.passes.rewriter import Rewrites

Value = ir.Value
_INT64 = ir.DataType.INT64
EXPANSIONS = Rewrites()
"""Each function takes a builder and the node's inputs and attributes. It returns None if it cannot expand the node."""
_expands = EXPANSIONS.of


EXPANSIONS.update(
    Erf=series.erf, Atan=series.atan, Conv=spatial.conv, ConvTranspose=spatial.conv_transpose, Resize=spatial.resize,
    AveragePool=spatial.average_pool, LpPool=spatial.lp_pool,
    **{name: partial(spatial.via_gather, name) for name in ("DepthToSpace", "SpaceToDepth")},
)  # fmt: skip


@_expands("PRelu")
def prelu(b: Builder, x: Value, slope: Value | float) -> Value:
    return b.Where(b.Greater(x, 0), x, b.Mul(x, slope))


@_expands("LeakyRelu")
def leaky_relu(b: Builder, x: Value, alpha: float = 0.01) -> Value:
    return b.PRelu(x, alpha)


@_expands("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.Max(x, 0)


@_expands("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Value, alpha: float = 1.0) -> Value:
    return b.Where(b.Greater(x, alpha), x, 0)


@_expands("Mean")
def mean(b: Builder, *terms: Value) -> Value:
    return b.Div(reduce(b.Add, terms), len(terms))


@_expands("NonZero")
def non_zero(b: Builder, x: Value) -> Value:
    return b.NonZero(b.cast(x, ir.DataType.BOOL))


@_expands("OneHot")
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, **attrs: Any) -> Value:
    return b.Gather(values, b.OneHot(b.cast(indices, _INT64), b.cast(depth, _INT64), [0, 1], **attrs))


@_expands("Hardmax")
def hardmax(b: Builder, x: Value, axis: int = -1) -> Value:
    best = b.ArgMax(x, axis=axis, keepdims=0)
    return b.OneHot(best, b.Gather(b.Shape(x), axis), b.constant([0, 1], x.dtype), axis=axis)


@_expands("Softplus")
def softplus(b: Builder, x: Value) -> Value:
    return b.Add(b.Max(x, 0), series.log1p(b, b.Exp(b.Neg(b.Abs(x)))))


@_expands("Softsign")
def softsign(b: Builder, x: Value) -> Value:
    return b.Div(x, b.Add(b.Abs(x), 1))


@_expands("Mish")
def mish(b: Builder, x: Value) -> Value:
    return b.Mul(x, b.Tanh(b.Softplus(x)))


@_expands("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.Clip(b.Add(b.Mul(x, alpha), beta), 0, 1)


@_expands("HardSwish")
def hard_swish(b: Builder, x: Value) -> Value:
    return b.Mul(x, hard_sigmoid(b, x, 1 / 6))


@_expands("Gelu")
def gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        curve = b.Tanh(b.Mul(b.Mul(x, b.Add(b.Mul(b.Mul(x, x), 0.044715), 1)), math.sqrt(2 / math.pi)))
    else:
        curve = b.Erf(b.Mul(x, math.sqrt(0.5)))
    return b.Mul(b.Mul(x, 0.5), b.Add(curve, 1))


@_expands("Tan")
def tan(b: Builder, x: Value) -> Value:
    return b.Div(b.Sin(x), b.Cos(x))


@_expands("Asin")
def asin(b: Builder, x: Value) -> Value:
    return b.Atan(b.Div(x, b.Sqrt(b.Mul(b.Sub(1, x), b.Add(x, 1)))))


@_expands("Acos")
def acos(b: Builder, x: Value) -> Value:
    return b.Mul(b.Atan(b.Sqrt(b.Div(b.Sub(1, x), b.Add(x, 1)))), 2)


@_expands("Cosh")
def cosh(b: Builder, x: Value) -> Value:
    return b.Add(b.Exp(b.Sub(x, math.log(2))), b.Exp(b.Sub(-math.log(2), x)))


@_expands("Sinh")
def sinh(b: Builder, x: Value) -> Value:
    return b.Mul(b.Tanh(x), b.Cosh(x))


def _large_or(b: Builder, size: Value, near: Value) -> Value:
    """log(2 * size) where the square of `size` might overflow, and `near` elsewhere."""
    return b.Where(b.Greater(size, 1e9), b.Add(b.Log(size), math.log(2)), near)


@_expands("Asinh")
def asinh(b: Builder, x: Value) -> Value:
    size, square = b.Abs(x), b.Mul(x, x)
    near = series.log1p(b, b.Add(size, b.Div(square, b.Add(b.Sqrt(b.Add(square, 1)), 1))))
    return b.Mul(b.Sign(x), _large_or(b, size, near))


@_expands("Acosh")
def acosh(b: Builder, x: Value) -> Value:
    over = b.Sub(x, 1)
    return _large_or(b, x, series.log1p(b, b.Add(over, b.Mul(b.Sqrt(over), b.Sqrt(b.Add(x, 1))))))


@_expands("Atanh")
def atanh(b: Builder, x: Value) -> Value:
    return b.Mul(b.Sub(series.log1p(b, x), series.log1p(b, b.Neg(x))), 0.5)


@_expands("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value | None:
    return None if x.shape is None or b.opset < 18 else b.ReduceMean(x, list(range(2, len(x.shape))))


@_expands("Gemm")
def gemm(b: Builder, left: Value, right: Value, bias: Value | None = None, **attrs: Any) -> Value | None:
    alpha, beta = attrs.get("alpha", 1), attrs.get("beta", 1)
    if alpha % 1 or beta % 1:
        return None
    product = b.MatMul(
        b.Transpose(left) if attrs.get("transA") else left, b.Transpose(right) if attrs.get("transB") else right
    )
    product = product if alpha == 1 else b.Mul(product, alpha)
    return product if bias is None else b.Add(product, bias if beta == 1 else b.Mul(bias, beta))
