"""Reads a set of arguments from a file: `.npz`, `.npy`, JSON or CSV, recognised by content."""

from __future__ import annotations

import io
import math
import re
import sys
import zipfile
from collections.abc import Collection, Sequence
from itertools import count, takewhile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from engine.errors import Code, GraphferryError, summarise
from engine.tensors.dtypes import Array, name_of
from engine.tensors.file_kinds import SEND_TEXT, refuse_media
from engine.tensors.json_in import decode_text, parse_json
from engine.tensors.ports import invalid_input, show_shape
from engine.tensors.tables import is_table, read_table

NUMPY_MAGIC = (npy.MAGIC_PREFIX, b"PK")
REQUEST_KEYS = frozenset(("model", "inputs", "outputs", "timeout"))
_MAX_ARRAYS = 4096
_PROSE = re.compile(r"""(?!\S+\.(?:json|np[yz]|csv|tsv)\s*\Z)[\s#"]*[^\W_][^\x00-\x08\ufffd]*\ufffd?\Z""")
"""Text that starts with a word, and is not a file's name."""


def read_arguments(content: bytes, names: Sequence[str], what: str, limit_mb: int | None = None) -> Any:
    """What `/infer` takes as `inputs`, with arrays in place of lists where the file held arrays."""
    given = read_file(content, what, limit_mb)
    if not content.startswith(NUMPY_MAGIC):
        return inputs_of(given, names)
    if not isinstance(given, dict):
        return given
    positions = dict(zip(unnamed_arrays(given, names), names, strict=False))
    return {positions.get(key, key): array for key, array in given.items()}


def inputs_of(parsed: Any, names: Collection[str]) -> Any:
    """The `inputs` of JSON that is a whole `/infer` request, and any other JSON as it is.

    A model's own inputs may have the names of a request's fields, and `names` tells the two apart.
    """
    if not isinstance(parsed, dict) or "inputs" not in parsed:
        return parsed
    roots = {name.partition(".")[0] for name in names}
    if "inputs" not in roots:
        is_request = parsed.keys() <= REQUEST_KEYS or not any("." in name for name in names)
    else:
        is_nested = isinstance(parsed["inputs"], dict) and "inputs" in parsed["inputs"] and "inputs.inputs" not in names
        is_request = parsed.keys() <= REQUEST_KEYS and (is_nested or not parsed.keys() <= roots)
    if is_request and parsed.get("sequence"):
        raise invalid_input("A request with 'sequence' cannot be given as a file. Send it as the JSON body of /infer.")
    return parsed["inputs"] if is_request else parsed


def unnamed_arrays(given: Collection[str], names: Collection[str]) -> list[str]:
    """The keys that `np.savez` gave to arrays by position, in order. An input may itself be named like one."""
    keys = list(takewhile(given.__contains__, (f"arr_{position}" for position in count())))
    return [] if {*keys} <= {*names} else keys


def read_file(content: bytes, what: str, limit_mb: int | None = None) -> Any:
    """JSON, an array, or arrays by name. `limit_mb` is `--max-body-mb`, and bounds what the file expands to."""
    if not content.startswith(NUMPY_MAGIC):
        return _read_text(content, what)
    try:
        if content.startswith(npy.MAGIC_PREFIX):
            return _read_array(io.BytesIO(content), len(content), what, limit_mb)
        return _read_zip(zipfile.ZipFile(io.BytesIO(content)), what, limit_mb)
    except GraphferryError:
        raise
    except Exception as error:  # NumPy's header parser and zipfile raise many kinds
        raise invalid_input(
            f"{what} cannot be read as NumPy arrays: {summarise(error)}. Write it with np.savez(file, x=array)."
        ) from None


def _read_text(content: bytes, what: str) -> Any:
    refuse_media(content, what)
    if is_table(content):
        return read_table(content, what)
    try:
        return parse_json(content, f"{what} is not .npz or .npy, so it")
    except GraphferryError:
        if _PROSE.match(decode_text(content[:256], "replace")):
            raise invalid_input(f"{what} is text, and not a tensor in JSON, .npy, .npz or CSV. {SEND_TEXT}") from None
        raise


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
