"""Region pooling and deformable convolution, for real tensors and for traced ones alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

STEP_ELEMENTS = 1 << 20
"""One step of a loop reads about this many elements, or one sample for each result if that is more."""
_MAX_SAMPLES = 1 << 24
_MAX_PIXEL = 1 << 29
LOWEST = torch.finfo(torch.float32).min
_OUTSIDE = -4


@dataclass(frozen=True)
class Primitives:
    """The steps that differ between running and converting."""

    take: Callable[[Tensor, Tensor], Tensor]
    """The rows of a matrix, at positions that are known to be in range."""
    check: Callable[[Tensor, str], None]
    repeat: Callable[..., Sequence[Tensor]]
    """`repeat(count, body, *state)` runs `state = body(numbers, *state)` on runs of numbers that cover `count`."""


class Pixels:
    """Planes of shape (images, planes, channels, height, width), as a table with one row for each pixel."""

    def __init__(self, planes: Tensor, primitives: Primitives, filler: float = 0.0) -> None:
        _, self.planes, self.channels, self.height, self.width = planes.shape
        self._rows = F.pad(planes.permute(0, 1, 3, 4, 2).flatten(0, 3), (0, 0, 0, 1), value=filler)
        self.primitives = primitives

    def at(self, plane: Tensor, y: Tensor, x: Tensor, present: Tensor) -> Tensor:
        """Each pixel's channels along a new last axis, or the filler where it is not `present`."""
        position = torch.where(present, (plane * self.height + y) * self.width + x, self._rows.shape[0] - 1)
        return self.primitives.take(self._rows, position)


