"""The LDL factorisation of symmetric matrices and its solver, in float64, with LAPACK's pivots and layout."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.lower.rules.helpers import broadcast, check, loop, rule, same_size
from engine.lower.rules.indexing import pick
from engine.lower.rules.linalg_lu import check_errors, first_true, row_swap, rows_in_order
from engine.lower.rules.views import take

_ALPHA = (1 + 17**0.5) / 8
"""Bunch and Kaufman's threshold, which bounds the growth of the elements."""


def _entry(vectors: Tensor, k: Tensor) -> Tensor:
    return take(vectors, -1, k).unsqueeze(-1)


def _choose_pivot(work: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The row to bring forward, and whether it starts a block of two rows together with row `k`."""
    rows, column = torch.arange(work.shape[-1]), take(work, -1, k).abs()
    head = _entry(column, k)
    largest, best = torch.where(rows > k, column, 0).max(-1, keepdim=True)
    rival = pick(work, -1, best.unsqueeze(-1).expand(*work.shape[:-1], 1)).select(-1, 0).abs()
    rival_largest = torch.where((rows >= k) & (rows != best), rival, 0).amax(-1, keepdim=True)
    moves = (head < _ALPHA * largest) & (head < _ALPHA * largest * (largest / rival_largest))
    return torch.where(moves, best, k), moves & (pick(rival, -1, best) < _ALPHA * rival_largest)


@rule("linalg_ldl_factor_ex")
def ldl_factor(a: Tensor, _hermitian: bool, raise_errors: bool) -> tuple[Tensor, ...]:
    size = same_size(a.shape[-1], a.shape[-2])
    rows = torch.arange(size)

    def eliminate(k: Tensor, work: Tensor, factors: Tensor, pivots: Tensor) -> Sequence[Tensor]:
        is_open = _entry(pivots, k) == 0  # the second row of a block is done with the first
        source, is_pair = _choose_pivot(work, k)
        last = k + is_pair
        swap = row_swap(size, last, torch.where(is_open, source, last))
        work = rows_in_order(rows_in_order(work, swap).mT, swap)
        following = (k + 1).clamp(max=size - 1)
        first, second = take(work, -1, k), torch.where(is_pair, take(work, -1, following), 0)
        p, q, r = _entry(first, k), _entry(first, following), _entry(second, following)
        left = torch.where(is_pair, (r * first - q * second) / (p * r - q * q), first / torch.where(p == 0, 1, p))
        right = torch.where(is_pair, (p * second - q * first) / (p * r - q * q), 0)
        change = left.unsqueeze(-1) * first.unsqueeze(-2) + right.unsqueeze(-1) * second.unsqueeze(-2)
        block = is_open & (rows >= k) & (rows <= last)
        left, right = (torch.where(rows > last, *pair).unsqueeze(-1) for pair in ((left, first), (right, second)))
        return (
            torch.where(is_open.unsqueeze(-1), work - change, work),
            torch.where(block.unsqueeze(-2), torch.where(rows == k, left, right), factors),
            torch.where(block, torch.where(is_pair, -1 - source, source + 1), pivots),
        )

    lower = a.double().tril()
    check(lower.isfinite(), "an LDL factorisation needs finite values, without which its pivots are not defined")
    _, factors, pivots = loop(size, eliminate, lower + lower.tril(-1).mT, lower, rows.new_zeros(a.shape[:-1]))
    info = first_true((pivots > 0) & (factors.diagonal(0, -2, -1) == 0))
    if raise_errors:
        check_errors(info, "linalg.ldl_factor", True)
    return factors.tril().to(a.dtype), pivots.int(), info


@rule("linalg_ldl_solve")
def ldl_solve(factors: Tensor, pivots: Tensor, b: Tensor, _hermitian: bool) -> Tensor:
    size = same_size(same_size(factors.shape[-1], factors.shape[-2]), b.shape[-2])
    batch, rows = broadcast(factors.shape[:-2], b.shape[:-2]), torch.arange(size)
    factors, pivots = factors.double().expand(*batch, size, size), pivots.long().expand(*batch, size)
    in_pair = pivots < 0
    opens = in_pair & (in_pair.cumsum(-1) % 2 == 1)
    closes, last = in_pair & ~opens, rows + opens
    sources, partner = torch.where(closes, rows, pivots.abs() - 1), (last - closes.long()).clamp(max=size - 1)
    is_valid = (sources >= last) & (sources < size) & (pick(pivots, -1, partner) == pivots)
    check(is_valid, "the pivots are not those of an LDL factorisation")
    below = torch.where(rows[:, None] > last.unsqueeze(-2), factors, 0)

    def swapped(k: Tensor, x: Tensor) -> Tensor:
        return rows_in_order(x, row_swap(size, _entry(last, k), _entry(sources, k)))

    def forward(k: Tensor, x: Tensor) -> Sequence[Tensor]:
        x = swapped(k, x)
        change = take(below, -1, k).unsqueeze(-1) * take(x, -2, k).unsqueeze(-2)
        return [torch.where(rows[:, None] > k, x - change, x)]

    def backward(step: Tensor, x: Tensor) -> Sequence[Tensor]:
        k = size - 1 - step
        change = take(below, -1, k).unsqueeze(-2) @ torch.where(rows[:, None] > k, x, 0)
        return [swapped(k, torch.where(rows[:, None] == k, x - change, x))]

    (x,) = loop(size, forward, b.double().expand(*batch, *b.shape[-2:]))
    own = factors.diagonal(0, -2, -1).unsqueeze(-1)
    other = rows_in_order(own, partner)
    shared = pick(factors.flatten(-2), -1, rows.maximum(partner) * size + rows.minimum(partner)).unsqueeze(-1)
    paired = (other * x - shared * rows_in_order(x, partner)) / (own * other - shared * shared)
    return loop(size, backward, torch.where(in_pair.unsqueeze(-1), paired, x / own))[0].to(b.dtype)
