"""What a conversion learns from a form's `inputs`, apart from their values."""

from __future__ import annotations

import hashlib
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

_TENSOR_KEYS = {"dtype", "shape", "data"}
_NON_FINITE = {"NaN", "Infinity", "-Infinity"}


class Outline(NamedTuple):
    """Two digests."""

    types: str
    """Of the names, dtypes and ranks."""
    sizes: str
    """Of those and the shapes."""


def outline_of(inputs: Any) -> Outline:
    sizes: list[Any] = []
    types = _types(inputs, sizes)
    return Outline(*(hashlib.sha256(ascii(each).encode()).hexdigest() for each in (types, (types, sizes))))


def _types(value: Any, sizes: list[Any]) -> Any:
    """Adds the shapes to `sizes`. It takes anything, since the model's ports say later what is wrong."""
    if isinstance(value, np.ndarray):
        sizes.append(value.shape)
        return "string" if value.dtype.kind in "US" else value.dtype.name, value.ndim
    if isinstance(value, dict):
        if "data" not in value or not value.keys() <= _TENSOR_KEYS or not isinstance(value.get("dtype", ""), str):
            return [(key, _types(item, sizes)) for key, item in sorted(value.items())]
        shape, data = value.get("shape"), _types(value["data"], sizes)
        sizes.append(shape if isinstance(shape, list) else _types(shape, sizes))
        return value.get("dtype"), len(shape) if isinstance(shape, list) else "shape" in value, data
    rank, level = 0, [value]
    while (kinds := set(map(type, level))) == {list}:
        sizes.append(sorted(set(map(len, level))))
        rank, level = rank + 1, list(chain.from_iterable(level))
    if kinds & {list, dict}:  # a sequence of tensors, or a tuple
        return rank, [_types(item, sizes) for item in level]
    if str in kinds and _NON_FINITE.issuperset(item for item in level if type(item) is str):
        kinds = kinds - {str} | {float}
    return rank, sorted(kind.__name__ for kind in (kinds - {int} if float in kinds else kinds))
