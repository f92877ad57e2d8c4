"""Checks of results that need not equal PyTorch's: random draws, and solvers whose choices depend on rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engine.verify.compare import difference


def is_possible_draw(kind: str, args: dict[str, Any], ours: Sequence[Tensor]) -> bool:
    """Whether a random operator could have given this. Items of weight zero come only once the others are used up."""
    if kind != "aten::multinomial":
        return True
    weights, drawn = args["self"], ours[0]
    if ((drawn < 0) | (drawn >= weights.shape[-1])).any():
        return False
    has_weight = weights.gather(-1, drawn) > 0
    if args["replacement"]:
        return bool(has_weight.all())
    are_left = torch.arange(drawn.shape[-1]) < (weights > 0).sum(-1, keepdim=True)
    return has_weight.equal(are_left) and bool(drawn.sort().values.diff().all())


def _ldl_product(factors: Tensor, pivots: list[int]) -> Tensor:
    """Undoes the eliminations and swaps, from the last block to the first."""
    result, end = torch.zeros_like(factors), len(pivots)
    while end > 0:
        start, last, source = end - (2 if pivots[end - 1] < 0 else 1), end - 1, abs(pivots[end - 1]) - 1
        block = factors[start:end, start:end]
        columns = torch.cat([torch.eye(end - start, dtype=factors.dtype), factors[end:, start:end]])
        result[start:, start:] += columns @ (block + block.tril(-1).mT) @ columns.mT
        order = torch.arange(len(pivots))
        order[last], order[source] = source, last
        result, end = result[order][:, order], start
    return result


def _any_ldl(args: dict[str, Any], ours: Sequence[Tensor], _: Sequence[Tensor]) -> bool:
    """Rounding decides between pivots that are equally good, and whether a singular matrix gives an exact zero."""
    size = args["self"].shape[-1]
    matrices, factors = (x.double().reshape(-1, size, size) for x in (args["self"], ours[0]))
    tolerance = 1000 * torch.finfo(ours[0].dtype).eps
    return all(
        (_ldl_product(own, pivots) - matrix).tril().abs().max() <= tolerance * matrix.tril().abs().max()
        for matrix, own, pivots in zip(matrices, factors, ours[1].reshape(-1, size).tolist(), strict=True)
    )


def _minimum_norm(args: dict[str, Any], ours: Sequence[Tensor], _: Sequence[Tensor]) -> bool:
    """For a matrix without full rank, the default driver's answer changes from run to run, so the SVD's is used."""
    a, b = args["self"], args["b"]
    if args["driver"] not in (None, "gelsy") or not (a.isfinite().all() and b.isfinite().all()):
        return False
    cutoff = torch.finfo(a.dtype).eps * max(a.shape[-2:]) if args["rcond"] is None else args["rcond"]
    solution, _, rank, _ = torch.linalg.lstsq(a.double(), b.double(), cutoff, driver="gelsd")
    return difference(ours[0], solution.to(a.dtype)) is None and ours[2].equal(rank)


SOLVER_CHECKS = {"linalg_ldl_factor": _any_ldl, "linalg_ldl_factor_ex": _any_ldl, "linalg_lstsq": _minimum_norm}
