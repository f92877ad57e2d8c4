"""Interpolation and grid sampling. ONNX's Resize is used only where it rounds as PyTorch does."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    HALF_DTYPES,
    Size,
    UnsupportedError,
    along,
    as_tensor,
    aten,
    check,
    is_static,
    is_taped,
    known,
    op,
    opset,
    per_axis,
    rule,
    same_size,
    widened,
    wrap,
)
from engine.lower.rules.views import take

_LINEAR = 0
_ZEROS, _BORDER, _REFLECTION = range(3)
_OUTSIDE = 4
"""A grid coordinate that is more than a pixel past the edge."""
_SMALL_IMAGE = 128
"""Up to this height plus width, PyTorch has another kernel, with shortcuts for an axis that is kept or doubled."""


def _step(size: Size, count: Size, scale: float | None, corners: bool, dtype: torch.dtype) -> Tensor:
    """How far the input advances for each output."""
    if corners:
        return torch.where(
            as_tensor(count > 1, torch.bool), as_tensor(size - 1, dtype) / as_tensor(count - 1, dtype), 0
        )
    if scale is None:
        return as_tensor(size, dtype) / as_tensor(count, dtype)
    return (1 / as_tensor(scale, torch.float64)).to(dtype)


def _whole_factors(x: Tensor, sizes: list[Size], scales: list[float | None]) -> list[float] | None:
    factors = [count // size for size, count in zip(x.shape[2:], sizes, strict=True)]
    whole = all(
        is_static(factor, scale) and known(factor * size == count) and scale in (None, factor)
        for factor, size, count, scale in zip(factors, x.shape[2:], sizes, scales, strict=True)
    )
    return [1.0, 1.0, *map(float, factors)] if whole else None


def _nearest(offset: float, x: Tensor, sizes: list[Size], _corners: bool, scales: list[float | None]) -> Tensor:
    if x.dtype in (torch.float32, torch.float16) and not is_taped() and (factors := _whole_factors(x, sizes, scales)):
        result = op.Resize(x, None, factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        return wrap(result, [*x.shape[:2], *sizes])
    for dim, (count, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        size = x.shape[dim]
        step = _step(size, count, scale, False, torch.float32)
        if scale is not None and x.ndim == 4 and not offset:
            ignores_scale = (sum(sizes) <= _SMALL_IMAGE) & ((count == size) | (count == 2 * size))
            step = torch.where(as_tensor(ignores_scale, torch.bool), _step(size, count, None, False, step.dtype), step)
        x = take(x, dim, ((torch.arange(count).float() + offset) * step).long().clamp(max=size - 1))
    return x


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def _cubic(slope: float, distance: Tensor) -> Tensor:
    d = distance.abs()
    far = torch.where(d < 2, (((d - 5) * d + 8) * d - 4) * slope, 0)
    return torch.where(d < 1, ((slope + 2) * d - (slope + 3)) * d * d + 1, far)


def _blend(x: Tensor, dim: int, positions: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums along `dim`. `positions` and `weights` have one row for each output."""
    if x.dtype == torch.uint8:
        return _blend_bytes(x, dim, positions, weights)
    rows = x.movedim(dim, 0)  # whole rows are far quicker to gather than single elements
    taps = take(rows.flatten(1), 0, positions.clamp(0, x.shape[dim] - 1))
    return (weights.unsqueeze(1) @ taps).reshape(positions.shape[0], *rows.shape[1:]).movedim(0, dim)


def _blend_bytes(x: Tensor, dim: int, positions: Tensor, weights: Tensor) -> Tensor:
    """PyTorch's fixed point: the weights have as many fractional bits, up to 22, as let the largest fit in int16."""
    powers = 2.0 ** torch.arange(23, dtype=torch.float64)
    unit = torch.where(weights.max() * powers + 0.5 < 2**15, powers, 1).max()
    sums = _blend(x.double(), dim, positions, (weights * unit + weights.sign() / 2).trunc())
    return (sums / unit + 0.5).floor().clamp(0, 255).to(torch.uint8)


