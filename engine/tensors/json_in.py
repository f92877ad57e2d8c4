"""Reads tensors from JSON, refusing any value that would change on the way in."""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np
import orjson

from engine.errors import Code, GraphferryError, excerpt
from engine.tensors.dtypes import DTYPES, Array, is_float, is_integer, name_of, parse_dtype
from engine.tensors.nesting import unnest
from engine.tensors.ports import Datum, TensorSpec, check_names, check_size, invalid_input, show_shape

MAX_RANK = 32
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_NUMBERS = {int, float}
_TENSOR_KEYS = {"dtype", "shape", "data"}
_EXACT_IN_FLOAT = 2**53
_LONGEST_SEQUENCE = 1 << 17
_HINTS = {
    r"'?[\s\[]*\{\s*\w+\s*:": "Its names have no quotes, which a Windows shell removes: send it from a file.",
    r"[\s\[]*\{\s*'": "JSON needs double quotes: in Python, write it with json.dumps.",
    r"[^\s{\[]+\.(json|np[yz])\s*\Z": "It is a file's name. Send the file with curl's -d @FILE or -F field=@FILE.",
}


def parse_json(text: bytes | str, what: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # The standard parser is slower, but reads bare NaN, a byte-order mark and UTF-16.
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, parse_float=_finite)
    except RecursionError:
        reason = "it is nested too deeply"
    except ValueError as error:
        reason = str(error) if text.strip() else "it is empty"
    raise GraphferryError(Code.BAD_REQUEST, f"{what} must be JSON, but cannot be parsed: {reason}.{_hint(text)}")


def _hint(text: bytes | str) -> str:
    start = text[:200] if isinstance(text, str) else text[:200].decode(errors="replace")
    return next((f" {hint}" for pattern, hint in _HINTS.items() if re.match(pattern, start)), "")


def _finite(token: str) -> float:
    number = float(token)
    if math.isinf(number):
        raise ValueError(f"the number {token[:40]} is too large for any float")
    return number


def by_name(ports: Sequence[TensorSpec], inputs: Any) -> dict[str, Any]:
    """The `inputs` of a request as an object by name; a model's only input may come bare."""
    needed = [port for port in ports if not port.optional] or ports
    if isinstance(inputs, dict):
        is_tensor = (
            "data" in inputs and inputs.keys() <= _TENSOR_KEYS and not inputs.keys() <= {port.name for port in ports}
        )
        if not (is_tensor and len(needed) == 1):
            named = inputs if inputs.keys() <= {port.name for port in ports} else unnest(ports, inputs)
            check_names(ports, named)
            return named
    if len(needed) != 1:
        names = ", ".join(repr(port.name) for port in ports) or "none"
        raise invalid_input(
            f"'inputs' must be an object with the model's input names ({names}), not {excerpt(inputs)}."
        )
    return {needed[0].name: inputs}


def read_inputs(ports: Sequence[TensorSpec], inputs: Any, limit_mb: int | None = None) -> dict[str, Datum]:
    """`limit_mb` is for each tensor."""
    given = by_name(ports, inputs)
    return {
        port.name: _read_datum(port, given[port.name], limit_mb)
        for port in ports
        if port.name in given and not (port.optional and given[port.name] is None)
    }


def _read_datum(port: TensorSpec, value: Any, limit_mb: int | None) -> Datum:
    if port.kind == "tensor":
        return _read_item(port, port.name, value, limit_mb)
    if port.kind == "sequence" and (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)):
        return [
            _read_item(port, f"{port.name}[{i}]", item, limit_mb) for i, item in enumerate(_items(port.name, value))
        ]
    if port.kind == "map" and isinstance(value, dict):
        keys = _map_keys(port, list(value))
        return {key: read_tensor(port.name, item, port.dtype) for key, item in zip(keys, value.values(), strict=True)}
    raise invalid_input(f"Input {port.name!r} expects a {port.kind} of {port.dtype} but got {excerpt(value)}.")


def _map_keys(port: TensorSpec, texts: list[str]) -> list[Any]:
    if port.key == "string":
        return list(_strings(port.name, texts))
    try:
        keys = [int(text) for text in texts]
    except ValueError:
        raise invalid_input(f"Input {port.name!r} is a map whose keys must be integers.") from None
    if len(set(keys)) < len(keys):
        raise invalid_input(f"Input {port.name!r} is a map with one key spelt in two ways. Send each key once.")
    _to_integers(port.name, keys, port.key or "int64", has_floats=False)
    return keys


