"""Measures the difference between two models' results."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.tensors.dtypes import Array
from engine.torch_private import tree_leaves

Results = Mapping[str, Any]


@dataclass(frozen=True)
class Error:
    largest: float = 0.0
    relative: float = 0.0
    """The RMS of the error divided by the RMS of the result, for the worst output."""
    mismatched: float = 0.0
    """The fraction of integers, booleans, strings and shapes that changed, for the worst output."""
    overflows: bool = False

    @property
    def severity(self) -> float:
        """One number to compare with a limit. Mismatches count half, since any error can flip a label near a tie."""
        return math.inf if self.overflows else max(self.relative, self.mismatched / 2)

    def __or__(self, other: Error) -> Error:
        """The maximum of each field."""
        return Error(*map(max, vars(self).values(), vars(other).values()))

    def __str__(self) -> str:
        if self.overflows:
            return "it overflows, or fails, where the original gives a finite result"
        changed = f", and {self.mismatched:.1%} of the discrete results change" if self.mismatched else ""
        return f"the error is {100 * self.relative:.2g}% of the results' size, and at most {self.largest:.2g}{changed}"


def measure(got: Sequence[Results], expected: Sequence[Results]) -> Error:
    """The error over several runs. Only the outputs in `expected` are compared."""
    pairs: dict[str, list[tuple[Array | None, Array]]] = defaultdict(list)
    for ours, theirs in zip(got, expected, strict=True):
        for name, datum in theirs.items():
            pairs[name] += _paired(ours[name], datum)
    error = Error()
    for each in pairs.values():
        error |= _of_output(each)
    return error


def _paired(got: Any, expected: Any) -> Iterator[tuple[Array | None, Array]]:
    """Pairs each expected tensor with the actual one, or with None if that is missing or has another shape."""
    ours, theirs = ([np.asarray(leaf) for leaf in tree_leaves(side) if leaf is not None] for side in (got, expected))
    for position, array in enumerate(theirs):
        fits = len(ours) == len(theirs) and ours[position].shape == array.shape
        yield ours[position] if fits else None, array


def _of_output(pairs: Sequence[tuple[Array | None, Array]]) -> Error:
    largest = squares = energy = changed = 0.0
    for got, expected in pairs:
        if got is None:
            changed += 1
        elif "float" not in expected.dtype.name:
            changed += float(np.mean(got != expected)) if expected.size else 0
        else:
            finite = np.isfinite(expected)
            wanted = expected[finite].astype(np.float64)
            gap = np.abs(got[finite].astype(np.float64) - wanted)
            if not np.isfinite(gap).all():
                return Error(overflows=True)
            largest = max(largest, float(gap.max(initial=0)))
            squares, energy = squares + float(gap @ gap), energy + float(wanted @ wanted)
    return Error(largest, math.sqrt(squares / (energy or squares or 1)), changed / max(len(pairs), 1))