def _axes(x: Tensor, sizes: list[Size], scales: list[float | None]) -> list[tuple[int, tuple[Size, float | None]]]:
    """Bytes are rounded after each axis, so they follow PyTorch's order. The other order moves less data."""
    axes = list(enumerate(zip(sizes, scales, strict=True), 2))
    return axes[::-1] if x.dtype == torch.uint8 else axes


def _weight_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float64


@widened
def _smooth(taps: int, x: Tensor, sizes: list[Size], corners: bool, scales: list[float | None]) -> Tensor:
    """Linear interpolation with 2 taps, and cubic with 4."""
    factors = _whole_factors(x, sizes, scales)
    is_native = taps == 2 and x.ndim == 4 and x.dtype == torch.float32 and not is_taped()
    if is_native and (factors or corners or all(scale is None for scale in scales)):
        shape = [*x.shape[:2], *sizes]
        mapping, explicit = "align_corners" if corners else "half_pixel", None if factors else shape
        return wrap(op.Resize(x, None, factors, explicit, mode="linear", coordinate_transformation_mode=mapping), shape)
    for dim, (count, scale) in _axes(x, sizes, scales):
        dtype, is_bytes = _weight_dtype(x), x.dtype == torch.uint8
        step, outputs = _step(x.shape[dim], count, scale, corners, dtype), torch.arange(count).to(dtype)
        source = outputs * step if corners else (outputs + 0.5) * step - 0.5
        source = source.clamp(min=0) if taps == 2 else source
        if taps == 2 or is_bytes:  # an axis that keeps its size is copied, whatever the scale
            source = torch.where(as_tensor(count == x.shape[dim], torch.bool), outputs, source)
        positions = source.floor()[:, None] + torch.arange(1 - taps // 2, 1 + taps // 2)
        distance = positions - source[:, None]
        weights = _triangle(distance) if taps == 2 else _cubic(-0.75, distance)
        if is_bytes:  # the taps that fall on an edge pixel are merged before their weights are rounded
            merged = positions.clamp(0, x.shape[dim] - 1)[:, None, :] == positions[:, :, None]
            weights = (weights[:, None, :] * merged).sum(2)
        x = _blend(x, dim, positions.long(), weights)
    return x


@widened
def _antialiased(taps: int, x: Tensor, sizes: list[Size], corners: bool, scales: list[float | None]) -> Tensor:
    if x.is_floating_point():
        is_reliable = (sizes[1] > 1) | (sizes[0] == 1) | (sizes[0] == x.shape[2])
        check(as_tensor(is_reliable, torch.bool), "PyTorch's antialiasing is wrong for a result that is one pixel wide")
    for dim, (count, scale) in _axes(x, sizes, scales):
        size, dtype = x.shape[dim], _weight_dtype(x)
        if known(count == size):
            continue
        step = torch.where(as_tensor(count == size, torch.bool), 1, _step(size, count, scale, corners, dtype))
        stretch = step.clamp(min=1)
        centres = ((torch.arange(count).to(dtype) + 0.5) * step)[:, None]
        width = torch.sym_min(size, taps * (size // torch.sym_max(count - 1, 1) + 1) + 1)
        positions = (centres - stretch * (taps // 2) + 0.5).long().clamp(min=0) + torch.arange(width)
        distance = (positions - centres + 0.5) / stretch
        weights = torch.where(positions < size, _triangle(distance) if taps == 2 else _cubic(-0.5, distance), 0)
        x = _blend(x, dim, positions, weights / weights.sum(1, keepdim=True))
    return x


def _by_size(method: Callable[..., Tensor], x: Tensor, sizes: list[Size], *rest: Any) -> Tensor:
    rank = x.ndim - 2
    return method(x, per_axis(sizes, rank), len(rest) > rank and rest[0], list(rest[-rank:]))


def _by_size_or_scale(method: Callable[..., Tensor], x: Tensor, sizes: list[Size] | None, *rest: Any) -> Tensor:
    scales = rest[-1] or [None] * (x.ndim - 2)
    sizes = sizes or list(map(_scaled, x.shape[2:], scales))
    return method(x, sizes, len(rest) > 1 and rest[0], scales)


def _scaled(size: Size, scale: float) -> Size:
    return size * int(scale) if is_static(scale) and scale == int(scale) else torch.sym_int(size * scale)


for _name, _method in {
    **{f"upsample_nearest{rank}d": partial(_nearest, 0.0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5) for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), partial(_smooth, 2)),
    "upsample_bicubic2d": partial(_smooth, 4),
    "_upsample_bilinear2d_aa": partial(_antialiased, 2),
    "_upsample_bicubic2d_aa": partial(_antialiased, 4),
}.items():
    rule(_name)(partial(_by_size, _method))
    rule(f"{_name}.vec")(partial(_by_size_or_scale, _method))


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    if x.dtype in HALF_DTYPES:
        raise UnsupportedError("in half precision, where PyTorch rounds the coordinates; call it on float32 tensors")
    if opset() < 20 and x.ndim != 4:
        raise UnsupportedError("in three dimensions, below opset 20")
    modes = ("linear", "nearest", "cubic") if opset() >= 20 else ("bilinear", "nearest", "bicubic")
    if modes[mode].endswith("cubic") or is_taped():
        return NotImplemented  # type: ignore[no-any-return]  # ONNX pads the coordinate, and PyTorch each of the taps
    if padding == _REFLECTION and corners:  # on an axis of size 1, ONNX Runtime would divide by zero
        grid = grid * torch.stack([as_tensor(size > 1, grid.dtype) for size in reversed(x.shape[2:])])
    if mode == _LINEAR and padding != _ZEROS:
        x = _nan_to_the_edges(x)
    if padding == _BORDER:
        grid = grid.clamp(-_OUTSIDE, _OUTSIDE)
    # ONNX Runtime reads a coordinate that is not finite as the first pixel's, and so does PyTorch only in some modes.
    finite = grid.nan_to_num(_OUTSIDE, _OUTSIDE, _OUTSIDE) if padding == _ZEROS else grid
    gives_nan = (mode, x.ndim) == (_LINEAR, 4) if padding == _ZEROS else x.ndim != 4
    sampled = op.GridSample(
        x, finite, mode=modes[mode], padding_mode=("zeros", "border", "reflection")[padding], align_corners=corners
    )
    same_size(grid.shape[-1], x.ndim - 2)
    result = wrap(sampled, [same_size(x.shape[0], grid.shape[0]), x.shape[1], *grid.shape[1:-1]])
    return result + (grid * 0).sum(-1).unsqueeze(1) if gives_nan else result


def _nan_to_the_edges(x: Tensor) -> Tensor:
    """Before the first pixel PyTorch adds the second with weight 0, which spreads a NaN. ONNX Runtime does not."""
    for dim in range(2, x.ndim):
        first, second, rest = (aten.slice(x, dim, *span) for span in ((0, 1), (1, 2), (1, None)))
        x = torch.cat([first + (second * 0).sum(dim, keepdim=True), rest], dim).reshape(x.shape)
    return x


@rule("affine_grid_generator")
@widened
def affine_grid(theta: Tensor, shape: list[Size], corners: bool) -> Tensor:
    sizes = shape[2:]
    axes = []
    for dim, size in enumerate(sizes):
        line = (2 * torch.arange(size) - (size - 1)).to(theta.dtype) / (torch.sym_max(size - 1, 1) if corners else size)
        axes.append(along(line, dim, len(sizes)).expand(sizes))
    points = torch.stack([*reversed(axes), theta.new_ones(sizes)], -1)
    return (points.flatten(0, -2) @ theta.mT).reshape(same_size(theta.shape[0], shape[0]), *sizes, len(sizes))
