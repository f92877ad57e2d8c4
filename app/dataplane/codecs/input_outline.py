"""Summarises the names, dtypes and shapes of a form's `inputs`, to find a stored conversion that suits them."""

from __future__ import annotations

import hashlib
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from engine.tensors.dtypes import parse_dtype
from engine.tensors.json_in import NON_FINITE, TENSOR_KEYS


class Outline(NamedTuple):
    types: str
    """A digest of the names, dtypes and ranks."""
    sizes: str
    """A digest of the names, dtypes and shapes."""
    wide: list[str]
    """Which of float64 and int64 the tensors have. If PyTorch refuses those, a conversion tries float32."""


def outline_of(inputs: Any) -> Outline:
    reader = _Outliner()
    types = reader.types(inputs)
    return Outline(_digest(types), _digest((types, reader.sizes)), sorted({"float64", "int64"} & reader.dtypes))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


class _Outliner:
    """Accepts any value. Errors are reported later, when the inputs are checked against the model."""

    def __init__(self) -> None:
        self.sizes: list[Any] = []
        self.dtypes: set[str | None] = set()
        """Of the tensors that are not scalars."""

    def types(self, value: Any, declared: str | None = None) -> Any:
        if isinstance(value, np.ndarray):
            self.sizes.append(value.shape)
            self.dtypes.add(value.dtype.name if value.ndim else None)
            return "string" if value.dtype.kind in "US" else value.dtype.name, value.ndim
        if not isinstance(value, dict):
            return self._nested(value, declared)
        if "data" not in value or not value.keys() <= TENSOR_KEYS or not isinstance(value.get("dtype", ""), str):
            return [(key, self.types(item)) for key, item in sorted(value.items())]
        shape, dtype = value.get("shape"), value.get("dtype")
        self.sizes.append(shape)
        rank = len(shape) if isinstance(shape, list) else self.types(shape)
        return dtype, rank, self.types(value["data"], parse_dtype(dtype))

    def _nested(self, value: Any, declared: str | None) -> Any:
        rank, level = 0, [value]
        while (kinds := set(map(type, level))) == {list}:
            self.sizes.append(sorted(set(map(len, level))))
            rank, level = rank + 1, list(chain.from_iterable(level))
        if kinds & {list, dict}:  # a sequence of tensors, or a tuple
            return rank, [self.types(item) for item in level]
        if rank:
            self.dtypes.add(declared or ("int64" if kinds == {int} else None))
        if str in kinds and all(item in NON_FINITE for item in level if type(item) is str):
            kinds = kinds - {str} | {float}
        return rank, declared or sorted(kind.__name__ for kind in (kinds - {int} if float in kinds else kinds))
