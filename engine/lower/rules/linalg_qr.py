"""QR, singular values and symmetric eigenvalues, in float64."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.lower.rules.helpers import as_tensor, check, loop, require, rule
from engine.lower.rules.indexing import pick
from engine.lower.rules.views import take, take_range
from engine.torch_private import hint

_MAX_SWEEPS = 60


def _reflector(packed: Tensor, k: Tensor) -> Tensor:
    rows = torch.arange(packed.shape[-2])
    return torch.where(rows > k, take(packed, -1, k), (rows == k).double()).unsqueeze(-1)


def _householder(a: Tensor) -> list[Tensor]:
    """R and the reflectors in one matrix, and the reflectors' scales, with LAPACK's signs."""
    rows, columns, steps = (torch.arange(size) for size in (*a.shape[-2:], torch.sym_min(*a.shape[-2:])))

    def reflect(k: Tensor, work: Tensor, scales: Tensor) -> Sequence[Tensor]:
        column = take(work, -1, k)
        head = take(column, -1, k).unsqueeze(-1)
        tail = (torch.where(rows > k, column, 0) ** 2).sum(-1, keepdim=True)
        new_head = torch.where(tail == 0, head, -(head * head + tail).sqrt().copysign(head))
        scale = torch.where(tail == 0, 0, (new_head - head) / new_head)
        stored = torch.where(
            rows > k, column / torch.where(tail == 0, 1, head - new_head), torch.where(rows == k, new_head, column)
        )
        work = torch.where(columns == k, stored.unsqueeze(-1), work)
        v = _reflector(work, k)
        reflected = torch.where(columns > k, work - scale.unsqueeze(-1) * v * (v.mT @ work), work)
        return reflected, torch.where(steps == k, scale, scales)

    return loop(steps.shape[0], reflect, a.double(), torch.zeros(*a.shape[:-2], steps.shape[0], dtype=torch.float64))


def _times_q(packed: Tensor, scales: Tensor, x: Tensor, transposed: bool = False) -> Tensor:
    packed, scales, count = packed.double(), scales.double(), scales.shape[-1]

    def reflect(step: Tensor, x: Tensor) -> Sequence[Tensor]:
        k = step if transposed else count - 1 - step
        v = _reflector(packed, k)
        return [x - take(scales, -1, k)[..., None, None] * v * (v.mT @ x)]

    return loop(count, reflect, x.double().expand(*packed.shape[:-2], -1, -1))[0]


@rule("geqrf")
def geqrf(a: Tensor) -> tuple[Tensor, ...]:
    return tuple(part.to(a.dtype) for part in _householder(a))


@rule("linalg_householder_product")
def householder_product(packed: Tensor, scales: Tensor) -> Tensor:
    return _times_q(packed, scales, torch.eye(*packed.shape[-2:])).to(packed.dtype)


@rule("ormqr")
def ormqr(packed: Tensor, scales: Tensor, x: Tensor, left: bool, transposed: bool) -> Tensor:
    result = _times_q(packed, scales, x if left else x.mT, transposed == left).to(x.dtype)
    return result if left else result.mT


@rule("linalg_qr")
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, scales = _householder(a)
    count = a.shape[-2] if mode == "complete" else scales.shape[-1]
    q = a.new_zeros(0) if mode == "r" else _times_q(packed, scales, torch.eye(a.shape[-2], count)).to(a.dtype)
    return q, take_range(packed, -2, 0, count).triu().to(a.dtype)


def _jacobi(a: Tensor) -> tuple[Tensor, Tensor]:
    """One-sided Jacobi: rotates pairs of rows until all are orthogonal. Returns them longest first, and the rotation.

    Rows are paired in round-robin order, so that each step rotates all of them at once.
    """
    count, length = a.shape[-2:]
    half = (count + 1) // 2
    work = torch.cat([a, torch.eye(count, dtype=a.dtype).expand(*a.shape[:-1], count)], -1)
    indices = torch.arange(2 * half)
    work = torch.where((indices < count)[:, None], take(work, -2, indices.clamp(max=count - 1)), 0)
    left_rows, right_rows = torch.arange(half), 2 * half - 1 - torch.arange(half)
    moved = torch.where(indices == 0, 0, torch.where(indices == 1, 2 * half - 1, indices - 1))
    moved = torch.where(moved < half, moved, 3 * half - 1 - moved)
    negligible = (a * a).sum((-2, -1), keepdim=True) * 1e-32

    def rotate_pairs(_: Tensor, work: Tensor, changed: Tensor) -> Sequence[Tensor]:
        p, q = take(work, -2, left_rows), take(work, -2, right_rows)
        x, y = take_range(p, -1, 0, length), take_range(q, -1, 0, length)
        xx, yy, xy = ((u * v).sum(-1, keepdim=True) for u, v in ((x, x), (y, y), (x, y)))
        turn = (xy.abs() > 1e-14 * (xx * yy).sqrt()) & (torch.minimum(xx, yy) > negligible)
        ratio = (yy - xx) / (2 * xy)
        tangent = torch.where(turn, torch.where(ratio < 0, -1, 1) / (ratio.abs() + (1 + ratio * ratio).sqrt()), 0)
        cosine = (1 + tangent * tangent).rsqrt()
        turned = torch.cat([cosine * (p - tangent * q), cosine * (q + tangent * p)], -2)
        return take(turned, -2, moved), changed | turn.any()

    def sweep(_: Tensor, work: Tensor, _changed: Tensor) -> Sequence[Tensor]:
        return loop(2 * half - 1, rotate_pairs, work, torch.tensor(False))

    work, _ = loop(_MAX_SWEEPS, sweep, work, torch.tensor(True), until=lambda _, changed: ~changed)
    work = take_range(work, -2, 0, count)
    order = (take_range(work, -1, 0, length) ** 2).sum(-1).argsort(-1, descending=True)
    work = pick(work, -2, order.unsqueeze(-1).expand(work.shape))
    return take_range(work, -1, 0, length), take_range(work, -1, length, count)


@rule("_linalg_svd")
def svd(a: Tensor, full: bool, with_vectors: bool, _driver: str | None = None) -> tuple[Tensor, Tensor, Tensor]:
    tall = a.shape[-2] >= a.shape[-1]
    same_orientation = tall if hint(tall) else a.shape[-2] < a.shape[-1]
    require(same_orientation, "a singular value decomposition is built for tall or for wide matrices")
    if not hint(tall):
        u, values, vh = svd(a.mT, full, with_vectors)
        return (vh.mT, values, u.mT) if with_vectors else (u, values, vh)
    check(a.isfinite(), "a singular value decomposition needs finite values")
    rows, vh = _jacobi(a.mT.double())
    values = (rows * rows).sum(-1).sqrt().to(a.dtype)
    if not with_vectors:
        return a.new_zeros(0), values, a.new_zeros(0)
    u, r = qr(rows.mT, "complete" if full else "reduced")  # this also finds vectors for singular values of zero
    signs = torch.where(r.diagonal(0, -2, -1) < 0, -1, 1)
    return u.to(a.dtype), values, (vh * signs.unsqueeze(-1)).to(a.dtype)


@rule("_linalg_eigh")
def eigh(a: Tensor, triangle: str, with_vectors: bool) -> tuple[Tensor, Tensor]:
    lower = (a if triangle.upper() == "L" else a.mT).double()
    symmetric = lower.tril() + lower.tril(-1).mT
    # Once shifted to be positive definite, the matrix has its eigenvectors as singular vectors.
    shift = 2 * (symmetric * symmetric).sum((-2, -1), keepdim=True).sqrt()
    vectors = _jacobi(symmetric + shift * torch.eye(a.shape[-1]))[1].flip(-2) + shift * 0  # NaN stays NaN
    values = ((vectors @ symmetric) * vectors).sum(-1)
    return values.to(a.dtype), vectors.mT.to(a.dtype) if with_vectors else a.new_zeros(0)


def _spectrum(a: Tensor, absolute: Tensor | None, relative: Tensor | None, hermitian: bool) -> tuple[Tensor, ...]:
    """A decomposition `u * values @ vh`, and a mask of the values that exceed the tolerance."""
    if hermitian:
        values, u = eigh(a.double(), "L", True)
        vh = u.mT
    else:
        u, values, vh = svd(a.double(), False, True)
    absolute = torch.tensor(0.0) if absolute is None else absolute
    if relative is None:
        default = as_tensor(torch.sym_max(*a.shape[-2:]), torch.float64) * torch.finfo(a.dtype).eps
        relative = torch.where(absolute > 0, 0, default)
    limit = torch.maximum(absolute.unsqueeze(-1), relative.unsqueeze(-1) * values.abs().amax(-1, keepdim=True))
    return u, values, vh, values.abs() > limit


def _pseudo_inverse(u: Tensor, values: Tensor, vh: Tensor, kept: Tensor) -> Tensor:
    return (vh.mT * torch.where(kept, values.reciprocal(), 0).unsqueeze(-2)) @ u.mT


def _tolerances(*given: Tensor | float | None) -> list[Tensor | None]:
    return [None if tolerance is None else as_tensor(tolerance, torch.float64) for tolerance in given]


@rule("linalg_pinv.atol_rtol_tensor", "linalg_pinv.atol_rtol_float")
def pinv(a: Tensor, absolute: Tensor | float | None, relative: Tensor | float | None, hermitian: bool) -> Tensor:
    atol, rtol = _tolerances(absolute, relative)
    return _pseudo_inverse(*_spectrum(a, atol, rtol, hermitian)).to(a.dtype)


@rule("linalg_matrix_rank.atol_rtol_tensor", "linalg_matrix_rank.atol_rtol_float")
def matrix_rank(a: Tensor, absolute: Tensor | float | None, relative: Tensor | float | None, hermitian: bool) -> Tensor:
    atol, rtol = _tolerances(absolute, relative)
    return _spectrum(a, atol, rtol, hermitian)[3].sum(-1)


@rule("linalg_lstsq")
def least_squares(a: Tensor, b: Tensor, cutoff: float | None, driver: str | None) -> tuple[Tensor, ...]:
    driver = (driver or "gelsy").lower()
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    targets = (b.unsqueeze(-1) if is_vector else b).double()
    u, values, vh, kept = _spectrum(a, None, _tolerances(0.0 if driver == "gels" else cutoff)[0], False)
    x = _pseudo_inverse(u, values, vh, kept) @ targets
    x = x + (targets * 0).sum([-2, -1], keepdim=True)  # LAPACK scales all columns by the largest value, finite or not
    residuals = a.new_zeros(0)
    if driver != "gelsy" and a.shape[-2] > a.shape[-1]:
        check(kept, "the matrix must have full rank, since PyTorch's residuals would change shape")
        residuals = ((a.double() @ x - targets) ** 2).sum(-2).to(a.dtype)
    rank = torch.zeros(0, dtype=torch.int64) if driver == "gels" else kept.sum(-1)
    singular = values.to(a.dtype) if driver in ("gelsd", "gelss") else a.new_zeros(0)
    return (x.select(-1, 0) if is_vector else x).to(a.dtype), residuals, rank, singular