def _items(name: str, sequence: list[Any] | Array) -> list[Any]:
    """A NumPy file can hold a sequence only stacked along a first axis, where empty tensors take no bytes."""
    if len(sequence) > _LONGEST_SEQUENCE:
        detail = f"Input {name!r} is a sequence of {len(sequence)} tensors. Send at most {_LONGEST_SEQUENCE}."
        raise GraphferryError(Code.TOO_LARGE, detail)
    return sequence if isinstance(sequence, list) else [sequence[i, ...] for i in range(len(sequence))]


def _read_item(port: TensorSpec, name: str, value: Any, limit_mb: int | None) -> Array:
    array = read_tensor(name, value, port.dtype, limit_mb)
    if array.size == 0 and not isinstance(value, dict) and port.shape and array.ndim < len(port.shape):
        # Nested lists cannot spell the axes that follow an empty one.
        rest = [axis if isinstance(axis, int) else 0 for axis in port.shape[array.ndim :]]
        return array.reshape(*array.shape, *rest)
    return array


def read_tensor(name: str, value: Any, dtype: str | None, limit_mb: int | None = None) -> Array:
    """A nested list, a scalar or a `{"dtype", "shape", "data"}` object. Without a dtype, the values choose one."""
    declared = None
    if isinstance(value, dict):
        dtype, declared, value = _unwrap(name, value, dtype)
    is_read = isinstance(value, np.ndarray)  # by json_bulk, or from a NumPy file
    shape, flat = (list(value.shape), []) if is_read else _flatten(name, value)
    if dtype:
        check_size(name, max(shape, declared or shape, key=math.prod), dtype, limit_mb)
    array = convert(name, value, dtype or name_of(value.dtype)) if is_read else _to_array(name, flat, dtype)
    if declared is not None and -1 in declared:
        declared[declared.index(-1)] = array.size // -math.prod(declared)
    if declared is not None and declared != shape:
        if math.prod(declared) != array.size or (len(shape) > 1 and array.size):
            raise invalid_input(
                f"Input {name!r} declares shape {show_shape(declared)}, which holds {math.prod(declared)} values, "
                f"but its data has shape {show_shape(shape)}."
            )
        shape = declared
    try:
        return array.reshape(shape)
    except ValueError:
        raise invalid_input(f"Input {name!r} declares shape {show_shape(shape)}, which is too large.") from None


def _unwrap(name: str, tensor: dict[str, Any], dtype: str | None) -> tuple[str | None, list[int] | None, Any]:
    if "data" not in tensor or not tensor.keys() <= _TENSOR_KEYS:
        raise invalid_input(
            f"Input {name!r} must be a nested list, or an object with 'data' and optionally 'dtype' and 'shape', "
            f"but has the keys {', '.join(map(excerpt, list(tensor)[:8])) or '(none)'}."
        )
    if tensor.get("dtype") is not None:
        declared = parse_dtype(tensor["dtype"])
        if declared is None or dtype not in (None, declared):
            expected = f"dtype {dtype}" if dtype else "a dtype such as float32 or int64"
            raise invalid_input(f"Input {name!r} expects {expected} but got {excerpt(tensor['dtype'])}.")
        dtype = declared
    shape = tensor.get("shape")
    return dtype, None if shape is None else _sizes(name, shape), tensor["data"]


def _sizes(name: str, shape: Any) -> list[int]:
    if isinstance(shape, list) and len(shape) <= MAX_RANK:
        shape = [-1 if size is None else size for size in shape]
        least = -1 if shape.count(-1) == 1 and 0 not in shape else 0  # one axis may be left to follow from the data
        odd = [size for size in shape if type(size) not in _NUMBERS or not least <= size < 2**62 or size != int(size)]
        if not odd:
            return [int(size) for size in shape]
        shape = odd[0]
    raise invalid_input(f"The shape of input {name!r} must list sizes, as in [1, 4], but has {excerpt(shape)}.")


