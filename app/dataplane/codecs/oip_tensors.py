"""Tensors in the Open Inference Protocol: datatypes, the binary form, and Triton's reshaping and classification."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.errors import Code, GraphferryError
from engine.tensors.dtypes import DTYPES, Array, is_float, name_of
from engine.tensors.ports import TensorSpec, invalid_input, show_shape
from engine.tensors.triton_config import FREE, reshaped

DATATYPES = {
    "bool": "BOOL", "float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64", "string": "BYTES",
    **{f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_LENGTH = struct.Struct("<I")


def is_expressible(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and spec.dtype in DATATYPES


def config_type(dtype: str) -> str:
    """The dtype as a config.pbtxt spells it."""
    return "TYPE_STRING" if dtype == "string" else f"TYPE_{DATATYPES.get(dtype, 'INVALID')}"


def read_binary(name: str, dtype: str, shape: tuple[int, ...], data: memoryview) -> Array:
    """For a numeric tensor, the caller has checked that `data` has the right length."""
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


def reshape_output(name: str, array: Array, reshape: Sequence[int], dims: Sequence[int], has_batch_axis: bool) -> Array:
    """Reshapes an output from the model's shape, `reshape`, to the `dims` that its Triton config declares."""
    sizes = array.shape[has_batch_axis:]
    if array.ndim != has_batch_axis + len(reshape) or any(
        n not in (FREE, size) for n, size in zip(reshape, sizes, strict=True)
    ):
        raise GraphferryError(
            Code.MODEL_FAILED,
            f"Output {name!r} has the shape {show_shape(array.shape)}, which does not fit the reshape "
            f"{show_shape(reshape)} in its config.pbtxt.",
        )
    return array.reshape(reshaped(array.shape, reshape, dims, has_batch_axis))


def classify(array: Array, count: int, has_batch_axis: bool, labels: Sequence[str]) -> Array:
    """The top scores as `score:index` or `score:index:label`, for each row if there is a batch axis."""
    batch = array.shape[:has_batch_axis]
    width = math.prod(array.shape[len(batch) :])
    if not array.size:  # an empty tensor may have a huge number of rows
        return np.empty((*batch, min(count, width)), object)
    rows = array.reshape(-1, width)
    if is_float(name_of(array.dtype)):
        rows, form = rows.astype(np.float64), "%f:%d"
        order = np.argsort(-rows, axis=1, kind="stable")[:, :count]
    else:
        form, order = "%d:%d", np.argsort(~rows, axis=1, kind="stable")[:, :count]
    pairs = zip(np.take_along_axis(rows, order, 1).ravel().tolist(), order.ravel().tolist(), strict=True)
    texts = [form % (score, i) + (f":{labels[i]}" if i < len(labels) and labels[i] else "") for score, i in pairs]
    return np.array(texts, dtype=object).reshape(*batch, -1)
