"""LU and Cholesky factorisations, and solvers. Each is a loop over columns, in float64, at PyTorch's cubic cost."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.importer.interpreter.operators import find
from engine.lower.rules.helpers import (
    HALF_DTYPES,
    INF,
    Size,
    UnsupportedError,
    broadcast,
    check,
    checked_index,
    loop,
    rule,
    same_size,
)
from engine.lower.rules.indexing import pick
from engine.lower.rules.views import take, take_range


def rows_in_order(matrix: Tensor, rows: Tensor) -> Tensor:
    return pick(matrix, -2, rows.unsqueeze(-1).expand(matrix.shape))


def row_swap(size: Size, first: Tensor, second: Tensor) -> Tensor:
    """The row permutation that swaps two rows."""
    rows = torch.arange(size)
    return torch.where(rows == first, second, torch.where(rows == second, first, rows))


def first_true(flags: Tensor) -> Tensor:
    """LAPACK's `info`: the position of the first failure, counted from 1, or else 0."""
    return torch.where(flags.any(-1), F.pad(flags, (0, 1)).to(torch.uint8).argmax(-1) + 1, 0).int()


def _lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both factors in one float64 matrix, LAPACK's pivots, and the row permutation that they amount to."""
    height, width = a.shape[-2:]
    rows, columns, steps = torch.arange(height), torch.arange(width), torch.arange(torch.sym_min(height, width))

    def eliminate(k: Tensor, lu: Tensor, pivots: Tensor, order: Tensor) -> Sequence[Tensor]:
        best = torch.where(rows >= k, take(lu, -1, k).abs().nan_to_num(INF), -1).argmax(-1, keepdim=True)
        swap = row_swap(height, k, best)
        lu = rows_in_order(lu, swap)
        pivot_row, column = take(lu, -2, k), take(lu, -1, k)
        pivot = take(pivot_row, -1, k).unsqueeze(-1)
        factors = (column / torch.where(pivot == 0, 1, pivot)).unsqueeze(-1)
        below = torch.where(columns == k, factors, lu - factors * torch.where(columns > k, pivot_row, 0).unsqueeze(-2))
        eliminated = torch.where((rows > k)[:, None], below, lu)
        return eliminated, torch.where(steps == k, best + 1, pivots), pick(order, -1, swap)

    batch = a.shape[:-2]
    lu, pivots, order = loop(steps.shape[0], eliminate, a.double(), steps.expand(*batch, -1), rows.expand(*batch, -1))
    # How far LAPACK spreads a NaN depends on its pivots and blocks, so here it fills the matrix.
    return lu + (a.double() * 0).sum((-2, -1), keepdim=True), pivots.int(), order


def _order_of(pivots: Tensor, size: Size) -> Tensor:
    swaps = checked_index(pivots - 1, size)
    start = torch.arange(size).expand(*pivots.shape[:-1], size)
    return loop(
        pivots.shape[-1], lambda k, order: [pick(order, -1, row_swap(size, k, take(swaps, -1, k).unsqueeze(-1)))], start
    )[0]


