"""Implements operators that files use but this PyTorch cannot run. Importing this module registers them.

PyTorch then uses them on any device that has no kernel of its own, and lowering decomposes them like built-in ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LIBRARY = torch.library.Library("aten", "FRAGMENT")

# Operators that torch.jit.optimize_for_inference emits on a GPU


def _convolution_relu(x: Tensor, weight: Tensor, bias: Tensor | None, *params: Any) -> Tensor:
    return _convolution(x, weight, bias, *params).relu()


def _convolution_add_relu(
    x: Tensor, weight: Tensor, other: Tensor, alpha: float | None, bias: Tensor | None, *params: Any
) -> Tensor:
    return _convolution(x, weight, bias, *params).add(other, alpha=1 if alpha is None else alpha).relu()


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], dilation: list[int],
    groups: int,
) -> Tensor:  # fmt: skip
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * (weight.ndim - 2), groups)


_ONLY_ON_A_GPU: dict[str, Callable[..., Any]] = {
    "cudnn_convolution_relu": _convolution_relu,
    "miopen_convolution_relu": _convolution_relu,
    "cudnn_convolution_add_relu": _convolution_add_relu,
    "miopen_convolution_add_relu": _convolution_add_relu,
    "cudnn_convolution": lambda x, w, pad, step, gap, groups, *_: _convolution(x, w, None, step, pad, gap, groups),
    "cudnn_grid_sampler": lambda x, grid: F.grid_sample(x, grid, align_corners=True),
    "cudnn_affine_grid_generator": lambda theta, *size: F.affine_grid(theta, list(size), align_corners=True),
}

# Removed in PyTorch 1.8. These held a complex number as a last axis of size 2.


def _transform(function: Callable[..., Tensor], x: Tensor, rank: int, normalised: bool, **sizes: Any) -> Tensor:
    return function(x, dim=list(range(-rank, 0)), norm="ortho" if normalised else "backward", **sizes)


def _complex(pairs: Tensor) -> Tensor:
    return torch.complex(pairs.select(-1, 0), pairs.select(-1, 1))


def _rfft(x: Tensor, rank: int, normalised: bool = False, one_sided: bool = True) -> Tensor:
    return torch.view_as_real(_transform(torch.fft.rfftn if one_sided else torch.fft.fftn, x, rank, normalised))


def _irfft(
    pairs: Tensor, rank: int, normalised: bool = False, one_sided: bool = True, sizes: list[int] | None = None
) -> Tensor:
    x = _complex(pairs)
    whole = [*x.shape[-rank:-1], 2 * x.shape[-1] - 1 if one_sided else x.shape[-1]]
    return _transform(torch.fft.irfftn, x, rank, normalised, s=sizes or whole)


def _fft(pairs: Tensor, rank: int, normalised: bool = False) -> Tensor:
    return torch.view_as_real(_transform(torch.fft.fftn, _complex(pairs), rank, normalised))


def _ifft(pairs: Tensor, rank: int, normalised: bool = False) -> Tensor:
    return torch.view_as_real(_transform(torch.fft.ifftn, _complex(pairs), rank, normalised))


_TRANSFORM = "Tensor self, int signal_ndim, bool normalized=False"
_REMOVED: dict[str, Callable[..., Any]] = {
    f"rfft({_TRANSFORM}, bool onesided=True) -> Tensor": _rfft,
    f"irfft({_TRANSFORM}, bool onesided=True, SymInt[] signal_sizes=[]) -> Tensor": _irfft,
    f"fft({_TRANSFORM}) -> Tensor": _fft,
    f"ifft({_TRANSFORM}) -> Tensor": _ifft,
}

for _name, _kernel in (_ONLY_ON_A_GPU | {_LIBRARY.define(schema): k for schema, k in _REMOVED.items()}).items():
    _LIBRARY.impl(_name, _kernel, "CompositeImplicitAutograd")
