"""A stencil may decline anything, but what it takes must come out as the full codec has it."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from app.dataplane.codecs.templates import cut_reply, cut_request
from app.dataplane.offload import dialects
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
    shelf = SimpleNamespace(find=lambda _: model, find_version=lambda _: (model, 1))
    entry = {"name": "x", "shape": [1, 2], "datatype": DATATYPES[dtype]}
    binary = {"inputs": [entry | {"parameters": {"binary_data_size": 2 * np.dtype(dtype).itemsize}}], "parameters": {"binary_data_output": True}}  # fmt: skip
    body = json.dumps({"native": {"model": "m", "inputs": [[1, 2]]}, "v2": {"inputs": [entry | {"data": [1, 2]}]}, "binary": binary}[form]).encode()  # fmt: skip
    envelope = RequestMeta(
        "native" if form == "native" else "v2", "m", None, str(len(body)) if form == "binary" else None
    )
    body += np.array([1, 2], dtype).tobytes() * (form == "binary")
    dialect = dialects(HttpLimits())[envelope.dialect]
    style = dialect.decode(shelf, envelope, body, False).style
    return (
        body,
        lambda body: dialect.decode(shelf, envelope, body, False),
        lambda answer: dialect.encode(style, answer, False),
    )


@pytest.mark.parametrize("dtype", DATATYPES)
@pytest.mark.parametrize("form", ["native", "v2", "binary"])
def test_requests(form, dtype):
    body, decode, _ = codecs(form, dtype)
    stencil = cut_request(decode(body), body, decode)
    before, _, after = body.rpartition(b"[1, 2]")
    others = [before + f"[{token}, 7]".encode() + after for token in TOKENS] + [
        before + b'"12"' + after,
        before + b"5" + after,
    ]
    others += [body[:n] + edit + body[n + 1 :] for n in range(len(body) + 1) for edit in (b"", b"3", b"  ")]
    taken = [(other, inputs) for other in others if (inputs := stencil.read(other))]
    assert len(taken) > 2
    for other, inputs in taken:
        call = decode(other)
        assert replace(call, inputs=None) == replace(stencil.call, inputs=None)
        assert (inputs["x"].tobytes(), inputs["x"].shape) == (call.inputs["x"].tobytes(), call.inputs["x"].shape)


@pytest.mark.parametrize("dtype", DATATYPES)
@pytest.mark.parametrize("form", ["native", "v2", "binary"])
@settings(max_examples=20, deadline=None, database=None)
@given(data=st.data())
def test_replies(form, dtype, data):
    _, _, encode = codecs(form, dtype)
    usual = InferResult({"y": np.array([[5, 6]], dtype)}, "cpu")
    stencil = cut_reply(usual, encode)
    assert stencil.write(usual)
    array = data.draw(arrays(dtype, st.sampled_from([(1, 2), (1, 2), (2, 1), (1, 3)])))
    answer = InferResult({"y": array}, data.draw(st.sampled_from(["cpu", "cpu", "cuda:0"])))
    if reply := stencil.write(answer):
        assert (reply.fields, b"".join(reply.parts)) == (encode(answer).fields, b"".join(encode(answer).parts))
