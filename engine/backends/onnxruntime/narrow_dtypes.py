"""Inputs and outputs of the dtypes that NumPy lacks, which ONNX Runtime's Python binding cannot pass as arrays."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.tensors.dtypes import DTYPES, Array
from engine.tensors.protobuf import field, fields, parts

NARROW_DTYPES = {
    16: "bfloat16", 17: "float8e4m3fn", 18: "float8e4m3fnuz", 19: "float8e5m2", 20: "float8e5m2fnuz",
    21: "uint4", 22: "int4", 24: "float8e8m0", 25: "uint2", 26: "int2",
}  # fmt: skip
"""By ONNX's number for each. float32 holds all their values exactly."""
_CODES = {DTYPES[name]: code for code, name in NARROW_DTYPES.items()}
_BITS = {DTYPES[name]: int(name[-1]) for name in NARROW_DTYPES.values() if "int" in name}

# Field numbers and constants of onnx.proto.
_GRAPH, _GRAPH_NODE, _GRAPH_OUTPUT = 7, 1, 12
_NAME, _TYPE, _TENSOR_TYPE, _ELEMENT_TYPE = 1, 2, 1, 1
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP, _NODE_ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_INT, _ATTRIBUTE_KIND, _KIND_INT, _FLOAT = 3, 20, 2, 1


def to_feed(array: Array) -> Any:
    if array.dtype not in _CODES:
        return array
    memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if bits := _BITS.get(array.dtype):  # ONNX packs these, lowest bits first
        memory = np.packbits(np.unpackbits(memory[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, _CODES[array.dtype])
    if memory.size:
        ctypes.memmove(value.data_ptr(), memory.ctypes.data, memory.nbytes)
    return value


def wide_name(output: str) -> str:
    return f"{output} as float32"


def with_wide_outputs(model: bytes) -> tuple[bytes, dict[str, np.dtype[Any]]]:
    """The model with a float32 copy of each narrow output, and the dtypes of those outputs.

    Reading them as raw memory instead would rule out strings and sequences anywhere else among the inputs and outputs.
    """
    narrow = {
        str(name, "utf-8"): DTYPES[NARROW_DTYPES[code]]
        for output in parts(memoryview(model), _GRAPH, _GRAPH_OUTPUT)
        for name in parts(output, _NAME)
        for tensor in parts(output, _TYPE, _TENSOR_TYPE)
        for number, code in fields(tensor)
        if number == _ELEMENT_TYPE and isinstance(code, int) and code in NARROW_DTYPES
    }
    # Protobuf merges a message that follows another into it.
    return model + b"".join(field(_GRAPH, _widening(name)) for name in narrow), narrow


def _widening(output: str) -> bytes:
    wide = wide_name(output).encode()
    to_float = field(_NAME, b"to") + field(_ATTRIBUTE_INT, _FLOAT) + field(_ATTRIBUTE_KIND, _KIND_INT)
    node = field(_NODE_INPUT, output.encode()) + field(_NODE_OUTPUT, wide) + field(_NODE_OP, b"Cast")
    port = field(_NAME, wide) + field(_TYPE, field(_TENSOR_TYPE, field(_ELEMENT_TYPE, _FLOAT)))
    return field(_GRAPH_NODE, node + field(_NODE_ATTRIBUTE, to_float)) + field(_GRAPH_OUTPUT, port)
