"""The representation of a quantised tensor during tracing.

It is a float32 tensor of *steps*: the stored integers minus the zero point. These are exact in float32, so views,
padding and pooling need no separate rules, and ONNX Runtime finds no QuantizeLinear to fuse around.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.tracing.aliasing import TensorData, binding_of
from engine.torch_private import untraced

_INTEGERS = {torch.quint8: torch.uint8, torch.qint8: torch.int8}


@dataclass(frozen=True)
class Grid:
    """Quantisation parameters. A tensor's values are `scale` times an integer from `lowest` to `highest`."""

    scale: float
    zero_point: int
    dtype: torch.dtype

    @classmethod
    def of(cls, real: Tensor) -> Grid:
        if real.qscheme() != torch.per_tensor_affine:
            raise UnsupportedError("on a tensor that is quantised per channel")
        return cls(real.q_scale(), real.q_zero_point(), real.dtype)

    @property
    def integers(self) -> torch.dtype:
        if self.dtype not in _INTEGERS:
            raise UnsupportedError(f"on {self.dtype} tensors; only quint8 and qint8 are converted")
        return _INTEGERS[self.dtype]

    @property
    def lowest(self) -> int:
        return torch.iinfo(self.integers).min - self.zero_point

    @property
    def highest(self) -> int:
        return torch.iinfo(self.integers).max - self.zero_point

    def every_value(self) -> Tensor:
        """A real quantised tensor of every representable value, in ascending order."""
        values = torch.arange(self.lowest, self.highest + 1) * self.scale
        return torch.quantize_per_tensor(values, self.scale, self.zero_point, self.dtype)


@dataclass(eq=False, kw_only=True)
class Quantised(TensorData):
    steps: Tensor
    grid: Grid
    channels_last: bool = False
    """PyTorch's average pooling rounds ties differently in this layout."""


def is_quantised(leaf: Any) -> bool:
    """Accepts real tensors, traced tensors and any other value."""
    if not isinstance(leaf, Tensor) or not hasattr(leaf, "binding"):
        return isinstance(leaf, Tensor) and leaf.is_quantized
    content = binding_of(leaf).content
    with untraced():
        return isinstance(content, Quantised) or (content.constant is not None and content.constant.is_quantized)
