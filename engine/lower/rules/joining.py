"""Joining, repeating and reordering whole tensors."""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor

from engine.lower.rules.helpers import Size, check, known, like, new_size, op, rule, same_size, wrap
from engine.lower.rules.views import take


@rule("cat")
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    # PyTorch skips an empty vector, whatever the others' rank.
    kept = [t.to(dtype) for t in tensors if not (t.ndim == 1 and known(t.shape[0] == 0))] or [tensors[0].to(dtype)]
    if len(kept) == 1:
        return kept[0]
    dim %= kept[0].ndim
    columns = zip(*(tensor.shape for tensor in kept), strict=True)
    shape = [sum(sizes) if axis == dim else reduce(same_size, sizes) for axis, sizes in enumerate(columns)]
    return wrap(op.Concat(*kept, axis=dim), shape)


@rule("stack")
def stack(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@rule("repeat")
def repeat(x: Tensor, repeats: list[Size]) -> Tensor:
    x = x.reshape(*[1] * (len(repeats) - x.ndim), *x.shape) if repeats else x
    if all(known(count == 1) for count in repeats):
        return x
    return wrap(op.Tile(x, repeats), [size * count for size, count in zip(x.shape, repeats, strict=True)])


@rule("repeat_interleave.self_int")
def repeat_each(x: Tensor, count: Size, dim: int | None, _output_size: Size | None) -> Tensor:
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim % x.ndim)
    return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], count, *x.shape[dim + 1 :]).flatten(dim, dim + 1)


@rule("repeat_interleave.self_Tensor")
def repeat_by_counts(x: Tensor, counts: Tensor, dim: int | None, _output_size: Size | None) -> Tensor:
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim)
    return take(x, dim, repeated_positions(counts.reshape(-1).expand(x.shape[dim]), None))


@rule("repeat_interleave.Tensor")
def repeated_positions(counts: Tensor, _output_size: Size | None) -> Tensor:
    check(counts >= 0, "repeats cannot be negative")
    positions = wrap(op.Range(0, counts.sum(), 1), [new_size()])
    return runs_ended(counts.cumsum(0), positions.shape[0]).to(counts.dtype)


def runs_ended(ends: Tensor, length: Size) -> Tensor:
    """For each position below `length`, how many of `ends` are at or before it."""
    marks = torch.zeros(length + 1, dtype=torch.int64)
    marked = like(op.ScatterElements(marks, ends, torch.ones_like(ends), reduction="add"), marks)
    return wrap(op.Slice(marked.cumsum(0), [0], [-1]), [length])


@rule("flip", "prims::rev")
def flip(x: Tensor, dims: list[int]) -> Tensor:
    if not dims or not x.ndim:
        return x
    return like(op.Slice(x, [-1] * len(dims), [-(2**63)] * len(dims), dims, [-1] * len(dims)), x)


@rule("roll")
def roll(x: Tensor, shifts: list[Size], dims: list[int]) -> Tensor:
    if not dims:
        return x.reshape(-1).roll(shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % torch.sym_max(x.shape[dim], 1)
        x = like(op.Concat(op.Slice(x, [cut], [2**63 - 1], [dim]), op.Slice(x, [0], [cut], [dim]), axis=dim), x)
    return x


@rule("triu")
def triu(x: Tensor, offset: Size) -> Tensor:
    return like(op.Trilu(x, offset, upper=1), x)


@rule("tril")
def tril(x: Tensor, offset: Size) -> Tensor:
    return like(op.Trilu(x, offset, upper=0), x)


@rule("diag_embed")
def diag_embed(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    size = x.shape[-1] + abs(offset)
    positions = torch.arange(x.shape[-1]) * (size + 1) + (offset if offset >= 0 else -offset * size)
    flat = x.new_zeros(*x.shape[:-1], size * size).index_copy(-1, positions, x)
    return flat.reshape(*x.shape[:-1], size, size).movedim((-2, -1), (first, second))


@rule("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    result = x.clone()
    result.diagonal(offset, first, second).copy_(source)
    return result
