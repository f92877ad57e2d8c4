"""Sequences against real servers, over `/infer`, `/v2` and the Python clients."""

import asyncio
import json

import httpx
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from torch import nn

import graphferry
from tests.app.clients import FULL, INFER, bearer, detail
from tests.support.models import scripted
from tests.support.onnx_models import parsed
from tests.support.service import npz, succeeded


def summing(factor=1, x="x"):
    """y is `factor` times the sum of all x so far."""
    return parsed(
        f"""(float[n, 2] {x}, float[n, 2] sum) => (float[n, 2] y, float[n, 2] next) {{
            next = Add(sum, {x})  factor = Constant<value_float={factor}.0>()  y = Mul(next, factor) }}"""
    )


def step(service, model, sequence_id, inputs, headers=None, outputs=None, **flags):
    body = {"model": model, "inputs": inputs, "sequence": {"id": sequence_id, **flags}, "outputs": outputs}
    return service.client.post("/infer", content=json.dumps(body), headers=headers)


def y(reply):
    return succeeded(reply)["outputs"]["y"]["data"][0][0]


@pytest.fixture(scope="module")
def summer(service):
    return succeeded(service.convert(summing(), name="summer", state={"sum": "next"}))


def test_the_state_stays_on_the_server_unless_it_is_asked_for(service, summer):
    assert (summer["state"], summer["batching"]["across_sequences"]) == ({"sum": "next"}, True)
    first = step(service, "summer", "é\n", {"x": [[1, 1]], "sum": [[10, 10]]}, start=True)
    assert (y(first), list(first.json()["outputs"])) == (11, ["y"])
    assert "first request" in detail(step(service, "summer", "é\n", {"x": [[1, 1]], "sum": [[0, 0]]}), 422, "invalid_input")  # fmt: skip
    assert "shape" in detail(step(service, "summer", "é\n", [[1, 1, 1]]), 422, "invalid_input")
    detail(step(service, "summer", "é\n", {"x": [[1, 1]]}, outputs=["z"]), 422, "invalid_input")
    last = step(service, "summer", "é\n", [[2, 3]], outputs=["next"], end=True)
    assert succeeded(last)["outputs"]["next"]["data"] == [[13, 14]]
    assert "start flag" in detail(step(service, "summer", "é\n", [[1, 1]]), 409, "sequence_lost")
    assert service.outputs(summer, [np.float32([[1, 2]]), np.float32([[3, 4]])])[0].tolist() == [[4, 6]]


@pytest.mark.parametrize("kept, sent", [(1, 3), (3, 1)])
def test_a_request_must_agree_with_the_kept_state_on_named_axes(service, summer, kept, sent):
    succeeded(step(service, "summer", "rows", [[1, 1]] * kept, start=True))
    refusal = detail(step(service, "summer", "rows", [[5, 5]] * sent), 422, "invalid_input")
    assert f"has size {kept}, but 'n' is {sent} in input 'x'" in refusal
    assert succeeded(step(service, "summer", "rows", [[1, 1]] * kept, end=True))["outputs"]["y"]["data"] == [[2, 2]] * kept  # fmt: skip


def test_a_model_whose_only_output_is_state_answers_with_none(service):
    cell = parsed("(float[n, 2] x, float[n, 2] h) => (float[n, 2] next) { next = Add(h, x) }")
    model = succeeded(service.convert(cell, state={"h": "next"}))["id"]
    assert succeeded(step(service, model, 1, [[1, 2]], start=True))["outputs"] == {}
    assert succeeded(step(service, model, 1, [[1, 2]], outputs=["next"], end=True))["outputs"]["next"]["data"] == [[2, 4]]  # fmt: skip


def test_a_wrong_input_is_not_taken_for_a_lost_sequence(service, summer):
    succeeded(step(service, "summer:1", 1, [[1, 1]], start=True))
    body = {"inputs": [{"name": "z", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}], "parameters": {"sequence_id": 1}}  # fmt: skip
    assert "no input named 'z'" in service.client.post("/v2/models/summer:1/infer", json=body).json()["error"]
    assert y(step(service, "summer:1", 1, [[1, 1]], end=True)) == 2


def test_ids_stay_apart_once_templates_read_them(service, summer):
    ids = [7, "7", 70, "70", "a,b", 2**64 - 1, 'x"y', "[1]", 0]
    for turn in range(1, 25):
        answers = [y(step(service, "summer", each, [[n, 0]], start=turn == 1)) for n, each in enumerate(ids, 1)]
        assert answers == [turn * n for n in range(1, len(ids) + 1)]
    with triton.InferenceServerClient(service.url.removeprefix("http://")) as client:
        for turn in range(25, 50):
            for n, each in enumerate(ids[:4], 1):
                x = triton.InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.float32([[n, 0]]), binary_data=turn % 2 > 0)  # fmt: skip
                result = client.infer("summer", [x], request_id=f"r{n}", sequence_id=each)
                assert (result.as_numpy("y")[0, 0], result.as_numpy("next")) == (turn * n, None)
                assert result.get_response()["id"] == f"r{n}"


@pytest.mark.parametrize(
    "sequence", [7, {}, {"id": ""}, {"id": -1}, {"id": 1.5}, {"id": True}, {"id": "\ud800"}, {"id": "x" * 257}, {"id": 1, "start": 1}, {"id": 1, "begin": True}]
)  # fmt: skip
def test_a_malformed_sequence_is_refused(service, summer, sequence):
    body = json.dumps({"model": "summer", "inputs": [[1, 1]], "sequence": sequence})
    assert "sequence" in detail(service.client.post("/infer", content=body), 400, "bad_request")


