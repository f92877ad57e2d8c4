"""Operators on sequences of unequal length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.helpers import (
    INF,
    NAN,
    Scalar,
    Size,
    as_tensor,
    check,
    checked_index,
    loop,
    new_size,
    op,
    rule,
    same_size,
    widened,
    wrap,
)
from engine.lower.rules.indexing import pick
from engine.lower.rules.scatter import put
from engine.lower.rules.views import take, take_range

_REDUCTIONS = {"sum": ("add", 0), "mean": ("add", 0), "prod": ("mul", 1), "max": ("max", -INF), "min": ("min", INF)}
_ALIASES = {"amax": "max", "amin": "min"}
_NONE, _MEAN, _SUM = range(3)


@rule("segment_reduce")
@widened
def segment_reduce(
    x: Tensor, name: str, lengths: Tensor | None, _indices: Any, offsets: Tensor | None, _axis: int, unsafe: bool,
    initial: Scalar | None,
) -> Tensor:  # fmt: skip
    if offsets is None:
        assert lengths is not None
        offsets = F.pad(lengths.cumsum(-1), (1, 0))
        if not unsafe:
            check(offsets[..., -1] == x.shape[offsets.ndim - 1], "the lengths of the segments must add up to the axis")
    dim, (reduction, neutral) = offsets.ndim - 1, _REDUCTIONS[_ALIASES.get(name, name)]
    outer, size, inner = list(map(same_size, x.shape[:dim], offsets.shape)), x.shape[dim], x.shape[dim + 1 :]
    offsets, count = checked_index(offsets, size + 1), offsets.shape[-1] - 1
    lengths = take_range(offsets, dim, 1, count) - take_range(offsets, dim, 0, count)
    check(lengths >= 0, "the length of a segment is negative")
    # What lies before the first offset or after the last goes to two spare segments, which are then dropped.
    marks = put(offsets.new_zeros([*outer, size + 1]), dim, offsets, torch.ones_like(offsets), "add")
    segments = take_range(marks.cumsum(dim), dim, 0, size).reshape(*outer, size, *[1] * len(inner))
    start = x.new_full([*outer, count + 2, *inner], neutral if initial is None else initial)
    result = take_range(put(start, dim, segments.expand(x.shape), x, reduction), dim, 1, count)
    if name != "mean":
        return result
    lengths = lengths.reshape(*outer, count, *[1] * len(inner))
    return torch.where(lengths > 0, result / lengths, NAN if initial is None else result)


def _lengths(given: Tensor | list[Size]) -> Tensor:
    if isinstance(given, Tensor):
        return given.long().reshape(-1)
    return torch.stack([as_tensor(length, torch.int64) for length in given])


@rule("ctc_loss.IntList", "ctc_loss.Tensor")
def ctc_loss(
    log_probs: Tensor, targets: Tensor, frames: Tensor | list[Size], lengths: Tensor | list[Size], blank: int,
    reduction: int, zero_infinity: bool,
) -> Tensor:  # fmt: skip
    """The forward algorithm, over each target with a blank before, between and after its labels."""
    scores = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    frames, lengths = checked_index(_lengths(frames), scores.shape[0] + 1), _lengths(lengths)
    count = same_size(same_size(scores.shape[1], frames.shape[0]), lengths.shape[0])
    if targets.ndim == 2:
        lengths, starts = checked_index(lengths, targets.shape[1] + 1), torch.arange(count) * targets.shape[1]
    else:
        check((lengths >= 0).all() & (lengths.sum() == targets.shape[0]), "the target lengths do not fit the targets")
        starts = lengths.cumsum(0) - lengths
    ends = 2 * lengths[:, None]
    states = wrap(op.Range(0, ends.max().clamp(0, 2 * targets.shape[-1]) + 1, 1), [new_size()])
    is_label = (states % 2 == 1) & (states < ends)
    padded = F.pad(targets.long().reshape(-1), (1, 0), value=blank)
    labels = take(padded, 0, torch.where(is_label, starts[:, None] + states // 2 + 1, 0))
    labels = checked_index(labels, scores.shape[2])

    def earlier(x: Tensor, by: int, filler: float) -> Tensor:
        return take_range(F.pad(x, (by, 0), value=filler), 1, 0, states.shape[0])

    may_skip = labels != earlier(labels, 2, blank)

    def advance(t: Tensor, alpha: Tensor) -> Sequence[Tensor]:
        ways = torch.stack([alpha, earlier(alpha, 1, -INF), torch.where(may_skip, earlier(alpha, 2, -INF), -INF)])
        return [torch.where(t < frames[:, None], ways.logsumexp(0) + pick(take(scores, 0, t), 1, labels), alpha)]

    (alpha,) = loop(scores.shape[0], advance, torch.where(states == 0, 0, -INF).to(scores.dtype).expand(labels.shape))
    losses = -torch.cat([pick(alpha, 1, ends), pick(earlier(alpha, 1, -INF), 1, ends)], 1).logsumexp(1)
    losses = torch.where(losses == INF, 0, losses) if zero_infinity else losses
    if reduction == _NONE:
        return losses if log_probs.ndim == 3 else losses[0]
    return losses.sum() if reduction == _SUM else (losses / lengths.clamp(min=1)).mean()
