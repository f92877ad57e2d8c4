"""Defines torchvision's operators and their kernels. Importing this module registers them.

Each is an overload with a name of its own, so torchvision can be imported before or after without a clash.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.importer.interpreter.operators import OWN_OVERLOAD
from engine.importer.vision import sampling
from engine.importer.vision.sampling import LOWEST, STEP_ELEMENTS, Pixels, Primitives

_LIBRARY = torch.library.Library("torchvision", "FRAGMENT")


def _check(holds: Tensor | bool, message: str) -> None:
    if not (holds.all() if isinstance(holds, Tensor) else holds):
        raise RuntimeError(message)


def _repeat(count: Tensor, body: Callable[..., Sequence[Tensor]], *state: Tensor) -> Sequence[Tensor]:
    total, width = int(count), max(1, STEP_ELEMENTS // max(1, state[0].numel()))
    for first in range(0, total, width):
        state = tuple(body(torch.arange(first, min(first + width, total), device=count.device), *state))
    return state


_RUNNING = Primitives(torch.embedding, _check, _repeat)


def _check_dtypes(name: str, x: Tensor, *others: Tensor) -> None:
    fits = x.dtype in (torch.float32, torch.float64) and all(other.dtype == x.dtype for other in others)
    _check(fits, f"torchvision::{name} takes tensors that are all float32 or all float64")


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    _check_dtypes("nms", boxes, scores)
    _check(scores.ndim == 1 and boxes.shape == (len(scores), 4), "torchvision::nms takes N by 4 boxes and N scores")
    order = scores.argsort(stable=True, descending=True)
    corners = boxes[order].T.contiguous().numpy(force=True)
    lows, highs, kept = corners[:2], corners[2:], np.ones(len(order), bool)
    with np.errstate(all="ignore"):
        areas = (highs - lows).prod(0)
        for i in range(len(order)):
            if kept[i]:
                rest = slice(i + 1, None)
                sides = np.minimum(highs[:, rest], highs[:, i, None]) - np.maximum(lows[:, rest], lows[:, i, None])
                shared = np.multiply(*np.maximum(sides, 0))
                kept[rest] &= ~(shared / (areas[i] + areas[rest] - shared) > np.float64(threshold))
    return order[torch.from_numpy(kept).to(order.device)]


def _regions(name: str, x: Tensor, rois: Tensor, scale: float, bins: Sequence[int]) -> tuple[Tensor, Tensor]:
    _check_dtypes(name, x, rois)
    _check(x.ndim == 4 and rois.shape[1:] == (5,), f"torchvision::{name} takes a batch of images and K by 5 regions")
    _check(min(bins) > 0 and 0 not in x.shape[2:], f"torchvision::{name} needs at least one pixel and one bin")
    if name.startswith("ps_"):
        _check(x.shape[1] % (bins[0] * bins[1]) == 0, f"torchvision::{name} needs as many channels for each bin")
    return sampling.images_and_corners(x, rois, scale, _RUNNING)


def _in_chunks(
    pool: Callable[..., list[Tensor]], pixels: Pixels, images: Tensor, corners: Tensor, bins: Sequence[int], *rest: Any
) -> list[Tensor]:
    """Pools regions of like size together, since each in a chunk takes as many steps as the largest."""
    order = (corners[:, 2:] - corners[:, :2]).prod(1).argsort()
    chunks = order.split(max(1, STEP_ELEMENTS // 4 // max(1, bins[0] * bins[1] * pixels.channels)))
    results: list[Tensor] = []
    for chunk in chunks:
        parts = [part.permute(0, 3, 1, 2) for part in pool(pixels, images[chunk], corners[chunk], bins, *rest)]
        results = results or [part.new_empty(len(order), *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[chunk] = part
    return results


def _roi_align(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool) -> Tensor:
    images, corners = _regions("roi_align", x, rois, scale, bins := (rows, columns))
    corners = sampling.sampled_corners(corners, aligned, ratio, _RUNNING)
    return _in_chunks(sampling.align, Pixels(x[:, None], _RUNNING), images, corners, bins, ratio, aligned, False)[0]


def _ps_roi_align(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int) -> tuple[Tensor, Tensor]:
    images, corners = _regions("ps_roi_align", x, rois, scale, bins := (rows, columns))
    pixels = Pixels(sampling.bin_planes(x, bins), _RUNNING)
    (result,) = _in_chunks(sampling.align, pixels, images, corners, bins, ratio, True, True)
    return result, sampling.channel_mapping(result)


def _roi_pool(x: Tensor, rois: Tensor, scale: float, *bins: int) -> tuple[Tensor, ...]:
    images, corners = _regions("roi_pool", x, rois, scale, bins)
    pixels = Pixels(sampling.comparable(x)[:, None], _RUNNING, LOWEST)
    return tuple(_in_chunks(sampling.max_pool, pixels, images, sampling.whole_corners(corners, _RUNNING), bins))


def _ps_roi_pool(x: Tensor, rois: Tensor, scale: float, *bins: int) -> tuple[Tensor, Tensor]:
    images, corners = _regions("ps_roi_pool", x, rois, scale, bins)
    pixels, corners = Pixels(sampling.bin_planes(x, bins), _RUNNING), sampling.whole_corners(corners, _RUNNING)
    (result,) = _in_chunks(sampling.mean_pool, pixels, images, corners, bins)
    return result, sampling.channel_mapping(result)


def _deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    *steps, groups, offset_groups, has_mask = settings
    _check_dtypes("deform_conv2d", x, weight, offset, bias, *[mask][:has_mask])
    _check(
        x.ndim == weight.ndim == 4 and min(*steps[:2], *steps[4:], groups, offset_groups) > 0 <= min(steps),
        "torchvision::deform_conv2d takes a batch of images, and positive strides, dilations and groups",
    )
    for got, expected in sampling.deformed_shapes(x, weight, offset, mask if has_mask else None, *settings[:-1]):
        _check(got == expected, f"torchvision::deform_conv2d has the sizes {got} where it needs {expected}")
    count = max(1, STEP_ELEMENTS // max(1, x.shape[1] * offset.shape[1:].numel()))
    masks = mask.split(count) if has_mask else [None] * max(1, len(x))
    parts = [
        sampling.deformed_convolution(images, weight, shifts, factors, steps, groups, offset_groups, _RUNNING)
        for images, shifts, factors in zip(x.split(count), offset.split(count), masks, strict=False)
    ]
    return torch.cat(parts).contiguous() + bias[:, None, None]


def _pooled_like(position_sensitive: bool, x: Tensor, rois: Tensor, _scale: float, *rest: int) -> tuple[Tensor, Tensor]:
    rows, columns = rest[:2]
    result = x.new_empty(rois.shape[0], x.shape[1] // (rows * columns if position_sensitive else 1), rows, columns)
    return result, torch.empty_like(result, dtype=torch.int32)


_REGIONS = "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_STEPS = ", ".join(f"SymInt {name}_{axis}" for name in ("stride", "pad", "dilation") for axis in "hw")
_OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor": (
        _nms,
        lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64),
    ),
    f"roi_align({_REGIONS}, int sampling_ratio, bool aligned) -> Tensor": (
        _roi_align,
        lambda *args: _pooled_like(False, *args)[0],
    ),
    f"roi_pool({_REGIONS}) -> (Tensor, Tensor)": (_roi_pool, partial(_pooled_like, False)),
    f"ps_roi_align({_REGIONS}, int sampling_ratio) -> (Tensor, Tensor)": (_ps_roi_align, partial(_pooled_like, True)),
    f"ps_roi_pool({_REGIONS}) -> (Tensor, Tensor)": (_ps_roi_pool, partial(_pooled_like, True)),
    "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, "
    f"{_STEPS}, SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor": (
        _deform_conv2d,
        lambda x, weight, offset, *_: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
    ),
}
"""Each schema, with its kernel and a function that gives results of the right shape."""

for _schema, (_kernel, _shapes) in _OPERATORS.items():
    _stem, _, _signature = _schema.partition("(")
    _name = f"{_stem}.{OWN_OVERLOAD}"
    _LIBRARY.define(f"{_name}({_signature}")
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, _kernel, "Autograd")  # autograd follows the kernel's own steps
    torch.library.register_fake(f"torchvision::{_name}", _shapes, lib=_LIBRARY)
