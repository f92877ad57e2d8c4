"""Samples from PyTorch's operator database (OpInfo), each saved as the TorchScript file that a user would upload.

Left out: results that are random, uninitialised or left open (the order of ties, the signs of a factorisation),
and samples with no tensor, an empty or complex one, or more than 50,000 elements in one.
"""

from __future__ import annotations

import io
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from engine.tensors.dtypes import Array

_LEFT_OUT = re.compile(
    r"empty|rand|dropout|normal$|normal\.|bernoulli|multinomial|cauchy|^exponential|geometric|uniform|lowrank|fractional"
    r"|rrelu|resize|jiterator|sparse|hash_tensor|chalf|^(linalg\.)?(svd|qr|eig|eigh|eigvals)$"
)
_ORDER_TIES = {"topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode"}


@dataclass(frozen=True)
class Case:
    name: str
    file: bytes
    runs: list[tuple[list[Array], list[Array]]]
    """Inputs with PyTorch's results. A converter sees the first inputs only, so a result that it bakes in fails."""


class _Call(torch.nn.Module):
    """A sample's call, with its tensors as the arguments."""

    def __init__(self, info: Any, sample: Any) -> None:
        super().__init__()
        self.info = info
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def tensors(self) -> list[Tensor]:
        found = [leaf.detach().clone().contiguous() for leaf in self.leaves if isinstance(leaf, Tensor)]
        if self.info.name in _ORDER_TIES and any(
            (found[0].sort(d).values.diff(dim=d) == 0).any() for d in range(found[0].ndim)
        ):
            raise ValueError("ties")
        return found

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        results = tree_leaves(self.info(first, *args, **kwargs))
        return tuple(torch.view_as_real(result.resolve_conj()) if result.is_complex() else result for result in results)


def _run(module: Any, tensors: Sequence[Tensor]) -> tuple[list[Array], list[Array]]:
    results = module(*(tensor.clone() for tensor in tensors))
    return [tensor.numpy() for tensor in tensors], [result.detach().resolve_neg().numpy() for result in results]


def _case(name: str, call: _Call, twin: _Call) -> Case | None:
    first, file = call.tensors(), io.BytesIO()
    if not first or any(not 0 < tensor.numel() <= 50_000 or tensor.is_complex() for tensor in first):
        return None
    torch.jit.save(torch.jit.trace(call, tuple(tensor.clone() for tensor in first), check_trace=False), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    runs = [_run(loaded, first)]
    if not runs[0][1] or not all(
        np.array_equal(a, b, equal_nan=True) for a, b in zip(runs[0][1], _run(call, first)[1], strict=False)
    ):
        return None
    second = twin.tensors()
    if [(t.shape, t.dtype) for t in second] != [(t.shape, t.dtype) for t in first] or all(
        map(torch.equal, first, second)
    ):
        second = [tensor * 0.8125 if tensor.is_floating_point() else tensor for tensor in first]
    try:
        return Case(name, file.getvalue(), [*runs, _run(loaded, second)])
    except Exception:
        return Case(name, file.getvalue(), runs)


def _samples(info: Any, dtype: torch.dtype, seed: int) -> list[Any]:
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)
    return list(info.sample_inputs_func(info, "cpu", dtype, False))


def cases(dtype: torch.dtype, each: int, draw: str = "") -> Iterator[Case]:
    """Up to `each` cases for every operator. Another `draw`, which is any word, picks other samples and values."""
    seed = sum(draw.encode())
    for info in op_db:
        name = ".".join(filter(None, (info.name, info.variant_test_name)))
        if _LEFT_OUT.search(name) or dtype not in info.supported_dtypes("cpu"):
            continue
        try:
            pairs = list(zip(_samples(info, dtype, seed), _samples(info, dtype, seed + 1), strict=False))
        except Exception:
            continue
        random.Random(name + draw).shuffle(pairs)
        pairs.sort(key=lambda pair: isinstance(pair[0].input, Tensor) and pair[0].input.ndim == 0)
        kept = 0
        for sample, twin in pairs[:12]:
            try:
                case = _case(f"{name}@{kept}", _Call(info, sample), _Call(info, twin)) if kept < each else None
            except Exception:  # PyTorch cannot trace, save or load this one
                continue
            if case:
                kept += 1
                yield case
