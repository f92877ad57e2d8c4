"""Writes tensors as strict JSON."""

from __future__ import annotations

import math
from itertools import takewhile
from typing import Any

import numpy as np
import orjson

from engine.tensors.dtypes import Array, is_float, name_of
from engine.tensors.ports import Datum

_MAX_EMPTY_ROWS = 1 << 16
NATIVE_DTYPES = frozenset(np.dtype(code) for code in "?bhilqBHILQfd")
"""Those that orjson writes as they are."""


def write_datum(value: Datum) -> Any:
    """A structure for `orjson.dumps`, with each tensor's data already written."""
    if isinstance(value, np.ndarray):
        return {"dtype": name_of(value.dtype), "shape": value.shape, "data": orjson.Fragment(write_data(value))}
    if isinstance(value, list):
        return [write_datum(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _write_entry(item) for key, item in value.items()}
    return None


def _write_entry(value: Datum) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return orjson.Fragment(write_data(value))
    return write_datum(value)


def write_data(array: Array) -> bytes:
    """Nested lists, with non-finite values as the strings "NaN", "Infinity" and "-Infinity"."""
    if array.dtype not in NATIVE_DTYPES or not array.size:
        if array.size == 0 and math.prod(takewhile(bool, array.shape)) > _MAX_EMPTY_ROWS:
            return b"[]"  # in place of a huge number of empty lists; the tensor's `shape` is sent too
        if array.dtype.kind in "OU" or array.size == 0:
            return orjson.dumps(array.tolist())
        floating = is_float(name_of(array.dtype))
        if array.dtype.kind not in "biuf" or (floating and array.itemsize < 4):
            array = array.astype(np.float32 if floating else np.int8)
    if array.ndim == 0:
        return write_data(array.reshape(1))[1:-1]
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if 110 not in text:  # the n of null; a byte is found sooner than a string
        return text
    # orjson writes every non-finite value as null, in order.
    non_finite = array[~np.isfinite(array)]
    words = np.where(np.isnan(non_finite), b'"NaN"', np.where(non_finite > 0, b'"Infinity"', b'"-Infinity"'))
    return text.replace(b"null", b"%b") % tuple(words.tolist())
