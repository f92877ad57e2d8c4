"""Saves scripted detectors, with images and torchvision's own answers. It runs in torchvision's environment.

    python make_models.py FOLDER NAME...

The weights are random. They are scaled so that an image has some detections, whose scores are far apart.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

CALLS = [[(240, 320)], [(375, 250), (200, 333)], [(97, 131), (300, 300), (128, 160)]]
"""The sizes of each call's images. The first call is the example."""
_DETECTIONS = 12


def _small(kind: Any, **options: Any) -> nn.Module:
    """A detector of this kind on four small convolutions, which converts and runs far sooner."""
    layers = (nn.Conv2d(8 if i else 3, 8, 3, 2 if i else 4, 1) for i in range(4))
    body = nn.Sequential(*(nn.Sequential(layer, nn.BatchNorm2d(8), nn.ReLU()) for layer in layers))
    is_one_stage = kind in (detection.RetinaNet, detection.FCOS)
    levels = {str(i): str(i - is_one_stage) for i in range(is_one_stage, 4)}
    extra = LastLevelP6P7(32, 32) if is_one_stage else None
    backbone = detection.backbone_utils.BackboneWithFPN(body, levels, [8] * len(levels), 32, extra)
    limits = (
        {"num_classes": 4, "topk_candidates": 50}
        if is_one_stage
        else {"box_predictor": detection.faster_rcnn.FastRCNNPredictor(1024, 4), "rpn_post_nms_top_n_test": 50}
    )
    model: nn.Module = kind(backbone, min_size=128, max_size=192, **limits, **options)
    return model


def _stock(name: str) -> nn.Module:
    model: nn.Module = getattr(detection, name)(weights=None, weights_backbone=None)
    return model


def _head() -> nn.Module:
    return nn.Conv2d(32, 8, 1)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "ssdlite": partial(_stock, "ssdlite320_mobilenet_v3_large"),
    "faster_rcnn": partial(_stock, "fasterrcnn_resnet50_fpn"),
    "faster_rcnn_mobilenet": partial(_stock, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    "mask_rcnn": partial(_stock, "maskrcnn_resnet50_fpn"),
    "small_faster_rcnn": partial(_small, detection.FasterRCNN),
    "small_mask_rcnn": lambda: _small(detection.MaskRCNN, mask_head=_head(), mask_predictor=nn.Conv2d(8, 4, 1)),
    "small_keypoint_rcnn": lambda: _small(
        detection.KeypointRCNN, keypoint_head=_head(), keypoint_predictor=nn.Conv2d(8, 5, 1)
    ),
    "small_retinanet": partial(_small, detection.RetinaNet),
    "small_fcos": partial(_small, detection.FCOS),
}


def picture(height: int, width: int) -> Tensor:
    """Smooth blobs of colour, with some noise."""
    blobs = nn.functional.interpolate(torch.rand(1, 3, 12, 12), (height, width), mode="bicubic")[0]
    return (blobs + 0.05 * torch.randn(3, height, width)).clamp(0, 1)


def _calibrate_norms(model: nn.Module, image: Tensor) -> None:
    norms: list[Any] = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
        nn.init.constant_(norm.bias, 1.0)  # keeps the network nearly linear, or it would amplify rounding errors
    model([image, image.flip(0, 1)])
    model.eval()
    for norm in norms:
        norm.running_var += 0.1 * norm.running_var.mean()


def _calibrate_scores(model: Any, image: Tensor) -> None:
    """Spreads the class scores, and shifts them so that about `_DETECTIONS` of this image's pass the threshold."""
    if isinstance(model, detection.ssd.SSD):
        layers = [block[-1] for block in model.head.classification_head.module_list]
        classes, threshold = model.head.classification_head.num_columns, model.score_thresh
    elif isinstance(model, detection.FasterRCNN):
        layers = [model.roi_heads.box_predictor.cls_score]
        classes, threshold = layers[0].out_features, model.roi_heads.score_thresh
    else:  # it has no class for the background
        layers, classes, threshold = [model.head.classification_head.cls_logits], 0, model.score_thresh
    seen: list[Tensor] = []
    with layers[0].register_forward_hook(lambda _layer, _inputs, logits: seen.append(logits)):
        model([image])
    logits = seen[0].transpose(0, 1).flatten(1)
    mean = logits.mean(1)
    gain = 2 / (logits - mean[:, None]).std()
    cut = gain * (logits - mean[:, None]).flatten().topk(_DETECTIONS).values[-1] - math.log(threshold)
    layers[0].weight *= gain
    layers[0].bias.sub_(mean).mul_(gain)
    for layer in layers[1:]:
        layer.weight.zero_()  # only the first level detects anything
    for layer in layers:
        if classes:
            layer.weight[::classes] = layer.bias[::classes] = 0
        layer.bias[:: classes or 1] += cut if classes else -cut


def save(folder: Path, name: str) -> None:
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    calls = [[picture(*size) for size in sizes] for sizes in CALLS]
    _calibrate_norms(model, calls[0][0])
    _calibrate_scores(model, calls[0][0])
    for layer in model.modules():
        if isinstance(layer, MultiScaleRoIAlign):
            layer.scales = layer.map_levels = None  # as before its first call
    # The scripted model is the reference: it computes an image's new size in float32, and may differ by a pixel.
    scripted = torch.jit.script(model)
    torch.jit.save(scripted, folder / f"{name}.pt")
    calls.append([torch.full((3, 160, 200), 0.5)])  # nothing to detect
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        torch.save([(images, scripted(images)[1]) for images in calls], folder / f"{name}.calls")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with torch.no_grad():
        for each in sys.argv[2:]:
            save(Path(sys.argv[1]), each)
