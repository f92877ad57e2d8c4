"""Parses a large JSON body straight into arrays with simdjson, without making a Python object for each number."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import simdjson

from engine.tensors.dtypes import Array, is_float
from engine.tensors.json_in import MAX_RANK
from engine.tensors.ports import TensorSpec

_BYTES_PER_SEARCH = 512
"""One call of `find` takes as long as counting in this many bytes."""
_MAX_PLAIN_ITEMS, _MAX_PLAIN_DEPTH = 1 << 16, 4
_MAX_KEYS = 256
"""simdjson finds a key by linear search, so reading a larger object would take quadratic time."""


def read_bulk(body: bytes, read: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any] | None:
    """The result of `read(reader, document, *arguments)`, or None if anything in the body is unusual.

    After None, the caller uses the ordinary parser, which reports any error.
    """
    reader = BulkReader(body)
    try:
        request = read(reader, simdjson.Parser().parse(body), *arguments)
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError, AttributeError):
        return None
    return None if reader.missed_a_list() else request


class BulkReader:
    """Converts simdjson's values, and counts the opening brackets that they account for."""

    def __init__(self, body: bytes) -> None:
        self._body, self._brackets, self._plain_items = body, 0, 0

    @cached_property
    def _has_escapes(self) -> bool:
        """An escape may spell a bracket that the body's bytes do not show."""
        return b"\\u" in self._body

    def items(self, array: Any) -> Any:
        """A list that the caller iterates itself."""
        if not isinstance(array, simdjson.Array):
            raise TypeError
        self._brackets += 1
        return array

    def plain(self, value: Any, depth: int = 0) -> Any:
        """A small value, as ordinary Python objects."""
        if isinstance(value, str) and "[" in value and not self._has_escapes:
            self._brackets += value.count("[")
        if not isinstance(value, simdjson.Array | simdjson.Object):
            return value
        self._plain_items += len(value)
        if self._plain_items > _MAX_PLAIN_ITEMS or depth > _MAX_PLAIN_DEPTH:
            raise ValueError
        if isinstance(value, simdjson.Object):
            return {key: self.plain(item, depth + 1) for key, item in fields_of(value)}
        return [self.plain(item, depth + 1) for item in self.items(value)]

    def numbers(self, array: Any, dtype: str, max_rank: int = MAX_RANK) -> Array:
        """Nested lists of numbers as a float64 or int64 array, whichever suits `dtype`."""
        shape: list[int] = []
        level = [array]
        while True:
            (size,) = set(map(len, level))
            if dtype == "string" or len(shape) == min(max_rank, MAX_RANK) or set(map(type, level)) != {simdjson.Array}:
                raise ValueError
            shape.append(size)
            self._brackets += len(level)
            if not size or not isinstance(level[0][0], simdjson.Array):
                break
            level = [row for rows in level for row in rows]
        code, wide = ("d", np.float64) if is_float(dtype) else ("i", np.int64)
        flat = np.frombuffer(array.as_buffer(of_type=code), wide)
        if flat.size != math.prod(shape):
            raise ValueError
        return flat.reshape(shape)

    def missed_a_list(self) -> bool:
        """`as_buffer` silently flattens a list among a row's numbers, which leaves a bracket unaccounted for."""
        body, brackets = self._body, self._brackets
        if brackets > len(body) // _BYTES_PER_SEARCH:
            return bool(np.count_nonzero(np.frombuffer(body, np.uint8) == ord("[")) > brackets)
        position = body.find(b"[")
        while position >= 0 and brackets:
            position, brackets = body.find(b"[", position + 1), brackets - 1
        return position >= 0


def fields_of(document: Any) -> list[tuple[str, Any]]:
    """Like `items()`, but leaves arrays unconverted. It refuses a repeated key, on which parsers differ."""
    if len(document) > _MAX_KEYS or len(set(keys := list(document))) != len(keys):
        raise ValueError
    return [(key, document[key]) for key in keys]


def parse_bulk(body: bytes, specs_of: Callable[[str], Sequence[TensorSpec]]) -> dict[str, Any] | None:
    """An `/infer` body with each tensor's data as an array. `specs_of` gives the inputs of the model that it names."""
    return read_bulk(body, _read_request, specs_of)


def _read_request(reader: BulkReader, document: Any, specs_of: Callable[[str], Sequence[TensorSpec]]) -> dict[str, Any]:
    if not isinstance(document["model"], str):
        raise TypeError
    specs, inputs = {spec.name: spec for spec in specs_of(document["model"])}, document["inputs"]
    request = {key: reader.plain(value) for key, value in fields_of(document) if key != "inputs"}
    if isinstance(inputs, simdjson.Object) and set(inputs) <= specs.keys():
        request["inputs"] = {name: _read_input(reader, value, specs[name]) for name, value in fields_of(inputs)}
    else:
        (spec,) = [spec for spec in specs.values() if not spec.optional] or specs.values()
        request["inputs"] = _read_input(reader, inputs, spec)
    return request


def _read_input(reader: BulkReader, value: Any, spec: TensorSpec) -> Any:
    if spec.kind == "sequence" and value is not None:
        return [_read_input(reader, item, replace(spec, kind="tensor")) for item in reader.items(value)]
    if spec.kind != "tensor" and value is not None:
        raise TypeError
    if isinstance(value, simdjson.Object):
        fields = fields_of(value)
        return {key: _read_input(reader, item, spec) if key == "data" else reader.plain(item) for key, item in fields}
    return reader.numbers(value, spec.dtype) if isinstance(value, simdjson.Array) else value
