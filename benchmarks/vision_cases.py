"""Saves small models with their inputs and results, for `vision_operators.py`. It runs where torchvision is."""

import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor, nn
from torchvision import ops, transforms

Sets = dict[str, tuple[Tensor, ...]]
"""The first set is the example, and the last is of a real size."""


class Nms(nn.Module):
    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return ops.nms(boxes, scores, self.threshold)  # type: ignore[no-any-return]


class RoiPool(nn.Module):
    def forward(self, x: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        values, positions = torch.ops.torchvision.roi_pool(x, rois, 0.5, 3, 2)
        return values, positions


class Deform(nn.Module):
    def __init__(self, groups: int, masked: bool) -> None:
        super().__init__()
        self.layer, self.masked = ops.DeformConv2d(64, 32, (3, 2), (2, 1), 1, (1, 2), groups, masked), masked

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return self.layer(x, offset, offset[:, ::2].sigmoid() if self.masked else None)  # type: ignore[no-any-return]


class Detection(nn.Module):
    def __init__(self, **settings: Any) -> None:
        super().__init__()
        kind = torchvision.models.detection.transform.GeneralizedRCNNTransform
        self.transform = kind(80, 133, [0.4] * 3, [0.2] * 3, **settings)

    def forward(self, image: Tensor) -> Tensor:
        return self.transform([image], None)[0].tensors  # type: ignore[no-any-return]


def boxes(count: int, extent: float) -> Tensor:
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + torch.rand(count, 2) * extent / 3 + 0.5], 1)


def spoilt(x: Tensor, *values: float) -> Tensor:
    x = x.clone()
    places = torch.randperm(x.numel())[: max(len(values), x.numel() // 40)]
    x.view(-1)[places] = torch.tensor(values).repeat(len(places))[: len(places)]
    return x


def nms_sets() -> Sets:
    bad = math.nan, math.inf, -math.inf
    return {
        "example": (boxes(30, 20), torch.rand(30)),
        "none": (boxes(0, 1), torch.rand(0)),
        "one": (boxes(1, 1), torch.rand(1)),
        "ties": (boxes(900, 12).round(), torch.randint(4, (900,)).float()),
        "at the threshold": (torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1], [0, 0, 5, 1], [0, 0, 7, 1]]), torch.ones(4)),
        "swapped and empty": (torch.randint(6, (500, 4)).float(), torch.randn(500)),
        "not finite": (spoilt(boxes(500, 20), *bad), spoilt(torch.randn(500), *bad)),
        "real size": (boxes(5000, 800), torch.rand(5000)),
    }


def region_sets(channels: int, *, swapped: bool = True) -> Sets:
    """torchvision itself fails on some swapped boxes, and crashes on those that are not finite."""

    def regions(corners: Tensor, images: int = 2) -> Tensor:
        return torch.cat([torch.randint(images, (len(corners), 1)), corners], 1)

    x, bad = torch.randn(2, channels, 9, 13), (math.nan, math.inf, -math.inf)
    return {
        "example": (torch.randn(3, channels, 12, 10), regions(boxes(5, 16), 3)),
        "none": (x, regions(boxes(0, 1))),
        "one pixel": (x[:1, :, :1, :1], regions(boxes(9, 3), 1)),
        "whole numbers": (x.round(), regions(boxes(200, 30).round() - 3)),
        "outside": (x, regions(boxes(200, 90) - 30)),
        "empty": (x, regions(boxes(50, 20)[:, [0, 1, 0, 1]])),
        "reversed": (x, regions(boxes(50, 20)[:, [2, 3, 0, 1]])),
        **({"swapped": (x, regions(torch.rand(200, 4) * 20))} if swapped else {}),
        "pixels not finite": (spoilt(x, *bad), regions(boxes(200, 30) - 5)),
        "real size": (torch.randn(2, channels, 50, 68), regions(boxes(1000, 90))),
    }


