"""Tensors as JSON, in both protocols. The first byte chooses the model, and the rest is the body."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import orjson

from app.dataplane.types import MIN_BULK_BYTES, RequestMeta
from engine.process import ipc
from engine.tensors.dtypes import is_integer
from engine.tensors.json_out import write_datum
from engine.tensors.ports import Datum, TensorSpec
from tests.support.fuzz.decoding import MODELS, comparable, decoded, number_of, specs_of

_NATIVE, _V2 = RequestMeta("json"), RequestMeta("oip", "m")
_VALUES = (
    b"[[1, 2], [3, 4]]",
    b'{"x": [[1.5, -2e-3]], "y": {"a": [9007199254740993]}}',
    b'{"x": {"dtype": "float32", "shape": [-1, 2], "data": [1, "NaN", -Infinity, 0]}}',
    b'{"x": {"7": 1, "-1": 2}}',
    b'{"x": {"\\ud800": 1, "b": -0}}',
    b'{"x": {"18446744073709551616": 1}}',
    b"[[-0, 1e39], [-9223372036854775809, 18446744073709551615]]",
    b'[[[1, 2]], {"shape": [0, 2], "data": []}]',
    b'["a\\u00e9", true, null]',
)
_ENTRY = b'{"inputs": [{"name": "x", "datatype": "%b", "shape": [1, 2], "data": %b}], "outputs": [{"name": "x"}]}'
SEEDS = [
    *(bytes([n]) + b'{"model": "m", "inputs": %b}' % value for n in range(len(MODELS)) for value in _VALUES),
    number_of("float32") + _ENTRY % (b"FP32", b"[1.5, 2]"),
    number_of("float32") + _ENTRY % (b"FP32", b'[1, 2], "data": [3, 4]'),
    number_of("uint64") + _ENTRY % (b"UINT64", b"[[1, 18446744073709551615]]"),
    number_of("int64") + _ENTRY % (b"INT64", b"[1, -2]"),
    number_of("int64") + _ENTRY.replace(b'"x"}]', b'"x"}], "id": "[\\u005b"') % (b"INT64", b"[1, [2]]"),
    number_of("string") + _ENTRY.replace(b"[1, 2]", b"[0]") % (b"BYTES", b"[]"),
    number_of("bool") + _ENTRY % (b"BOOL", b"[true, 0]"),
    number_of("string") + _ENTRY % (b"BYTES", b'["a", ""]'),
]


def check(data: bytes) -> None:
    """The plain and bulk parsers agree, and decoded inputs can be sent to a worker and survive a JSON round trip."""
    ports, body = specs_of(sum(data[:1])), data[1:]
    for meta in (_NATIVE, _V2):
        inputs = decoded(ports, meta, body)
        if json.detect_encoding(body) == "utf-8":
            assert comparable(decoded(ports, meta, body + b" " * MIN_BULK_BYTES)) == comparable(inputs)
        if inputs is None:
            continue
        ipc.tensors(ipc.RUN, 0, b"", inputs)
        again = orjson.dumps({"model": "m", "inputs": {name: write_datum(value) for name, value in inputs.items()}})
        assert comparable(decoded(ports, _NATIVE, again)) == comparable(inputs)
        if meta is _NATIVE:
            _check_integers(ports[0], json.loads(body)["inputs"], inputs["x"])


def _check_integers(port: TensorSpec, sent: Any, value: Datum) -> None:
    """Decoding changes no digit, compared with the standard library's parser."""
    if is_integer(port.dtype) and isinstance(sent, list) and isinstance(value, np.ndarray):
        assert value.ravel().tolist() == np.array(sent, object).ravel().tolist()
