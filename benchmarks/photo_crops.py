"""Random crops of real photographs, as an ImageNet classifier takes them. No photograph is in both sets."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.samples import photos
from engine.tensors.dtypes import Array

_SIDE = 224
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def calibration_crops(count: int = 32) -> Array:
    """float32 [count, 3, 224, 224], from every other photograph."""
    return _crops(_by_name()[::2], count)


def held_out_crops(count: int = 256) -> Array:
    """float32 [count, 3, 224, 224], from the remaining photographs."""
    return _crops(_by_name()[1::2], count)


def _by_name() -> list[Path]:
    return sorted(photos(), key=lambda path: path.name)


def _crops(paths: Sequence[Path], count: int) -> Array:
    """Seeded squares of 40 to 100% of a photograph's shorter side. Half are mirrored."""
    random, images = np.random.default_rng(0), [Image.open(path).convert("RGB") for path in paths]
    crops = np.empty((count, 3, _SIDE, _SIDE), np.float32)
    for number in range(count):
        image = images[number % len(images)]
        side = random.uniform(0.4, 1) * min(image.size)
        left, top = (random.uniform(0, length - side) for length in image.size)
        pixels = np.asarray(image.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side))) / 255
        crops[number] = ((pixels[:, :: random.choice([1, -1])] - _MEAN) / _DEVIATION).transpose(2, 0, 1)
    return crops