def _flatten(name: str, value: Any) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level = [value]
    while level and type(level[0]) is list:
        size = len(level[0])
        if len(level) > 1 and (set(map(type, level)) != {list} or set(map(len, level)) != {size}):
            index, odd = next((i, row) for i, row in enumerate(level) if type(row) is not list or len(row) != size)
            got = f"has {len(odd)}" if type(odd) is list else f"is {excerpt(odd)}"
            where = "".join(f"[{i}]" for i in np.unravel_index(index, shape))
            raise invalid_input(
                f"Input {name!r} is ragged: expected {size} items in every row, but {name}{where} {got}."
            )
        shape.append(size)
        if len(shape) > MAX_RANK:
            raise invalid_input(f"Input {name!r} is nested more than {MAX_RANK} deep.")
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    return shape, level


def _to_array(name: str, flat: list[Any], dtype: str | None) -> Array:
    types = set(map(type, flat))
    if dtype == "float32" and types <= _NUMBERS:
        try:  # one call that also notices an overflow: a few times quicker than NumPy for a short list
            return np.frombuffer(struct.pack(f"<{len(flat)}f", *flat), np.float32)
        except (OverflowError, struct.error):
            pass
    if list in types:
        raise invalid_input(f"Input {name!r} is ragged: expected a value, but got a list among the values.")
    dtype = dtype or ("bool" if types == {bool} else "int64" if types == {int} else "float32")
    if str in types and is_float(dtype):
        flat = [_NON_FINITE.get(item, item) if type(item) is str else item for item in flat]
        types = set(map(type, flat))
    allowed = {str} if dtype == "string" else {bool, int, float} if dtype == "bool" else _NUMBERS
    if not types <= allowed:
        raise _changed(name, dtype, next(item for item in flat if type(item) not in allowed))
    if dtype == "string":
        return _strings(name, flat)
    if is_integer(dtype):
        return _to_integers(name, flat, dtype, float in types)
    try:
        return convert(name, np.array(flat, dtype=np.float64), dtype)
    except OverflowError:
        raise _changed(name, dtype, max((item for item in flat if type(item) is int), key=abs)) from None


def _strings(name: str, items: list[Any]) -> Array:
    try:
        return np.array([(item if isinstance(item, bytes) else item.encode()).decode() for item in items], dtype=object)
    except (UnicodeEncodeError, UnicodeDecodeError) as error:
        raise invalid_input(f"Input {name!r} expects UTF-8 text but got {excerpt(error.object)}.") from None


def _to_integers(name: str, flat: list[Any], dtype: str, has_floats: bool) -> Array:
    if has_floats:
        for item in flat:
            if type(item) is float and not (item.is_integer() and abs(item) < _EXACT_IN_FLOAT):
                raise _changed(name, dtype, item)
    limits = ml_dtypes.iinfo(DTYPES[dtype])
    for extreme in (min(flat), max(flat)) if flat else ():
        if not limits.min <= extreme <= limits.max:
            raise _changed(name, dtype, extreme)
    return np.array(flat, dtype=DTYPES[dtype])


def convert(name: str, array: Array, dtype: str) -> Array:
    """`array` as `dtype`, where that only rounds floats and changes nothing else."""
    target = DTYPES[dtype]
    if array.dtype == target:
        return array
    source = name_of(array.dtype)
    if source == dtype == "string":
        return _strings(name, array.ravel().tolist()).reshape(array.shape)
    if "string" in (source, dtype) or source not in DTYPES or array.dtype.kind == "c":
        raise invalid_input(f"Input {name!r} expects dtype {dtype} but got {source}.")
    with np.errstate(all="ignore"):
        result = array.astype(target)
        if is_float(dtype):
            finite = np.isfinite(result)
            if finite.all():
                return result
            changed = (~finite & np.isfinite(array)) | (np.isinf(array) & ~np.isinf(result))
        else:
            changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if changed.any():
        raise _changed(name, dtype, array[changed].flat[0].item())
    return result


def _changed(name: str, dtype: str, value: object) -> GraphferryError:
    expected = dtype
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(DTYPES[dtype])
        expected += f" (whole numbers from {limits.min} to {limits.max})"
    return invalid_input(f"Input {name!r} expects {expected} but got {excerpt(value)}.")
