"""The PyTorch runtime, through the service."""

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from tests.engine.importer.test_pt2 import saved as saved_pt2
from tests.support.models import Apply, from_source, one_node, scripted
from tests.support.parity import as_json, assert_same, refusal, warning_codes
from tests.support.service import decode, npz, succeeded

X = torch.tensor([[1.0, -2.0], [3.0, 4.0], [0.5, 0.0]])


def infer(service, model, **inputs):
    return service.client.post("/infer", content=as_json({"model": model["id"], "inputs": inputs}))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.0)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x: Tensor, k: int = 2):
        assert k > 0, "k must be positive"
        self.total.add_(x[0])
        return {"exotic": torch.detach_copy(self.drop(x)) + self.total, "rows": [row * k for row in x], "label": "ok"}


@pytest.fixture(scope="module")
def awkward(service):
    return succeeded(service.convert(scripted(Awkward().eval()), npz([X.numpy()]), runtime="auto"))


def test_auto_falls_back_and_says_why(service, awkward):
    assert (awkward["runtime"], awkward["graph"]["opset"], warning_codes(awkward)) == ("torch", None, ["not_converted"])
    assert "detach_copy" in awkward["warnings"][0]["detail"]
    assert {"op": "aten::detach_copy", "module": ""} in [node["source"] for node in awkward["graph"]["nodes"]]
    assert "runtime=auto" in refusal(
        service.convert(scripted(Awkward().eval()), npz([X.numpy()])), 422, "unsupported_op"
    )


def test_it_gives_pytorch_s_answer_at_any_size(service, awkward):
    x = torch.randn(5, 2)
    reply = succeeded(infer(service, awkward, x=x, k=3))
    outputs = reply["outputs"]
    assert (reply["runtime"], outputs["label"]["data"]) == ("torch", "ok")
    assert_same([decode(outputs["exotic"]), *map(decode, outputs["rows"])], [torch.detach_copy(x) + x[0], *(x * 3)])


def test_state_streams_and_never_leaks(service, awkward):
    assert [port["name"] for port in awkward["inputs"] if port.get("role") == "state"] == ["total"]
    first, again = (succeeded(infer(service, awkward, x=X))["outputs"] for _ in range(2))
    second = succeeded(infer(service, awkward, x=X, total=first["total_out"]))["outputs"]
    assert first == again
    assert second["total_out"]["data"] == [2.0, -4.0]


def test_the_model_s_own_error_is_the_request_s(service, awkward):
    assert "k must be positive" in refusal(infer(service, awkward, x=X, k=0), 422, "model_failed")


def test_one_step_falls_back_by_itself(service):
    file = from_source("return torch.fft.fft(x)")
    reply = succeeded(service.client.post("/infer", files={"model": file}, data={"inputs": "[1.0, 2.0]"}))
    assert (reply["runtime"], reply["outputs"]["output"]["data"]) == ("torch", [[3.0, 0.0], [-1.0, 0.0]])


def test_it_can_be_asked_for(service):
    program = torch.export.export(Apply(lambda drop, x: drop(x) * 0 + x, nn.Dropout(0.5)).train(), (X,))
    model = succeeded(service.convert(saved_pt2(program), runtime="torch"))
    assert (model["runtime"], warning_codes(model)) == ("torch", ["training_mode"])
    np.testing.assert_array_equal(service.outputs(model, [X.numpy()])[0], X)
    assert "ONNX" in refusal(service.convert(one_node("Relu", "float32", [2]), runtime="torch"), 400, "bad_request")


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x: Tensor, update: bool = False) -> tuple[Tensor, list[tuple[int, Tensor]]]:
        if update:
            self.mean[:1].add_(x[0, 0])
        return self.norm(x) - self.mean, [(i, x[i]) for i in range(int(update))]


def test_state_and_results_that_no_example_shows_are_found(service):
    model = succeeded(service.convert(scripted(Late().eval()), npz([X.numpy()]), runtime="torch"))
    outputs = succeeded(infer(service, model, x=X, update=True))["outputs"]
    assert list(outputs) == ["output_0", "output_1", "output_2", "mean_out"]
    assert (outputs["mean_out"]["data"], outputs["output_2"][0]["data"]) == ([1, 0], [1, -2])
