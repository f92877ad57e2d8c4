import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

from app.routes import schemas
from engine.tensors.dtypes import DTYPES
from tests.support.models import Mlp, from_source, mlp_file, one_node, onnx_file, port, scripted, traced
from tests.support.parity import assert_same, pytorch_results, refusal
from tests.support.service import decode, npz, succeeded

ROW = [[1, 2, 3, 4]]


def post(service, model, inputs, **more):
    return service.client.post("/infer", json={"model": model, "inputs": inputs, **more})


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": ROW}, ROW, {"x": {"dtype": "float32", "shape": [1, 4], "data": ROW[0]}}, {"data": ROW},
        {"dtype": "FP32", "shape": [1.0, 4.0], "data": ROW},
    ],
)  # fmt: skip
def test_every_spelling_of_a_tensor(service, mlp, inputs):
    reply = succeeded(post(service, "mlp", inputs))
    assert (reply["model"], reply["runtime"], reply["device"]) == (mlp["id"], "onnxruntime", "cpu")
    assert_same([decode(reply["outputs"]["output"])], pytorch_results(mlp_file(), [torch.tensor(ROW).float()]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_curl_or_powershell_sends_it(service, mlp, encoding):
    body = json.dumps({"model": "mlp", "inputs": ROW}).encode(encoding)
    reply = service.client.post("/infer", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert succeeded(reply) == succeeded(post(service, "mlp", ROW))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"x": [[1, 2, 3]]}, ["[batch, 4]", "[1, 3]"]),
        ({"x": [1, 2, 3, 4]}, ["[batch, 4]", "[4]", "batch axis"]),
        ({"x": [ROW]}, ["rank 2", "not 3"]),
        ({"y": ROW}, ["'y'", "'x' (float32 [batch, 4])"]),
        ({}, ["'x' is missing"]),
        ({"x": [[1, 2, 3, 4], [1, 2]]}, ["ragged", "expected 4", "x[1] has 2"]),
        ({"x": [[1, 2, [3], 4]]}, ["ragged"]),
        ({"x": [[1, 2, "3", 4]]}, ["float32", "'3'"]),
        ({"x": [[1, 2, None, 4]]}, ["float32", "null"]),
        ({"x": [[1, 2, True, 4]]}, ["float32", "true"]),
        ({"x": [[1, 2, 1e300, 4]]}, ["float32", "1e+300"]),
        ({"x": {"dtype": "int64", "data": ROW}}, ["float32", "'int64'"]),
        ({"x": {"shape": [2, 4], "data": ROW[0]}}, ["[2, 4]", "8 values", "[4]"]),
        ({"x": {"values": ROW}}, ["'data'", "'values'"]),
    ],
)
def test_bad_inputs_say_what_was_expected_and_what_came(service, mlp, inputs, words):
    detail = refusal(post(service, "mlp", inputs), 422, "invalid_input")
    assert all(word in detail for word in words), detail
    assert post(service, "mlp", ROW).status_code == 200


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"model": "mlp", "inputs": [[1,', "char 31"), (b"", "empty"), (b"[1]", "a list"), (b'{"inputs": 1}', "'model'"),
        (b'{"model": "mlp", "input": 1}', "'input'"), (b"[" * 100_000, "nested too deeply"), (b"\xff\xff\xff", "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_broken_body_is_a_bad_request(service, mlp, body, words):
    assert words in refusal(service.client.post("/infer", content=body), 400, "bad_request")


def test_a_body_past_the_limit_is_refused_however_it_is_sent(service):
    for content in (bytes(5 << 20), iter([bytes(1 << 20)] * 5)):
        assert "--max-body-mb" in refusal(service.client.post("/infer", content=content), 413, "too_large")


def test_an_unknown_model_or_version(service, mlp):
    assert "'nothing'" in refusal(post(service, "nothing", ROW), 404, "model_not_found")
    assert "are 1" in refusal(post(service, "mlp:9", ROW), 404, "model_not_found")


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
)
def test_values_round_trip_exactly(service, dtype):
    raw = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 8192, dtype=np.uint8)
    model = succeeded(service.convert(one_node("Identity", dtype, ["n"])))
    for array in (raw.view(DTYPES[dtype]), raw.view(DTYPES[dtype])[:9], raw.view(DTYPES[dtype])[:0]):
        with np.errstate(invalid="ignore"):
            got, sent = (
                a.astype(float) if "float" in dtype else a for a in (service.outputs(model, [array])[0], array)
            )
        np.testing.assert_array_equal(got, sent, strict=True)


def test_non_finite_values_are_strings_in_replies_and_either_form_in_requests(service):
    model = succeeded(service.convert(one_node("Neg", "float32", ["n"])))
    body = f'{{"model": "{model["id"]}", "inputs": [NaN, "NaN", Infinity, "-Infinity", 0]}}'
    assert '"data":["NaN","NaN","-Infinity","Infinity",-0.0]' in service.client.post("/infer", content=body).text


def test_strings_sequences_and_maps(service):
    strings = succeeded(service.convert(one_node("Identity", "string", ["n"])))
    assert succeeded(post(service, strings["id"], ["é", ""]))["outputs"]["y"]["data"] == ["é", ""]

    sequence_in, sequence_out = (helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    file = onnx_file([helper.make_node("SequenceErase", ["x"], ["y"])], [sequence_in], [sequence_out])
    sequences = succeeded(service.convert(file))
    assert sequences["inputs"][0]["kind"] == "sequence"
    assert succeeded(post(service, sequences["id"], [[1, 2], [3]]))["outputs"]["y"] == [
        {"dtype": "float32", "shape": [2], "data": [1, 2]}
    ]


def test_outputs_can_be_chosen_and_come_in_the_model_s_order(service):
    model = succeeded(service.convert(from_source("return {'b': x + 1, 'a': x * 2, 'c': x}"), b"[1.0, 2.0]"))
    assert list(succeeded(post(service, model["id"], [1, 2]))["outputs"]) == ["b", "a", "c"]
    assert list(succeeded(post(service, model["id"], [1, 2], outputs=["c", "b"]))["outputs"]) == ["b", "c"]
    assert "'d'" in refusal(post(service, model["id"], [1, 2], outputs=["d"]), 422, "invalid_input")


def test_axes_with_one_name_must_agree(service):
    model = succeeded(service.convert(from_source("return x + y", "x, y"), npz([np.ones(3, np.float32)] * 2)))
    detail = refusal(post(service, model["id"], {"x": [1, 2], "y": [1, 2, 3]}), 422, "invalid_input")
    assert "size 3, but 'batch' is 2 in input 'x'" in detail


@pytest.mark.parametrize("index", [10, -1])
def test_an_index_error_is_the_model_s_failure(service, index):
    model = succeeded(service.convert(traced(nn.Sequential(nn.Embedding(10, 2)), torch.tensor([[1, 2]]))))
    assert "out of range for size 10, at aten::embedding in module '0'" in refusal(
        post(service, model["id"], [[index]]), 422, "model_failed"
    )


def test_multipart_converts_and_runs_in_one_step(service):
    file = scripted(Mlp())
    expected = pytorch_results(file, [torch.tensor(ROW).float()])
    reply = succeeded(
        service.client.post("/infer", files={"model": file}, data={"inputs": json.dumps(ROW), "name": "one-step"})
    )
    assert_same([decode(reply["outputs"]["output"])], expected)
    again = service.client.post(
        "/infer", files={"inputs": npz([np.array(ROW, np.float64)])}, data={"model": "one-step"}
    )
    assert succeeded(again) == reply
    assert "'inputs'" in refusal(service.client.post("/infer", files={"model": file}), 400, "bad_request")


@pytest.mark.parametrize("runtime", ["auto", "torch"])
def test_every_multipart_reply_has_the_model_s_warnings(service, runtime):
    file = traced(torch.nn.Dropout().train(), torch.ones(1, 4))

    def ask(rows, **fields):
        files = {"inputs": npz([np.ones((rows, 4), np.float32)])} | ({} if "model" in fields else {"model": file})
        return succeeded(service.client.post("/infer", files=files, data=fields))

    first = ask(1, runtime=runtime)
    assert [warning["code"] for warning in first["warnings"]] == ["training_mode"]
    assert schemas.FormInference(**first).model_dump(exclude_unset=True) == first
    too_large_for_the_front = 70_000
    for reply in (ask(2, runtime=runtime), ask(1, model=first["model"]), ask(too_large_for_the_front, runtime=runtime)):
        assert (reply["model"], reply["warnings"]) == (first["model"], first["warnings"])
    assert "warnings" not in succeeded(post(service, first["model"], ROW))


def test_concurrent_callers_each_get_their_own_answer(service):
    model = succeeded(service.convert(one_node("Neg", "int64", ["n"])))
    arrays = [np.arange(1 + 997 * (n % 7), dtype=np.int64) + n for n in range(200)]
    with ThreadPoolExecutor(16) as threads:
        for sent, (got,) in zip(
            arrays, threads.map(lambda array: service.outputs(model, [array]), arrays), strict=True
        ):
            np.testing.assert_array_equal(got, -sent)


def test_one_step_requests_with_other_values_reuse_the_model(service):
    file = one_node("Neg", "float32", ["once"])
    replies = [
        succeeded(service.client.post("/infer", files={"model": file}, data={"inputs": text}))
        for text in ("[1]", "[2, 3.5]")
    ]
    assert replies[0]["model"] == replies[1]["model"]
    assert replies[1]["outputs"]["y"]["data"] == [-2, -3.5]


def test_awkward_requests_are_no_server_errors(service, mlp):
    strings = succeeded(service.convert(one_node("Identity", "string", ["n"])))
    reply = service.client.post("/infer", content=json.dumps({"model": strings["id"], "inputs": ["\ud800"]}))
    assert "UTF-8" in refusal(reply, 422, "invalid_input")
    refusal(post(service, "mlp", {"shape": [10**4000, 10**4000], "data": []}), 422, "invalid_input")
    refusal(post(service, "mlp", ROW, outputs=[]), 400, "bad_request")
    damaged = b"\x93NUMPY\x01\x00\x04\x00{'((" + bytes(9)
    refusal(service.client.post("/infer", files={"inputs": damaged}, data={"model": "mlp"}), 422, "invalid_input")
    matrices = succeeded(service.convert(one_node("Identity", "float32", ["n", "m"])))
    assert len(post(service, matrices["id"], {"shape": [3 * 10**9, 0], "data": []}).content) < 200


def test_an_input_named_data_can_come_bare(service):
    file = onnx_file(
        [helper.make_node("Neg", ["data"], ["y"])], [port("data", "int64", [1])], [port("y", "int64", None)]
    )
    model = succeeded(service.convert(file))
    for inputs in ({"data": [1]}, {"shape": [1], "data": [1]}):
        assert succeeded(post(service, model["id"], inputs))["outputs"]["y"]["data"] == [-1]
