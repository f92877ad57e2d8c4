"""POST /models/{ref}/gradient, against autograd and finite differences."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.backends.onnxruntime.session import Session
from tests.support.models import Apply, Mlp, from_source, one_node, traced
from tests.support.parity import assert_same, autograd, refusal
from tests.support.service import npz, succeeded


def ask(service, reference, **fields):
    return service.client.post(f"/models/{reference}/gradient", json=fields or None)


def founding(rrelu, prelu, x):
    padded = F.pad(x, (2, 1), "reflect")
    extremes = x.max(), x.min(1).values, torch.max(x, x.flip(1)), torch.min(x, x * x)
    return rrelu(x), prelu(x), padded, *extremes, x.erf(), F.logsigmoid(x)


def attention_block(attention, norm, dense, x):
    x = norm(x + attention(x, x, x)[0])
    return x + F.gelu(dense(x))


def conv_net():
    norm = nn.BatchNorm2d(4)
    norm.running_var.uniform_(0.5, 2)
    pooled = [nn.Conv2d(2, 4, 3, padding=1), norm, nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*pooled, nn.Conv2d(4, 4, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


MODELS = {
    "founding": (lambda: Apply(founding, nn.RReLU(), nn.PReLU(4)), (4, 5)),
    "mlp": (Mlp, (4,)),
    "conv": (conv_net, (2, 12, 12)),
    "attention": (lambda: Apply(attention_block, nn.MultiheadAttention(8, 2, batch_first=True), nn.LayerNorm(8), nn.Linear(8, 8)), (5, 8)),
}  # fmt: skip


@pytest.mark.parametrize("kind", MODELS)
def test_gradients_match_autograd_and_finite_differences_at_another_batch_size(service, kind):
    make, shape = MODELS[kind]
    module, x = make().eval(), torch.randn(3, *shape)
    original = succeeded(service.convert(traced(module, x[:1])))
    model = succeeded(ask(service, original["id"]))
    assert (model["runtime"], model["verification"]["status"]) == ("onnxruntime", "passed")
    upstream_ports = [port | {"name": f"grad_{port['name']}"} for port in original["outputs"]]
    assert model["inputs"] == original["inputs"] + upstream_ports
    assert model["outputs"] == [port | {"name": f"grad_{port['name']}"} for port in original["inputs"]]

    upstream, expected = autograd(module, [x])
    arrays = [tensor.numpy() for tensor in (x, *upstream)]
    assert_same(got := service.outputs(model, arrays), expected)
    download = service.client.get(f"/models/{model['id']}/onnx").content
    onnx.checker.check_model(download, full_check=True)
    feed = {port["name"]: array for port, array in zip(model["inputs"], arrays, strict=True)}
    assert_same(list(Session(download).run(feed).values()), expected)

    def weighted(x):
        results = torch.utils._pytree.tree_leaves(module.double()(x))
        return sum((y * dy).sum() for y, dy in zip(results, upstream, strict=True)).item()

    for step in torch.randn(3, *x.shape, dtype=torch.float64) * 1e-7:
        change = (weighted(x + step) - weighted(x - step)) / 2
        assert (got[0] * step.numpy()).sum() == pytest.approx(change, rel=1e-3)


def test_erf_outlives_its_original_and_is_made_once(service):
    x, dy = np.linspace(-3, 3, 8, dtype=np.float32).reshape(4, 2), np.arange(8, dtype=np.float32).reshape(4, 2)
    succeeded(service.convert(from_source("return x.erf()"), npz([x[:2]]), name="erf", runtime="torch"))
    model = succeeded(ask(service, "erf", name="erf-slope"))
    assert (model["names"], model["runtime"]) == (["erf-slope:1"], "onnxruntime")
    assert succeeded(ask(service, "erf", inputs=["x", "x"], outputs="output"))["id"] == model["id"]
    assert "second derivatives" in refusal(ask(service, "erf-slope"), 422, "invalid_model")
    assert service.client.delete("/models/erf").status_code == 204
    assert service.outputs(model, [x, dy])[0] == pytest.approx(2 / math.sqrt(math.pi) * np.exp(-(x**2)) * dy, rel=1e-5)


def test_a_body_narrows_it_and_a_wrong_one_is_explained(service):
    x, ids = np.ones((2, 3), np.float32), np.zeros(2, np.int64)
    file = from_source("return {'product': a * b, 'steps': a // b, 'ids': ids}", "a, b, ids")
    original = succeeded(service.convert(file, npz([x, x, ids])))["id"]
    reply = ask(service, original)
    assert "aten::floor_divide" in refusal(reply, 422, "unsupported_op")
    assert [entry["op"] for entry in reply.json()["unsupported"]] == ["aten::floor_divide"]

    model = succeeded(ask(service, original, inputs=["b"], outputs=["product"]))
    assert [port["name"] for port in model["inputs"] + model["outputs"]] == ["a", "b", "ids", "grad_product", "grad_b"]
    assert (service.outputs(model, [x * 2, x, ids, x * 3])[0] == 6).all()
    for fields, cause in [
        ({"inputs": ["c"]}, "'c', which is not among the model's inputs. Choose among 'a', 'b'"),
        ({"inputs": ["ids"]}, "is int64 and has no gradient"),
        ({"inputs": []}, "one or more names"),
        ({"inputs": [1]}, "one or more names"),
        ({"input": ["a"]}, "'input' is unknown"),
        ({"name": 3}, "must be text"),
    ]:
        assert cause in refusal(ask(service, original, **fields), 400, "bad_request")


def test_models_that_have_no_gradient(service):
    uploaded = succeeded(service.convert(one_node("Relu", "float32", ["n"])))
    assert "uploaded as ONNX" in refusal(ask(service, uploaded["id"]), 422, "invalid_model")
    on_ids = succeeded(service.convert(from_source("return x.float()"), npz([np.zeros(2, np.int64)])))
    assert "needs floating-point inputs" in refusal(ask(service, on_ids["id"]), 422, "invalid_model")
    refusal(ask(service, "nobody"), 404, "model_not_found")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_example_in_the_manual(service, tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/gradients.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], {"__name__": "chain"})
    commands = blocks["sh"].replace("localhost:8000", f"--noproxy '*' {service.url}")
    assert json.loads(subprocess.check_output(["sh", "-ec", commands]))["outputs"] == json.loads(blocks["json"])
