"""Bodies that differ from an earlier one only in one tensor's numbers, read and written in a few steps.

For a small model the codecs cost more than the run, and a client mostly repeats itself. A stencil knows no protocol:
it is cut from a body that the full codec has handled, and kept only if that codec agrees with it on other numbers.
Whatever does not fit it goes to the full codec, which also words every error.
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

from app.dataplane.types import BULK_BYTES, EncodedResponse, InferRequest
from engine.errors import GraphferryError
from engine.scheduler.types import InferResult
from engine.tensors.dtypes import DTYPES, Array

_CODES = {DTYPES["float32"]: "f", DTYPES["float64"]: "d", DTYPES["int32"]: "i", DTYPES["int64"]: "q"}
_NUMBER_LIST = re.compile(rb"\[[-+.,0-9eE\s]+\]")
_MOST_NUMBERS = 1024
_MOST_TRIALS = 3


class RequestStencil:
    def __init__(self, call: InferRequest, before: bytes, after: bytes | None) -> None:
        """Without `after`, the tensor is the rest of the body, in binary."""
        self.call, self._before, self._after = call, before, after
        ((self._name, array),) = _tensors(call.inputs)
        self._shape, self._dtype, self._length = array.shape, array.dtype, len(before) + array.nbytes
        self._numbers = slice(len(before), -len(after) if after else None)
        self._pack = struct.Struct(f"<{array.size}{_CODES[array.dtype]}").pack

    def read(self, body: bytes) -> dict[str, Any] | None:
        if not body.startswith(self._before):
            return None
        data = body[self._numbers]
        if self._after is None:
            return {self._name: np.ndarray(self._shape, self._dtype, data)} if len(body) == self._length else None
        # struct refuses all that the codec would but true and false, which have the letters u and a.
        if not body.endswith(self._after) or 117 in data or 97 in data:
            return None
        try:
            return {self._name: np.ndarray(self._shape, self._dtype, self._pack(*orjson.loads(data)))}
        except (ValueError, TypeError, OverflowError, struct.error):
            return None


class ReplyStencil:
    def __init__(self, answer: InferResult, fields: bytes, before: bytes, after: bytes | None) -> None:
        self._fields, self._before, self._after = fields, before, after
        ((self._name, array),) = _tensors(answer.outputs)
        self._kind = array.shape, array.dtype, answer.device

    def write(self, answer: InferResult) -> EncodedResponse | None:
        array = answer.outputs[self._name]
        if type(array) is not np.ndarray or (array.shape, array.dtype, answer.device) != self._kind:
            return None
        if self._after is None:
            return EncodedResponse(200, self._fields, (self._before + array.tobytes(),))
        text = _as_json(array)
        # orjson writes null, with its letter n, for a value that is not finite.
        return None if 110 in text else EncodedResponse(200, self._fields, (self._before + text + self._after,))


def cut_request(call: InferRequest, body: bytes, decode: Callable[[bytes], InferRequest]) -> RequestStencil | None:
    if len(body) > 4 * BULK_BYTES or not (tensors := _tensors(call.inputs)):
        return None
    ((name, array),) = tensors
    probe = _unlike(array)
    cuts: list[tuple[bytes, bytes | None]] = [(body[: -array.nbytes], None)] * body.endswith(array.tobytes())
    lists = (each for each in _NUMBER_LIST.finditer(body) if each[0].count(b",") + 1 == array.size)
    cuts += [(body[: each.start()], body[each.end() :]) for each in lists]
    for before, after in cuts[:_MOST_TRIALS]:
        with suppress(GraphferryError):
            other = decode(before + (probe.tobytes() if after is None else _as_json(probe) + after))
            if replace(other, inputs=call.inputs) == call and np.array_equal(_tensors(other.inputs)[0][1], probe):
                return RequestStencil(replace(call, inputs={name: probe}), before, after)
    return None


def cut_reply(answer: InferResult, encode: Callable[[InferResult], EncodedResponse]) -> ReplyStencil | None:
    if not (tensors := _tensors(answer.outputs)):
        return None
    ((name, array),) = tensors
    first, second = (InferResult({name: probe}, answer.device) for probe in (_unlike(array), -_unlike(array)))
    reply, expected = encode(first), encode(second)
    text = b"".join(reply.parts)
    before, _, after = text.rpartition(_as_json(_unlike(array)))
    for cut in ((before, after), (text[: -array.nbytes], None)):
        stencil = ReplyStencil(first, reply.fields, *cut)
        if stencil.write(second) == replace(expected, parts=(b"".join(expected.parts),)):
            return stencil
    return None


def _tensors(values: dict[str, Any]) -> list[tuple[str, Array]]:
    """The one small tensor, or nothing."""
    fits = all(type(v) is np.ndarray and v.dtype in _CODES and 0 < v.size <= _MOST_NUMBERS for v in values.values())
    return list(values.items()) if fits and len(values) == 1 else []


def _unlike(array: Array) -> Array:
    """Numbers that differ from each other, and from the array's first."""
    return (np.arange(array.size) + (2 if array.flat[0] == 1 else 1)).astype(array.dtype).reshape(array.shape)


def _as_json(array: Array) -> bytes:
    return orjson.dumps(array.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
