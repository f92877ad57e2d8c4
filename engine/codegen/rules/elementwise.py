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
from engine.codegen.ir.tensors import Tensor, filled
from engine.codegen.refusals import UnsupportedError
from engine.codegen.rules import step as table
from engine.codegen.rules.step import Step

rule = partial(table.rule, pointwise=True)


@rule(*OPERATORS - {"Div", "Mod", "Fmod", "Pow", "Max", "Min", "Larger", "Smaller"})
def plain(step: Step) -> Tensor:
    return apply(step.op, *step.tensors)


@rule("Identity")
def identity(step: Step) -> Tensor:
    return step[0]


@rule("Dropout")
def dropout(step: Step) -> list[Tensor]:
    if any(step.numbers("training mode", 2)):
        raise UnsupportedError("draws random numbers")
    return [step[0], filled(step[0].shape, True, BOOL, step[0].rows)]


@rule("Cast", "CastLike")
def convert(step: Step) -> Tensor:
    return cast(step[0], ir.DataType(step.attribute("to")).numpy() if step.op == "Cast" else step[1].dtype)


@rule("Max", "Min", "Sum", "Mean")
def of_many(step: Step) -> Tensor:
    result = reduce(partial(apply, step.op if step.op in OPERATORS else "Add"), step.tensors)
    return apply("Div", result, len(step.tensors)) if step.op == "Mean" else result


@rule("Div", "Mod")
def divide(step: Step) -> Tensor:
    x, divisor = step.tensors
    if x.dtype.kind != "f" and (divisor.array is None or not divisor.array.all()):
        require(cast(divisor, BOOL), "divides an integer by zero")
    return apply("Fmod" if step.attribute("fmod") else step.op, x, divisor)


@rule("Pow")
def power(step: Step) -> Tensor:
    x, exponent = step.tensors
    if exponent.size == 1 and exponent.rank <= x.rank and (times := value_of(exponent.elements()[0])) in (2, 3):
        return reduce(partial(apply, "Mul"), [x] * int(times))
    dtype = x.dtype if x.dtype.kind == "f" else DOUBLE
    return cast(apply("Pow", cast(x, dtype), cast(exponent, dtype)), x.dtype)


@rule("Reciprocal")
def reciprocal(step: Step) -> Tensor:
    return apply("Div", 1, step[0])


@rule("IsInf")
def is_infinite(step: Step) -> Tensor:
    x = step[0]
    sides = {"detect_positive": math.inf, "detect_negative": -math.inf}
    hits = [apply("Equal", x, value) for name, value in sides.items() if step.attribute(name, 1)]
    return reduce(partial(apply, "Or"), hits) if hits else filled(x.shape, False, BOOL, x.rows)


@rule("Clip")
def clip(step: Step) -> Tensor:
    x = step[0]
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    low = step.optional(1) or step.attribute("min", limits.min)
    return _between(x, low, step.optional(2) or step.attribute("max", limits.max))


def _between(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    if x.dtype.kind == "f":
        return apply("Smaller", apply("Larger", x, low), high)
    return apply("Min", apply("Max", x, low), high)


@rule("Relu")
def relu(step: Step) -> Tensor:
    return apply("Larger" if step[0].dtype.kind == "f" else "Max", step[0], 0)


def _rectified(x: Tensor, otherwise: Tensor) -> Tensor:
    return apply("Where", apply("Greater", x, 0), x, otherwise)


@rule("LeakyRelu", "PRelu")
def leaky(step: Step) -> Tensor:
    return _rectified(step[0], apply("Mul", step[0], step.optional(1) or step.attribute("alpha", 0.01)))


@rule("Elu", "Selu", "Celu")
def exponential(step: Step) -> Tensor:
    x, alpha = step[0], step.attribute("alpha", 1.6732632423543772 if step.op == "Selu" else 1.0)
    grown = apply("Exp", apply("Div", x, alpha) if step.op == "Celu" else x)
    result = _rectified(x, apply("Mul", apply("Sub", grown, 1), alpha))
    return apply("Mul", result, step.attribute("gamma", 1.0507009873554805)) if step.op == "Selu" else result


@rule("ThresholdedRelu")
def thresholded(step: Step) -> Tensor:
    return apply("Where", apply("Greater", step[0], step.attribute("alpha", 1.0)), step[0], 0)


@rule("Shrink")
def shrink(step: Step) -> Tensor:
    x, limit, bias = step[0], step.attribute("lambd", 0.5), step.attribute("bias", 0.0)
    if x.dtype.kind != "f":
        raise UnsupportedError(f"computes in {x.dtype.name}")
    above = apply("Where", apply("Greater", x, limit), apply("Sub", x, bias), 0)
    return apply("Where", apply("Less", x, -limit), apply("Add", x, bias), above)


@rule("HardSigmoid", "HardSwish")
def hard(step: Step) -> Tensor:
    x, slope = step[0], step.attribute("alpha", 0.2 if step.op == "HardSigmoid" else 1 / 6)
    gate = _between(apply("Add", apply("Mul", x, slope), step.attribute("beta", 0.5)), 0, 1)
    return gate if step.op == "HardSigmoid" else apply("Mul", x, gate)


@rule("Softsign")
def softsign(step: Step) -> Tensor:
    return apply("Div", step[0], apply("Add", apply("Abs", step[0]), 1))


@rule("Mish")
def mish(step: Step) -> Tensor:
    return apply("Mul", step[0], apply("Tanh", apply("Softplus", step[0])))


@rule("Swish")
def swish(step: Step) -> Tensor:
    return apply("Mul", step[0], apply("Sigmoid", apply("Mul", step[0], step.attribute("alpha", 1.0))))


@rule("Gelu")
def gelu(step: Step) -> Tensor:
    x, root = step[0], math.sqrt(2 / math.pi)
    if step.attribute("approximate") == "tanh":
        gate = apply("Tanh", apply("Mul", x, apply("Add", apply("Mul", apply("Mul", x, x), 0.044715 * root), root)))
    else:
        gate = apply("Erf", apply("Mul", x, math.sqrt(0.5)))
    return apply("Mul", apply("Mul", x, 0.5), apply("Add", gate, 1))
