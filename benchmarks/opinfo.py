"""Samples from PyTorch's operator database (OpInfo), each saved as the TorchScript file that a user would upload.

Left out: results that are random, uninitialised or left open (the order of ties, the signs of a factorisation),
and samples with no tensor, an empty or complex one, or more than 50,000 elements in one.
"""

from __future__ import annotations

import io
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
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
ORDER_TIES = {"topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode"}


def relative_tolerance(array: Array, reduced: bool) -> float:
    """`reduced` is for a model with the warning `precision_reduced`."""
    return {2: 1e-2, 4: 1e-3, 8: 1e-3 if reduced else 1e-6}[array.itemsize]


def agree(got: Sequence[Array], expected: Sequence[Array], reduced: bool = False) -> bool:
    def same(a: Array, b: Array) -> bool:
        if (a.shape, a.dtype) != (b.shape, b.dtype) or b.dtype.kind != "f":
            return a.dtype == b.dtype and np.array_equal(a, b)
        relative = relative_tolerance(b, reduced)
        sizes = np.append(np.abs(b[np.isfinite(b)]).astype(float), 0)
        scale = max(float(np.median(sizes)), min(1, sizes.max()), 0.01)
        return np.allclose(a, b, relative, scale * relative / (1 if b.itemsize == 2 else 10), equal_nan=True)

    return len(got) == len(expected) and all(map(same, got, expected))


@dataclass(frozen=True)
class Run:
    inputs: list[Array]
    expected: list[Array]
    """PyTorch's results."""
    label: str = "a sample"
    judge: Callable[[Sequence[Array], Sequence[Array], bool], bool] = agree

    @classmethod
    def of(cls, module: Any, tensors: Sequence[Tensor]) -> Run:
        results = module(*(tensor.clone() for tensor in tensors))
        return cls(
            [tensor.numpy() for tensor in tensors], [result.detach().resolve_neg().numpy() for result in results]
        )

    def accepts(self, got: Sequence[Array], reduced: bool = False) -> bool:
        return self.judge(got, self.expected, reduced)


@dataclass(frozen=True)
class Case:
    name: str
    call: _Call
    file: bytes
    runs: list[Run]
    """A converter sees the first inputs only, so a result that it bakes in fails."""

    def load(self) -> Any:
        return torch.jit.load(io.BytesIO(self.file))


class _Call(torch.nn.Module):
    """A sample's call, with its tensors as the arguments."""

    def __init__(self, info: Any, sample: Any) -> None:
        super().__init__()
        self.info = info
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def tensors(self) -> list[Tensor]:
        found = [leaf.detach().clone().contiguous() for leaf in self.leaves if isinstance(leaf, Tensor)]
        if self.info.name in ORDER_TIES and any(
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


def trace(call: _Call, tensors: Sequence[Tensor]) -> bytes:
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(call, tuple(tensor.clone() for tensor in tensors), check_trace=False), file)
    return file.getvalue()


def _case(name: str, call: _Call, twin: _Call) -> Case | None:
    first = call.tensors()
    if not first or any(not 0 < tensor.numel() <= 50_000 or tensor.is_complex() for tensor in first):
        return None
    case = Case(name, call, trace(call, first), [])
    loaded = case.load()
    case.runs.append(run := Run.of(loaded, first))
    if not run.expected or not all(
        np.array_equal(a, b, equal_nan=True) for a, b in zip(run.expected, Run.of(call, first).expected, strict=False)
    ):
        return None
    second = twin.tensors()
    if [(t.shape, t.dtype) for t in second] != [(t.shape, t.dtype) for t in first] or all(
        map(torch.equal, first, second)
    ):
        second = [tensor * 0.8125 if tensor.is_floating_point() else tensor for tensor in first]
    with suppress(Exception):
        case.runs.append(Run.of(loaded, second))
    return case


def _samples(info: Any, dtype: torch.dtype, seed: int) -> list[Any]:
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)
    return list(info.sample_inputs_func(info, "cpu", dtype, False))


def cases(dtype: torch.dtype, each: int, draw: str = "", only: str = "") -> Iterator[Case]:
    """Up to `each` cases for every operator whose name matches `only`.

    Another `draw`, which is any word, picks other samples and values.
    """
    seed = sum(draw.encode())
    for info in op_db:
        name = ".".join(filter(None, (info.name, info.variant_test_name)))
        if _LEFT_OUT.search(name) or not re.search(only, name) or dtype not in info.supported_dtypes("cpu"):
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
