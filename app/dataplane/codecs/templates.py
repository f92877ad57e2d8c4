"""Templates: quick codecs for bodies that differ from an earlier one only in the numbers of a single tensor.

For a small model the full codecs cost more than the run, and a client's requests mostly look alike. A template is the
bytes on either side of the numbers, so it works for any protocol. It is made from a body that the full codec has
handled, and kept only if both agree on other numbers. A body that does not match goes to the full codec, which also
reports every error.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from app.dataplane.types import MIN_BULK_BYTES, EncodedResponse, InferRequest
from engine.errors import GraphferryError
from engine.scheduler.types import InferResult
from engine.tensors.dtypes import DTYPES, Array

_FORMATS = {DTYPES["float32"]: "f", DTYPES["float64"]: "d", DTYPES["int32"]: "i", DTYPES["int64"]: "q"}
_NUMBER_LIST = re.compile(rb"\[[-+.,0-9eE\s]+\]")
_MAX_NUMBERS = 1024
_MAX_TRIALS = 3


class RequestTemplate:
    def __init__(self, request: InferRequest, prefix: bytes, suffix: bytes | None) -> None:
        """Without `suffix`, the tensor is the rest of the body, in binary."""
        self.request, self._prefix, self._suffix = request, prefix, suffix
        ((self._name, array),) = _single_tensor(request.inputs)
        self._shape, self._dtype, self._length = array.shape, array.dtype, len(prefix) + array.nbytes
        self._numbers = slice(len(prefix), -len(suffix) if suffix else None)
        self._pack = struct.Struct(f"<{array.size}{_FORMATS[array.dtype]}").pack

    def read(self, body: bytes) -> dict[str, Any] | None:
        if not body.startswith(self._prefix):
            return None
        data = body[self._numbers]
        if self._suffix is None:
            return {self._name: np.ndarray(self._shape, self._dtype, data)} if len(body) == self._length else None
        # struct refuses all that the codec does, except true and false. Those contain the bytes u (117) and a (97).
        if not body.endswith(self._suffix) or 117 in data or 97 in data:
            return None
        try:
            return {self._name: np.ndarray(self._shape, self._dtype, self._pack(*orjson.loads(data)))}
        except (ValueError, TypeError, OverflowError, struct.error):
            return None


class ResponseTemplate:
    def __init__(self, result: InferResult, json_length: int | None, prefix: bytes, suffix: bytes | None) -> None:
        self._json_length, self._prefix, self._suffix = json_length, prefix, suffix
        ((self._name, array),) = _single_tensor(result.outputs)
        self._signature = array.shape, array.dtype, result.device

    def write(self, result: InferResult) -> EncodedResponse | None:
        array = result.outputs[self._name]
        if type(array) is not np.ndarray or (array.shape, array.dtype, result.device) != self._signature:
            return None
        if self._suffix is None:
            return EncodedResponse((self._prefix + array.tobytes(),), self._json_length)
        text = _as_json(array)
        # orjson writes a non-finite value as null, which contains the byte n (110).
        return None if 110 in text else EncodedResponse((self._prefix + text + self._suffix,), self._json_length)


def request_template(
    request: InferRequest, body: bytes, decode: Callable[[bytes], InferRequest]
) -> RequestTemplate | None:
    if len(body) > 4 * MIN_BULK_BYTES or not (tensors := _single_tensor(request.inputs)):
        return None
    ((name, array),) = tensors
    probe = _probe_for(array)
    splits: list[tuple[bytes, bytes | None]] = [(body[: -array.nbytes], None)] * body.endswith(array.tobytes())
    lists = (each for each in _NUMBER_LIST.finditer(body) if each[0].count(b",") + 1 == array.size)
    splits += [(body[: each.start()], body[each.end() :]) for each in lists]
    for prefix, suffix in splits[:_MAX_TRIALS]:
        with suppress(GraphferryError):
            other = decode(prefix + (probe.tobytes() if suffix is None else _as_json(probe) + suffix))
            decoded: Any = other.inputs.get(name)
            if replace(other, inputs=request.inputs) == request and np.array_equal(decoded, probe):
                return RequestTemplate(replace(request, inputs={name: probe}), prefix, suffix)
    return None


def response_template(result: InferResult, encode: Callable[[InferResult], EncodedResponse]) -> ResponseTemplate | None:
    if not (tensors := _single_tensor(result.outputs)):
        return None
    ((name, array),) = tensors
    first, second = (InferResult({name: probe}, result.device) for probe in (_probe_for(array), -_probe_for(array)))
    response, expected = encode(first), encode(second)
    text = b"".join(response.parts)
    prefix, _, suffix = text.rpartition(_as_json(_probe_for(array)))
    for split in ((prefix, suffix), (text[: -array.nbytes], None)):
        template = ResponseTemplate(first, response.json_length, *split)
        if template.write(second) == replace(expected, parts=(b"".join(expected.parts),)):
            return template
    return None


def _single_tensor(values: dict[str, Any]) -> list[tuple[str, Array]]:
    """The only item of `values` if it is one small numeric tensor, and otherwise no item."""
    fits = all(type(v) is np.ndarray and v.dtype in _FORMATS and 0 < v.size <= _MAX_NUMBERS for v in values.values())
    return list(values.items()) if fits and len(values) == 1 else []


def _probe_for(array: Array) -> Array:
    """An array of the same shape and dtype whose numbers are distinct, and whose first differs from this one's."""
    return (np.arange(array.size) + (2 if array.flat[0] == 1 else 1)).astype(array.dtype).reshape(array.shape)


def _as_json(array: Array) -> bytes:
    return orjson.dumps(array.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