def test_state_that_does_not_fit_is_refused(service, mlp):
    assert "'state'" in detail(step(service, "mlp", 1, [[1, 2, 3, 4]], start=True), 400, "bad_request")
    for state in ("{", '["sum"]', '{"sum": null}'):
        assert "'state'" in detail(service.convert(summing(), state=state), 400, "bad_request")
    assert "'y', 'next'" in detail(service.convert(summing(), state={"sum": "total"}), 422, "invalid_input")


def test_large_bodies_and_replies_keep_their_sequence(service, summer):
    rows = [[1, 2]] * 140_000
    for turn in (1, 2):
        assert y(step(service, "summer", "large", rows, start=turn == 1, end=turn == 2)) == turn


def test_a_sequence_stays_on_its_version_and_is_lost_with_it(guarded):
    """Each request has a new connection, so both frontends get some."""
    once = {"Connection": "close"}
    succeeded(guarded.convert(summing(), name="moving", state={"sum": "next"}))
    assert y(step(guarded, "moving", 1, {"x": [[1, 1]]}, once, start=True)) == 1
    succeeded(guarded.convert(summing(10, "renamed"), name="moving", state={"sum": 1}))
    assert y(step(guarded, "moving", 2, [[1, 1]], once, start=True)) == 10
    assert [y(step(guarded, "moving", 1, x, once)) for x in [{"x": [[1, 1]]}] * 2 + [[[1, 1]]] * 2] == [2, 3, 4, 5]
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}], "parameters": {"sequence_id": 1}}  # fmt: skip
    reply = succeeded(guarded.client.post("/v2/models/moving/infer", json=body))
    assert (reply["model_version"], reply["outputs"][0]["data"]) == ("1", [6, 6])
    for headers in (bearer(FULL[1]), bearer(INFER[0])) * 2:
        detail(step(guarded, "moving", 2, [[1, 1]], headers | once), 409, "sequence_lost")
    chunked = iter([json.dumps({"model": "moving", "inputs": [[1, 1]], "sequence": {"id": 2}}).encode()])
    assert y(guarded.client.post("/infer", content=chunked)) == 20
    assert (guarded.metric("sequences"), guarded.metric("sequence_state_bytes")) == (2, 16)
    guarded.client.delete("/models/moving:1").raise_for_status()
    assert "deleted" in detail(step(guarded, "moving", 1, {"x": [[1, 1]]}), 409, "sequence_lost")
    guarded.client.delete("/models/moving").raise_for_status()
    detail(step(guarded, "moving", 2, [[1, 1]]), 409, "sequence_lost")
    assert (guarded.metric("sequences"), guarded.metric("sequences_lost_total", cause="model")) == (0, 2)


def test_a_client_that_leaves_does_not_advance_its_sequence(service):
    graph = """(int64 n, int64 calls) => (int64 y, int64 next) {
        one = Constant<value_int=1>()  next = Add(calls, one)
        y = Loop<body = b (int64 i, bool on, int64 t) => (bool still, int64 u) { still = Identity(on) u = Identity(t) }>(n, "", next) }"""
    succeeded(
        service.convert(parsed(graph), npz([np.int64(2), np.int64(0)]), name="slow-count", state={"calls": "next"})
    )
    succeeded(step(service, "slow-count", 1, 1, start=True))
    with pytest.raises(httpx.ReadTimeout):
        service.client.post(
            "/infer", json={"model": "slow-count", "inputs": 10**10, "sequence": {"id": 1}}, timeout=0.3
        )
    assert succeeded(step(service, "slow-count", 1, 1, end=True))["outputs"]["y"]["data"] == 2


class Words(nn.Module):
    seen: list[str]

    def __init__(self):
        super().__init__()
        self.seen, self.calls = [], 0

    def forward(self, x):
        self.seen.append("a")
        self.calls += 1
        return x * len(self.seen) + self.calls


def test_a_model_whose_state_cannot_all_be_kept_takes_no_sequence(service):
    model = succeeded(service.convert(scripted(Words()), npz([np.ones(2, np.float32)]), runtime="torch"))
    assert "'seen'" in detail(step(service, model["id"], 1, [1, 1], start=True), 400, "bad_request")


class Mean(nn.Module):
    """Has state of its own, and writes to the state that it is passed before it checks its input."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, total, x):
        self.calls += 1
        total += x
        assert bool(x.min() >= 0), "negative"
        return total / self.calls, total


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_the_clients_stream_through_either_runtime(service, runtime):
    example = npz([np.zeros((1, 3), np.float32), np.ones((1, 3), np.float32)])
    name = f"mean-{runtime}"
    succeeded(service.convert(scripted(Mean()), example, name=name, runtime=runtime, state={"total": 1}))
    with graphferry.Client(service.url) as client:
        with client.sequence(name) as stream:
            assert list(stream.infer(torch.full((1, 3), 2.0))) == ["output_0"]
            with pytest.raises(graphferry.ModelError, match="negative"):
                stream.infer(-np.ones((1, 3)))
            result = stream.infer(x=[[4, 4, 4]], outputs=["output_0", "calls_out"])
            assert (result["output_0"].tolist(), result["calls_out"]) == ([[3, 3, 3]], 2)
        detail(step(service, name, stream.id, [[1, 1, 1]]), 409, "sequence_lost")

    async def mean_of(client, n):
        async with client.sequence(name) as stream:
            results = await asyncio.gather(*(stream.infer(np.full((1, 3), n * k)) for k in range(1, 8)))
        return [result["output_0"][0, 0] for result in results]

    async def all_means():
        async with graphferry.AsyncClient(service.url) as client:
            return await asyncio.gather(*(mean_of(client, n) for n in range(8)))

    assert asyncio.run(all_means()) == [[n * (k + 1) / 2 for k in range(1, 8)] for n in range(8)]
