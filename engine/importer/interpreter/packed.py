"""Unpacks the packed-parameter objects of quantised layers. Call these on real tensors, outside tracing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class PackedLinear:
    weight: Tensor
    """Quantised, or float32 that holds float16 values."""
    bias: Tensor | None
    reduce_range: bool = False
    """Whether a dynamically quantised input uses only 7 bits."""

    @classmethod
    def of(cls, packed: Any, reduce_range: bool = False) -> PackedLinear:
        weight, bias = packed.unpack()
        return cls(weight.detach(), None if bias is None else bias.detach(), reduce_range)


@dataclass(frozen=True)
class PackedConvolution:
    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @classmethod
    def of(cls, packed: Any, rank: int) -> PackedConvolution:
        """A 1-d convolution is packed as a 2-d one of height 1."""
        weight, bias = packed.unpack()
        stride, padding, dilation, extra = (
            list(sizes)[-rank:]
            for sizes in (packed.stride(), packed.padding(), packed.dilation(), packed.output_padding())
        )
        weight = weight.squeeze(2) if rank == 1 else weight
        bias = None if bias is None else bias.detach()
        return cls(weight, bias, stride, padding, dilation, packed.transpose(), extra, packed.groups())

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        params = self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups
        return torch.convolution(x, weight, bias, *params)


def cell_layers(packed: Any) -> list[PackedLinear]:
    """The input-to-hidden and hidden-to-hidden layers of one direction of a recurrent layer."""
    kind, _, _, flags, layers = packed.__getstate__()[0]
    if kind not in ("quantized_dynamic", "quantized_fp16"):
        raise NotImplementedError("its weights are in the format of torch.jit.quantized; use quantize_dynamic instead")
    return [PackedLinear.of(layer, any(flags)) for layer in layers]


def grid_of(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A quantised tensor's float32 scales and zero points: one of each, or one for each channel."""
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return torch.tensor([tensor.q_scale()]), torch.tensor([tensor.q_zero_point()])
    return tensor.q_per_channel_scales().float(), tensor.q_per_channel_zero_points()
