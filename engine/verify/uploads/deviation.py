"""Measures how far the NumPy outputs of two ONNX Runtime runs deviate from each other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from engine.tensors.dtypes import Array
from engine.verify.compare import RELATIVE_TOLERANCES
from engine.verify.uploads.feeds import is_float

Outputs = Mapping[str, Any]


class Deviation(NamedTuple):
    """The largest difference in one output. Its size is infinite if shapes, strings or the positions of NaN differ."""

    size: float
    scale: float
    """The mean magnitude of the expected values."""
    is_rounding: bool
    explanation: str
    """A format string, with placeholders for the names of the expected side and the actual side."""


def _pairs(got: Any, expected: Any) -> Iterator[tuple[Array, Array]]:
    """Pairs up the tensors in sequences and maps. Where the structures differ, yields descriptions of them instead."""
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        for pair in zip(got, expected, strict=True):
            yield from _pairs(*pair)
    elif isinstance(got, np.ndarray) and isinstance(expected, np.ndarray) and got.shape == expected.shape:
        yield got, expected
    elif got is not None or expected is not None:
        yield np.array(_structure(got)), np.array(_structure(expected))


def _structure(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"shape {list(value.shape)}"
    if isinstance(value, dict):
        return f"the keys {sorted(value)}"
    return "nothing" if value is None else f"{len(value)} items"


@np.errstate(all="ignore")
def _deviation(got: Array, expected: Array, min_tolerance: float) -> Deviation:
    if expected.dtype.kind in "OUS":
        errors, allowed, scale = np.where(got == expected, 0, math.inf), 0.0, 0.0
    else:
        ours, theirs = got.astype(np.float64), expected.astype(np.float64)
        magnitudes = np.nan_to_num(np.abs(theirs), nan=0, posinf=0)
        scale = float(magnitudes.mean())
        errors, allowed = np.nan_to_num(np.abs(ours - theirs), nan=math.inf, posinf=math.inf), 0.0
        if is_float(expected):
            errors = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, errors)
            tolerance = RELATIVE_TOLERANCES.get(expected.dtype.name, RELATIVE_TOLERANCES["bfloat16"])
            allowed = max(tolerance, min_tolerance) * (magnitudes + scale)
        else:  # float64 cannot distinguish large integers
            errors = np.where(got == expected, 0, np.maximum(errors, 1))
    worst = int(np.argmax(errors - allowed))
    place = f"at {[int(i) for i in np.unravel_index(worst, expected.shape)]} " if expected.ndim else ""
    values = [str(array.flat[worst]).replace("{", "{{").replace("}", "}}") for array in (expected, got)]
    explanation = f"{place}{{}} gives {values[0]} and {{}} gives {values[1]}"
    return Deviation(float(errors.max()), scale, bool((errors <= allowed).all()), explanation)


def deviations(got: Outputs, expected: Outputs, min_tolerance: float = 0.0) -> dict[str, Deviation]:
    """One for each expected output. `min_tolerance` is that of the narrowest float type that the graph computes in."""
    return {
        name: max(
            (_deviation(*pair, min_tolerance) for pair in _pairs(got[name], value) if pair[1].size),
            key=lambda each: (not each.is_rounding, each.size),
            default=Deviation(0, 0, True, ""),
        )
        for name, value in expected.items()
    }


def differences(got: Outputs, expected: Outputs, min_tolerance: float = 0.0) -> dict[str, Deviation]:
    return {name: each for name, each in deviations(got, expected, min_tolerance).items() if not each.is_rounding}
