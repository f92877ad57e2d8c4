"""Pooling and unpooling. Where ONNX has no suitable node, each axis is pooled by gathering its windows."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.convolution import window_count
from engine.lower.rules.helpers import HALF_DTYPES, Size, is_static, is_taped, known, op, per_axis, rule, widened, wrap
from engine.lower.rules.indexing import pick
from engine.lower.rules.reductions import position_of
from engine.lower.rules.views import take


class Windows:
    """The windows of a pooling call, along the last `rank` axes."""

    def __init__(
        self,
        x: Tensor,
        rank: int,
        kernel: list[Size],
        stride: list[Size],
        padding: list[Size],
        dilation: list[Size],
        ceil: bool,
    ) -> None:
        self.x, self.rank = x, rank
        self.kernel, self.stride = per_axis(kernel, rank), per_axis(stride or kernel, rank)
        self.before, self.dilation = per_axis(padding, rank), per_axis(dilation, rank)
        extents = [d * (k - 1) + 1 for d, k in zip(self.dilation, self.kernel, strict=True)]
        # ceil_mode is the same as more padding at the end, as long as the last window starts before that padding.
        self.after = [
            torch.sym_min(p + s - 1, e - 1) if ceil else p
            for p, s, e in zip(self.before, self.stride, extents, strict=True)
        ]
        pads = [a + b for a, b in zip(self.before, self.after, strict=True)]
        self.counts = list(map(window_count, x.shape[-rank:], extents, self.stride, pads))

    @property
    def is_native(self) -> bool:
        return (
            self.x.dtype in (torch.float32, *HALF_DTYPES)
            and not is_taped()
            and is_static(*self.kernel, *self.stride, *self.before)
            and all(pad < size for pad, size in zip(self.after, self.kernel, strict=True))  # as ONNX Runtime demands
        )

    def native(self, op_type: str, **attributes: Any) -> Tensor:
        x = self.x if self.x.ndim == self.rank + 2 else self.x.unsqueeze(0)
        pads = self.before + self.after
        (result,) = op.node(op_type, 1, x, kernel_shape=self.kernel, strides=self.stride, pads=pads, **attributes)
        return wrap(result, [*x.shape[:2], *self.counts]).reshape(*self.x.shape[: -self.rank], *self.counts)

    def positions(self) -> list[Tensor]:
        """For each axis, a row of positions for each window. Those in the padding are out of range."""
        axes = zip(self.counts, self.stride, self.before, self.kernel, self.dilation, strict=True)
        return [(torch.arange(n) * stride - pad)[:, None] + torch.arange(k) * gap for n, stride, pad, k, gap in axes]


def _adaptive_positions(size: Size, count: Size) -> Tensor:
    """One row of positions for each window, padded with -1 to the length of the longest."""
    window = torch.arange(count)[:, None]
    positions = window * size // count + torch.arange(torch.sym_min(size, (size + count - 1) // count + 1))
    return torch.where(positions < ((window + 1) * size + count - 1) // count, positions, -1)


def _inside(positions: Tensor, low: Size, high: Size) -> Tensor:
    return (positions >= low) & (positions < high)


def _sum_windows(x: Tensor, tables: list[Tensor]) -> Tensor:
    for dim, positions in enumerate(tables, x.ndim - len(tables)):
        padded = F.pad(x, [0, 0] * (x.ndim - dim - 1) + [0, 1])
        x = take(padded, dim, torch.where(_inside(positions, 0, x.shape[dim]), positions, x.shape[dim])).sum(dim + 1)
    return x


def _max_windows(x: Tensor, tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Pools the last axis first, so that the first of equal values and the last NaN win, as in PyTorch."""
    plane = x.shape[-len(tables) :]
    where = torch.arange(math.prod(plane)).reshape(plane).expand(x.shape)
    for dim, positions in reversed(list(enumerate(tables, x.ndim - len(tables)))):
        inside = _inside(positions, 0, x.shape[dim])
        # A position in the padding is replaced by the window's first or last valid one.
        first = torch.where(inside, positions, x.shape[dim] - 1).amin(1, keepdim=True)
        last = torch.where(inside, positions, 0).amax(1, keepdim=True)
        positions = torch.where(inside, positions, torch.where(inside.cumsum(1) == 0, first, last))  # noqa: PLW2901
        windows = take(x, dim, positions)
        best = position_of("Max", windows, dim + 1, True, last_nan=True)
        x, where = (pick(values, dim + 1, best).select(dim + 1, 0) for values in (windows, take(where, dim, positions)))
    return x, where


