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

_DATA_HOLE = re.compile(rb'(?<="data":)[^"{}]+(?=\})')
_ID_HOLE = re.compile(rb'(?<="id":")[^"]+')
_MAX_OUTPUT_BYTES = 1 << 14
_NUMPY = orjson.OPT_SERIALIZE_NUMPY


@dataclass(slots=True)
class ResponseTemplate:
    device: str
    form: bytes
    """The JSON, with `%b` for each tensor's data and then for the id."""
    has_id: bool
    outputs: Sequence[tuple[str, tuple[int, ...], np.dtype[Any], bool, bool]]
    """Each output's port, shape and dtype, whether it is binary, and whether its JSON is one flat list."""

    def write(self, options: ResponseOptions, result: InferResult) -> EncodedResponse | None:
        """What the codec would encode, or None."""
        if result.device != self.device:
            return None
        texts: tuple[bytes, ...] = ()
        binary = b""
        for port, shape, dtype, is_binary, is_flat in self.outputs:
            array = result.outputs[port]
            if type(array) is not np.ndarray or array.shape != shape or array.dtype is not dtype:
                return None
            if is_binary:
                binary += array.tobytes()
                continue
            try:
                text = orjson.dumps(array.ravel() if is_flat else array, None, _NUMPY)
            except TypeError:  # it is a scalar, or not contiguous
                text = write_data(array)
            if 110 in text:  # the n of null, which orjson writes for a value that is not finite
                return None
            texts += (text,)
        if self.has_id:
            texts += (str(options.request_id).encode(),)
        text = self.form % texts if texts else self.form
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
    text = b"".join(response.parts)[: response.json_length]
    form, holes = _DATA_HOLE.subn(b"%b", text.replace(b"%", b"%%"))
    form, ids = _ID_HOLE.subn(b"%b", form)
    ports = [(each.port, each.is_binary, True) for each in options.outputs] or [(name, False, False) for name in arrays]
    outputs = [(port, arrays[port].shape, arrays[port].dtype, is_binary, is_flat) for port, is_binary, is_flat in ports]
    if holes != sum(not is_binary for _, is_binary, _ in ports) or ids != bool(options.request_id):
        return None
    template = ResponseTemplate(result.device, form if holes or ids else text, bool(ids), outputs)
    expected = codec.encode(options, second, False)
    return template if template.write(options, second) == replace(expected, parts=(b"".join(expected.parts),)) else None


def _random_like(array: Any, generator: np.random.Generator) -> Any:
    return np.array(generator.integers(2 if array.dtype == bool else 100, size=array.shape), array.dtype)
