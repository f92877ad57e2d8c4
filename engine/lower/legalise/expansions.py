"""Operators written out in others, for the dtypes (above all float64) that their own kernel does not take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from engine.lower import series
from engine.lower.builder import Builder

Value = ir.Value
EXPANSIONS: dict[str, Callable[..., Value | None]] = {}
"""Each takes a builder, the node's inputs and its attributes. None means that this use cannot be expanded."""


def _expands(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: EXPANSIONS.setdefault(op_type, function)


EXPANSIONS.update(Erf=series.erf, Atan=series.atan)


@_expands("PRelu")
def prelu(b: Builder, x: Value, slope: Value | float) -> Value:
    return b.Where(b.Greater(x, 0), x, b.Mul(x, slope))


@_expands("LeakyRelu")
def leaky_relu(b: Builder, x: Value, alpha: float = 0.01) -> Value:
    return b.PRelu(x, alpha)


@_expands("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.Max(x, 0)


@_expands("Elu")
def elu(b: Builder, x: Value, alpha: float = 1.0) -> Value:
    return b.Where(b.Greater(x, 0), x, b.Mul(series.expm1(b, x), alpha))


@_expands("Selu")
def selu(
    b: Builder, x: Value, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Value:
    return b.Mul(b.Elu(x, alpha=alpha), gamma)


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
    """log(2 * size), where the square of `size` might overflow."""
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
def gemm(b: Builder, left: Value, right: Value, bias: Value | None = None, **how: Any) -> Value | None:
    if how.get("alpha", 1) != 1 or how.get("beta", 1) != 1:
        return None
    product = b.MatMul(
        b.Transpose(left) if how.get("transA") else left, b.Transpose(right) if how.get("transB") else right
    )
    return product if bias is None else b.Add(product, bias)


@_expands("Conv")
def conv(b: Builder, x: Value, weight: Value, bias: Value | None = None, **how: Any) -> Value | None:
    """One shifted slice of the input for each kernel position, then a matrix product for each group."""
    kernel: Any = how.get("kernel_shape") or (weight.shape and list(weight.shape)[2:])
    if not kernel or not all(isinstance(n, int) for n in kernel) or how.get("auto_pad", "NOTSET").startswith("SAME"):
        return None
    if b.opset < 15:
        return None
    rank, groups = len(kernel), how.get("group", 1)
    pads, gaps = list(how.get("pads", [0] * 2 * rank)), how.get("dilations", [1] * rank)
    padded = b.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    patches = []
    for offsets in itertools.product(*map(range, kernel)):
        starts = [offset * gap for offset, gap in zip(offsets, gaps, strict=True)]
        ends = [(offset - size + 1) * gap or 2**63 - 1 for offset, size, gap in zip(offsets, kernel, gaps, strict=True)]
        patches.append(b.Slice(padded, starts, ends, list(range(2, rank + 2)), list(how.get("strides", [1] * rank))))
    batch, plane = b.Shape(x, end=1), b.Shape(patches[0], start=2)
    depth = b.Mul(b.Shape(weight, start=1, end=2), math.prod(kernel))
    columns = b.Concat(*(b.Unsqueeze(patch, [2]) for patch in patches), axis=2)
    columns = b.Reshape(columns, b.Concat(batch, [groups], depth, b.ReduceProd(plane), axis=0))
    product = b.MatMul(b.Reshape(weight, b.Concat([groups, -1], depth, axis=0)), columns)
    result = b.Reshape(product, b.Concat(batch, b.Shape(weight, end=1), plane, axis=0))
    return result if bias is None else b.Add(result, b.Reshape(bias, [-1] + [1] * rank))
