"""The Open Inference Protocol, through Triton's own clients, over HTTP and gRPC."""

import gzip
import json
import struct

import numpy as np
import pytest
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from engine.tensors.dtypes import DTYPES
from tests.app.triton_clients import CLIENTS, GrpcClient, HttpClient
from tests.support.models import one_node, onnx_file, port
from tests.support.service import succeeded

NUMBERS = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]
ECHOES = {"echo": [*NUMBERS, "string"], "raw-echo": ["bfloat16", "float32"]}
"""ONNX Runtime cannot take bfloat16 and strings in one call."""
X = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}


@pytest.fixture(params=CLIENTS)
def client(service, request):
    with request.param(service) as connected:
        yield connected


@pytest.fixture(scope="module", autouse=True)
def models(service):
    """The echoes give their inputs back. `plus` adds its version."""
    for name, dtypes in ECHOES.items():
        nodes = [helper.make_node("Identity", [dtype], [f"{dtype}_out"]) for dtype in dtypes]
        inputs, outputs = ([port(d + end, d, [f"{d}_rows", 2]) for d in dtypes] for end in ("", "_out"))
        succeeded(service.convert(onnx_file(nodes, inputs, outputs), name=name, batching="false"))
    files = [
        onnx_file([helper.make_node("Add", ["x", "c"], ["y"])], *([port(name, "float32", ["n", "m"])] for name in "xy"), c=np.float32(n))
        for n in (1, 2)
    ]  # fmt: skip
    return [succeeded(service.convert(file, name="plus")) for file in files]


@pytest.mark.parametrize("client", [HttpClient], indirect=True)
def test_an_empty_tensor_counts_once_however_many_rows_it_has(service, client):
    succeeded(service.convert(one_node("Abs", "float32", ["n", "m"]), name="hollow"))
    outputs = [{"name": "y", "parameters": {"classification": 1}}]
    request = {"inputs": [X | {"shape": [2**55, 0], "data": []}], "outputs": outputs}
    assert succeeded(service.client.post("/v2/models/hollow/infer", json=request))["outputs"][0]["shape"] == [2**55, 0]
    assert client.get_inference_statistics("hollow")["model_stats"][0]["inference_count"] == 1


def test_a_request_to_a_model_that_does_not_batch_is_one_inference(service, client):
    name = succeeded(service.convert(one_node("Softmax", "float32", [type(client).__name__])))["id"]
    client.infer(name, [client.input("x", np.ones(1000, np.float32))])
    (stats,) = client.get_inference_statistics(name)["model_stats"]
    assert (stats["inference_count"], stats["batch_stats"][0]["batch_size"]) == (1, 1)


def extremes(dtype, rows):
    if dtype == "string":
        values = ["é".encode(), b"", b"a\0b", b"[null]"]
    elif "float" in dtype:
        values = [np.nan, np.inf, -np.inf, 0.1]
    else:
        values = [0, 1, 1, 0] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    return np.resize(np.array(values, DTYPES[dtype]), (rows, 2))


@pytest.mark.parametrize("rows", [0, 2, 20_000])
@pytest.mark.parametrize(
    ("client", "binary_in", "binary_out"),
    [(HttpClient, True, None), (HttpClient, True, False), (HttpClient, False, True), (HttpClient, False, False), (GrpcClient, True, None), (GrpcClient, True, True)],
    indirect=["client"],
)  # fmt: skip
@pytest.mark.parametrize("echo", ECHOES)
def test_every_datatype_round_trips(client, echo, rows, binary_in, binary_out):
    arrays = {
        dtype: extremes(dtype, rows if dtype in ("float32", "int64", "string") else min(rows, 2))
        for dtype in ECHOES[echo]
    }
    wanted = [client.output(f"{d}_out", binary_out or d == "bfloat16") for d in reversed(arrays)]
    inputs = [client.input(name, array, binary_in) for name, array in arrays.items()]
    result = client.infer(echo, inputs, outputs=None if binary_out is None else wanted, request_id="é1")
    response = client.response(result)
    assert response["id"] == "é1"
    for dtype, array in arrays.items():
        got = result.as_numpy(f"{dtype}_out")
        if dtype == "string":
            assert [item if isinstance(item, bytes) else item.encode() for item in got.flat] == list(array.flat)
        else:
            np.testing.assert_array_equal(*(a.astype(float) if "float" in dtype else a for a in (got, array)))
    as_json = [each["name"] for each in response["outputs"] if "data" in each]
    assert as_json == [f"{d}_out" for d in reversed(arrays) if binary_out is False and d != "bfloat16"]


