"""Attention, and the fused layers that a stock transformer becomes when it is traced in eval mode."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.helpers import (
    HALF_DTYPES,
    INF,
    Scalar,
    Size,
    UnsupportedError,
    as_tensor,
    broadcast,
    check,
    is_filled,
    is_taped,
    known,
    rule,
    same_size,
)
from engine.lower.tracing.aliasing import TensorData, binding_of
from engine.lower.tracing.tracer import current


@rule("scaled_dot_product_attention")
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: Scalar | None,
    grouped: bool,
) -> Tensor:  # fmt: skip
    if grouped and not known(query.shape[-3] == key.shape[-3]):
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    factor = as_tensor(query.shape[-1], torch.float64).rsqrt() if scale is None else scale
    # In half precision, scale first: the products overflow sooner than PyTorch's float32 accumulator does.
    scores = (query * factor) @ key.mT if query.dtype in HALF_DTYPES else (query @ key.mT) * factor
    if causal:
        scores = scores + _bias(torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2]), query.dtype)
    if mask is None:
        return F.dropout(scores.softmax(-1), dropout) @ value
    # A fully masked row gives zeros, not NaN, and so does its gradient.
    open_rows = (mask if mask.dtype == torch.bool else mask != -INF).any(-1, keepdim=True)
    # PyTorch still multiplies such a row by the masked values, so a NaN among them must propagate.
    keeps_nan = not is_filled(open_rows, True) and not is_taped() and current().builder.has_float_inputs
    if keeps_nan:
        mask = mask | ~open_rows if mask.dtype == torch.bool else torch.where(open_rows, mask, 0)
    scores = scores + (_bias(mask, query.dtype) if mask.dtype == torch.bool else mask.to(query.dtype))
    result = F.dropout((torch.where(open_rows, scores, 0) if is_taped() else scores).softmax(-1), dropout) @ value
    if keeps_nan:
        return result * open_rows.to(result.dtype)
    return result if is_filled(open_rows, True) else torch.where(open_rows, result, 0)


def _bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(allowed, as_tensor(0, dtype), as_tensor(-INF, dtype))


@rule("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return torch.where((x == -INF).all(dim, keepdim=True), 0, x.softmax(dim, dtype))


KEY_PADDING = 1


@rule("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weight: Tensor, bias: Tensor, out_weight: Tensor,
    out_bias: Tensor, mask: Tensor | None, with_weights: bool, average: bool, mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    q, k, v = (
        F.linear(x, w, b).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, w, b in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = (q / math.sqrt(width // heads)) @ k.mT
    if mask is not None:  # this kernel reads any mask as bool, and gives NaN for a row that is wholly masked
        scores = scores + _bias(
            ~(mask[:, None, None] if mask_type == KEY_PADDING and mask.ndim == 2 else mask).bool(), q.dtype
        )
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average else weights) if with_weights else None


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, *rest: Any) -> Tensor:
    if (present := binding_of(x).content.present) is None:
        return dense_encoder_layer(x, *rest)
    return _nested(dense_encoder_layer(x, *rest[:-2], ~present, KEY_PADDING), present)


def dense_encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, norms, dense = rest[:4], rest[7:11], rest[11:15]
    (use_gelu, norm_first, eps), (mask, mask_type) = rest[4:7], rest[15:]

    def attend(x: Tensor) -> Tensor:
        weight, bias, out_weight, out_bias = projections
        return multi_head_attention(
            x, x, x, width, heads, weight, bias, out_weight, out_bias, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *dense[:2])
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), *dense[2:])

    for block, (scale, shift) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        normalise = partial(F.layer_norm, normalized_shape=[width], weight=scale, bias=shift, eps=eps)
        x = x + block(normalise(x)) if norm_first else normalise(x + block(x))
    return x


def _nested(x: Tensor, present: Tensor) -> Tensor:
    padded = torch.where(present.unsqueeze(-1), x, 0)
    return (
        padded if is_taped() else current().make(x.shape, x.dtype, TensorData(current().value(padded), present=present))
    )


@rule("_nested_tensor_from_mask", fold=False)
def nest(x: Tensor, mask: Tensor, _check: bool) -> Tensor:
    """`nn.TransformerEncoder` nests its input using the padding mask, and assumes that padding is at the end."""
    _, length = broadcast(mask.shape, x.shape[:2])
    return _nested(x, torch.arange(length) < mask.sum(1, keepdim=True))


@rule("to_padded_tensor", fold=False)
def unnest(x: Tensor, filler: float, shape: list[Size] | None) -> Tensor:
    present = binding_of(x).content.present
    if present is None or shape is None:
        raise UnsupportedError("outside a stock transformer encoder")
    return torch.where(present.unsqueeze(-1), x, filler).reshape(list(map(same_size, shape, x.shape)))


@rule("_nested_tensor_from_mask_left_aligned", fold=False)
def is_padded_at_the_end(_x: Tensor, mask: Tensor) -> bool:
    """A scripted encoder checks this before nesting its input. Only the true case is converted, so it is asserted."""
    check(mask[:, 1:] <= mask[:, :-1], "the padding mask must have all padding at the end of each row")
    return True