def _max_pool(rank: int, x: Tensor, *params: Any) -> Tensor:
    windows = Windows(x, rank, *params)
    if not windows.is_native:
        return _max_windows(x, windows.positions())[0]
    return windows.native("MaxPool", dilations=windows.dilation)


def _max_pool_with_indices(rank: int, x: Tensor, *params: Any) -> tuple[Tensor, Tensor]:
    return _max_windows(x, Windows(x, rank, *params).positions())


def _divide(total: Tensor, counts: list[Tensor] | int) -> Tensor:
    divisor = counts if isinstance(counts, int) else reduce(lambda a, b: a.unsqueeze(-1) * b, counts)
    return total / divisor if total.is_floating_point() else total.div(divisor, rounding_mode="trunc")


@widened
def _avg_pool(
    rank: int, x: Tensor, kernel: list[Size], stride: list[Size], padding: list[Size], ceil: bool, count_padding: bool,
    divisor: int | None = None,
) -> Tensor:  # fmt: skip
    windows = Windows(x, rank, kernel, stride, padding, [1], ceil)
    if not windows.is_native:
        total = _sum_windows(x, windows.positions())
    elif divisor is None and not (ceil and count_padding):
        return windows.native("AveragePool", count_include_pad=count_padding)
    else:
        total = windows.native("AveragePool", count_include_pad=1) * math.prod(windows.kernel)
    margins = windows.before if count_padding else [0] * rank
    tables = zip(windows.positions(), margins, x.shape[-rank:], strict=True)
    return _divide(total, divisor or [_inside(table, -margin, size + margin).sum(1) for table, margin, size in tables])


def _even_kernel(x: Tensor, sizes: list[Size]) -> list[Size] | None:
    """The kernel size of the plain pooling that equals this adaptive pooling, if there is one."""
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    return [a // b for a, b in pairs] if all(is_static(a, b) and b and a % b == 0 for a, b in pairs) else None


@widened
def _adaptive_avg_pool(rank: int, x: Tensor, sizes: list[Size]) -> Tensor:
    sizes = per_axis(sizes, rank)
    if all(known(size == 1) for size in sizes):
        if x.ndim == rank + 2 and x.dtype == torch.float32 and not is_taped():
            return wrap(op.GlobalAveragePool(x), [*x.shape[:2], *sizes])
        return x.mean(list(range(-rank, 0)), keepdim=True)
    if kernel := _even_kernel(x, sizes):
        return _avg_pool(rank, x, kernel, kernel, [0], False, False)
    tables = list(map(_adaptive_positions, x.shape[-rank:], sizes))
    return _divide(_sum_windows(x, tables), [(table >= 0).sum(1) for table in tables])


def _adaptive_max_pool(rank: int, x: Tensor, sizes: list[Size]) -> tuple[Tensor, Tensor]:
    return _max_windows(x, list(map(_adaptive_positions, x.shape[-rank:], per_axis(sizes, rank))))


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    rule(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d", *[f"_adaptive_avg_pool{_rank}d"][: _rank - 1])(
        partial(_adaptive_avg_pool, _rank)
    )
    rule(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))


@rule("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, sizes: list[Size], *_: Any) -> Tensor:
    planes = x.shape[: -len(sizes)]
    flat = x.new_zeros(*planes, math.prod(sizes)).scatter(-1, indices.flatten(len(planes)), x.flatten(len(planes)))
    return flat.reshape(*planes, *sizes)