@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
@pytest.mark.parametrize(
    ("client", "binary", "columns"),
    [*((client, True, n) for client in CLIENTS for n in (3, 150_000)), *((HttpClient, False, n) for n in (3, 5000, 150_000))],
    indirect=["client"],
)  # fmt: skip
def test_bodies_of_any_size_and_compression(client, coding, binary, columns):
    x = np.arange(2 * columns, dtype=np.float32).reshape(2, -1)
    options = ["compression_algorithm"]
    if isinstance(client, HttpClient):
        options = ["request_compression_algorithm", "response_compression_algorithm"]
    inputs, outputs = [client.input("x", x, binary)], [client.output("y", binary)]
    result = client.infer("plus", inputs, outputs=outputs, **dict.fromkeys(options, coding))
    np.testing.assert_array_equal(result.as_numpy("y"), x + 2)


def test_health_metadata_versions_and_configuration(client, models):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("plus") == {
        "name": "plus", "versions": ["1", "2"], "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, -1]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, -1]}],
    }  # fmt: skip
    assert [client.is_model_ready(*each) for each in (["plus"], ["plus", "1"], ["plus", "3"], ["none"])] == [1, 1, 0, 0]
    for name, version, added in (
        ("plus", "", 2),
        ("plus", "1", 1),
        (models[0]["id"], "", 1),
        (models[0]["id"], "1", 1),
    ):
        result = client.infer(name, [client.input("x", np.zeros((1, 1), np.float32))], version)
        assert (result.as_numpy("y").item(), client.response(result)["model_version"]) == (added, str(added))
    batching, plain = client.get_model_config("plus", "1"), client.get_model_config("echo")
    assert (batching["max_batch_size"] > 0, batching["input"][0]["dims"]) == (True, [-1])
    assert (plain["max_batch_size"], plain["output"][-1]["dims"], plain["input"][-1]["data_type"]) == (
        0,
        [-1, 2],
        "TYPE_STRING",
    )


def test_the_repository_and_statistics(client):
    def counts():
        (entry,) = client.get_inference_statistics("plus", "1")["model_stats"]
        return np.array([entry["inference_stats"]["success"]["count"], entry["inference_count"]])

    def states():
        return [entry["state"] for entry in client.get_model_repository_index() if entry["name"] == "plus"]

    before = counts()
    results = client.infer_together(
        "plus", [[client.input("x", np.full((2, 1), n, np.float32))] for n in range(8)], "1"
    )
    assert [result.as_numpy("y").tolist() for result in results] == [[[n + 1]] * 2 for n in range(8)]
    assert (counts() - before).tolist() == [8, 16]
    assert {"plus", "echo"} <= {entry["name"] for entry in client.get_inference_statistics()["model_stats"]}
    client.unload_model("plus")
    assert (states(), client.is_model_ready("plus")) == (["UNAVAILABLE"] * 2, False)
    client.load_model("plus")
    assert (states(), client.is_model_ready("plus")) == (["READY"] * 2, True)
    with pytest.raises(InferenceServerException, match="no model 'none'"):
        client.load_model("none")
    with pytest.raises(InferenceServerException, match="POST /convert"):
        client.load_model("plus", config="{}")


@pytest.mark.parametrize(("client", "binary"), [(HttpClient, True), (HttpClient, False), (GrpcClient, True)], indirect=["client"])  # fmt: skip
def test_classification(client, binary):
    x = np.array([[1, 5, 3], [0.5, -1, 0.5]], np.float32)
    result = client.infer("plus", [client.input("x", x)], outputs=[client.output("y", binary, classes=2)])
    assert result.as_numpy("y").astype(str).tolist() == [["7.000000:1", "5.000000:2"], ["2.500000:0", "2.500000:2"]]


def test_data_may_be_nested_and_outputs_that_the_protocol_cannot_carry_are_named(service):
    reply = service.client.post("/v2/models/plus/infer", json={"inputs": [X | {"data": [[1, 2]]}]})
    assert succeeded(reply)["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [1, 2], "data": [3, 4]}]
    sequence = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None)
    file = onnx_file([helper.make_node("SequenceConstruct", ["x"], ["y"])], [port("x", "float32", [1, 2])], [sequence])
    reply = service.client.post(f"/v2/models/{succeeded(service.convert(file))['id']}/infer", json={"inputs": [X]})
    assert (reply.status_code, "Use POST /infer" in reply.json()["error"]) == (400, True)


