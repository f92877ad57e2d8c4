"""Serialises named values for another process: a length, a JSON header, then raw tensor data. Nothing is pickled."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from engine.tensors.dtypes import DTYPES, name_of
from engine.tensors.ports import Datum

_MALFORMED = (TypeError, LookupError, AttributeError, OverflowError, RecursionError, struct.error)
"""What reading a malformed frame may raise, besides `ValueError`."""
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 16
_MAX_AXES = 64
_MAX_COPIED_BYTES = 1 << 16
_MAX_BLOCKS = 256
"""More are joined, since each may cost a system call."""
_MAX_CACHED_HEADER_BYTES = 2048
_Reader = Callable[[Any], Datum]
"""Takes one value out of a frame."""


def to_buffers(values: Mapping[str, Datum], metadata: Any = None) -> list[Any]:
    """A frame, in pieces so that large arrays are not copied. `metadata` is any JSON to send with the values."""
    blocks: list[Any] = []
    header = orjson.dumps((metadata, {name: _describe(value, blocks) for name, value in values.items()}))
    header += b" " * (-(_LENGTH.size + len(header)) % _ALIGNMENT)
    return [_LENGTH.pack(len(header)) + header, *(blocks if len(blocks) <= _MAX_BLOCKS else [b"".join(blocks)])]


def _describe(value: Datum, blocks: list[Any]) -> Any:
    """The value's entry in the header. Its raw data is appended to `blocks`."""
    if isinstance(value, np.ndarray):
        dtype, size = name_of(value.dtype), value.nbytes
        if dtype == "string":
            return dtype, value.shape, value.ravel().tolist()
        blocks.append(value.tobytes() if size < _MAX_COPIED_BYTES else value.ravel().view(np.uint8).data)
        if padding := -size % _ALIGNMENT:
            blocks.append(bytes(padding))
        return dtype, value.shape
    if isinstance(value, list):
        return "sequence", [_describe(item, blocks) for item in value]
    if isinstance(value, dict):
        return "map", [(key, _describe(item, blocks)) for key, item in value.items()]
    return None


def unpack(frame: Any) -> tuple[dict[str, Datum], Any]:
    """The values, whose numeric arrays are views of `frame`, and the metadata. Raises `ValueError` if malformed."""
    try:
        header = bytes(frame[_LENGTH.size : _LENGTH.size + _LENGTH.unpack_from(frame)[0]])
        readers, metadata = (_cached_header if len(header) <= _MAX_CACHED_HEADER_BYTES else _parse_header)(header)
        return {name: read(frame) for name, read in readers}, metadata
    except _MALFORMED as error:
        raise ValueError(f"A frame is malformed: {error!r}") from None


def _count_of(shape: Any) -> int:
    """The number of items in an untrusted shape. NumPy would take a negative size as "all that follows"."""
    if type(shape) is not list or len(shape) > _MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("A shape must list sizes")
    return math.prod(shape)


def _parse_header(header: bytes) -> tuple[list[tuple[str, _Reader]], Any]:
    metadata, entries = orjson.loads(header)
    end = _LENGTH.size + len(header)

    def reader(entry: Any) -> _Reader:
        nonlocal end
        if entry is None:
            return lambda _: None
        kind, content = entry[0], entry[1]
        if kind == "sequence":
            items = [reader(item) for item in content]
            return lambda frame: [read(frame) for read in items]
        if kind == "map":
            pairs = [(key, reader(item)) for key, item in content]
            return lambda frame: {key: read(frame) for key, read in pairs}
        if kind == "string":  # never from raw bytes, which NumPy would take as pointers to objects
            if type(entry[2]) is not list or len(entry[2]) != _count_of(content) or set(map(type, entry[2])) - {str}:
                raise ValueError("A tensor of strings must list as many as its shape holds")
            return lambda _: np.array(entry[2], dtype=object).reshape(content)
        dtype, start = DTYPES[kind], end
        size = _count_of(content) * dtype.itemsize
        end += size + -size % _ALIGNMENT
        return lambda frame: np.ndarray(content, dtype, frame, start)

    return [(name, reader(entry)) for name, entry in entries.items()], metadata


_cached_header = lru_cache(maxsize=1024)(_parse_header)