def deform_sets(offset_groups: int) -> Sets:
    def pair(count: int, height: int, width: int) -> tuple[Tensor, Tensor]:
        offset = torch.randn(count, 12 * offset_groups, (height - 1) // 2 + 1, width) * 2
        return torch.randn(count, 64, height, width), offset

    x, offset = pair(3, 6, 9)
    return {
        "example": pair(2, 8, 7),
        "one pixel": pair(1, 1, 1),
        "whole numbers": (x, offset.round()),
        "outside": (x, offset * 1e9),
        "infinite offsets": (x, spoilt(offset, math.inf, -math.inf)),
        "a NaN pixel": (x.index_put(tuple(torch.tensor([[1], [3], [0], [2]])), torch.tensor(math.nan)), offset),
        "real size": pair(4, 200, 136),
    }


def image_sets(dtype: torch.dtype, *batch: int) -> Sets:
    sizes = (300, 400), (401, 299), (256, 256), (232, 500), (224, 224), (37, 90), (700, 233), (1, 3), (1080, 1920)
    images = (torch.rand(*batch, 3, *size) for size in sizes)
    return {str(list(x.shape)): (x if dtype.is_floating_point else (x * 256).to(dtype),) for x in images}


def cases() -> Iterator[tuple[str, nn.Module, Callable[[], Sets]]]:
    for threshold in (0.0, 0.3, 0.5, 0.7, 1.5, -0.1):
        yield f"nms {threshold}", Nms(threshold), nms_sets
    for ratio in (2, -1):
        for aligned in (False, True):
            sets = partial(region_sets, 256, swapped=ratio > 0 or not aligned)
            yield f"roi_align {ratio} {aligned}", ops.RoIAlign((7, 6), 0.5, ratio, aligned), sets
        yield f"ps_roi_align {ratio}", ops.PSRoIAlign(3, 0.3, ratio), partial(region_sets, 90)
    yield "roi_pool", ops.RoIPool((7, 7), 0.5), partial(region_sets, 256)
    yield "roi_pool positions", RoiPool(), partial(region_sets, 4)
    yield "ps_roi_pool", ops.PSRoIPool(3, 0.5), partial(region_sets, 90)
    yield "deform_conv2d", Deform(1, False), partial(deform_sets, 1)
    yield "deform_conv2d groups mask", Deform(4, True), partial(deform_sets, 2)


def resizing_cases() -> Iterator[tuple[str, nn.Module, Callable[[], Sets]]]:
    models = torchvision.models
    presets = {
        "resnet50": models.ResNet50_Weights.DEFAULT.transforms(),
        "efficientnet": models.EfficientNet_B0_Weights.DEFAULT.transforms(),
        "deeplab": models.segmentation.DeepLabV3_ResNet50_Weights.DEFAULT.transforms(),
        "longest side": transforms.Resize([100], max_size=150, antialias=False),
    }
    for name, preset in presets.items():
        yield f"transforms {name}", preset, partial(image_sets, torch.float32, 2)
        yield f"transforms {name} uint8", preset, partial(image_sets, torch.uint8)
    yield "transforms detector", Detection(), partial(image_sets, torch.float32)
    yield "transforms detector fixed", Detection(fixed_size=(32, 48)), partial(image_sets, torch.float32)


def save(folder: Path, model: nn.Module, sets: Sets, *, exported: bool = False) -> None:
    folder.mkdir()
    if exported:
        example = sets["example"]
        free = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in example]
        torch.export.save(program := torch.export.export(model, example, dynamic_shapes=free), folder / "model.pt2")
        model = program.module()
    else:
        torch.jit.save(model := torch.jit.script(model), folder / "model.pt")
    for number, (label, inputs) in enumerate(sets.items()):
        started = time.process_time()
        try:
            results = model(*inputs)
        except (AssertionError, RuntimeError):
            if exported:  # an exported program refuses some sizes
                continue
            raise
        (folder / "time").write_text(f"torchvision: {(time.process_time() - started) * 1000:6.0f} ms")
        np.savez(folder / f"{number:02} {label}.in.npz", *inputs)
        np.savez(folder / f"{number:02} {label}.out.npz", *(results if isinstance(results, tuple) else [results]))


def main(folder: Path, only: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name, model, make in resizing_cases():
        if re.search(only, name):
            save(folder / name, model.eval(), make())
    for name, model, make in cases():
        for variant in ("", " pt2", " float64"):
            if re.search(only, name + variant):
                dtype = torch.float64 if variant == " float64" else torch.float32
                sets = {label: tuple(x.to(dtype) for x in inputs) for label, inputs in make().items()}
                save(folder / (name + variant), model.to(dtype).eval(), sets, exported=variant == " pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