def binary(size, data, /, **changes):
    text = json.dumps(
        {
            "inputs": [
                {"name": "x", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": size}} | changes
            ]
        }
    )
    return {"content": text.encode() + data, "headers": {"Inference-Header-Content-Length": str(len(text))}}


def body(**changes):
    return {"content": json.dumps({"inputs": [X | changes.pop("x", {})], **changes})}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"content": b""}, "empty"), ({"content": b"[1]"}, "'inputs' as a list"), ({"content": b"{}"}, "'inputs' as a list"),
        (body(inputs=[1]), "'inputs' as a list"), (body(inputs=[X, X]), "twice"), (body(inputs=[]), "'x' is missing"),
        (body(x={"datatype": "FP64"}), "FP32 but got 'FP64'"), (body(x={"shape": [2]}), "batch axis"),
        (body(x={"shape": [-1, 2]}), "sizes"), (body(x={"shape": [0, 2**62], "data": []}), "sizes"), (body(x={"shape": [2**70, 1]}), "shape"),
        (body(x={"shape": [1, 3]}), "3 values"), (body(x={"data": None}), "either 'data'"), (body(x={"data": [1, True]}), "true"),
        (body(x={"shape": [1, 9000], "data": [1] * 8998 + [[1, 1]]}), "ragged"), (body(x={"shape": [1, 9000], "data": [1] * 8999 + [True]}), "true"),
        (body(outputs=[{"name": "z"}]), "'z'"), (body(outputs=["y"]), "'name'"), (body(id=1), "'id'"), (body(id="\ud800"), "cannot be used"),
        (body(parameters=[1]), "'parameters'"), (body(parameters={"sequence_id": -1}), "A sequence's id"), (body(parameters={"timeout": -1}), "'timeout'"),
        (body(x={"parameters": {"shared_memory_region": "r"}}), "Shared memory"),
        (binary(4, bytes(4)), "takes 8 bytes"), (binary(8, bytes(7)), "7 follow"), (binary(8, bytes(9)), "9 follow"), (binary(8, bytes(8), data=[1, 2]), "not both"),
        (body() | {"headers": {"Inference-Header-Content-Length": "999"}}, "'999'"),
        (body() | {"headers": {"Content-Encoding": "br"}}, "gzip or deflate"), (body() | {"headers": {"Content-Encoding": "gzip"}}, "not gzip"),
        ({"content": gzip.compress(b"{}")[:-3], "headers": {"Content-Encoding": "gzip"}}, "whole gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_request_is_a_400_with_the_protocol_s_body(service, request_, words):
    reply = service.client.post("/v2/models/plus/infer", **request_)
    assert (reply.status_code, reply.headers["content-type"]) == (400, "application/json")
    assert words in reply.json()["error"]


def test_other_errors_have_the_protocol_s_body_too(service):
    succeeded(service.convert(one_node("Identity", "string", ["v2"]), name="text"))
    bomb = {"content": gzip.compress(bytes(5 << 20)), "headers": {"Content-Encoding": "gzip"}}
    texts = [struct.pack("<I", 9) + b"a", struct.pack("<I", 1) + b"\xff"]
    short, broken = (binary(5, data, datatype="BYTES", shape=[1]) for data in texts)
    for reply, status, words in [
        (service.client.post("/v2/models/none/infer", **body()), 404, "no model"),
        (service.client.post("/v2/models/plus/infer", **bomb), 413, "--max-body-mb"),
        (service.client.post("/v2/models/text/infer", **short), 400, "4-byte"),
        (service.client.post("/v2/models/text/infer", **broken), 400, "UTF-8"),
        (service.client.get("/v2/models/plus/versions/x"), 404, "no model"),
        (service.client.get("/v2/models/plus/infer"), 405, "/docs"),
        (service.client.get("/v2/nothing"), 404, "/docs"),
    ]:
        assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text


def test_an_id_that_cannot_be_sent_back_is_refused_however_its_key_is_spelled(service):
    entry = {"name": "x", "datatype": "FP32", "shape": [0, 2], "parameters": {"binary_data_size": 0}}
    body = json.dumps({"id": "\ud800", "inputs": [entry]}).replace('"id"', '"\\u0069d"')
    assert service.client.post("/v2/models/plus/infer", content=body).status_code == 400
