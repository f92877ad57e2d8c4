"""Statically quantised layers.

ONNX's QLinearConv rounds the bias to an integer and PyTorch does not, so the sums and their scaling are separate nodes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.importer.interpreter.packed import PackedConvolution, PackedLinear, grid_of
from engine.lower.rules.helpers import along, op, same_size, static, warn, wrap
from engine.lower.rules.quantised.steps import dequantize, on_grid, quantise, quantised_of, stored, weight
from engine.lower.tracing.quantised import Grid, is_quantised
from engine.lower.tracing.registry import quantised_rule
from engine.torch_private import untraced

_SATURATION = (
    "On this processor, PyTorch's int8 kernels saturate once activations pass level 127: under the qnnpack and onednn "
    "qconfigs, or on inputs beyond the calibrated range. The conversion sums exactly, as PyTorch does with VNNI or on "
    "Arm, so the two differ there."
)


def _output_grid(x: Tensor, scale: float, zero_point: int) -> Grid:
    return replace(quantised_of(x).grid, scale=static(scale), zero_point=static(zero_point))


def integer_product(levels: Tensor, zero_point: Tensor, matrix: Tensor, *, signed: bool) -> Tensor:
    """The int32 sums of a linear layer, from uint8 `levels` and a real quantised `matrix`.

    `signed` weights are faster, but without VNNI an x86 processor saturates their pairs of products at 16 bits.
    """
    with untraced():
        integers, zero_points = matrix.int_repr().t().contiguous(), grid_of(matrix)[1]
        zero_points = zero_points[0] if (zero_points == zero_points[0]).all() else zero_points
        if not signed:
            integers, zero_points = (integers.short() + 128).byte(), zero_points + 128
        zero_points = zero_points.to(integers.dtype)
    same_size(levels.shape[-1], integers.shape[0])
    sums = op.MatMulInteger(levels, weight(integers, "weight"), zero_point, weight(zero_points))
    return wrap(sums, [*levels.shape[:-1], integers.shape[1]])


@cache
def _pytorch_saturates() -> bool:
    ones = torch.ones(1, 2)
    packed = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(ones, 1 / 127, 0, torch.qint8))
    total = torch.ops.quantized.linear(torch.quantize_per_tensor(ones, 1 / 255, 0, torch.quint8), packed, 1.0, 0)
    return bool(total.int_repr() != 2)


def _requantise(
    sums: Tensor, dim: int, layer: PackedLinear | PackedConvolution, source: Grid, target: Grid, relu: bool
) -> Tensor:
    with untraced():
        if _pytorch_saturates() and layer.weight.int_repr().short().abs().max() > 64:
            warn("int8_saturation", _SATURATION)
        unit = grid_of(layer.weight)[0] * source.scale
        factor = unit / torch.tensor([target.scale])
        bias = None if layer.bias is None else layer.bias / unit
    if bias is not None:
        sums = sums + along(weight(bias, "bias"), dim, sums.ndim)
    steps = (sums * along(weight(factor, "scale"), dim, sums.ndim)).round()
    return on_grid(steps.clamp(0 if relu else target.lowest, target.highest), target, sums.ndim > 3 and dim == 1)


def _linear(relu: bool, x: Tensor, packed: Any, scale: float, zero_point: int) -> Tensor:
    with untraced():
        layer = PackedLinear.of(packed)
    grid = quantised_of(x).grid
    levels = (quantised_of(x).steps + grid.zero_point).byte()
    sums = integer_product(levels, torch.tensor(grid.zero_point, dtype=torch.uint8), layer.weight, signed=False)
    return _requantise(sums.float(), -1, layer, grid, _output_grid(x, scale, zero_point), relu)


def _convolution(rank: int, relu: bool, x: Tensor, packed: Any, *rest: Any) -> Tensor:
    """Convolves in float32, where sums of integers are exact and ONNX Runtime is faster than with ConvInteger."""
    with untraced():
        layer = PackedConvolution.of(packed, rank)
        shape = [1] * layer.weight.ndim
        shape[layer.transposed] = -1
        steps = layer.weight.int_repr().short() - grid_of(layer.weight)[1].short().reshape(shape)
        steps = steps.char() if steps.char().eq(steps).all() else steps
    # The Round node keeps ONNX Runtime from folding the scale into the weights.
    sums = layer.apply(quantised_of(x).steps, stored(steps, "weight"), None).round()
    return _requantise(sums, 1, layer, quantised_of(x).grid, _output_grid(x, *rest[-2:]), relu)


for _relu, _suffix in ((False, ""), (True, "_relu")):
    quantised_rule(f"quantized::linear{_suffix}")(partial(_linear, _relu))
    quantised_rule(f"quantized::conv1d{_suffix}")(partial(_convolution, 1, _relu))
    for _rank in (2, 3):
        _name = f"quantized::conv{_rank}d{_suffix}"
        quantised_rule(_name, f"{_name}.new")(partial(_convolution, _rank, _relu))
for _rank in (1, 2, 3):
    quantised_rule(f"quantized::conv_transpose{_rank}d")(partial(_convolution, _rank, False))


def _through_floats(function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
    *others, scale, zero_point = rest
    result = function(*(dequantize(arg) if is_quantised(arg) else arg for arg in (x, *others)))
    return quantise(result, _output_grid(x, scale, zero_point))


_THROUGH_FLOATS: dict[str, Callable[..., Tensor]] = {
    "matmul": torch.matmul,
    "softmax": torch.softmax,
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    "instance_norm": lambda x, *rest: F.group_norm(x, static(x.shape[1]), *rest),
}
for _name, _function in _THROUGH_FLOATS.items():
    quantised_rule(f"quantized::{_name}")(partial(_through_floats, _function))
