"""Unfolding an image into patches, and folding them back."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.helpers import Size, per_axis, rule, same_size
from engine.lower.rules.pooling import Windows
from engine.lower.rules.scatter import put
from engine.lower.rules.views import take, take_range


def _layout(image: Tensor, kernel: list[Size], dilation: list[Size], padding: list[Size], stride: list[Size]) -> Tensor:
    """Where each element of each patch is in the flattened image. The padding is one position past its end."""
    height, width = image.shape[-2:]
    rows, columns = (table.t() for table in Windows(image, 2, kernel, stride, padding, dilation, False).positions())
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return torch.where(inside, rows * width + columns, height * width).flatten(2).flatten(0, 1)


@rule("im2col")
def unfold(x: Tensor, *windows: list[Size]) -> Tensor:
    return take(F.pad(x.flatten(-2), (0, 1)), -1, _layout(x, *windows)).flatten(-3, -2)


@rule("col2im")
def fold(x: Tensor, size: list[Size], *windows: list[Size]) -> Tensor:
    size = per_axis(size, 2)
    positions = _layout(x.new_zeros(size), *windows)
    same_size(x.shape[-1], positions.shape[1])
    values = x.unflatten(-2, (-1, positions.shape[0])).flatten(-2)
    zeros = x.new_zeros(*values.shape[:-1], math.prod(size) + 1)
    image = put(zeros, -1, positions.flatten().expand(values.shape), values, "add")
    return take_range(image, -1, 0, math.prod(size)).reshape(*image.shape[:-1], *size)
