"""Activation functions."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    Scalar,
    Value,
    along,
    aten,
    broadcast,
    known,
    like,
    op,
    opset,
    pointwise,
    rule,
    wrap,
)


def _native(x: Tensor) -> bool:
    """Whether to use the ONNX node. Its attributes are float32, so float64 uses PyTorch's formula instead."""
    return x.dtype != torch.float64


@pointwise("relu", exact=True)
def relu(x: Tensor) -> Value:
    return op.Relu(x)


@pointwise("sigmoid", to_float=True)
def sigmoid(x: Tensor) -> Value:
    return op.Sigmoid(x)


@pointwise("silu")
def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@pointwise("leaky_relu", exact=True)
def leaky_relu(x: Tensor, slope: float) -> Value | Tensor:
    return op.LeakyRelu(x, alpha=float(slope)) if _native(x) else torch.where(x > 0, x, x * slope)


@rule("prelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    # PyTorch's slopes go with axis 1; ONNX broadcasts from the last axis.
    if x.ndim > 2 and not known(slope.numel() == 1):
        slope = along(slope, 1, x.ndim)
    return prelu_kernel(x, slope if x.ndim else slope.reshape(()))


@rule("_prelu_kernel")
def prelu_kernel(x: Tensor, slope: Tensor) -> Tensor:
    return wrap(op.PRelu(x, slope), broadcast(x.shape, slope.shape))


@pointwise("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Value | Tensor:
    if input_scale != 1 or not _native(x):
        return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))
    return op.Elu(x, alpha=float(alpha)) if scale == 1 else op.Selu(x, alpha=float(alpha), gamma=float(scale))


@rule("celu")
def celu(x: Tensor, alpha: float) -> Tensor:
    return aten.elu(x, alpha, 1, 1 / alpha)  # type: ignore[no-any-return]


@pointwise("gelu", exact=True)
def gelu(x: Tensor, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate) if opset() >= 20 and _native(x) else NotImplemented


@pointwise("hardtanh", exact=True)
def hardtanh(x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    if not x.is_floating_point():
        low, high = int(low) if x.dtype.is_signed else max(int(low), 0), int(high)
    return x.clamp(low, high)


@pointwise("hardsigmoid", exact=True)
def hardsigmoid(x: Tensor) -> Value:
    return op.HardSigmoid(x, alpha=1 / 6, beta=0.5) if _native(x) else NotImplemented


@pointwise("hardswish", exact=True)
def hardswish(x: Tensor) -> Value:
    return op.HardSwish(x) if _native(x) else NotImplemented


@pointwise("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x if beta == 1 else x * beta
    smooth = like(op.Softplus(scaled), x)
    smooth = smooth if beta == 1 else smooth / beta
    # From 20 upwards, softplus(x) equals x in float32.
    return smooth if threshold >= 20 and _native(x) else torch.where(scaled > threshold, x, smooth)


@pointwise("log_sigmoid")
def log_sigmoid(x: Tensor) -> Tensor:
    return -like(op.Softplus(-x), x)  # log(sigmoid(x)) would be minus infinity long before -200


@pointwise("hardshrink")
def hardshrink(x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, x)


@pointwise("softshrink")
def softshrink(x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, x - limit * x.sign())


def _softmax(op_type: str, x: Tensor, dim: int, dtype: torch.dtype | bool | None) -> Tensor:
    x = x.to(dtype) if isinstance(dtype, torch.dtype) else x
    if x.ndim == 0:
        return _softmax(op_type, x.reshape(1), 0, None).reshape(())
    return like(op.node(op_type, 1, x, axis=dim)[0], x)


rule("softmax.int", "_softmax")(partial(_softmax, "Softmax"))
rule("log_softmax.int", "_log_softmax")(partial(_softmax, "LogSoftmax"))
