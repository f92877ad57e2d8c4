"""The differences from PyTorch that are no mismatch: results that it leaves open, and a NaN that a kernel drops."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.verify.compare import difference, differing

Judge = Callable[[dict[str, Any], Sequence[Tensor], Sequence[Tensor]], bool]
"""Takes a call's arguments by name, our results and PyTorch's, and says whether ours are valid too."""

_DROPS_NAN = re.compile(
    r"(adaptive_)?max_pool\dd|relu6?|hardtanh|leaky_relu|prelu|rrelu|[sc]?elu|gelu|sigmoid|tanh|silu|mish|glu"
    r"|hardsigmoid|hardswish|softplus|log_sigmoid|_?(log_)?softmax|lstm|gru|rnn_(tanh|relu)|(lstm|gru|rnn_tanh)_cell"
)


def stem(kind: str) -> str:
    return kind.partition("::")[2].rstrip("_")


def dropped_nan(kind: str, inputs: Sequence[Tensor], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether a pooling or activation kernel was given a NaN, and differs only where PyTorch passes one on."""
    return (
        _DROPS_NAN.fullmatch(stem(kind)) is not None
        and any(tensor.isnan().any() for tensor in inputs)
        and all(
            a.shape == b.shape and not (differing(a, b) & ~b.isnan()).any() for a, b in zip(ours, theirs, strict=True)
        )
    )


def _points_at(x: Tensor, dim: int, indices: Tensor, values: Tensor) -> bool:
    """Whether `indices` are distinct positions of `x` that hold `values`."""
    if indices.ndim < x.ndim:
        indices, values = indices.unsqueeze(dim), values.unsqueeze(dim)
    if x.ndim == 0 or indices.shape != values.shape or ((indices < 0) | (indices >= x.shape[dim])).any():
        return False
    found = x.gather(dim, indices)
    return bool(
        ((found == values) | (found.isnan() & values.isnan())).all() and indices.sort(dim).values.diff(dim=dim).all()
    )


def _any_order_of_ties(args: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    if args.get("stable") or "dim" not in args:
        return False
    x, dim = args["self"], args["dim"]
    if len(ours) == 1:  # argsort
        return _points_at(x, dim, ours[0], x.gather(dim, theirs[0]))
    values = [ours[0], theirs[0]] if args.get("sorted", True) else [t.sort(dim).values for t in (ours[0], theirs[0])]
    return difference(*values) is None and _points_at(x, dim, ours[1], ours[0])


def _not_finite(args: dict[str, Any]) -> bool:
    return any(isinstance(arg, Tensor) and not arg.isfinite().all() for arg in args.values())


def _unsorted(args: dict[str, Any], *_: Any) -> bool:
    edges = args.get("sorted_sequence", args.get("boundaries"))
    edges = edges if args.get("sorter") is None else edges.gather(-1, args["sorter"])
    return not (edges[..., 1:] >= edges[..., :-1]).all() or bool(edges.isnan().any())


def _offsets_out_of_order(args: dict[str, Any], *_: Any) -> bool:
    offsets = args["offsets"]
    return bool((offsets.diff() < 0).any()) or bool(args["include_last_offset"] and offsets[-1] != len(args["indices"]))


def _cast_out_of_range(args: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """C leaves a float's conversion undefined where the integer cannot hold it."""
    source = args.get("src", args["self"])
    if not source.is_floating_point() or theirs[0].is_floating_point() or theirs[0].dtype == torch.bool:
        return False
    limits = torch.iinfo(theirs[0].dtype)
    fits = (source.double() > limits.min - 1) & (source.double() < limits.max + 1)
    return ours[0].shape == theirs[0].shape and not ((ours[0] != theirs[0]) & fits).any()


JUDGES: dict[str, Judge] = {
    **dict.fromkeys(("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"), _any_order_of_ties),
    **dict.fromkeys(("searchsorted", "bucketize"), _unsorted),
    **dict.fromkeys(("embedding_bag", "_embedding_bag"), _offsets_out_of_order),
    **dict.fromkeys(("to", "_to_copy", "type_as", "copy"), _cast_out_of_range),
}
