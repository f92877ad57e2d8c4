"""Fourier transforms, and the short-time transform with its inverse."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.complex_numbers import join, parts
from engine.lower.rules.helpers import (
    Size,
    UnsupportedError,
    along,
    as_tensor,
    check,
    complex_rule,
    known,
    like,
    op,
    opset,
    primitive,
    rule,
    static,
)
from engine.lower.rules.scatter import put
from engine.lower.rules.views import take, take_range
from engine.torch_private import untraced

_MAX_MATRIX_LENGTH = 512
"""Up to this length, a matrix product is faster than ONNX Runtime's DFT kernel, and also runs on a GPU."""


def _matrices(length: int, count: int, forward: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    turns = np.outer(np.arange(length), np.arange(count)) % length / length
    # Rounding makes the zeros exact. Adding 0.0 makes them positive, as the sign decides an angle of pi or -pi.
    cosines, sines = (f(2 * np.pi * turns).round(15) for f in (np.cos, np.sin))
    with untraced():
        real, imaginary = (torch.from_numpy(table + 0.0).to(dtype) for table in (cosines, -sines if forward else sines))
    return real, imaginary


@primitive
def dft(rows: Tensor) -> Tensor:
    """The transform along axis 1. Axis 2 holds the real and the imaginary part."""
    return like(op.DFT(rows, None, 1) if opset() >= 20 else op.DFT(rows, axis=1), rows)


def _transform(z: Tensor, dim: int, forward: bool, count: Size | None = None) -> Tensor:
    """The first `count` terms of the unscaled transform along one axis."""
    real, imaginary = (part.transpose(dim, -1) for part in parts(z))
    length = real.shape[-1]
    count = length if count is None else count
    if known(length <= _MAX_MATRIX_LENGTH):
        cosines, sines = _matrices(static(length), static(count), forward, real.dtype)
        result = join(real @ cosines, real @ sines)
        if z.is_complex():
            result = result + join(-(imaginary @ sines), imaginary @ cosines)
        return result.transpose(dim, -1)
    # In float32 the kernel loses three digits or more. The inverse is the transform with the two parts swapped.
    pair = torch.stack([real, imaginary] if forward else [imaginary, real], -1).double()
    rows = pair.reshape(math.prod(real.shape[:-1]), length, 2)
    first, second = take_range(dft(rows).reshape(pair.shape), -2, 0, count).to(real.dtype).unbind(-1)
    real, imaginary = (first, second) if forward else (second, first)
    if not z.is_complex():  # these terms are real, and the sign of a rounding error would decide their angle
        imaginary = torch.where(torch.arange(count) * 2 % length == 0, 0, imaginary)
    return join(real, imaginary).transpose(dim, -1)


def _scaled(z: Tensor, points: Size, normalisation: int) -> Tensor:
    """`normalisation` 0 does nothing, 1 divides by the square root of `points`, and 2 divides by `points`."""
    return z * as_tensor(points, torch.float64) ** (-normalisation / 2) if normalisation else z


@complex_rule("_fft_c2c")
def complex_to_complex(z: Tensor, dims: list[int], normalisation: int, forward: bool) -> Tensor:
    for dim in dims:
        z = _transform(z, dim, forward)
    return _scaled(z, math.prod(z.shape[dim] for dim in dims), normalisation)


@rule("_fft_r2c", tape_parts=True)
def real_to_complex(x: Tensor, dims: list[int], normalisation: int, one_sided: bool) -> Tensor:
    z = _transform(x, dims[-1], True, x.shape[dims[-1]] // 2 + 1 if one_sided else None)
    return _scaled(complex_to_complex(z, dims[:-1], 0, True), math.prod(x.shape[dim] for dim in dims), normalisation)


@complex_rule("_fft_c2r")
def complex_to_real(z: Tensor, dims: list[int], normalisation: int, length: Size) -> Tensor:
    real, imaginary = parts(complex_to_complex(z, dims[:-1], 0, False))
    dim, terms = dims[-1], torch.arange(length)
    mirrored = torch.minimum(terms, length - terms)
    sign = along(torch.where(terms * 2 % length == 0, 0, torch.where(terms == mirrored, 1, -1)), dim, z.ndim)
    x = parts(_transform(join(take(real, dim, mirrored), take(imaginary, dim, mirrored) * sign), dim, False))[0]
    return _scaled(x, math.prod(x.shape[dim] for dim in dims), normalisation)


def _window(window: Tensor | None, length: int | None, size: int, dtype: torch.dtype) -> Tensor:
    window = torch.ones(length or size, dtype=dtype) if window is None else window
    before = (size - window.shape[0]) // 2
    return F.pad(window, (before, size - window.shape[0] - before))


@rule("stft.center", tape_parts=True)
@complex_rule("stft.center")
def stft(
    x: Tensor, size: int, hop: int | None, length: int | None, window: Tensor | None, centre: bool, pad_mode: str,
    normalised: bool, one_sided: bool | None, as_complex: bool | None, align: bool | None,
) -> Tensor:  # fmt: skip
    if align and not centre:
        raise UnsupportedError("with align_to_window")
    if centre:
        x = F.pad(x.unsqueeze(0), (size // 2, size // 2), pad_mode).select(0, 0)
    frames = x.unfold(-1, size, hop or size // 4) * _window(window, length, size, x.dtype.to_real())
    one_sided = not frames.is_complex() if one_sided is None else one_sided
    z = _scaled(_transform(frames, -1, True, size // 2 + 1 if one_sided else None), size, normalised).mT
    return z if as_complex or (as_complex is None and frames.is_complex()) else torch.view_as_real(z)


@rule("stft", tape_parts=True)
@complex_rule("stft")
def stft_uncentred(
    x: Tensor, size: int, hop: int | None, length: int | None, window: Tensor | None, *rest: Any
) -> Tensor:
    return stft(x, size, hop, length, window, False, "", *rest)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    if frames.is_complex():
        return join(*(_overlap_add(part, hop) for part in parts(frames)))
    count, size = frames.shape[-2:]
    positions = (torch.arange(count)[:, None] * hop + torch.arange(size)).flatten()
    total = frames.new_zeros(*frames.shape[:-2], size + hop * (count - 1))
    return put(total, -1, positions.expand(*frames.shape[:-2], -1), frames.flatten(-2), "add")


@complex_rule("istft")
def istft(
    z: Tensor, size: int, hop: int | None, length: int | None, window: Tensor | None, centre: bool, normalised: bool,
    one_sided: bool | None, samples: Size | None, as_complex: bool,
) -> Tensor:  # fmt: skip
    hop, taper, scaling = hop or size // 4, _window(window, length, size, z.dtype.to_real()), 1 if normalised else 2
    if as_complex:
        frames = complex_to_complex(z.mT, [z.ndim - 1], scaling, False)
    else:
        frames = complex_to_real(z.mT, [z.ndim - 1], scaling, size)
    signal, envelope = _overlap_add(frames * taper, hop), _overlap_add((taper * taper).expand(frames.shape[-2:]), hop)
    start = size // 2 if centre else 0
    end = signal.shape[-1] - start if samples is None else start + samples
    check(envelope[start:end].abs() > 1e-11, "the windows must overlap enough to cover every sample")
    result = signal[..., start:end] / envelope[start:end]
    if samples is None:
        return result
    return F.pad(result, (0, samples - result.shape[-1])).reshape(*result.shape[:-1], samples)


@rule("fft_fftfreq")
def frequencies(count: Size, spacing: float, dtype: torch.dtype | None, *_: Any) -> Tensor:
    steps = torch.arange(count)
    return torch.where(2 * steps < count, steps, steps - count).to(dtype or torch.float32) * (1 / (count * spacing))


@rule("fft_rfftfreq")
def real_frequencies(count: Size, spacing: float, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return torch.arange(count // 2 + 1).to(dtype or torch.float32) * (1 / (count * spacing))


def _named_window(shape: Callable[[Tensor], Tensor], length: Size, *rest: Any) -> Tensor:
    """`shape` takes angles from 0 to 2 pi. `rest` is `periodic`, if it is given, and the four tensor options."""
    period = torch.sym_max(length if len(rest) == 4 or rest[0] else length - 1, 1)
    values = shape(torch.arange(length).double() * (2 * math.pi) / period)
    return torch.where(as_tensor(length == 1, torch.bool), 1, values).to(rest[-4] or torch.float32)


for _name, _shape in {
    "hamming": lambda angle: 0.54 - 0.46 * angle.cos(),
    "blackman": lambda angle: 0.42 - 0.5 * angle.cos() + 0.08 * (2 * angle).cos(),
    "bartlett": lambda angle: 1 - (angle / math.pi - 1).abs(),
}.items():
    rule(f"{_name}_window", f"{_name}_window.periodic")(partial(_named_window, _shape))
