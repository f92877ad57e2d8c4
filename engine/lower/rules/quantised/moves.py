"""Operators that only rearrange, select or compare quantised values. The ordinary rule runs on the steps."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.lower.rules.helpers import Scalar, UnsupportedError
from engine.lower.rules.quantised.steps import dequantize, on_grid, quantise, quantised_of
from engine.lower.tracing.quantised import is_quantised
from engine.lower.tracing.registry import quantised_rule
from engine.lower.tracing.tracer import current
from engine.torch_private import tree_leaves, tree_map

_REARRANGE = (
    "view", "_unsafe_view", "reshape", "flatten.using_ints", "squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze",
    "permute", "t", "transpose.int", "expand", "repeat", "select.int", "slice.Tensor", "split.Tensor",
    "split_with_sizes", "unbind.int", "unfold", "index.Tensor", "index_select", "flip", "pixel_shuffle",
    "pixel_unshuffle", "max", "min", "max.dim", "min.dim", "topk", "sort", "sort.stable",
)  # fmt: skip
_KEEP_LAYOUT = (
    "alias", "detach", "channel_shuffle", "reflection_pad1d", "reflection_pad2d",
    *(f"max_pool{rank}d" for rank in (1, 2, 3)),
    *(f"upsample_nearest{rank}d{overload}" for rank in (2, 3) for overload in ("", ".vec")),
    *(f"_upsample_nearest_exact{rank}d{overload}" for rank in (2, 3) for overload in ("", ".vec")),
)  # fmt: skip


def _on_steps(name: str, keeps_layout: bool, *args: Any) -> Any:
    contents = [
        quantised_of(leaf) for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and leaf.is_floating_point()
    ]
    first, operator = contents[0], operators.find(name)
    assert operator is not None
    if any(content.grid != first.grid for content in contents):
        raise UnsupportedError("on tensors with different scales or zero points")
    result = current().apply(operator, tree_map(lambda a: quantised_of(a).steps if is_quantised(a) else a, list(args)))
    channels_last = keeps_layout and first.channels_last
    return tree_map(lambda r: on_grid(r, first.grid, channels_last) if r.is_floating_point() else r, result)


for _name in (*_REARRANGE, *_KEEP_LAYOUT):
    quantised_rule(_name)(partial(_on_steps, _name, _name in _KEEP_LAYOUT))
for _rank in (1, 2, 3):
    quantised_rule(f"quantized_max_pool{_rank}d", *[f"quantized::max_pool{_rank}d"][: 3 - _rank])(
        partial(_on_steps, f"max_pool{_rank}d", True)
    )


@quantised_rule("clone", "contiguous")
def clone(x: Tensor, layout: torch.memory_format | None) -> Tensor:
    kept = quantised_of(x).channels_last and layout != torch.contiguous_format
    return on_grid(quantised_of(x).steps, quantised_of(x).grid, kept or layout == torch.channels_last)


@quantised_rule("dropout", "feature_dropout")
def dropout(x: Tensor, _chance: float, training: bool) -> Any:
    return NotImplemented if training else x


@quantised_rule("constant_pad_nd")
def pad(x: Tensor, pads: list[Any], filler: Scalar) -> Tensor:
    content = quantised_of(x)
    steps = quantised_of(quantise(torch.tensor(float(filler)), content.grid)).steps.item()
    return on_grid(torch.constant_pad_nd(content.steps, pads, steps), content.grid, content.channels_last)


def _compare(name: str, a: Tensor, b: Tensor | Scalar) -> Any:
    return getattr(torch, name)(*(dequantize(x) if is_quantised(x) else x for x in (a, b)))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    quantised_rule(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _name))
