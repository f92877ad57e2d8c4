"""The operator sweep's second pass: large integers, tails, NaN and long axes, and how their results are judged.

The converter still sees only a tame example, except for a long axis, which needs a trace of its own.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from benchmarks.opinfo import ORDER_TIES, Case, Run, relative_tolerance, trace
from engine.tensors.dtypes import Array

_LONG, _MAX_ELEMENTS = 1 << 17, 1 << 20
_MARGIN = 8
"""How many times PyTorch's own error ours may be."""
_INTEGERS = {
    "past 2^31": (2**31, 2**32, True),
    "timestamps": (1_750 * 10**9, 1_760 * 10**9, False),
    "past 2^53": (2**53, 2**55, True),
}
_SIZED_BY_VALUES = re.compile(
    r"bincount|one_hot|repeat_interleave|polynomial|_unsafe|unpool|linspace|logspace|shift|polygamma|zeta"
)
"""A large integer there is a size, a degree, a number of PyTorch's own steps, an unchecked index or an open shift."""
_LEFT_OPEN = re.compile(r"(long|int|short|char|byte|to|searchsorted|bucketize|linalg.cholesky_ex)$")
"""At other values, these are casts out of range, searches in unsorted data, or failed factorisations."""
_OPEN_AT_NAN = re.compile(r"(linalg\.)?lu(_factor(_ex)?)?$|mode$|special.*polynomial")
"""With a NaN, LAPACK's pivots and `mode`'s order are open, and polynomials are left uninitialised."""
_ACCUMULATES = re.compile(
    r"sum|mean|norm|var|std|softm|trapz|trapezoid|dot|^(add|badd)?b?m[mv]$|^matmul|inner|_loss|entropy|kl_div|cosine_sim"
    r"|^dist|pairwise|adaptive_avg|^cov|einsum|(index|scatter)_(add|reduce)"
)
_QUADRATIC = re.compile(r"ctc|nuc|matrix_norm|^linalg.norm|multilabel_margin")


def _values(case: Case, tensors: list[Tensor]) -> Iterator[tuple[str, list[Tensor]]]:
    first, generator = tensors[0], torch.Generator().manual_seed(0)
    alike = [i for i, tensor in enumerate(tensors) if tensor.dtype == first.dtype]

    def changed(change: Any, positions: Sequence[int]) -> list[Tensor]:
        return [change(tensor).to(tensor.dtype) if i in positions else tensor for i, tensor in enumerate(tensors)]

    def normal(scale: float, shift: float, tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=generator, dtype=torch.float64) * scale + shift

    def with_nan(tensor: Tensor) -> Tensor:
        place = torch.randint(tensor.numel(), [1], generator=generator)
        return tensor.flatten().index_fill(0, place, torch.nan).reshape(tensor.shape)

    def integers(low: int, high: int, signed: bool, tensor: Tensor) -> Tensor:
        signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
        return torch.randint(low, high, tensor.shape, generator=generator) * (signs if signed else 1)

    if first.is_floating_point():
        tiny = 1e-3 if first.itemsize == 2 else 1e-6
        for name, how in {"lower tail": (1, -18), "upper tail": (1, 18), "tiny": (tiny, 0)}.items():
            if name != "tiny" or case.call.info.name != "mvlgamma":  # outside its domain, and rounded onto a pole
                yield name, changed(partial(normal, *how), [0])
        for position in alike if not _OPEN_AT_NAN.match(case.call.info.name) else ():
            yield f"NaN in input {position}", changed(with_nan, [position])
    elif first.dtype == torch.int64 and not _SIZED_BY_VALUES.search(case.name):
        for name, bounds in _INTEGERS.items():
            for positions in {(0,), tuple(alike)}:
                yield name, changed(partial(integers, *bounds), positions)


def _own_errors(case: Case, tensors: Sequence[Tensor], expected: Sequence[Array]) -> list[Array]:
    """For each of PyTorch's results, how far it is from float64's, and how far rounding the inputs would move it."""
    generator = torch.Generator().manual_seed(0)

    def nudged(tensor: Tensor) -> Tensor:
        noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
        return tensor.double() * (1 + noise * (1e-12 if tensor.dtype == torch.float64 else 2**-23))

    is_promoted = all(array.dtype.kind == "f" for array in expected)
    errors = [np.zeros(array.shape) for array in expected]
    for change in (Tensor.double, nudged, nudged):
        with suppress(RuntimeError, ValueError), np.errstate(all="ignore"):
            inputs = [
                change(t) if t.is_floating_point() or (is_promoted and not i) else t for i, t in enumerate(tensors)
            ]
            others = Run.of(case.call, inputs).expected
            gaps = (np.abs(a.astype(float) - b.astype(float)) for a, b in zip(others, expected, strict=True))
            errors = [np.fmax(error, np.nan_to_num(gap, posinf=0)) for error, gap in zip(errors, gaps, strict=True)]
    return errors


