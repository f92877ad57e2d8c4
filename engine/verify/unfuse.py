"""Replaces PyTorch's fused transformer operators with differentiable steps, so that autograd can be the reference.

A stock transformer that is traced under `no_grad` uses these operators, which have no derivatives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from engine.importer.interpreter import operators
from engine.lower.rules.attention import KEY_PADDING, dense_encoder_layer, multi_head_attention
from engine.lower.rules.helpers import aten
from engine.torch_private import Op

_PRESENT: Any = WeakTensorKeyDictionary()
"""Padded tensors stand in for nested ones. This maps each to the mask of its positions that are not padding."""


def _nested(x: Tensor, present: Tensor) -> Tensor:
    padded = torch.where(present.unsqueeze(-1), x, 0)
    _PRESENT[padded] = present
    return padded


def _nest(x: Tensor, mask: Tensor, _check: bool) -> Tensor:
    return _nested(x, torch.arange(x.shape[1]) < mask.sum(1, keepdim=True))


def _encoder_layer(x: Tensor, *rest: Any) -> Tensor:
    if (present := _PRESENT.get(x)) is None:
        return dense_encoder_layer(x, *rest)
    return _nested(dense_encoder_layer(x, *rest[:-2], ~present, KEY_PADDING), present)


def _unnest(x: Tensor, filler: float, _shape: list[int] | None) -> Tensor:
    return torch.where(_PRESENT[x].unsqueeze(-1), x, filler)


_STEPS: dict[Op, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._nested_tensor_from_mask.default: _nest,
    aten.to_padded_tensor.default: _unnest,
}


def _call(op: Op, *args: Any) -> Any:
    return _STEPS[op](*operators.bind(op, args, {}))


@contextmanager
def unfused_transformers() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        for op in _STEPS:
            library.impl(op, partial(_call, op), "AutogradCPU")
        yield
    finally:
        del library  # unregisters its kernels
