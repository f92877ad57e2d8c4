"""Reads a set of arguments from a file: `.npz`, `.npy` or JSON, recognised by content."""

from __future__ import annotations

import io
import math
import sys
import zipfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from engine.errors import Code, GraphferryError, summarise
from engine.tensors.dtypes import Array, name_of
from engine.tensors.json_in import parse_json
from engine.tensors.ports import invalid_input, show_shape

NUMPY_MAGIC = (npy.MAGIC_PREFIX, b"PK")
_MAX_ARRAYS = 4096


def read_arguments(content: bytes, names: Sequence[str], what: str, limit_mb: int | None = None) -> Any:
    """What `/infer` takes as `inputs`, with arrays in place of lists where the file held arrays.

    `limit_mb` is `--max-body-mb`, and bounds what the file expands to.
    """
    if not content.startswith(NUMPY_MAGIC):
        parsed = parse_json(content, f"{what} is not .npz or .npy, so it")
        is_whole_request = isinstance(parsed, dict) and "inputs" in parsed and "inputs" not in names
        return parsed["inputs"] if is_whole_request else parsed
    try:
        if content.startswith(npy.MAGIC_PREFIX):
            return _read_array(io.BytesIO(content), len(content), what, limit_mb)
        arrays = _read_zip(zipfile.ZipFile(io.BytesIO(content)), what, limit_mb)
    except GraphferryError:
        raise
    except Exception as error:  # NumPy's header parser and zipfile raise many kinds
        raise invalid_input(
            f"{what} cannot be read as NumPy arrays: {summarise(error)}. Write it with np.savez(file, x=array)."
        ) from None
    positions = {f"arr_{i}": name for i, name in enumerate(names)}
    return {key if key in names else positions.get(key, key): array for key, array in arrays.items()}


def _read_zip(archive: zipfile.ZipFile, what: str, limit_mb: int | None) -> dict[str, Array]:
    entries = archive.infolist()
    if len(entries) > _MAX_ARRAYS:
        raise ValueError(f"the zip has more than {_MAX_ARRAYS} entries")
    _check_expansion(sum(entry.file_size for entry in entries), what, limit_mb)
    arrays = {}
    for entry in entries:
        # zipfile expands other compression methods without bound, whatever size the entry declares.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("the zip is compressed by another method than deflate")
        with archive.open(entry) as file:
            if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                raise ValueError("the zip holds files other than arrays")
            arrays[entry.filename.removesuffix(".npy")] = _read_array(file, entry.file_size, what, limit_mb)
    return arrays


def _read_array(file: IO[bytes], file_size: int, what: str, limit_mb: int | None) -> Array:
    """NumPy allocates what the header declares before it reads, so that is checked first."""
    file.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    size = math.prod(shape) * max(dtype.itemsize, 1)
    _check_expansion(size, what, limit_mb)
    if size > file_size - file.tell() and not dtype.hasobject:
        raise ValueError(f"it declares shape {show_shape(shape)}, but is cut off before that many values")
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    array = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
    unit, max_value = {"U": (np.uint32, sys.maxunicode), "b": (np.uint8, 1)}.get(dtype.kind, (None, 0))
    if unit and array.nbytes and array.ravel().view(unit).max() > max_value:
        raise ValueError(f"it holds bytes that are no {name_of(dtype)}")
    return array


def _check_expansion(size: int, what: str, limit_mb: int | None) -> None:
    max_mb, remedy = (limit_mb, ", or raise --max-body-mb") if limit_mb else (2048, "")
    if size > max_mb << 20:
        detail = f"{what} expands to more than {max_mb} MiB. Send smaller tensors{remedy}."
        raise GraphferryError(Code.TOO_LARGE, detail)
