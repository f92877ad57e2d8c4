"""Convolutions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.helpers import (
    HALF_DTYPES,
    Size,
    is_static,
    loop,
    op,
    per_axis,
    primitive,
    require,
    rule,
    same_size,
    wrap,
)
from engine.lower.rules.views import take, take_range
from engine.lower.tracing.tracer import current
from engine.torch_private import expression


def window_count(size: Size, extent: Size, stride: Size, padding: Size) -> Size:
    """The number of windows along an axis. `padding` is the total of both ends."""
    require(size + padding >= extent, current().locate("the input is smaller than the kernel"))
    return (size + padding - extent) // stride + 1


def _group_by_group(
    function: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, groups: Size, *settings: Any
) -> Tensor:
    """ONNX needs a constant number of groups, so this loops over the dynamic factor, which is usually the batch."""
    each = int(expression(groups).as_coeff_Mul()[0])
    count = groups // each

    def split(tensor: Tensor, dim: int) -> Tensor:
        return torch.unflatten(tensor, dim, (count, tensor.shape[dim] // count))

    xs, weights, biases = split(x, 1), split(weight, 0), None if bias is None else split(bias, 0)

    def step(i: Tensor) -> list[Tensor]:
        own = None if biases is None else take(biases, 0, i)
        return [function(take(xs, 1, i), take(weights, 0, i), own, *settings, each)]

    return loop(count, step)[0].transpose(0, 1).flatten(1, 2)


@primitive
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[Size],
    pads: list[Size],
    dilation: list[Size],
    groups: Size,
) -> Tensor:
    rank = weight.ndim - 2
    same_size(x.shape[1], weight.shape[1] * groups)
    if not is_static(groups):
        return _group_by_group(convolve, x, weight, bias, groups, stride, pads, dilation)
    extents = [d * (k - 1) + 1 for d, k in zip(dilation, weight.shape[2:], strict=True)]
    sizes = [window_count(x.shape[2 + i], extents[i], stride[i], pads[i] + pads[rank + i]) for i in range(rank)]
    kernel = list(weight.shape[2:]) if is_static(*weight.shape[2:]) or x.dtype != torch.float32 else None
    result = op.Conv(x, weight, bias, kernel_shape=kernel, strides=stride, pads=pads, dilations=dilation, group=groups)
    return wrap(result, [x.shape[0], weight.shape[0], *sizes])


@primitive
def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[Size], padding: list[Size], dilation: list[Size],
    extra: list[Size], groups: Size,
) -> Tensor:  # fmt: skip
    same_size(x.shape[1], weight.shape[0])
    if not is_static(groups):
        return _group_by_group(convolve_transposed, x, weight, bias, groups, stride, padding, dilation, extra)
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    sizes = [
        (n - 1) * s - 2 * p + r + e + 1
        for n, s, p, r, e in zip(x.shape[2:], stride, padding, reach, extra, strict=True)
    ]
    if x.dtype in (torch.float32, *HALF_DTYPES) and all(e < s for e, s in zip(extra, stride, strict=True)):
        result = op.ConvTranspose(
            x, weight, bias, strides=stride, pads=padding * 2, dilations=dilation, output_padding=extra, group=groups
        )
        return wrap(result, [x.shape[0], weight.shape[1] * groups, *sizes])
    # Otherwise use the equivalent plain convolution: the flipped kernel over the input interleaved with zeros.
    for axis, step in enumerate(stride, 2):
        x = F.pad(x.unsqueeze(axis + 1), [0, 0] * (x.ndim - axis - 1) + [0, step - 1]).flatten(axis, axis + 1)
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
    full = convolve(
        x, kernel, bias, [1] * len(stride), reach + [r + e for r, e in zip(reach, extra, strict=True)], dilation, groups
    )
    for axis, (start, size) in enumerate(zip(padding, sizes, strict=True), 2):
        full = take_range(full, axis, start, size)
    return full


@rule("convolution", "_convolution")
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[Size], padding: list[Size] | str, dilation: list[Size],
    transposed: bool, extra: list[Size], groups: Size, *_: Any,
) -> Tensor:  # fmt: skip
    if x.ndim < weight.ndim:
        batched = convolution(x.unsqueeze(0), weight, bias, stride, padding, dilation, transposed, extra, groups)
        return batched.select(0, 0)
    rank = weight.ndim - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if isinstance(padding, str):
        total = [d * (k - 1) if padding == "same" else 0 for d, k in zip(dilation, weight.shape[2:], strict=True)]
        return convolve(
            x, weight, bias, stride, [n // 2 for n in total] + [n - n // 2 for n in total], dilation, groups
        )
    if transposed:
        return convolve_transposed(
            x, weight, bias, stride, per_axis(padding, rank), dilation, per_axis(extra, rank), groups
        )
    return convolve(x, weight, bias, stride, per_axis(padding, rank) * 2, dilation, groups)


@rule(*(f"conv{rank}d{overload}" for rank in (1, 2, 3) for overload in ("", ".padding")), "_convolution_mode")
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[Size], padding: list[Size] | str, dilation: list[Size],
    groups: Size,
) -> Tensor:  # fmt: skip
    return convolution(x, weight, bias, stride, padding, dilation, False, [], groups)


@rule("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[Size], padding: list[Size], extra: list[Size],
    groups: Size, dilation: list[Size],
) -> Tensor:  # fmt: skip
    return convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule("conv_tbc")
def conv_time_first(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    return F.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=padding).permute(2, 0, 1)
