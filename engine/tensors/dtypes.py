"""Dtype names as the API spells them, and the NumPy dtype behind each."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_NUMPY_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
_ML_DTYPES_NAMES = {
    "bfloat16": "bfloat16",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float8e8m0": "float8_e8m0fnu",
    "float4e2m1": "float4_e2m1fn",
    "int4": "int4",
    "uint4": "uint4",
    "int2": "int2",
    "uint2": "uint2",
}

DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NUMPY_NAMES},
    **{name: np.dtype(getattr(ml_dtypes, source)) for name, source in _ML_DTYPES_NAMES.items()},
    "string": np.dtype(object),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIASES = {
    "float": "float32", "fp32": "float32", "double": "float64", "fp64": "float64",
    "half": "float16", "fp16": "float16", "bf16": "bfloat16", "long": "int64", "short": "int16",
    "boolean": "bool", "str": "string", "bytes": "string",
    "f16": "float16", "f32": "float32", "f64": "float64", "i32": "int32", "i64": "int64", "bool_": "bool",
}  # fmt: skip


def name_of(dtype: np.dtype[Any]) -> str:
    return _NAMES.get(dtype) or ("string" if dtype.kind in "US" else dtype.name)


def parse_dtype(text: object) -> str | None:
    """The API's name for a dtype as people type it (`FP32`, `torch.float32`), or None."""
    if not isinstance(text, str):
        return None
    name = text.strip().lower().rpartition(".")[2].removeprefix("tensor(").removesuffix(")").removeprefix("type_")
    name = _ALIASES.get(name, name)
    return name if name in DTYPES else None


def is_float(name: str) -> bool:
    return "float" in name


def is_integer(name: str) -> bool:
    return "int" in name
