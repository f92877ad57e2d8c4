"""Quantised embedding tables, with a scale and an offset per row. Only the rows looked up are dequantised."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.importer.interpreter.packed import grid_of
from engine.lower.rules.helpers import UnsupportedError, rule
from engine.lower.rules.quantised.steps import fma, weight
from engine.torch_private import untraced


@rule("quantized::embedding_byte")
def embedding(packed: Any, indices: Tensor, pruned: bool) -> Tensor:
    if pruned:
        raise UnsupportedError("with pruned weights")
    with untraced():
        table = packed.unpack()
        scales, zero_points = (column[:, None] for column in grid_of(table))
        levels = table.int_repr()
        offsets = -zero_points * scales
    rows, scale, offset = (
        F.embedding(indices, weight(real, name))
        for real, name in ((levels, "weight"), (scales, "scale"), (offsets, "offset"))
    )
    return fma(rows, scale, offset)


@rule("quantized::embedding_bag_byte")
def embedding_bag(
    packed: Any, indices: Tensor, offsets: Tensor | None, _by_frequency: bool, _mode: int, pruned: bool,
    weights: Tensor | None, _mapping: Tensor | None, includes_end: bool,
) -> Tensor:  # fmt: skip
    """PyTorch's kernel sums, whatever the mode."""
    rows = embedding(packed, indices, pruned)
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    if indices.ndim == 2:
        return rows.sum(1)
    assert offsets is not None
    return F.embedding_bag(
        torch.arange(rows.shape[0]), rows, offsets.long(), mode="sum", include_last_offset=includes_end
    )
