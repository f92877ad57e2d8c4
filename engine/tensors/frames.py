"""Named values as one block of bytes: a JSON header, then raw tensor data. Nothing is pickled."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from engine.tensors.dtypes import DTYPES, name_of
from engine.tensors.ports import Datum

MALFORMED = (TypeError, LookupError, AttributeError, OverflowError, RecursionError, struct.error)
"""What reading a header that is not as it should be may raise, besides `ValueError`."""
_MOST_AXES = 64
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 16
_PADDING = bytes(_ALIGNMENT)


def pack(values: Mapping[str, Datum], note: Any = None) -> bytes:
    """`note` is any JSON that travels with the values."""
    blocks: list[Any] = []
    header = orjson.dumps([note, {name: _describe(value, blocks) for name, value in values.items()}])
    header += b" " * (-(len(header) + _LENGTH.size) % _ALIGNMENT)
    return b"".join([_LENGTH.pack(len(header)), header, *blocks])


def _describe(value: Datum, blocks: list[Any]) -> Any:
    if isinstance(value, np.ndarray):
        dtype = name_of(value.dtype)
        if dtype == "string":
            return [dtype, value.shape, value.ravel().tolist()]
        blocks.append(value.ravel().view(np.uint8))
        if value.nbytes % _ALIGNMENT:
            blocks.append(_PADDING[value.nbytes % _ALIGNMENT :])
        return [dtype, value.shape]
    if isinstance(value, list):
        return ["sequence", [_describe(item, blocks) for item in value]]
    if isinstance(value, dict):
        return ["map", [[key, _describe(item, blocks)] for key, item in value.items()]]
    return None


def unpack(frame: bytes) -> tuple[dict[str, Datum], Any]:
    """The values and the note. Arrays are read-only views of `frame`. It raises `ValueError` for a malformed one."""
    try:
        return _unpack(frame)
    except MALFORMED as error:
        raise ValueError(f"A frame is malformed: {error!r}") from None


def count_of(shape: Any) -> int:
    """The items in a shape that another process sent. NumPy would take a negative size as "all that follows"."""
    if type(shape) is not list or len(shape) > _MOST_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("A shape must list sizes")
    return math.prod(shape)


def _unpack(frame: bytes) -> tuple[dict[str, Datum], Any]:
    offset: int = _LENGTH.size + _LENGTH.unpack_from(frame)[0]
    note, entries = orjson.loads(frame[_LENGTH.size : offset])

    def read(entry: Any) -> Datum:
        nonlocal offset
        if entry is None:
            return None
        kind, content = entry[0], entry[1]
        if kind == "sequence":
            return [read(item) for item in content]
        if kind == "map":
            return {key: read(item) for key, item in content}
        if kind == "string":
            if type(entry[2]) is not list or len(entry[2]) != count_of(content) or set(map(type, entry[2])) - {str}:
                raise ValueError("A tensor of strings must list as many as its shape holds")
            return np.array(entry[2], dtype=object).reshape(content)
        array = np.frombuffer(frame, DTYPES[kind], count_of(content), offset).reshape(content)
        offset += array.nbytes + -array.nbytes % _ALIGNMENT
        return array

    return {name: read(entry) for name, entry in entries.items()}, note
