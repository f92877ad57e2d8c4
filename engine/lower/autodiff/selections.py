"""Derivatives of the primitives that gather, slice and scatter. Pooling, padding and interpolation use these."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.lower.rules.helpers import Size, UnsupportedError, along, op, primitive, wrap
from engine.lower.rules.indexing import keep_rows, pick, unpack_rows
from engine.lower.rules.scatter import put
from engine.lower.rules.views import take, take_range
from engine.lower.tracing.registry import derivative


@derivative(take)
def take_backward(
    upstream: Sequence[Tensor], _needs_grad: list[bool], x: Tensor, dim: int, index: Tensor
) -> list[Tensor]:
    dim %= x.ndim
    rows = upstream[0].reshape(*x.shape[:dim], math.prod(index.shape), *x.shape[dim + 1 :])
    positions = along(index.reshape(-1), dim, x.ndim).expand(rows.shape)
    return [put(torch.zeros_like(x), dim, positions, rows, "add")]


@derivative(pick)
def pick_backward(
    upstream: Sequence[Tensor], _needs_grad: list[bool], x: Tensor, dim: int, index: Tensor
) -> list[Tensor]:
    return [put(torch.zeros_like(x), dim, index, upstream[0], "add")]


@derivative(take_range)
def take_range_backward(
    upstream: Sequence[Tensor], _needs_grad: list[bool], x: Tensor, dim: int, start: Size, length: Size
) -> list[Tensor]:
    return [_place_range(upstream[0], dim, start, x.shape[dim], length)]


@primitive
def _place_range(x: Tensor, dim: int, start: Size, size: Size, length: Size) -> Tensor:
    """Zeros with `size` entries along `dim`, and `x` from `start` on."""
    shape = list(x.shape)
    shape[dim] = size
    return wrap(op.Pad(x, [start, size - start - length], None, [dim]), shape)


@derivative(_place_range)
def place_range_backward(
    upstream: Sequence[Tensor], _needs_grad: list[bool], _x: Tensor, dim: int, start: Size, _size: Size, length: Size
) -> list[Tensor]:
    return [take_range(upstream[0], dim, start, length)]


@derivative(keep_rows)
def keep_rows_backward(
    upstream: Sequence[Tensor], _needs_grad: list[bool], _x: Tensor, present: Tensor, _count: Size
) -> list[Tensor]:
    return [unpack_rows(upstream[0], present, 0)]


@derivative(put)
def put_backward(
    upstream: Sequence[Tensor], _needs_grad: list[bool], _x: Tensor, dim: int, index: Tensor, _source: Tensor,
    reduction: str | None = None,
) -> list[Tensor | None]:  # fmt: skip
    if reduction != "add":
        raise UnsupportedError("its derivative is not converted")
    return [upstream[0], None, None, pick(upstream[0], dim, index)]
