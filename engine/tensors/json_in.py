"""Reads tensors from JSON, refusing any value that the input's dtype cannot represent."""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np
import orjson

from engine.errors import Code, GraphferryError, excerpt
from engine.tensors.dtypes import DTYPES, Array, is_float, is_integer, name_of, parse_dtype
from engine.tensors.ports import Datum, TensorSpec, check_names, check_size, invalid_input, show_shape

MAX_RANK = 32
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_NUMBERS = {int, float}
TENSOR_KEYS = {"dtype", "shape", "data"}
STRUCT_FORMATS = {
    "float16": "e", "float32": "f", "float64": "d", "int8": "b", "int16": "h", "int32": "i", "int64": "q",
    "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q",
}  # fmt: skip
"""The dtypes that `struct` can pack. It refuses an overflow, and a float for an integer."""
_EXACT_IN_FLOAT = 2**53
_MAX_SEQUENCE_LENGTH = 1 << 17
_HINTS = {
    r"'?[\s\[]*\{\s*\w+\s*:": "Put its names in double quotes. If a shell removed those, send it from a file.",
    r"[\s\[]*\{\s*'": "JSON needs double quotes: in Python, write it with json.dumps.",
    r"[^\s{\[]+\.(json|np[yz])\s*\Z": "It is a file's name. Send the file with curl's -d @FILE or -F field=@FILE.",
}


def decode_text(content: bytes, errors: str = "surrogatepass") -> str:
    """A user's text in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, as Windows tools write it."""
    return content.decode(json.detect_encoding(content), errors)


def parse_json(text: bytes | str, what: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # The standard parser is slower, but reads bare NaN. orjson also refuses anything but plain UTF-8.
    try:
        decoded = text.removeprefix("\ufeff") if isinstance(text, str) else decode_text(text)
        return json.loads(decoded, parse_float=_parse_finite)
    except RecursionError:
        reason = "it is nested too deeply"
    except ValueError as error:
        reason = str(error) if text.strip() else "it is empty"
    raise GraphferryError(Code.BAD_REQUEST, f"{what} must be JSON, but cannot be parsed: {reason}.{_hint(text)}")


def _hint(text: bytes | str) -> str:
    start = text[:200] if isinstance(text, str) else text[:200].decode(errors="replace")
    return next((f" {hint}" for pattern, hint in _HINTS.items() if re.match(pattern, start)), "")


def _parse_finite(token: str) -> float:
    number = float(token)
    if math.isinf(number):
        raise ValueError(f"the number {token[:40]} is too large for any float")
    return number


def _by_name(specs: Sequence[TensorSpec], inputs: Any) -> dict[str, Any]:
    """The `inputs` of a request as a dict by name. A model's only input may be given without its name."""
    needed = [spec for spec in specs if not spec.optional] or specs
    if isinstance(inputs, dict):
        is_tensor = (
            "data" in inputs and inputs.keys() <= TENSOR_KEYS and not inputs.keys() <= {spec.name for spec in specs}
        )
        if not (is_tensor and len(needed) == 1):
            named = inputs if inputs.keys() <= {spec.name for spec in specs} else _unnest(specs, inputs)
            check_names(specs, named)
            return named
    if len(needed) != 1:
        names = ", ".join(repr(spec.name) for spec in specs) or "none"
        raise invalid_input(
            f"'inputs' must be an object with the model's input names ({names}), not {excerpt(inputs)}."
        )
    return {needed[0].name: inputs}


def read_inputs(specs: Sequence[TensorSpec], inputs: Any, limit_mb: int | None = None) -> dict[str, Datum]:
    """Decodes a request's `inputs`. `limit_mb` applies to each tensor."""
    given = _by_name(specs, inputs)
    return {
        spec.name: _read_datum(spec, given[spec.name], limit_mb)
        for spec in specs
        if spec.name in given and not (spec.optional and given[spec.name] is None)
    }


def _read_datum(spec: TensorSpec, value: Any, limit_mb: int | None) -> Datum:
    if spec.kind == "tensor":
        return _read_item(spec, spec.name, value, limit_mb)
    if spec.kind == "sequence" and (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)):
        return [
            _read_item(spec, f"{spec.name}[{i}]", item, limit_mb) for i, item in enumerate(_items(spec.name, value))
        ]
    if spec.kind == "map" and isinstance(value, dict):
        keys = _map_keys(spec, list(value))
        return {key: read_tensor(spec.name, item, spec.dtype) for key, item in zip(keys, value.values(), strict=True)}
    raise invalid_input(f"Input {spec.name!r} expects a {spec.kind} of {spec.dtype} but got {excerpt(value)}.")