def _agrees(
    elementwise: bool,
    inputs: Sequence[Array],
    errors: Sequence[Array],
    got: Sequence[Array],
    expected: Sequence[Array],
    reduced: bool,
) -> bool:
    has_nan = any(np.isnan(array).any() for array in inputs)

    def same(a: Array, b: Array, error: Array) -> bool:
        if (a.shape, a.dtype) != (b.shape, b.dtype) or b.dtype.kind != "f":
            return a.dtype == b.dtype and np.array_equal(a, b)
        relative, least = relative_tolerance(b, reduced), float(np.finfo(b.dtype).tiny)
        if b.itemsize == 8 and inputs[0].shape == b.shape:  # nothing finer shows PyTorch's own cancellation near 0
            error = error + np.where(np.abs(inputs[0]) < 1e-3, np.abs(inputs[0]) * np.finfo(b.dtype).eps, 0)
        share = 1 if b.itemsize == 2 else 0.1
        a, b = a.astype(float), b.astype(float)
        sizes = np.nan_to_num(np.abs(b), posinf=0)
        if elementwise and (error <= relative * sizes + least).all():
            allowed = relative * sizes + _MARGIN * error + least
        else:
            scale = max(float(np.median(sizes)), min(1, sizes.max())) if sizes.size else 0
            scale = max(scale, 0.01) if elementwise else scale  # PyTorch itself is not accurate there
            allowed = relative * (sizes + scale * share) + _MARGIN * error.max(initial=0) + least
        with np.errstate(invalid="ignore"):
            close = (np.abs(a - b) <= allowed) | (a == b) | (np.isnan(a) & np.isnan(b))
        return bool((close | (np.isnan(a) & has_nan & (not elementwise) & _rows_with_nan(inputs, b))).all())

    return len(got) == len(expected) and all(map(same, got, expected, errors))


def _rows_with_nan(inputs: Sequence[Array], result: Array) -> Any:
    """There we may spread a NaN further than PyTorch. A lone matrix or vector is one row."""
    if result.ndim < 3:
        return True
    rows = np.zeros(len(result), bool)
    for array in (result, *inputs):
        is_batch = array.ndim > 1 and len(array) == len(rows)
        rows |= np.isnan(array).any(tuple(range(1, array.ndim)) if is_batch else None)
    return rows.reshape(-1, *[1] * (result.ndim - 1))


def _run(case: Case, module: Any, label: str, tensors: Sequence[Tensor]) -> Run:
    run = Run.of(module, tensors)
    elementwise = isinstance(case.call.info, UnaryUfuncInfo | BinaryUfuncInfo)
    return replace(
        run, label=label, judge=partial(_agrees, elementwise, run.inputs, _own_errors(case, tensors, run.expected))
    )


def _at_other_values(case: Case) -> Case | None:
    runs, module = [], case.load()
    for label, tensors in _values(case, case.call.tensors()) if not _LEFT_OPEN.match(case.call.info.name) else ():
        first = tensors[0]
        if case.call.info.name in ORDER_TIES and len(first.unique()) < first.numel():
            continue
        with suppress(Exception):  # PyTorch refuses these values
            runs.append(_run(case, module, label, tensors))
    return replace(case, runs=[case.runs[0], *runs]) if runs else None


def _with_a_long_axis(case: Case, axis: int) -> Case | None:
    """Flat values along that axis of the first tensor, and along the others' axes of the same size."""
    tensors = case.call.tensors()
    size = tensors[0].shape[axis]

    def lengthened(length: int) -> list[Tensor]:
        longer = []
        for position, tensor in enumerate(tensors):
            axes = [i for i in (axis, *range(tensor.ndim)) if i < tensor.ndim and tensor.shape[i] == size]
            index = (slice(None),) * axes[0] + (torch.arange(length) % size,) if axes else ()
            longer.append(torch.full_like(tensor[index], 0.1) if position == 0 else tensor[index].contiguous())
        return longer

    with suppress(Exception):
        short, longer = (Run.of(case.call, lengthened(length)) for length in (32, 64))
        counts = [sum(array.size for array in (*run.inputs, *run.expected)) for run in (short, longer)]
        if counts[1] <= 2 * counts[0] and (counts[1] - counts[0]) * _LONG / 32 <= 2 * _MAX_ELEMENTS:
            long = replace(case, name=f"{case.name} long {axis}", file=trace(case.call, given := lengthened(_LONG)))
            return replace(long, runs=[_run(long, long.load(), "a long axis", given)])
    return None


def extreme_cases(corpus: Sequence[Case]) -> Iterator[Case]:
    for case in corpus:
        found, first = [_at_other_values(case)], case.runs[0].inputs[0]
        if (
            first.dtype in (np.float32, np.float64)
            and _ACCUMULATES.search(case.call.info.name)
            and not _QUADRATIC.search(case.name)
        ):
            found += [_with_a_long_axis(case, axis) for axis in sorted({0, first.ndim - 1}) if first.ndim]
        yield from filter(None, found)