def substitute(a: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    """Solves `a @ x = b` in float64, reading only one triangle of `a`."""
    size = same_size(same_size(a.shape[-1], a.shape[-2]), b.shape[-2])
    a, rows = a.double(), torch.arange(size)[:, None]

    def eliminate(step: Tensor, x: Tensor) -> Sequence[Tensor]:
        k = size - 1 - step if upper else step
        column = take(a, -1, k).unsqueeze(-1)
        solved = take(x, -2, k).unsqueeze(-2)
        solved = solved if unit else solved / take(column, -2, k).unsqueeze(-1)
        return [torch.where(rows < k if upper else rows > k, x - column * solved, torch.where(rows == k, solved, x))]

    return loop(size, eliminate, b.double().expand(*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))[0]


def _solve(lu: Tensor, order: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    b = b.expand(*broadcast(lu.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    if transposed:
        return rows_in_order(
            substitute(lu.mT, substitute(lu.mT, b, upper=False), upper=True, unit=True), order.argsort(-1)
        )
    return substitute(lu, substitute(lu, rows_in_order(b, order), upper=False, unit=True), upper=True)


def _info(lu: Tensor, raise_errors: bool) -> Tensor:
    info = first_true(lu.diagonal(0, -2, -1) == 0)
    if raise_errors:
        check_errors(info, "linalg", True)
    return info


@rule("_linalg_check_errors")
def check_errors(info: Tensor, name: str, _is_matrix: bool) -> None:
    check(info == 0, f"{name}: the matrix is {'not positive definite' if 'cholesky' in name else 'singular'}")


@rule("linalg_lu_factor_ex")
def lu_factor(a: Tensor, _pivot: bool, raise_errors: bool) -> tuple[Tensor, ...]:
    lu, pivots, _ = _lu(a)
    return lu.to(a.dtype), pivots, _info(lu, raise_errors)


def _unpacked(lu: Tensor, order: Tensor) -> tuple[Tensor, ...]:
    height, steps = lu.shape[-2], torch.sym_min(*lu.shape[-2:])
    lower = take_range(lu, -1, 0, steps).tril(-1) + torch.eye(height, steps, dtype=lu.dtype)
    permutation = (torch.arange(height)[:, None] == order.unsqueeze(-2)).to(lu.dtype)
    return permutation, lower, take_range(lu, -2, 0, steps).triu()


@rule("linalg_lu")
def linalg_lu(a: Tensor, _pivot: bool) -> tuple[Tensor, ...]:
    lu, _, order = _lu(a)
    return _unpacked(lu.to(a.dtype), order)


@rule("lu_unpack")
def lu_unpack(lu: Tensor, pivots: Tensor, with_factors: bool, with_order: bool) -> tuple[Tensor, ...]:
    results = _unpacked(lu, _order_of(pivots, lu.shape[-2]) if with_order else torch.arange(lu.shape[-2]))
    wanted = (with_order, with_factors, with_factors)
    return tuple(result if keep else lu.new_zeros(0) for result, keep in zip(results, wanted, strict=True))


@rule("linalg_lu_solve")
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    x = _solve(lu, _order_of(pivots, lu.shape[-1]), b if left else b.mT, adjoint == left).to(b.dtype)
    return x if left else x.mT


@rule("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, left: bool, raise_errors: bool) -> tuple[Tensor, ...]:
    lu, pivots, order = _lu(a)
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    x = _solve(lu, order, b.unsqueeze(-1) if is_vector else b if left else b.mT, not left).to(a.dtype)
    return x.select(-1, 0) if is_vector else x if left else x.mT, lu.to(a.dtype), pivots, _info(lu, raise_errors)


@rule("linalg_inv_ex")
def invert(a: Tensor, raise_errors: bool) -> tuple[Tensor, Tensor]:
    result, _, _, info = solve(a, torch.eye(a.shape[-1], dtype=a.dtype).expand(a.shape), True, raise_errors)
    return result, info


def _diagonal_and_sign(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    same_size(a.shape[-1], a.shape[-2])
    lu, pivots, _ = _lu(a)
    swaps = (pivots != torch.arange(pivots.shape[-1]) + 1).sum(-1)
    return lu.diagonal(0, -2, -1), 1 - swaps % 2 * 2, lu.to(a.dtype), pivots


@rule("_linalg_det")
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, sign, *factors = _diagonal_and_sign(a)
    return (diagonal.prod(-1) * sign).to(a.dtype), *factors


@rule("_linalg_slogdet")
def log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, sign, *factors = _diagonal_and_sign(a)
    return (diagonal.sign().prod(-1) * sign).to(a.dtype), diagonal.abs().log().sum(-1).to(a.dtype), *factors


@rule("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    x = substitute(a, b, upper=upper, unit=unit) if left else substitute(a.mT, b.mT, upper=not upper, unit=unit).mT
    return x.to(b.dtype)


@rule("triangular_solve")
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transposed: bool, unit: bool) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transposed else a, b, upper != transposed, True, unit)
    return x, a.expand(*x.shape[:-2], -1, -1)


@rule("linalg_cholesky_ex")
def cholesky_ex(a: Tensor, upper: bool, raise_errors: bool) -> tuple[Tensor, Tensor]:
    rows = torch.arange(same_size(a.shape[-1], a.shape[-2]))

    def eliminate(k: Tensor, work: Tensor) -> Sequence[Tensor]:
        column = take(work, -1, k)
        column = torch.where(rows >= k, column / take(column, -1, k).unsqueeze(-1).sqrt(), 0).unsqueeze(-1)
        return [torch.where(rows > k, work - column * column.mT, torch.where(rows == k, column, work))]

    lower = loop(rows.shape[0], eliminate, (a.mT if upper else a).double())[0].to(a.dtype)
    info = first_true(~(lower.diagonal(0, -2, -1) > 0))
    if raise_errors:
        check_errors(info, "cholesky", True)
    return lower.mT if upper else lower, info


@rule(*filter(find, ["cholesky"]))  # PyTorch 2.14 has dropped it
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return cholesky_ex(a, upper, True)[0]


@rule("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return substitute(lower.mT, substitute(lower, b, upper=False), upper=True).to(b.dtype)


@rule("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    _info(factor, True)
    return cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@rule("linalg_matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    """Scaling and squaring: halves the matrix until it is small, sums a Taylor series, then squares back."""
    if a.dtype in HALF_DTYPES:
        raise UnsupportedError(
            "in half precision, where PyTorch's own result is not usable; call it on float32 tensors"
        )
    norm = a.double().abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    halvings = (norm.log2().ceil() + 1).nan_to_num(0, 0, 0).clamp(min=0)
    small, identity = a.double() / 2**halvings, torch.eye(a.shape[-1], dtype=torch.float64)
    (series,) = loop(16, lambda k, total: [identity + small @ total / (16 - k)], identity.expand(a.shape))

    def square(_: Tensor, power: Tensor, left: Tensor) -> Sequence[Tensor]:
        return torch.where(left > 0, power @ power, power), left - 1

    return loop(1100, square, series, halvings, until=lambda _, left: (left <= 0).all())[0].to(a.dtype)