def _map_keys(spec: TensorSpec, texts: list[str]) -> list[Any]:
    if spec.key == "string":
        return list(_strings(spec.name, texts))
    try:
        keys = [int(text) for text in texts]
    except ValueError:
        raise invalid_input(f"Input {spec.name!r} is a map whose keys must be integers.") from None
    if len(set(keys)) < len(keys):
        raise invalid_input(f"Input {spec.name!r} is a map with one key spelt in two ways. Send each key once.")
    _to_integers(spec.name, keys, spec.key or "int64", has_floats=False)
    return keys


def _items(name: str, sequence: list[Any] | Array) -> list[Any]:
    """A NumPy file holds a sequence stacked along axis 0. Empty items take no bytes there, so the count is limited."""
    if len(sequence) > _MAX_SEQUENCE_LENGTH:
        detail = f"Input {name!r} is a sequence of {len(sequence)} tensors. Send at most {_MAX_SEQUENCE_LENGTH}."
        raise GraphferryError(Code.TOO_LARGE, detail)
    return sequence if isinstance(sequence, list) else [sequence[i, ...] for i in range(len(sequence))]


def _read_item(spec: TensorSpec, name: str, value: Any, limit_mb: int | None) -> Array:
    array = read_tensor(name, value, spec.dtype, limit_mb)
    if array.size == 0 and not isinstance(value, dict) and spec.shape and array.ndim < len(spec.shape):
        # Nested lists cannot express the axes that follow an empty one.
        rest = [axis if isinstance(axis, int) else 0 for axis in spec.shape[array.ndim :]]
        return array.reshape(*array.shape, *rest)
    return array


def read_tensor(name: str, value: Any, dtype: str | None, limit_mb: int | None = None) -> Array:
    """A nested list, a scalar or a `{"dtype", "shape", "data"}` object. Without a dtype, one is inferred."""
    declared = None
    if isinstance(value, dict):
        dtype, declared, value = _unwrap(name, value, dtype)
    is_array = isinstance(value, np.ndarray)  # from json_bulk, or from a NumPy file
    shape, flat = (list(value.shape), []) if is_array else _flatten(name, value)
    if dtype:
        check_size(name, max(shape, declared or shape, key=math.prod), dtype, limit_mb)
    array = convert(name, value, dtype or name_of(value.dtype)) if is_array else _to_array(name, flat, dtype)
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
    if "data" not in tensor or not tensor.keys() <= TENSOR_KEYS:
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
        min_size = -1 if shape.count(-1) == 1 and 0 not in shape else 0  # one size may be inferred from the data
        bad = [n for n in shape if type(n) not in _NUMBERS or not min_size <= n < 2**62 or n != int(n)]
        if not bad:
            return [int(size) for size in shape]
        shape = bad[0]
    raise invalid_input(f"The shape of input {name!r} must list sizes, as in [1, 4], but has {excerpt(shape)}.")


