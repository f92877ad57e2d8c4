"""Fake quantisation, in models from quantisation-aware training that were saved before conversion to int8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from engine.lower.rules.helpers import Scalar, UnsupportedError, along, as_tensor, aten, is_filled, rule
from engine.lower.rules.quantised.steps import known_value, weight
from engine.torch_private import untraced


@rule("fake_quantize_per_tensor_affine", "fake_quantize_per_tensor_affine.tensor_qparams")
def per_tensor(x: Tensor, scale: Tensor | Scalar, zero_point: Tensor | Scalar, low: int, high: int) -> Tensor:
    scale, zero_point = as_tensor(scale, torch.float32), as_tensor(zero_point, torch.float32)
    levels = ((x * (1 / scale)).round() + zero_point).nan_to_num(low).clamp(low, high)
    return ((levels - zero_point) * scale).to(x.dtype).reshape(x.shape)


@rule("fake_quantize_per_channel_affine")
def per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, dim: int, low: int, high: int) -> Tensor:
    return per_tensor(x, along(scale, dim, x.ndim), along(zero_point, dim, x.ndim), low, high)


@rule("_fake_quantize_learnable_per_tensor_affine")
def learnable_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, _: float) -> Tensor:
    return per_tensor(x, scale, zero_point.round().clamp(low, high), low, high)


@rule("fused_moving_avg_obs_fake_quant", fold=False)
def observed(x: Tensor, observing: Tensor, enabled: Tensor, *rest: Any) -> Tensor:
    if not is_filled(observing, 0):
        raise UnsupportedError(
            "its observer is on, so each call changes the next; "
            "call model.apply(torch.ao.quantization.disable_observer) before saving"
        )
    if is_filled(enabled, 0):
        return x.clone()
    state = [known_value(tensor, "observer's state") for tensor in (observing, enabled, *rest[:4])]
    _, low, high, dim, by_channel, _ = rest[4:]
    with untraced():  # the operator recomputes the scale from the observed range
        state = [tensor.clone() for tensor in state]
        sample = torch.zeros([state[2].numel() if axis == dim else 1 for axis in range(x.ndim)])
        aten.fused_moving_avg_obs_fake_quant(sample, *state, *rest[4:])
    scale, zero_point = weight(state[4]), weight(state[5])
    if by_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, dim, low, high)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high)
