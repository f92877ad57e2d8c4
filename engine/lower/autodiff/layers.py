"""Derivatives of the layers whose backward kernels PyTorch cannot decompose, or only at static sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from engine.lower.rules.convolution import convolve, convolve_transposed
from engine.lower.rules.fourier import dft
from engine.lower.rules.helpers import Size, aten
from engine.lower.rules.scatter import put
from engine.lower.rules.views import take_range
from engine.lower.tracing.registry import derivative


def _cropped(x: Tensor, starts: Sequence[Size], sizes: Sequence[Size]) -> Tensor:
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True), 2):
        x = take_range(x, dim, start, size)
    return x


def _weight_gradient(
    x: Tensor, gradient: Tensor, weight: Tensor, stride: list[Size], pads: list[Size], dilation: list[Size],
    groups: Size,
) -> Tensor:  # fmt: skip
    """The weight's gradient: a convolution that sums over the batch, with the upstream gradient as its kernel."""
    images = x.unflatten(1, (groups, weight.shape[1])).transpose(0, 2).flatten(1, 2)
    sums = convolve(images, gradient.transpose(0, 1), None, dilation, pads, stride, groups)
    return _cropped(sums.transpose(0, 1), [0] * len(stride), weight.shape[2:])


def _bias_gradient(gradient: Tensor) -> Tensor:
    return gradient.sum([0, *range(2, gradient.ndim)])


@derivative(convolve)
def convolve_backward(
    upstream: Sequence[Tensor], needs_grad: list[bool], x: Tensor, weight: Tensor, _bias: Tensor | None,
    stride: list[Size], pads: list[Size], dilation: list[Size], groups: Size,
) -> list[Tensor | None]:  # fmt: skip
    (gradient,), rank = upstream, len(stride)
    padding = list(map(min, pads[:rank], pads[rank:]))
    # How much input the last stride leaves unused depends on its size, so pad for the maximum and then crop.
    wide = convolve_transposed(gradient, weight, None, stride, padding, dilation, [s - 1 for s in stride], groups)
    return [
        _cropped(wide, [before - both for before, both in zip(pads, padding, strict=False)], x.shape[2:]),
        _weight_gradient(x, gradient, weight, stride, pads, dilation, groups) if needs_grad[1] else None,
        _bias_gradient(gradient),
    ]


@derivative(convolve_transposed)
def convolve_transposed_backward(
    upstream: Sequence[Tensor], needs_grad: list[bool], x: Tensor, weight: Tensor, _bias: Tensor | None,
    stride: list[Size], padding: list[Size], dilation: list[Size], _extra: list[Size], groups: Size,
) -> list[Tensor | None]:  # fmt: skip
    (gradient,), pads = upstream, padding * 2
    return [
        _cropped(convolve(gradient, weight, None, stride, pads, dilation, groups), [0] * len(stride), x.shape[2:]),
        _weight_gradient(gradient, x, weight, stride, pads, dilation, groups) if needs_grad[1] else None,
        _bias_gradient(gradient),
    ]


@derivative(dft)
def dft_backward(upstream: Sequence[Tensor], _needs_grad: list[bool], _rows: Tensor) -> list[Tensor]:
    """The inverse transform, computed as the forward one with the real and imaginary parts swapped."""
    return [dft(upstream[0].flip(-1)).flip(-1)]


def _max_pool_backward(
    with_indices: Any, rank: int, upstream: Sequence[Tensor], _needs_grad: list[bool], x: Tensor, *params: Any
) -> list[Tensor]:
    """A window's whole gradient goes to the element at the index that PyTorch returns."""
    planes = x.new_zeros(*x.shape[:-rank], math.prod(x.shape[-rank:]))
    indices = with_indices(x, *params)[1].flatten(-rank)
    return [put(planes, -1, indices, upstream[0].flatten(-rank), "add").reshape(x.shape)]


for _rank in (1, 2, 3):
    _indexed, _adaptive = f"max_pool{_rank}d_with_indices", f"adaptive_max_pool{_rank}d"
    derivative(f"max_pool{_rank}d", _indexed)(partial(_max_pool_backward, getattr(aten, _indexed), _rank))
    derivative(_adaptive)(partial(_max_pool_backward, getattr(aten, _adaptive), _rank))