def _flatten(name: str, value: Any) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level = [value]
    while level and type(level[0]) is list:
        size = len(level[0])
        if len(level) > 1 and (set(map(type, level)) != {list} or set(map(len, level)) != {size}):
            index, bad = next((i, row) for i, row in enumerate(level) if type(row) is not list or len(row) != size)
            got = f"has {len(bad)}" if type(bad) is list else f"is {excerpt(bad)}"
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
    if dtype in STRUCT_FORMATS and types <= _NUMBERS:
        try:  # one call that also notices an overflow: a few times quicker than NumPy for a short list
            return np.frombuffer(struct.pack(f"<{len(flat)}{STRUCT_FORMATS[dtype]}", *flat), DTYPES[dtype])
        except (OverflowError, struct.error):
            pass
    if list in types:
        raise invalid_input(f"Input {name!r} is ragged: expected a value, but got a list among the values.")
    dtype = dtype or ("bool" if types == {bool} else "int64" if types == {int} else "float32")
    if str in types and is_float(dtype):
        flat = [NON_FINITE.get(item, item) if type(item) is str else item for item in flat]
        types = set(map(type, flat))
    allowed = {str} if dtype == "string" else {bool, int, float} if dtype == "bool" else _NUMBERS
    if not types <= allowed:
        raise _unrepresentable(name, dtype, next(item for item in flat if type(item) not in allowed))
    if dtype == "string":
        return _strings(name, flat)
    if is_integer(dtype):
        return _to_integers(name, flat, dtype, float in types)
    try:
        return convert(name, np.array(flat, dtype=np.float64), dtype)
    except OverflowError:
        raise _unrepresentable(name, dtype, max((item for item in flat if type(item) is int), key=abs)) from None


def _strings(name: str, items: list[Any]) -> Array:
    try:
        return np.array([(item if isinstance(item, bytes) else item.encode()).decode() for item in items], dtype=object)
    except (UnicodeEncodeError, UnicodeDecodeError) as error:
        raise invalid_input(f"Input {name!r} expects UTF-8 text but got {excerpt(error.object)}.") from None


def _to_integers(name: str, flat: list[Any], dtype: str, has_floats: bool) -> Array:
    if has_floats:
        for item in flat:
            if type(item) is float and not (item.is_integer() and abs(item) < _EXACT_IN_FLOAT):
                raise _unrepresentable(name, dtype, item)
    limits = ml_dtypes.iinfo(DTYPES[dtype])
    for extreme in (min(flat), max(flat)) if flat else ():
        if not limits.min <= extreme <= limits.max:
            raise _unrepresentable(name, dtype, extreme)
    return np.array(flat, dtype=DTYPES[dtype])


def convert(name: str, array: Array, dtype: str) -> Array:
    """Casts `array` to `dtype`. Floats may be rounded, and any other change of a value is an error."""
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
        raise _unrepresentable(name, dtype, array[changed].flat[0].item())
    return result


def _unrepresentable(name: str, dtype: str, value: object) -> GraphferryError:
    expected = dtype
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(DTYPES[dtype])
        expected += f" (whole numbers from {limits.min} to {limits.max})"
    return invalid_input(f"Input {name!r} expects {expected} but got {excerpt(value)}.")


def _unnest(specs: Sequence[TensorSpec], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens inputs that are nested like the model's arguments: `{"batch": {"ids": ...}}` is the input `batch.ids`.

    Conversely, the items of a sequence or a list of strings may come as `xs.0`, `xs.1` and so on.
    """
    names = [spec.name for spec in specs]
    roots = {spec.name.partition(".")[0] for spec in specs if not spec.role}
    if len(roots) == 1 and not any(key.partition(".")[0] in roots or key in names for key in inputs):
        root = roots.pop()
        inputs = {root: dict(inputs)} if root not in names else inputs  # the only argument, a dict, had no name
    flat = {name: part for key, value in inputs.items() for name, part in _leaves(names, key, value)}
    for spec in specs:
        if (spec.kind == "sequence" or spec.dtype == "string") and spec.name not in flat:
            while (key := f"{spec.name}.{len(flat.get(spec.name, ()))}") in flat and key not in names:
                flat.setdefault(spec.name, []).append(flat.pop(key))
    return flat


def _leaves(names: Sequence[str], name: str, value: Any) -> Iterator[tuple[str, Any]]:
    children = [other.removeprefix(f"{name}.") for other in names if other.startswith(f"{name}.")]
    fields = list(dict.fromkeys(other.partition(".")[0] for other in children))
    if name in names or not children or not isinstance(value, dict | list | None):
        yield name, value
    elif isinstance(value, list) and len(value) != len(fields):
        yield from ((f"{name}.{index}", item) for index, item in enumerate(value[: len(fields) + 1]))
    else:
        for key, item in zip(fields, value, strict=True) if isinstance(value, list) else (value or {}).items():
            yield from _leaves(names, f"{name}.{key}", item)
