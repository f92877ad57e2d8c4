"""Response templates, which write the responses to the requests that one request template reads."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import orjson

from app.dataplane.types import Codec, EncodedResponse, ResponseOptions
from engine.scheduler.types import InferResult
from engine.tensors.json_out import NATIVE_DTYPES, write_data

_HOLE = re.compile(rb'(?<="data":)[^"{}]+(?=\})|(?<="id":")[^"]+')
_MAX_OUTPUT_BYTES = 1 << 14
_NUMPY = orjson.OPT_SERIALIZE_NUMPY


@dataclass(slots=True)
class ResponseTemplate:
    device: str
    start: bytes
    """The JSON before the first hole. The holes are each tensor's data, and then the id."""
    outputs: Sequence[tuple[str, tuple[int, ...], np.dtype[Any], bool, bytes | None]]
    """Each output's port, shape and dtype, whether it is one flat list, and the JSON after it. None if it is binary."""
    after_id: bytes | None

    def write(self, options: ResponseOptions, result: InferResult) -> EncodedResponse | None:
        """What the codec would encode, or None."""
        if result.device != self.device:
            return None
        text, binary = self.start, b""
        for port, shape, dtype, is_flat, after in self.outputs:
            array = result.outputs[port]
            if type(array) is not np.ndarray or array.shape != shape or array.dtype is not dtype:
                return None
            if after is None:
                binary += array.tobytes()
                continue
            try:
                data = orjson.dumps(array.ravel() if is_flat else array, None, _NUMPY)
            except TypeError:  # it is a scalar, or not contiguous
                data = write_data(array)
            if 110 in data:  # the n of null, which orjson writes for a value that is not finite
                return None
            text += data + after
        if self.after_id:
            text += str(options.request_id).encode() + self.after_id
        return EncodedResponse((text + binary,), len(text) if binary else None)


def response_template(codec: Codec, options: ResponseOptions, result: InferResult) -> ResponseTemplate | None:
    """A template for results like this one, if it agrees with the codec on other values."""
    arrays: Any = result.outputs
    if not all(type(array) is np.ndarray and array.dtype in NATIVE_DTYPES for array in arrays.values()):
        return None
    if sum(array.nbytes for array in arrays.values()) > _MAX_OUTPUT_BYTES or not all(a.size for a in arrays.values()):
        return None
    generator = np.random.default_rng(0)
    first, second = (
        InferResult({name: _random_like(array, generator) for name, array in arrays.items()}, result.device)
        for _ in range(2)
    )
    response = codec.encode(options, first, False)
    start, *rest = _HOLE.split(b"".join(response.parts)[: response.json_length])
    ports = [(each.port, True, each.is_binary) for each in options.outputs] or [(name, False, False) for name in arrays]
    if len(rest) != sum(not is_binary for _, _, is_binary in ports) + bool(options.request_id):
        return None
    following = iter(rest)
    outputs = [
        (port, arrays[port].shape, arrays[port].dtype, is_flat, None if is_binary else next(following))
        for port, is_flat, is_binary in ports
    ]
    template = ResponseTemplate(result.device, start, outputs, next(following, None))
    expected = codec.encode(options, second, False)
    return template if template.write(options, second) == replace(expected, parts=(b"".join(expected.parts),)) else None


def _random_like(array: Any, generator: np.random.Generator) -> Any:
    return np.array(generator.integers(2 if array.dtype == bool else 100, size=array.shape), array.dtype)
