"""Element-wise maths, logic and activations. With NaN and infinities, each does what ONNX Runtime's kernel does."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from engine.codegen.ir.arithmetic import OPERATORS
from engine.codegen.ir.expressions import BOOL, DOUBLE, value_of
from engine.codegen.ir.kernels import require
from engine.codegen.ir.operations import apply, cast
from engine.codegen.ir.tensors import LazyTensor, filled
from engine.codegen.refusals import NoCppFormError
from engine.codegen.rules.context import CodegenContext
from engine.codegen.rules.context import pointwise_rule as rule


@rule(*OPERATORS - {"Div", "Mod", "Fmod", "Pow", "Max", "Min", "Larger", "Smaller"})
def plain(ctx: CodegenContext) -> LazyTensor:
    return apply(ctx.op, *ctx.tensors)


@rule("Identity")
def identity(ctx: CodegenContext) -> LazyTensor:
    return ctx[0]


@rule("Dropout")
def dropout(ctx: CodegenContext) -> list[LazyTensor]:
    if any(ctx.numbers("training mode", 2)):
        raise NoCppFormError("draws random numbers")
    return [ctx[0], filled(ctx[0].shape, True, BOOL, ctx[0].rows)]


@rule("Cast", "CastLike")
def convert(ctx: CodegenContext) -> LazyTensor:
    return cast(ctx[0], ir.DataType(ctx.attribute("to")).numpy() if ctx.op == "Cast" else ctx[1].dtype)


@rule("Max", "Min", "Sum", "Mean")
def of_many(ctx: CodegenContext) -> LazyTensor:
    result = reduce(partial(apply, ctx.op if ctx.op in OPERATORS else "Add"), ctx.tensors)
    return apply("Div", result, len(ctx.tensors)) if ctx.op == "Mean" else result


@rule("Div", "Mod")
def divide(ctx: CodegenContext) -> LazyTensor:
    x, divisor = ctx.tensors
    if x.dtype.kind != "f" and (divisor.array is None or not divisor.array.all()):
        require(cast(divisor, BOOL), "divides an integer by zero")
    return apply("Fmod" if ctx.attribute("fmod") else ctx.op, x, divisor)


@rule("Pow")
def power(ctx: CodegenContext) -> LazyTensor:
    x, exponent = ctx.tensors
    if exponent.size == 1 and exponent.rank <= x.rank and (times := value_of(exponent.elements()[0])) in (2, 3):
        return reduce(partial(apply, "Mul"), [x] * int(times))
    dtype = x.dtype if x.dtype.kind == "f" else DOUBLE
    return cast(apply("Pow", cast(x, dtype), cast(exponent, dtype)), x.dtype)


@rule("Reciprocal")
def reciprocal(ctx: CodegenContext) -> LazyTensor:
    return apply("Div", 1, ctx[0])


@rule("IsInf")
def is_infinite(ctx: CodegenContext) -> LazyTensor:
    x = ctx[0]
    sides = {"detect_positive": math.inf, "detect_negative": -math.inf}
    hits = [apply("Equal", x, value) for name, value in sides.items() if ctx.attribute(name, 1)]
    return reduce(partial(apply, "Or"), hits) if hits else filled(x.shape, False, BOOL, x.rows)


@rule("Clip")
def clip(ctx: CodegenContext) -> LazyTensor:
    x = ctx[0]
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    low = ctx.optional(1) or ctx.attribute("min", limits.min)
    return _between(x, low, ctx.optional(2) or ctx.attribute("max", limits.max))


def _between(x: LazyTensor, low: LazyTensor | float, high: LazyTensor | float) -> LazyTensor:
    if x.dtype.kind == "f":
        return apply("Smaller", apply("Larger", x, low), high)
    return apply("Min", apply("Max", x, low), high)


@rule("Relu")
def relu(ctx: CodegenContext) -> LazyTensor:
    return apply("Larger" if ctx[0].dtype.kind == "f" else "Max", ctx[0], 0)


def _rectified(x: LazyTensor, otherwise: LazyTensor) -> LazyTensor:
    return apply("Where", apply("Greater", x, 0), x, otherwise)


@rule("LeakyRelu", "PRelu")
def leaky(ctx: CodegenContext) -> LazyTensor:
    return _rectified(ctx[0], apply("Mul", ctx[0], ctx.optional(1) or ctx.attribute("alpha", 0.01)))


@rule("Elu", "Selu", "Celu")
def exponential(ctx: CodegenContext) -> LazyTensor:
    x, alpha = ctx[0], ctx.attribute("alpha", 1.6732632423543772 if ctx.op == "Selu" else 1.0)
    grown = apply("Exp", apply("Div", x, alpha) if ctx.op == "Celu" else x)
    result = _rectified(x, apply("Mul", apply("Sub", grown, 1), alpha))
    return apply("Mul", result, ctx.attribute("gamma", 1.0507009873554805)) if ctx.op == "Selu" else result


@rule("ThresholdedRelu")
def thresholded(ctx: CodegenContext) -> LazyTensor:
    return apply("Where", apply("Greater", ctx[0], ctx.attribute("alpha", 1.0)), ctx[0], 0)


@rule("Shrink")
def shrink(ctx: CodegenContext) -> LazyTensor:
    x, limit, bias = ctx[0], ctx.attribute("lambd", 0.5), ctx.attribute("bias", 0.0)
    if x.dtype.kind != "f":
        raise NoCppFormError(f"computes in {x.dtype.name}")
    above = apply("Where", apply("Greater", x, limit), apply("Sub", x, bias), 0)
    return apply("Where", apply("Less", x, -limit), apply("Add", x, bias), above)


@rule("HardSigmoid", "HardSwish")
def hard(ctx: CodegenContext) -> LazyTensor:
    x, slope = ctx[0], ctx.attribute("alpha", 0.2 if ctx.op == "HardSigmoid" else 1 / 6)
    gate = _between(apply("Add", apply("Mul", x, slope), ctx.attribute("beta", 0.5)), 0, 1)
    return gate if ctx.op == "HardSigmoid" else apply("Mul", x, gate)


@rule("Softsign")
def softsign(ctx: CodegenContext) -> LazyTensor:
    return apply("Div", ctx[0], apply("Add", apply("Abs", ctx[0]), 1))


@rule("Mish")
def mish(ctx: CodegenContext) -> LazyTensor:
    return apply("Mul", ctx[0], apply("Tanh", apply("Softplus", ctx[0])))


@rule("Swish")
def swish(ctx: CodegenContext) -> LazyTensor:
    return apply("Mul", ctx[0], apply("Sigmoid", apply("Mul", ctx[0], ctx.attribute("alpha", 1.0))))


@rule("Gelu")
def gelu(ctx: CodegenContext) -> LazyTensor:
    x, root = ctx[0], math.sqrt(2 / math.pi)
    if ctx.attribute("approximate") == "tanh":
        gate = apply("Tanh", apply("Mul", x, apply("Add", apply("Mul", apply("Mul", x, x), 0.044715 * root), root)))
    else:
        gate = apply("Erf", apply("Mul", x, math.sqrt(0.5)))
    return apply("Mul", apply("Mul", x, 0.5), apply("Add", gate, 1))
