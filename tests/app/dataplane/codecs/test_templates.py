"""A template may decline anything, but what it accepts must give the same result as the full codec."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from app.dataplane.codecs.templates import request_template, response_template
from app.dataplane.offload import make_codecs
from app.dataplane.types import RequestMeta
from app.settings import HttpLimits
from engine.scheduler.types import InferResult, Servable
from engine.store.reader import StoredModel
from engine.tensors.ports import TensorSpec

DATATYPES = {"float32": "FP32", "float64": "FP64", "int32": "INT32", "int64": "INT64"}
TOKENS = [
    "0", "-0.0", "1.0", "1.5", "1e-50", "3.4028235e38", "3.5e38", "1e400", "2147483648", "9007199254740993", "1" + "0" * 30,
    "1" + "0" * 400, "true", "false", "null", '"NaN"', "NaN", "[1]", "{}", "", "1, 2", '1], "shape": [2',
]  # fmt: skip


def codecs(form, dtype):
    """A body whose data and shape are alike, with its decoder and encoder."""
    ports = [[TensorSpec(name, dtype, ("n", "m"))] for name in "xy"]
    model = StoredModel("id", Path(), "", *ports, Servable("", "onnxruntime", {}, 0))
    store = SimpleNamespace(find=lambda _: model, find_version=lambda _: (model, 1))
    entry = {"name": "x", "shape": [1, 2], "datatype": DATATYPES[dtype]}
    binary = {"inputs": [entry | {"parameters": {"binary_data_size": 2 * np.dtype(dtype).itemsize}}], "parameters": {"binary_data_output": True}}  # fmt: skip
    body = json.dumps({"native": {"model": "m", "inputs": [[1, 2]]}, "v2": {"inputs": [entry | {"data": [1, 2]}]}, "binary": binary}[form]).encode()  # fmt: skip
    meta = RequestMeta("json" if form == "native" else "oip", "m", None, str(len(body)) if form == "binary" else None)
    body += np.array([1, 2], dtype).tobytes() * (form == "binary")
    codec = make_codecs(HttpLimits())[meta.codec]
    style = codec.decode(store, meta, body, False).response_options
    return (
        body,
        lambda body: codec.decode(store, meta, body, False),
        lambda result: codec.encode(style, result, False),
    )


@pytest.mark.parametrize("dtype", DATATYPES)
@pytest.mark.parametrize("form", ["native", "v2", "binary"])
def test_requests(form, dtype):
    body, decode, _ = codecs(form, dtype)
    template = request_template(decode(body), body, decode)
    before, _, after = body.rpartition(b"[1, 2]")
    others = [before + f"[{token}, 7]".encode() + after for token in TOKENS] + [
        before + b'"12"' + after,
        before + b"5" + after,
    ]
    others += [body[:n] + edit + body[n + 1 :] for n in range(len(body) + 1) for edit in (b"", b"3", b"  ")]
    taken = [(other, inputs) for other in others if (inputs := template.read(other))]
    assert len(taken) > 2
    for other, inputs in taken:
        request = decode(other)
        assert replace(request, inputs=None) == replace(template.request, inputs=None)
        assert (inputs["x"].tobytes(), inputs["x"].shape) == (request.inputs["x"].tobytes(), request.inputs["x"].shape)


@pytest.mark.parametrize("dtype", DATATYPES)
@pytest.mark.parametrize("form", ["native", "v2", "binary"])
@settings(max_examples=20, deadline=None, database=None)
@given(data=st.data())
def test_responses(form, dtype, data):
    _, _, encode = codecs(form, dtype)
    usual = InferResult({"y": np.array([[5, 6]], dtype)}, "cpu")
    template = response_template(usual, encode)
    assert template.write(usual)
    array = data.draw(arrays(dtype, st.sampled_from([(1, 2), (1, 2), (2, 1), (1, 3)])))
    result = InferResult({"y": array}, data.draw(st.sampled_from(["cpu", "cpu", "cuda:0"])))
    if response := template.write(result):
        assert (response.json_length, b"".join(response.parts)) == (
            encode(result).json_length,
            b"".join(encode(result).parts),
        )
