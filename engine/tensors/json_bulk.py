"""Parses a large inference body straight into arrays, without a Python object for each number."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import simdjson

from engine.tensors.dtypes import Array, is_float
from engine.tensors.json_in import MAX_RANK
from engine.tensors.ports import TensorSpec

_BYTES_PER_SEARCH = 512
"""One call of `find` takes as long as counting in this many bytes."""


def parse_bulk(body: bytes, ports_of: Callable[[str], Sequence[TensorSpec]]) -> dict[str, Any] | None:
    """The body with each tensor's data as an array, or None where anything is unusual.

    After None, the ordinary parser reads the body and words any error.
    """
    try:
        return _Reader().request(body, ports_of)
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError, AttributeError):
        return None


def hides_a_list(text: bytes, lists: int) -> bool:
    """`as_buffer` flattens a list that stands among a row's numbers, which leaves a bracket unaccounted for."""
    if lists > len(text) // _BYTES_PER_SEARCH:
        return bool(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("[")) > lists)
    position = text.find(b"[")
    while position >= 0 and lists:
        position, lists = text.find(b"[", position + 1), lists - 1
    return position >= 0


class _Reader:
    def __init__(self) -> None:
        self.lists = 0

    def request(self, body: bytes, ports_of: Callable[[str], Sequence[TensorSpec]]) -> dict[str, Any] | None:
        document: Any = simdjson.Parser().parse(body)
        if not isinstance(document["model"], str):
            return None
        ports = {port.name: port for port in ports_of(document["model"])}
        request = {key: self.plain(value) for key, value in fields_of(document) if key != "inputs"}
        inputs = document["inputs"]
        if isinstance(inputs, simdjson.Object) and set(inputs) <= ports.keys():
            request["inputs"] = {name: self.tensor(value, ports[name]) for name, value in fields_of(inputs)}
        else:
            (port,) = [port for port in ports.values() if not port.optional] or ports.values()
            request["inputs"] = self.tensor(inputs, port)
        return None if hides_a_list(body, self.lists) else request

    def tensor(self, value: Any, port: TensorSpec) -> Any:
        if port.kind == "sequence" and isinstance(value, simdjson.Array):
            self.lists += 1
            return [self.tensor(item, replace(port, kind="tensor")) for item in value]
        if port.kind != "tensor" and value is not None:
            raise TypeError
        if isinstance(value, simdjson.Object):
            return {
                key: self.tensor(item, port) if key == "data" else self.plain(item) for key, item in fields_of(value)
            }
        return self.numbers(value, port.dtype) if isinstance(value, simdjson.Array) else value

    def numbers(self, array: Any, dtype: str) -> Array:
        shape: list[int] = []
        level = [array]
        while True:
            (size,) = set(map(len, level))
            if size == 0 or len(shape) == MAX_RANK or set(map(type, level)) != {simdjson.Array}:
                raise ValueError
            shape.append(size)
            self.lists += len(level)
            if not isinstance(level[0][0], simdjson.Array):
                break
            level = [row for rows in level for row in rows]
        code, wide = ("d", np.float64) if is_float(dtype) else ("i", np.int64)
        flat = np.frombuffer(array.as_buffer(of_type=code), wide)
        if flat.size != math.prod(shape):
            raise ValueError
        return flat.reshape(shape)

    def plain(self, value: Any) -> Any:
        if isinstance(value, simdjson.Array):
            self.lists += 1
            return value.as_list()
        return value.as_dict() if isinstance(value, simdjson.Object) else value


def fields_of(document: Any) -> list[tuple[str, Any]]:
    """Like `items()`, which would turn every array into Python lists. Parsers differ on a repeated key."""
    keys = list(document)
    if len(set(keys)) != len(keys):
        raise ValueError
    return [(key, document[key]) for key in keys]
