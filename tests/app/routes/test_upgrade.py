"""A real server on a store whose builds give wrong answers."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch

from app.cli import run
from app.routes import schemas
from tests.app.processes import eventually
from tests.app.test_load import connections, infer, result
from tests.support.models import from_source, one_node, traced
from tests.support.onnx_models import parsed
from tests.support.parity import refusal
from tests.support.service import serving, succeeded
from tests.support.stores import NARROWED, mark_unfinished, write_old_model

WIDE = [3_000_000_000, -3_000_000_000, 5, 2_200_000_000]
CUSTOM = parsed("(float[n] x) => (float[n] y) { y = custom.Operator(x) }", domains=', "custom" : 1')
EXOTIC = traced(torch.detach_copy, torch.ones(2))


def clip(limit, output="y"):
    """ONNX Runtime's kernel compares only the low halves of some int64 values."""
    constants = f"<int64 low = {{-{limit}}}, int64 high = {{{limit}}}>"
    return parsed(f"(int64[n] x) => (int64[n] {output}) {constants} {{ {output} = Clip(x, low, high) }}")


def negate(argument, output):
    return parsed(f"(float[n] {argument}) => (float[n] {output}) {{ {output} = Neg({argument}) }}")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    for limit in (100, 101, 102):
        write_old_model(root, f"clip-{limit}", clip(limit))
    write_old_model(root, "damaged", b"no longer converts", clip(103))
    write_old_model(root, "renamed", clip(104, "z"), clip(104))
    write_old_model(root, "narrowed", CUSTOM, negate("x", "y"), warnings=[NARROWED])
    write_old_model(root, "other-ports", negate("x", "z"), negate("x", "y"), warnings=[NARROWED])
    argument = torch.jit.load(io.BytesIO(EXOTIC)).forward.schema.arguments[1]
    write_old_model(root, "exotic", EXOTIC, negate(argument.name, "output"), source_format="torchscript", warnings=[NARROWED])  # fmt: skip
    return root


@pytest.fixture(scope="module")
def server(store):
    flags = ["--device", "cpu", "--workers", "1", "--fronts", "2", "--conversions", "1", "--converter-idle", "600"]
    with serving(*flags, data_dir=store, ready="/healthz") as running:
        yield running


def test_no_request_gets_the_old_answer_while_a_rebuild_is_to_come(server):
    endless = {"model": from_source("while bool(x.sum() > 0):\n    x = x + 0\nreturn x"), "example": b"[1.0]"}
    job = server.client.post("/convert", files=endless, headers={"Prefer": "respond-async"}).headers["Location"]
    eventually(lambda: server.client.get(job).json()["status"] == "running")  # it holds the one converter
    eventually(lambda: server.client.get("/readyz").is_success)
    stale = [model for model in server.client.get("/models").json()["models"] if model["revision"] == "first"]
    name = max((model["id"], model["names"][0]) for model in stale if model["inputs"][0]["dtype"] == "int64")[1]
    with connections(server, 2) as clients, ThreadPoolExecutor() as threads:
        for client in clients:
            assert "being rebuilt" in refusal(infer(client, name, WIDE, timeout=0.05), 504, "timeout")
        answers = [threads.submit(result, client, name, WIDE) for client in clients]
        download = threads.submit(server.client.get, f"/models/{name}/onnx")
        server.client.delete(job)
        session = onnxruntime.InferenceSession(download.result().content, providers=["CPUExecutionProvider"])
        for got in (*(answer.result() for answer in answers), session.run(None, {"x": np.array(WIDE)})[0]):
            assert np.sign(got).tolist() == np.sign(WIDE).tolist()


@pytest.mark.parametrize(("name", "limit"), [("damaged", 103), ("renamed", 104)])
def test_a_graph_that_cannot_be_rebuilt_has_its_kernels_corrected(server, name, limit):
    assert result(server.client, name, WIDE) == [limit, -limit, 5, limit]
    verification = succeeded(server.client.get(f"/models/{name}"))["verification"]
    assert (verification["status"], "kernels corrected" in verification["detail"]) == ("partial", True)


def test_pytorch_takes_over_but_not_for_an_upload_that_asks_for_onnx(server):
    reply = succeeded(infer(server.client, "exotic", [0.5, 1]))
    assert reply["outputs"]["output"]["data"] == pytest.approx(torch.detach_copy(torch.tensor([0.5, 1])).tolist())
    refusal(server.convert(EXOTIC), 422, "unsupported_op")
    model = succeeded(server.convert(EXOTIC, runtime="auto"))
    assert (model["names"], model["runtime"], model["warnings"][0]["code"]) == (["exotic:1"], "torch", "not_converted")


def test_a_withdrawn_model_is_described_but_not_used(server, store, capsys):
    client = server.client
    with connections(server, 2) as frontends:
        replies = [infer(each, "narrowed", [1]) for each in frontends]
    replies += [client.post("/infer", data={"model": "narrowed"}, files={"inputs": b"[1]"})]
    replies += [client.get(f"/models/narrowed/{kind}") for kind in ("onnx", "cpp")]
    replies += [client.post("/models/narrowed/gradient")]
    (detail,) = {refusal(reply, 422, "model_withdrawn") for reply in replies}
    assert "custom" in detail
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    v2 = client.post("/v2/models/narrowed/infer", json=body), client.post("/v2/repository/models/narrowed/load")
    for reply in (*v2, client.get("/v2/models/narrowed/ready")):
        assert (reply.status_code, reply.json()) == (400, {"error": detail, "code": "model_withdrawn"})
    index = {entry["name"]: entry for entry in client.post("/v2/repository/index").json()}
    assert (index["narrowed"]["state"], index["narrowed"]["reason"]) == ("UNAVAILABLE", "withdrawn")

    model = schemas.Model(**succeeded(client.get("/models/narrowed")))
    assert (model.verification.status, model.verification.detail) == ("withdrawn", detail)
    assert run(["models", "--url", server.url]) == 0
    assert "withdrawn" in capsys.readouterr().out
    for runtime in ("onnxruntime", "auto"):
        refusal(server.convert(CUSTOM, runtime=runtime), 422, "unsupported_op")
    assert (store / "models" / model.id / "source").read_bytes() == CUSTOM
    assert client.delete("/models/narrowed").status_code == 204


def test_an_upload_brings_back_a_model_that_was_withdrawn_for_its_ports(server):
    assert "would change 'y'" in refusal(infer(server.client, "other-ports", [1]), 422, "model_withdrawn")
    assert succeeded(server.convert(negate("x", "z")))["names"] == ["other-ports:1"]
    assert succeeded(infer(server.client, "other-ports", [1]))["outputs"]["z"]["data"] == [-1]


def test_a_repeated_upload_finishes_a_verification_but_one_step_inference_does_not(server, store):
    file = one_node("Abs", "float32", ["n"])

    def one_step():
        return succeeded(server.client.post("/infer", files={"model": file, "inputs": b"[-1]"}))["model"]

    def status(model_id):
        return succeeded(server.client.get(f"/models/{model_id}"))["verification"]["status"]

    mark_unfinished(store, one_step())
    assert status(one_step()) == "partial"
    mark_unfinished(store, model_id := succeeded(server.convert(file))["id"])
    job = server.client.post("/convert", files={"model": file}, headers={"Prefer": "respond-async"}).headers["Location"]
    assert eventually(lambda: server.client.get(job).json()["model"]) == model_id
    assert status(model_id) == "passed"
