"""Distances between rows, and covariance."""

from __future__ import annotations

import torch
from torch import Tensor

from engine.lower.rules.helpers import Promotion, check, promote, rule
from engine.lower.rules.indexing import keep_rows


@rule("cdist", "_cdist_forward", "_euclidean_dist")
def cdist(a: Tensor, b: Tensor, order: float = 2, _mode: int | None = None) -> Tensor:
    if order == 0:  # unlike the 0-norm, this propagates a NaN
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).abs().ceil().clamp(max=1).sum(-1)
    if order != 2 or a.dtype == torch.float64:
        return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)  # type: ignore[no-any-return]
    # A matrix product needs no array of all differences. In float64, its cancellation is below float32's rounding.
    x, y = a.double(), b.double()
    squares = (x * x).sum(-1).unsqueeze(-1) + (y * y).sum(-1).unsqueeze(-2)
    squared = squares - 2 * (x @ y.mT)
    # The second term catches two points at the origin, where the gradient is 0 as for any equal points.
    return torch.where(squared < squares * 1e-15 + 1e-300, 0, squared).sqrt().to(a.dtype)


@rule("pdist", "_pdist_forward")
def pdist(x: Tensor, order: float) -> Tensor:
    count = x.shape[0]
    return keep_rows(cdist(x, x, order), torch.arange(count)[:, None] < torch.arange(count), count * (count - 1) // 2)


@rule("cov")
def covariance(x: Tensor, correction: int, frequencies: Tensor | None, importances: Tensor | None) -> Tensor:
    rows = (x.reshape(1, -1) if x.ndim < 2 else x).to(promote(x, kind=Promotion.INT_TO_FLOAT))
    weights = rows.new_ones(rows.shape[1])
    for factor in (frequencies, importances):
        if factor is not None:
            check(factor >= 0, "weights cannot be negative")
            weights = weights * factor.to(rows.dtype)
    total = weights.sum()
    degrees = total - correction * (1 if importances is None else (weights * importances.to(rows.dtype)).sum() / total)
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).t() / degrees.clamp(min=0)).squeeze()