def bin_planes(x: Tensor, bins: Sequence[int]) -> Tensor:
    """A position-sensitive operator reads other channels for each bin."""
    count = bins[0] * bins[1]
    return torch.unflatten(x, 1, (x.shape[1] // count, count)).transpose(1, 2)


def images_and_corners(x: Tensor, rois: Tensor, scale: float, primitives: Primitives) -> tuple[Tensor, Tensor]:
    images = rois[:, 0]
    primitives.check((images > -1) & (images < x.shape[0]), "a region names an image that is not in the batch")
    return images.long(), rois[:, 1:] * scale


def _extents(corners: Tensor, aligned: bool) -> tuple[Tensor, Tensor]:
    corners = corners - 0.5 if aligned else corners
    sizes = corners[:, 2:] - corners[:, :2]
    return corners[:, :2], sizes if aligned else sizes.clamp(min=1)


def sampled_corners(corners: Tensor, aligned: bool, ratio: int, primitives: Primitives) -> Tensor:
    """Moves a region that has no valid samples out of the image, where it gives the same zeros."""
    starts, sizes = _extents(corners, aligned)
    usable = (starts.isfinite() & sizes.isfinite() & ((sizes > 0) | (ratio > 0))).all(1, keepdim=True)
    if ratio <= 0:
        sides = torch.where(usable, sizes.ceil(), 0)
        _check_samples(sides[:, 0] * sides[:, 1], primitives)
    return torch.where(usable, corners, _OUTSIDE)


def _check_samples(counts: Tensor, primitives: Primitives) -> None:
    primitives.check(
        counts <= _MAX_SAMPLES,
        f"a region covers more than {_MAX_SAMPLES} pixels; clip the boxes, or set sampling_ratio",
    )


def whole_corners(corners: Tensor, primitives: Primitives) -> Tensor:
    """Rounds halves away from zero."""
    primitives.check(corners.abs() < _MAX_PIXEL, "a region's corner is not finite, or is too far from the image")
    whole = corners.trunc()
    return whole + (2 * (corners - whole)).trunc()


def _per_region(values: Tensor) -> Tensor:
    """Shapes a vector for the axes (region, row of bins, column of bins, sample)."""
    return values[:, None, None, None]


def _bin_numbers(bins: Sequence[int], like: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(count, dtype=like.dtype, device=like.device) for count in bins)
    return rows[:, None, None], columns[:, None]


def _planes_of(pixels: Pixels, images: Tensor, bins: Sequence[int]) -> Tensor:
    rows, columns = _bin_numbers(bins, images)
    return _per_region(images) * pixels.planes + (rows * bins[1] + columns) % pixels.planes


def _largest(counts: Tensor) -> Tensor:
    return F.pad(counts.flatten(), (0, 1)).max()


def align(
    pixels: Pixels, images: Tensor, corners: Tensor, bins: Sequence[int], ratio: int, aligned: bool,
    position_sensitive: bool,
) -> list[Tensor]:  # fmt: skip
    """The mean of a grid of bilinear samples in each bin. Without a `ratio`, there is about one for each pixel."""
    starts, sizes = _extents(corners, aligned)
    (left, top), (width, height) = (map(_per_region, pair.unbind(1)) for pair in (starts, sizes))
    height, width = height / bins[0], width / bins[1]
    down, across = (torch.full_like(side, ratio) if ratio > 0 else side.ceil() for side in (height, width))
    counts = torch.where((down > 0) & (across > 0), down * across, 0)
    _check_samples(counts * (bins[0] * bins[1]), pixels.primitives)
    counts = counts.long()
    planes, (rows, columns) = _planes_of(pixels, images, bins), _bin_numbers(bins, corners)
    per_row = torch.where(counts > 0, across, 1).long()

    def add(numbers: Tensor, total: Tensor) -> list[Tensor]:
        y = top + rows * height + ((numbers // per_row).to(top.dtype) + 0.5) * height / down
        x = left + columns * width + ((numbers % per_row).to(top.dtype) + 0.5) * width / across
        wanted = numbers < counts
        inside = wanted & (y >= -1) & (y <= pixels.height) & (x >= -1) & (x <= pixels.width)
        # For a sample outside the image, roi_align takes the first pixel with weight 0, which spreads a NaN.
        present = inside if position_sensitive else wanted
        taps = product(_clamped_taps(y, inside, pixels.height), _clamped_taps(x, inside, pixels.width))
        first, *rest = (pixels.at(planes, i, j, present) * (a * b * inside)[..., None] for (i, a), (j, b) in taps)
        return [total + sum(rest, first).sum(3)]

    empty = corners.new_zeros(corners.shape[0], *bins, pixels.channels)
    (total,) = pixels.primitives.repeat(_largest(counts), add, empty)
    return [total / (down * across if position_sensitive else counts.clamp(min=1))]


def _clamped_taps(place: Tensor, inside: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The two pixels around each place along one axis, with their weights."""
    place = torch.where(inside, place, 0).clamp(0, size - 1)
    low = place.long()
    return [(low, 1 - (place - low)), (torch.where(inside, low + 1, 0).clamp(max=size - 1), place - low)]


class _Windows:
    """The whole pixels in each bin. roi_pool counts a region's last pixel and the image's, and ps_roi_pool does not."""

    def __init__(self, pixels: Pixels, corners: Tensor, bins: Sequence[int], inclusive: bool) -> None:
        def span(first: Tensor, last: Tensor, numbers: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
            step = (last - first + int(inclusive)).clamp(min=1).to(corners.dtype) / count
            edges = (numbers * step).floor(), ((numbers + 1) * step).ceil()
            start, end = ((edge.long() + first).clamp(0, size - int(not inclusive)) for edge in edges)
            return start, end - start

        left, top, right, bottom = map(_per_region, corners.long().unbind(1))
        rows, columns = _bin_numbers(bins, corners)
        self._top, height = span(top, bottom, rows, bins[0], pixels.height)
        self._left, width = span(left, right, columns, bins[1], pixels.width)
        self.areas, self._width = height * width, width.clamp(min=1)

    def places(self, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The row and column of each bin's pixels with these numbers, and whether it has that many."""
        return self._top + numbers // self._width, self._left + numbers % self._width, numbers < self.areas


def comparable(x: Tensor) -> Tensor:
    """roi_pool passes over a NaN, and starts from the lowest float32."""
    return torch.where(x > LOWEST, x, LOWEST)


def max_pool(pixels: Pixels, images: Tensor, corners: Tensor, bins: Sequence[int]) -> list[Tensor]:
    """The largest value in each bin and its first position. An empty bin gives 0 and -1."""
    windows = _Windows(pixels, corners, bins, inclusive=True)

    def compare(numbers: Tensor, best: Tensor, position: Tensor) -> list[Tensor]:
        y, x, present = windows.places(numbers)
        values, which = pixels.at(_per_region(images), y, x, present).max(3)
        return [best.maximum(values), torch.where(values > best, (y * pixels.width + x).gather(3, which), position)]

    lowest = corners.new_full([corners.shape[0], *bins, pixels.channels], LOWEST)
    nowhere = torch.full_like(lowest, -1, dtype=torch.int64)
    best, position = pixels.primitives.repeat(_largest(windows.areas), compare, lowest, nowhere)
    return [torch.where(windows.areas > 0, best, 0), position.int()]


def mean_pool(pixels: Pixels, images: Tensor, corners: Tensor, bins: Sequence[int]) -> list[Tensor]:
    windows, planes = _Windows(pixels, corners, bins, inclusive=False), _planes_of(pixels, images, bins)

    def add(numbers: Tensor, total: Tensor) -> list[Tensor]:
        return [total + pixels.at(planes, *windows.places(numbers)).sum(3)]

    empty = corners.new_zeros(corners.shape[0], *bins, pixels.channels)
    return [pixels.primitives.repeat(_largest(windows.areas), add, empty)[0] / windows.areas.clamp(min=1)]


def channel_mapping(result: Tensor) -> Tensor:
    """The input channel that each result of a position-sensitive operator comes from."""
    _, channels, rows, columns = result.shape
    numbers = torch.arange(channels * rows * columns, dtype=torch.int32, device=result.device)
    return numbers.reshape(channels, rows, columns).expand(result.shape).contiguous()


def deformed_shapes(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, *settings: int
) -> list[tuple[list[int], list[int]]]:
    """Pairs of the sizes that the operands have and the sizes that they need."""
    *steps, groups, offset_groups = settings
    sizes = [
        (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for size, kernel, (stride, padding, dilation) in zip(
            x.shape[2:], weight.shape[2:], (steps[::2], steps[1::2]), strict=True
        )
    ]
    taps = offset_groups * weight.shape[2] * weight.shape[3]
    pairs = [([x.shape[1]], [weight.shape[1] * groups]), ([*offset.shape], [x.shape[0], 2 * taps, *sizes])]
    return pairs if mask is None else [*pairs, ([*mask.shape], [x.shape[0], taps, *sizes])]


def deformed_convolution(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, steps: Sequence[int], groups: int,
    offset_groups: int, primitives: Primitives,
) -> Tensor:  # fmt: skip
    """Without the bias. `steps` has the strides, paddings and dilations, each for the height and then the width."""
    count, (outputs, depth, *kernel), sizes = x.shape[0], weight.shape, offset.shape[2:]
    pixels = Pixels(x.unflatten(1, (offset_groups, x.shape[1] // offset_groups)), primitives)
    # From here the axes are image, output row, output column, kernel row, kernel column, offset group and channel.
    order = 0, 4, 5, 2, 3, 1
    shifts = offset.unflatten(1, (offset_groups, *kernel, 2))
    taps = []
    for axis, size in enumerate((pixels.height, pixels.width)):
        stride, padding, dilation = steps[axis::2]
        windows, within = (torch.arange(n, device=x.device) for n in (sizes[axis], kernel[axis]))
        regular = (windows * stride - padding).reshape(sizes[axis], *[1] * (4 - axis))
        regular = regular + (within * dilation).reshape(kernel[axis], *[1] * (2 - axis))
        taps.append(_padded_taps(regular + shifts.select(4, axis).permute(order), size))
    planes = torch.arange(count * offset_groups, device=x.device).reshape(count, 1, 1, 1, 1, offset_groups)
    terms = (pixels.at(planes, i, j, p & q) * (a * b)[..., None] for (i, a, p), (j, b, q) in product(*taps))
    samples = sum(terms, next(terms))
    if mask is not None:
        samples = samples * mask.unflatten(1, (offset_groups, *kernel)).permute(order)[..., None]
    places, area = sizes[0] * sizes[1], kernel[0] * kernel[1]
    columns = samples.reshape(count, places, area, groups, depth).permute(0, 3, 1, 2, 4).flatten(3)
    filters = weight.reshape(groups, outputs // groups, depth, area).permute(0, 3, 2, 1).flatten(1, 2)
    return (columns @ filters).transpose(2, 3).reshape(count, outputs, *sizes)


def _padded_taps(place: Tensor, size: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The two pixels around each place along one axis, with their weights, and whether they are in the image."""
    place = torch.where((place <= -1) | (place >= size), _OUTSIDE, place)
    low = place.floor()
    taps = (low, 1 - (place - low)), (low + 1, place - low)
    return [(pixel.long(), weight, (pixel >= 0) & (pixel < size)) for pixel, weight in taps]
