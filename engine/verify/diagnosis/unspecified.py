"""The differences from PyTorch that are accepted: results that it leaves unspecified, and how NaN spreads in a row."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.tensors.torch_arrays import dequantised
from engine.verify.compare import difference, differing
from engine.verify.diagnosis.quantised_ties import QUANTISED_CHECKS
from engine.verify.diagnosis.valid_results import SOLVER_CHECKS

ValidityCheck = Callable[[dict[str, Any], Sequence[Tensor], Sequence[Tensor]], bool]
"""Takes a call's arguments by name, our results and PyTorch's, and returns whether ours are also valid."""

_SUMS = re.compile(
    r"_?conv.*|.*upsample.*|.*interpolate|.*attention.*|_transformer.*|.*(layer|group|instance|batch|rms)_norm.*|(var|std)(_mean)?"
    r"|.*fft.*|i?stft|[cp]dist|cov|corrcoef|.*_loss|.*_backward_data|affine_grid.*|bilinear|cumprod|einsum|matmul|b?mm|mv|linear|_?embedding_bag|gru"
)
"""Sums for which PyTorch's own kernels differ in the order of terms, and in whether terms with zero weight count."""
_UNDEFINED = re.compile(
    r"grid_sampler.*|linalg_(?!vector_norm|cross|vecdot|diagonal).*|_?lu.*|cholesky.*|triangular_solve|p?inverse|(s?log)?det"
    r"|svd|qr|geqrf|or[gm]qr|matrix_(exp|power)|mode|_?histogram.*|special_.*polynomial.*|special_zeta|_unique2?|copysign|signbit"
    r"|.*fake_quant.*"
)
"""Operators whose results PyTorch does not define for non-finite inputs."""


def stem(kind: str) -> str:
    return kind.partition("::")[2].rstrip("_")


