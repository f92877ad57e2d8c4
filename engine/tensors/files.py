"""Reads a set of arguments from a file: `.npz`, `.npy` or JSON, recognised by content."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.errors import Code, GraphferryError, summarise
from engine.tensors.dtypes import Array
from engine.tensors.json_in import parse_json
from engine.tensors.ports import invalid_input


def read_arguments(content: bytes, names: Sequence[str], what: str, limit_mb: int = 2048) -> Any:
    """What `/infer` takes as `inputs`, with arrays in place of lists where the file held arrays."""
    if not content.startswith((b"\x93NUMPY", b"PK")):
        parsed = parse_json(content, f"{what} is not .npz or .npy, so it")
        is_whole_request = isinstance(parsed, dict) and "inputs" in parsed and "inputs" not in names
        return parsed["inputs"] if is_whole_request else parsed
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _native(loaded)
        if sum(entry.file_size for entry in loaded.zip.infolist()) > limit_mb << 20:
            raise GraphferryError(Code.TOO_LARGE, f"{what} expands to more than {limit_mb} MiB. Send smaller tensors.")
        arrays = {key: _native(loaded[key]) for key in loaded.files}
    except GraphferryError:
        raise
    except Exception as error:  # NumPy's header parser and zipfile raise many kinds
        raise invalid_input(
            f"{what} cannot be read as NumPy arrays: {summarise(error)}. Write it with np.savez(file, x=array)."
        ) from None
    positions = {f"arr_{i}": name for i, name in enumerate(names)}
    return {key if key in names else positions.get(key, key): array for key, array in arrays.items()}


def _native(array: object) -> Array:
    if not isinstance(array, np.ndarray):
        raise ValueError("the zip holds files other than arrays")
    return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
