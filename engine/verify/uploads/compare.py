"""How far apart the results of two runs are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from engine.tensors.dtypes import Array
from engine.verify.uploads.feeds import is_float

Results = Mapping[str, Any]
ROUNDING = {"float64": 1e-7, "float32": 3e-4, "float16": 5e-3, "bfloat16": 3e-2}


class Gap(NamedTuple):
    """The largest difference in one output. It is infinite where shapes, texts or the places of NaN differ."""

    size: float
    scale: float
    """The mean magnitude of what was expected."""
    is_rounding: bool
    account: str
    """Has a place for the name of each side."""


def _pairs(got: Any, expected: Any) -> Iterator[tuple[Array, Array]]:
    """The tensors in sequences and maps. Where the two differ in form, tensors that describe the forms."""
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        for pair in zip(got, expected, strict=True):
            yield from _pairs(*pair)
    elif isinstance(got, np.ndarray) and isinstance(expected, np.ndarray) and got.shape == expected.shape:
        yield got, expected
    elif got is not None or expected is not None:
        yield np.array(_form(got)), np.array(_form(expected))


def _form(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"shape {list(value.shape)}"
    return "nothing" if value is None else f"{len(value)} items"


@np.errstate(all="ignore")
def _gap(got: Array, expected: Array, least_rounding: float) -> Gap:
    if expected.dtype.kind in "OUS":
        errors, allowed, scale = np.where(got == expected, 0, math.inf), 0.0, 0.0
    else:
        ours, theirs = got.astype(np.float64), expected.astype(np.float64)
        magnitudes = np.nan_to_num(np.abs(theirs), nan=0, posinf=0)
        scale = float(magnitudes.mean())
        errors, allowed = np.nan_to_num(np.abs(ours - theirs), nan=math.inf, posinf=math.inf), 0.0
        if is_float(expected):
            errors = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, errors)
            allowed = max(ROUNDING.get(expected.dtype.name, ROUNDING["bfloat16"]), least_rounding) * (
                magnitudes + scale
            )
        else:  # float64 does not tell large integers apart
            errors = np.where(got == expected, 0, np.maximum(errors, 1))
    worst = int(np.argmax(errors - allowed))
    place = f"at {[int(i) for i in np.unravel_index(worst, expected.shape)]} " if expected.ndim else ""
    values = [str(array.flat[worst]).replace("{", "{{").replace("}", "}}") for array in (expected, got)]
    account = f"{place}{{}} gives {values[0]} and {{}} gives {values[1]}"
    return Gap(float(errors.max()), scale, bool((errors <= allowed).all()), account)


def gaps(got: Results, expected: Results, least_rounding: float = 0.0) -> dict[str, Gap]:
    """For each expected output. `least_rounding` is that of the narrowest float that the graph computes in."""
    return {
        name: max(
            (_gap(*pair, least_rounding) for pair in _pairs(got[name], value) if pair[1].size),
            key=lambda gap: (not gap.is_rounding, gap.size),
            default=Gap(0, 0, True, ""),
        )
        for name, value in expected.items()
    }


def differences(got: Results, expected: Results, least_rounding: float = 0.0) -> dict[str, Gap]:
    return {name: gap for name, gap in gaps(got, expected, least_rounding).items() if not gap.is_rounding}
