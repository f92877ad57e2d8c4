"""The layers whose backward kernels PyTorch cannot rewrite into other operators, or only at fixed sizes."""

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


def _for_kernel(
    x: Tensor, gradient: Tensor, weight: Tensor, stride: list[Size], pads: list[Size], dilation: list[Size],
    groups: Size,
) -> Tensor:  # fmt: skip
    """A convolution that sums over the batch, with the gradient as its kernel."""
    images = x.unflatten(1, (groups, weight.shape[1])).transpose(0, 2).flatten(1, 2)
    sums = convolve(images, gradient.transpose(0, 1), None, dilation, pads, stride, groups)
    return _cropped(sums.transpose(0, 1), [0] * len(stride), weight.shape[2:])


def _for_bias(gradient: Tensor) -> Tensor:
    return gradient.sum([0, *range(2, gradient.ndim)])


@derivative(convolve)
def convolve_back(
    upstream: Sequence[Tensor], wanted: list[bool], x: Tensor, weight: Tensor, _bias: Tensor | None,
    stride: list[Size], pads: list[Size], dilation: list[Size], groups: Size,
) -> list[Tensor | None]:  # fmt: skip
    (gradient,), rank = upstream, len(stride)
    padding = list(map(min, pads[:rank], pads[rank:]))
    # How much of the input the last stride leaves over depends on its size, so there is room for the most.
    wide = convolve_transposed(gradient, weight, None, stride, padding, dilation, [s - 1 for s in stride], groups)
    return [
        _cropped(wide, [before - both for before, both in zip(pads, padding, strict=False)], x.shape[2:]),
        _for_kernel(x, gradient, weight, stride, pads, dilation, groups) if wanted[1] else None,
        _for_bias(gradient),
    ]


@derivative(convolve_transposed)
def convolve_transposed_back(
    upstream: Sequence[Tensor], wanted: list[bool], x: Tensor, weight: Tensor, _bias: Tensor | None,
    stride: list[Size], padding: list[Size], dilation: list[Size], _extra: list[Size], groups: Size,
) -> list[Tensor | None]:  # fmt: skip
    (gradient,), pads = upstream, padding * 2
    return [
        _cropped(convolve(gradient, weight, None, stride, pads, dilation, groups), [0] * len(stride), x.shape[2:]),
        _for_kernel(gradient, x, weight, stride, pads, dilation, groups) if wanted[1] else None,
        _for_bias(gradient),
    ]


@derivative(dft)
def dft_back(upstream: Sequence[Tensor], _wanted: list[bool], _rows: Tensor) -> list[Tensor]:
    """The transform the other way, which is the same with the two parts swapped."""
    return [dft(upstream[0].flip(-1)).flip(-1)]


def _max_pool_back(
    with_indices: Any, rank: int, upstream: Sequence[Tensor], _wanted: list[bool], x: Tensor, *how: Any
) -> list[Tensor]:
    """All of a window's gradient goes to the element whose index PyTorch gives."""
    planes = x.new_zeros(*x.shape[:-rank], math.prod(x.shape[-rank:]))
    indices = with_indices(x, *how)[1].flatten(-rank)
    return [put(planes, -1, indices, upstream[0].flatten(-rank), "add").reshape(x.shape)]


for _rank in (1, 2, 3):
    _plain, _adaptive = f"max_pool{_rank}d", f"adaptive_max_pool{_rank}d"
    derivative(_plain, f"{_plain}_with_indices")(
        partial(_max_pool_back, getattr(aten, f"{_plain}_with_indices"), _rank)
    )
    derivative(_adaptive)(partial(_max_pool_back, getattr(aten, _adaptive), _rank))