def only_non_finite(kind: str, inputs: Sequence[Tensor], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether the results differ only in how a NaN or an infinity spreads, from the inputs or from an overflow.

    Ours may never be finite where PyTorch has NaN, and a row that no such value reaches must match.
    """
    inputs, theirs = list(map(dequantised, inputs)), list(map(dequantised, theirs))
    name, finite = stem(kind), all(tensor.isfinite().all() for tensor in inputs)
    is_complex, is_undefined = any(tensor.is_complex() for tensor in inputs), bool(_UNDEFINED.fullmatch(name))

    def explained(a: Tensor, b: Tensor) -> Tensor:
        if name in ("nansum", "nanmean") and inputs[0].isinf().any():  # PyTorch also skips a partial sum that is NaN
            return a.isnan()
        if not (is_complex or is_undefined or _SUMS.fullmatch(name)):
            return torch.tensor(False)
        if finite:
            return ~a.isfinite() & ~b.isfinite()
        if is_complex:  # a complex number with one non-finite part is non-finite as a whole
            return ~a.isfinite() | b.isinf()
        allowed = ~a.isfinite() | (~b.isnan() & is_undefined)
        is_one_matrix = inputs[0].ndim < 3 and (is_undefined or "attention" in name)
        return allowed if is_one_matrix else allowed & reached_rows(inputs, b)

    return not any((differing(a, b) & ~explained(a, b)).any() for a, b in zip(ours, theirs, strict=True))


def reached_rows(inputs: Sequence[Tensor], result: Tensor) -> Tensor:
    """A mask of the rows in which the result or an input is not finite.

    A non-finite value in an input with a different number of rows reaches every row.
    """
    if result.ndim < 2 or not result.numel():
        return torch.tensor(True)
    reached = torch.zeros(len(result), dtype=torch.bool)
    for tensor in (result, *inputs):
        bad = ~tensor.isfinite()
        reached |= bad.flatten(1).any(1) if tensor.ndim > 1 and len(tensor) == len(result) else bad.any()
    return reached.reshape(-1, *[1] * (result.ndim - 1))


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


def _reconstructs(matrix: Tensor, product: Tensor, *orthonormal: Tensor) -> bool:
    """Whether `product` equals `matrix`, and each of the other arguments has orthonormal columns."""
    tolerance = 1000 * torch.finfo(matrix.dtype).eps
    gaps = [q.mT @ q - torch.eye(q.shape[-1], dtype=q.dtype) for q in orthonormal]
    return all(
        (gap.abs() <= tolerance).all() for gap in (*gaps, (product - matrix) / matrix.abs().max().clamp(min=1e-30))
    )


def _matrix(args: dict[str, Any]) -> Tensor:
    return next(iter(args.values()))  # type: ignore[no-any-return]


def _any_svd(transposed: bool, args: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    u, values, v = ours[0], ours[1], ours[2].mT if transposed else ours[2]
    count = values.shape[-1]
    product = u[..., :count] * values.unsqueeze(-2) @ v[..., :count].mT
    return difference(values, theirs[1]) is None and _reconstructs(_matrix(args), product, u, v)


def _any_eigenvectors(_: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    mine, pytorchs = (vectors * values.unsqueeze(-2) @ vectors.mT for values, vectors in (ours, theirs))
    return difference(ours[0], theirs[0]) is None and _reconstructs(pytorchs, mine, ours[1])


def _any_qr(args: dict[str, Any], ours: Sequence[Tensor], _: Sequence[Tensor]) -> bool:
    q, r = ours
    if not r.equal(r.triu()):
        return False
    a = _matrix(args)
    return _reconstructs(a, q @ r, q) if q.numel() else _reconstructs(a.mT @ a, r.mT @ r)


def _any_pivots(args: dict[str, Any], ours: Sequence[Tensor], _: Sequence[Tensor]) -> bool:
    """Rounding decides which of several equally large candidates is the pivot."""
    order, lower, upper = ours if ours[1].is_floating_point() else torch.lu_unpack(ours[0], ours[1])
    return bool((lower.abs() <= 1.001).all()) and _reconstructs(_matrix(args), order @ lower @ upper)


def _failed_factorisation(_: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Where `info` reports a failure, the rest of that matrix's result is whatever LAPACK left in memory."""
    failed = (theirs[-1] != 0) | (ours[-1] != 0)
    return bool(failed.any()) and difference(ours[0][~failed], theirs[0][~failed]) is None


def _unsorted(args: dict[str, Any], *_: Any) -> bool:
    edges = args["boundaries" if "boundaries" in args else "sorted_sequence"]
    edges = edges if args.get("sorter") is None else edges.gather(-1, args["sorter"])
    return not (edges[..., 1:] >= edges[..., :-1]).all() or bool(edges.isnan().any())


def _offsets_out_of_order(args: dict[str, Any], *_: Any) -> bool:
    offsets = args["offsets"]
    return bool((offsets.diff() < 0).any()) or bool(args["include_last_offset"] and offsets[-1] != len(args["indices"]))


def _cast_out_of_range(args: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """C does not define the cast of a float that the integer type cannot hold."""
    source = args.get("src", args["self"])
    if not source.is_floating_point() or theirs[0].is_floating_point() or theirs[0].dtype == torch.bool:
        return False
    limits = torch.iinfo(theirs[0].dtype)
    fits = (source.double() > limits.min - 1) & (source.double() < limits.max + 1)
    return ours[0].shape == theirs[0].shape and not ((ours[0] != theirs[0]) & fits).any()


def _as_in_float32(_: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """PyTorch's own approximation has only six correct digits in float64. The model gets a warning for this."""
    return theirs[0].dtype == ours[0].dtype == torch.float64 and not difference(ours[0].float(), theirs[0].float())


def _through_float64(_: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """PyTorch computes an integer linspace in float64, so above 2^53 the last digits depend on rounding."""
    if ours[0].shape != theirs[0].shape or not ours[0].dtype == theirs[0].dtype == torch.int64 or not ours[0].numel():
        return False
    return bool(((ours[0] - theirs[0]).abs() <= theirs[0].abs().max() // 2**50).all())


VALIDITY_CHECKS: dict[str, ValidityCheck] = {
    **QUANTISED_CHECKS,
    **SOLVER_CHECKS,
    **dict.fromkeys(("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"), _any_order_of_ties),
    **dict.fromkeys(("searchsorted", "bucketize"), _unsorted),
    **dict.fromkeys(("embedding_bag", "_embedding_bag"), _offsets_out_of_order),
    **dict.fromkeys(("to", "_to_copy", "type_as", "copy"), _cast_out_of_range),
    **dict.fromkeys(("linalg_svd", "_linalg_svd"), partial(_any_svd, True)),
    **{f"special_bessel_{kind}": _as_in_float32 for kind in ("j0", "j1", "y0", "y1")},
    "special_airy_ai": _as_in_float32,
    "linspace": _through_float64,
    "svd": partial(_any_svd, False),
    "linalg_eigh": _any_eigenvectors,
    **dict.fromkeys(("linalg_qr", "qr"), _any_qr),
    **dict.fromkeys(("linalg_lu", "linalg_lu_factor", "linalg_lu_factor_ex", "_lu_with_info"), _any_pivots),
    **dict.fromkeys(("linalg_cholesky_ex", "linalg_inv_ex", "linalg_solve_ex"), _failed_factorisation),
}


def is_valid(kind: str, args: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether PyTorch leaves this result unspecified, and ours is one of the valid results."""
    if (check := VALIDITY_CHECKS.get(stem(kind))) is None:
        return False
    name, matrices = next(iter(args.items()))
    if not _UNDEFINED.fullmatch(stem(kind)) or "dim" in args or matrices.ndim < 3 or matrices.isfinite().all():
        return check(args, ours, theirs)
    # The finite matrices of a batch are checked separately from the others.
    finite = matrices.isfinite().flatten(-2).all(-1)

    def part(results: Sequence[Tensor], chosen: Tensor) -> list[Tensor]:
        return [result[chosen] if result.shape[: chosen.ndim] == chosen.shape else result for result in results]

    return only_non_finite(kind, [matrices[~finite]], part(ours, ~finite), part(theirs, ~finite)) and (
        not finite.any() or check(args | {name: matrices[finite]}, part(ours, finite), part(theirs, finite))
    )
