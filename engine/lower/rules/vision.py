"""torchvision's operators. ONNX's own nodes get inputs on which they agree with torchvision; the rest are loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import engine.importer.vision.kernels  # noqa: F401 - defines the operators
from engine.importer.vision import sampling
from engine.importer.vision.sampling import LOWEST, STEP_ELEMENTS, Pixels, Primitives
from engine.lower.rules.helpers import (
    Scalar,
    Size,
    as_tensor,
    check,
    known,
    loop,
    new_size,
    op,
    rule,
    same_size,
    static,
    wrap,
)
from engine.lower.rules.sorting import order
from engine.lower.rules.views import take


def _repeat(count: Tensor, body: Callable[..., Sequence[Tensor]], *state: Tensor) -> list[Tensor]:
    width = (STEP_ELEMENTS // (as_tensor(math.prod(state[0].shape), torch.int64) + 1)).minimum(count).clamp(min=1)
    numbers = wrap(op.Range(0, width, 1), [new_size()])
    steps: Any = (count + width - 1) // width
    return loop(steps, lambda step, *carried: body(step * width + numbers, *carried), *state)


_CONVERTING = Primitives(lambda rows, index: take(rows, 0, index), check, _repeat)


@rule("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: Scalar) -> Tensor:
    count = same_size(boxes.shape[0], scores.shape[0])
    same_size(boxes.shape[1], 4)
    ranking = order(scores.detach(), 0, descending=True)
    boxes, limit = take(boxes.detach(), 0, ranking), as_tensor(threshold, torch.float64)
    if boxes.dtype != torch.float32 or known(threshold < 0):
        return take(ranking, 0, _unsuppressed(boxes, limit).nonzero()[:, 0])
    check(limit >= 0, "the threshold of nms is negative")
    # ONNX would put swapped corners in order. In torchvision such a box overlaps nothing, like an empty one.
    boxes = torch.where((boxes[:, 2:] > boxes[:, :2]).all(1, keepdim=True), boxes, 0)
    # torchvision compares with the threshold in float64, which is to round it down. Ranks settle ties and NaN.
    nearest = limit.clamp(max=1).float()
    below = torch.where(nearest > limit, nearest * (1 - 2**-24), nearest)
    ranks = torch.arange(count).float().neg()
    kept = op.NonMaxSuppression(boxes[None], ranks[None, None], [count], below[None])
    return take(ranking, 0, wrap(kept, [new_size(), 3])[:, 2])


def _unsuppressed(boxes: Tensor, limit: Tensor) -> Tensor:
    """A mask of the boxes, best first, that survive. Each step keeps one."""
    lows, highs, numbers = boxes[:, :2], boxes[:, 2:], torch.arange(boxes.shape[0])
    areas = (highs - lows).prod(1)

    def keep_best(_: Tensor, waiting: Tensor, kept: Tensor) -> list[Tensor]:
        best = waiting.int().argmax()
        sides = (highs.minimum(take(highs, 0, best)) - lows.maximum(take(lows, 0, best))).clamp(min=0)
        shared = sides[:, 0] * sides[:, 1]
        overlaps = (shared / (take(areas, 0, best) + areas - shared)).double() > limit
        return [waiting & ~overlaps & (numbers != best), kept | (numbers == best)]

    return loop(boxes.shape[0], keep_best, numbers >= 0, numbers < 0, until=lambda waiting, _: ~waiting.any())[1]


def _regions(x: Tensor, rois: Tensor, scale: Scalar) -> tuple[Tensor, Tensor]:
    same_size(rois.shape[1], 5)
    return sampling.images_and_corners(x, rois.detach(), scale, _CONVERTING)


@rule("torchvision::roi_align")
def roi_align(x: Tensor, rois: Tensor, scale: Scalar, rows: Size, columns: Size, ratio: int, aligned: bool) -> Tensor:
    (images, corners), ratio, aligned = _regions(x, rois, scale), static(ratio), bool(aligned)
    corners = sampling.sampled_corners(corners, aligned, ratio, _CONVERTING)
    result = op.RoiAlign(
        x, corners, images, output_height=rows, output_width=columns, sampling_ratio=max(ratio, 0),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )  # fmt: skip
    return wrap(result, [rois.shape[0], x.shape[1], rows, columns])


@rule("torchvision::roi_pool")
def roi_pool(x: Tensor, rois: Tensor, scale: Scalar, *bins: Size) -> tuple[Tensor, Tensor]:
    images, corners = _regions(x, rois, scale)
    x, corners = sampling.comparable(x), sampling.whole_corners(corners, _CONVERTING)
    looped = sampling.max_pool(Pixels(x[:, None], _CONVERTING, LOWEST), images, corners, bins)
    values, positions = (part.permute(0, 3, 1, 2) for part in looped)
    if x.dtype == torch.float32:  # the loop is then dropped, unless the model uses the positions
        regions = torch.cat([images[:, None].float(), corners], 1)
        values = wrap(op.MaxRoiPool(x, regions, pooled_shape=bins), values.shape)
    return values, positions


def _position_sensitive(
    pool: Callable[..., list[Tensor]], x: Tensor, images: Tensor, corners: Tensor, bins: Sequence[Size], *rest: Any
) -> tuple[Tensor, Tensor]:
    pixels = Pixels(sampling.bin_planes(x, bins), _CONVERTING)
    result = pool(pixels, images, corners, bins, *rest)[0].permute(0, 3, 1, 2)
    return result, sampling.channel_mapping(result)


@rule("torchvision::ps_roi_align")
def ps_roi_align(x: Tensor, rois: Tensor, scale: Scalar, rows: Size, columns: Size, ratio: int) -> Sequence[Tensor]:
    return _position_sensitive(sampling.align, x, *_regions(x, rois, scale), (rows, columns), static(ratio), True, True)


@rule("torchvision::ps_roi_pool")
def ps_roi_pool(x: Tensor, rois: Tensor, scale: Scalar, *bins: Size) -> Sequence[Tensor]:
    images, corners = _regions(x, rois, scale)
    return _position_sensitive(sampling.mean_pool, x, images, sampling.whole_corners(corners, _CONVERTING), bins)


@rule("torchvision::deform_conv2d", tape_parts=True)
def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    *steps, groups, offset_groups, has_mask = map(static, settings)
    factors = mask if has_mask else None
    for got, expected in sampling.deformed_shapes(x, weight, offset, factors, *steps, groups, offset_groups):
        for pair in zip(got, expected, strict=True):
            same_size(*pair)
    result = sampling.deformed_convolution(x, weight, offset, factors, steps, groups, offset_groups, _CONVERTING)
    return result + bias[:, None, None]
