"""Compares a tensor with PyTorch's, within the tolerance of its dtype."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine.tensors.ports import show_shape
from engine.tensors.torch_arrays import dequantised, dtype_name

RELATIVE_TOLERANCES = {"float64": 1e-7, "float32": 3e-4, "float16": 5e-3, "bfloat16": 3e-2}
_MIN_SCALE = 0.01


@dataclass(frozen=True)
class Difference:
    expected: object
    got: object
    index: list[int] | None = None

    def __str__(self) -> str:
        where = f"at {self.index} " if self.index else ""
        return f"{where}PyTorch gives {self.expected} and the conversion gives {self.got}"


def differing(got: Tensor, expected: Tensor, *, slack: Tensor | float = 0.0, strict: bool = False) -> Tensor:
    """A mask of the elements that differ by more than rounding, relative to their own size and the tensor's scale.

    `slack` is extra absolute error to allow. With `strict`, a float32 or float64 tensor whose values are all small is
    compared at that small scale.
    """
    if not expected.is_floating_point():
        return got != expected
    dtype, relative = expected.dtype, RELATIVE_TOLERANCES[dtype_name(expected.dtype)]
    absolute = relative if dtype.itemsize == 2 else relative / 10
    min_scale = torch.finfo(dtype).tiny / absolute if strict and dtype.itemsize > 2 else _MIN_SCALE
    got, expected = got.double(), expected.double()
    error, sizes = (got - expected).abs(), expected.abs()
    allowed = relative * sizes.nan_to_num(0, 0, 0) + slack
    if (error <= allowed).all():  # avoids computing the median
        return torch.zeros_like(error, dtype=torch.bool)
    sizes = sizes[sizes.isfinite()]
    scale = max(float(sizes.median()), min(1.0, float(sizes.max())), min_scale) if sizes.numel() else 1.0
    return ~((error <= allowed + absolute * scale) | (got == expected) | (got.isnan() & expected.isnan()))


def difference(
    got: Tensor, expected: Tensor, *, slack: Tensor | float = 0.0, strict: bool = False
) -> Difference | None:
    got, expected = dequantised(got), dequantised(expected)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        theirs, ours = (f"{dtype_name(tensor.dtype)} {show_shape(tensor.shape)}" for tensor in (expected, got))
        return Difference(theirs, ours)
    if torch.equal(got, expected):
        return None
    wrong = differing(got, expected, slack=slack, strict=strict).flatten()
    if not wrong.any():
        return None
    first = int(wrong.to(torch.uint8).argmax())
    index = [int(i) for i in np.unravel_index(first, expected.shape)]
    return Difference(expected.flatten()[first].item(), got.flatten()[first].item(), index)


def largest_error(got: Tensor, expected: Tensor) -> float:
    """The largest absolute difference among the elements that are finite in both tensors."""
    if got.shape != expected.shape or not got.numel():
        return 0.0
    return float((dequantised(got).double() - dequantised(expected).double()).abs().nan_to_num(0, 0, 0).max())
