"""The protocol's datatypes, and its binary form of a tensor."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from engine.tensors.dtypes import DTYPES, Array, is_float, name_of
from engine.tensors.ports import Port, invalid_input

DATATYPES = {
    "bool": "BOOL", "float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64", "string": "BYTES",
    **{f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_LENGTH = struct.Struct("<I")


def is_expressible(port: Port) -> bool:
    return port.kind == "tensor" and port.dtype in DATATYPES


def read_binary(name: str, dtype: str, shape: tuple[int, ...], data: memoryview) -> Array:
    """The size of a numeric tensor has been checked."""
    if dtype == "string":
        return _read_strings(name, math.prod(shape), data).reshape(shape)
    array = np.ndarray(shape, DTYPES[dtype], data)
    if dtype == "bool" and array.size and array.view(np.uint8).max() > 1:
        raise invalid_input(f"Input {name!r} expects BOOL, whose bytes are 0 or 1, but has others.")
    return array


def _read_strings(name: str, count: int, data: memoryview) -> Array:
    items: list[bytes] = []
    end = 0
    while len(items) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(bytes(data[start:end]))
    if len(items) != count or end != len(data):
        raise invalid_input(
            f"Input {name!r} must hold {count} strings, each a 4-byte little-endian length and then its bytes, "
            f"but its {len(data)} bytes do not."
        )
    try:
        return np.array([item.decode() for item in items], dtype=object)
    except UnicodeDecodeError:
        raise invalid_input(f"Input {name!r} expects UTF-8 text, but has other bytes.") from None


def write_binary(array: Array) -> Any:
    if not array.dtype.hasobject:
        return array.tobytes() if array.size < 4096 else array.ravel().view(np.uint8).data
    return b"".join(
        [part for text in array.flat for item in [text.encode()] for part in (_LENGTH.pack(len(item)), item)]
    )


def classify(array: Array, count: int) -> Array:
    """The highest scores of each row, as `score:index`."""
    rows = array.reshape(len(array), math.prod(array.shape[1:])) if array.ndim > 1 else array.reshape(1, array.size)
    if not array.size:  # it may have any number of rows
        return np.empty((len(rows), min(count, rows.shape[1]))[array.ndim < 2 :], object)
    if is_float(name_of(array.dtype)):
        rows, form = rows.astype(np.float64), "%f:%d"
        order = np.argsort(-rows, axis=1, kind="stable")[:, :count]
    else:
        form, order = "%d:%d", np.argsort(~rows, axis=1, kind="stable")[:, :count]
    pairs = zip(np.take_along_axis(rows, order, 1).ravel().tolist(), order.ravel().tolist(), strict=True)
    return np.array([form % pair for pair in pairs], dtype=object).reshape(order.shape[array.ndim < 2 :])
