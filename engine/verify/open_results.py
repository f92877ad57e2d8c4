"""The differences from PyTorch that are no mismatch: results that it leaves open, and the spread of a NaN."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.tensors.torch_arrays import dequantised
from engine.verify.compare import difference, differing
from engine.verify.quantised_ties import QUANTISED_JUDGES

Judge = Callable[[dict[str, Any], Sequence[Tensor], Sequence[Tensor]], bool]
"""Takes a call's arguments by name, our results and PyTorch's, and says whether ours are valid too."""

_DROPS_NAN = re.compile(
    r"(adaptive_)?max_pool\dd|relu6?|hardtanh|leaky_relu|prelu|rrelu|[sc]?elu|gelu|sigmoid|tanh|silu|mish|glu"
    r"|hardsigmoid|hardswish|softplus|log_sigmoid|_?(log_)?softmax|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?"
)
_SUMS = re.compile(
    r"_?conv.*|.*upsample.*|.*interpolate|.*attention.*|_transformer.*|.*(layer|group|instance|batch|rms)_norm.*|(var|std)(_mean)?"
    r"|.*fft.*|i?stft|[cp]dist|cov|corrcoef|.*_loss|.*_backward_data|affine_grid.*|bilinear|cumprod|einsum|matmul|b?mm|mv|linear|_?embedding_bag"
)
"""Sums whose order, and whose terms with weight zero, differ among PyTorch's own kernels."""
_UNDEFINED = re.compile(
    r"grid_sampler.*|linalg_(?!vector_norm|cross|vecdot|diagonal).*|_?lu.*|cholesky.*|triangular_solve|p?inverse|(s?log)?det"
    r"|svd|qr|geqrf|or[gm]qr|matrix_(exp|power)|mode|histogram|special_.*polynomial.*|special_zeta|_unique2?|copysign|signbit"
    r"|.*fake_quant.*"
)
"""PyTorch promises nothing here for values that are not finite."""


def stem(kind: str) -> str:
    return kind.partition("::")[2].rstrip("_")


def only_non_finite(kind: str, inputs: Sequence[Tensor], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether the difference is only in how a NaN or an infinity spreads: from the inputs, or from an overflow."""
    inputs, theirs = list(map(dequantised, inputs)), list(map(dequantised, theirs))
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(ours, theirs, strict=True)):
        return False
    name, finite = stem(kind), all(tensor.isfinite().all() for tensor in inputs)

    def explained(a: Tensor, b: Tensor) -> Tensor:
        if any(tensor.is_complex() for tensor in inputs):  # one part that is not finite makes the whole number so
            return ~a.isfinite() & ~b.isfinite() if finite else ~a.isfinite() | ~b.isfinite()
        if finite:
            return ~a.isfinite() & ~b.isfinite() & bool(_SUMS.fullmatch(name) or _UNDEFINED.fullmatch(name))
        if name.startswith("max_pool") and a.is_floating_point():
            return b.isnan() | (b.isneginf() & (a == torch.finfo(a.dtype).min))  # where ONNX Runtime's search starts
        if _DROPS_NAN.fullmatch(name):
            return b.isnan()
        if name == "scaled_dot_product_attention":  # a wholly masked row is zero, whatever the values that it ignores
            return ~a.isfinite() | ((a == 0) & b.isnan())
        if _SUMS.fullmatch(name):
            return ~a.isfinite()  # never a plain number where PyTorch has none
        return torch.full_like(a, _UNDEFINED.fullmatch(name) is not None, dtype=torch.bool)

    return not any((differing(a, b) & ~explained(a, b)).any() for a, b in zip(ours, theirs, strict=True))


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


def _rebuilds(matrix: Tensor, product: Tensor, *orthonormal: Tensor) -> bool:
    """Whether `product` is `matrix`, and each of the rest has orthonormal columns."""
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
    return difference(values, theirs[1]) is None and _rebuilds(_matrix(args), product, u, v)


def _any_eigenvectors(_: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    mine, pytorchs = (vectors * values.unsqueeze(-2) @ vectors.mT for values, vectors in (ours, theirs))
    return difference(ours[0], theirs[0]) is None and _rebuilds(pytorchs, mine, ours[1])


def _any_qr(args: dict[str, Any], ours: Sequence[Tensor], _: Sequence[Tensor]) -> bool:
    q, r = ours
    if not r.equal(r.triu()):
        return False
    return _rebuilds(_matrix(args), q @ r, q) if q.numel() else _rebuilds(_matrix(args).mT @ _matrix(args), r.mT @ r)


def _any_pivots(args: dict[str, Any], ours: Sequence[Tensor], _: Sequence[Tensor]) -> bool:
    """Between candidates of equal size, rounding picks the pivot."""
    order, lower, upper = ours if ours[1].is_floating_point() else torch.lu_unpack(ours[0], ours[1])
    return bool((lower.abs() <= 1.001).all()) and _rebuilds(_matrix(args), order @ lower @ upper)


def _failed_factorisation(_: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Where `info` reports a failure, the rest of that matrix's result is whatever LAPACK left behind."""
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
    """C leaves a float's conversion undefined where the integer cannot hold it."""
    source = args.get("src", args["self"])
    if not source.is_floating_point() or theirs[0].is_floating_point() or theirs[0].dtype == torch.bool:
        return False
    limits = torch.iinfo(theirs[0].dtype)
    fits = (source.double() > limits.min - 1) & (source.double() < limits.max + 1)
    return ours[0].shape == theirs[0].shape and not ((ours[0] != theirs[0]) & fits).any()


JUDGES: dict[str, Judge] = {
    **QUANTISED_JUDGES,
    **dict.fromkeys(("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"), _any_order_of_ties),
    **dict.fromkeys(("searchsorted", "bucketize"), _unsorted),
    **dict.fromkeys(("embedding_bag", "_embedding_bag"), _offsets_out_of_order),
    **dict.fromkeys(("to", "_to_copy", "type_as", "copy"), _cast_out_of_range),
    **dict.fromkeys(("linalg_svd", "_linalg_svd"), partial(_any_svd, True)),
    "svd": partial(_any_svd, False),
    "linalg_eigh": _any_eigenvectors,
    **dict.fromkeys(("linalg_qr", "qr"), _any_qr),
    **dict.fromkeys(("linalg_lu", "linalg_lu_factor", "linalg_lu_factor_ex", "_lu_with_info"), _any_pivots),
    **dict.fromkeys(("linalg_cholesky_ex", "linalg_inv_ex", "linalg_solve_ex"), _failed_factorisation),
}
