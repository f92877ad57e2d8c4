"""GET /models/{ref}/cpp on converted models, compiled and compared with the service's own answers."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.codegen.rules import RULES
from tests.support.compiled import Compiled
from tests.support.models import Apply, mlp_file, one_node, traced
from tests.support.parity import refusal
from tests.support.service import succeeded

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/cpp.md").read_text()
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


def founding(conv, prelu, rrelu, x):
    padded, extremes = F.pad(x, (2, -1, 1, 1), "reflect"), (x.max(), *x.max(1), *x.min(0), torch.min(x, -x))
    return prelu(conv(x)), rrelu(x), padded, *extremes, x.erf(), F.logsigmoid(x), F.elu(x)


def image_then_attention(conv, norm, encoder, x):
    x = F.max_pool2d(F.relu(norm(conv(x))), 2)
    return encoder(x.flatten(2).transpose(1, 2))


def header(service, model, **query):
    reply = service.client.get(f"/models/{model['id']}/cpp", params=query)
    assert reply.status_code == 200, reply.text
    return reply.text


@needs_compiler
def test_converted_models_and_a_gradient_match_the_service_in_one_program(service, tmp_path):
    prelu, x = nn.PReLU(4), torch.randn(1, 2, 6, 4)
    nn.init.uniform_(prelu.weight, -1, 1)
    layers = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    modules = {
        "founding": Apply(founding, nn.Conv2d(2, 4, 3), prelu, nn.RReLU()),
        "net": Apply(image_then_attention, *layers),
    }
    models = {name: succeeded(service.convert(traced(module.eval(), x))) for name, module in modules.items()}
    models["net::gradient"] = succeeded(service.client.post(f"/models/{models['net']['id']}/gradient"))
    headers = {name: header(service, model, namespace=name) for name, model in models.items()}
    assert "[batch, 2, 6, 4]  (free in the model" in headers["founding"]
    program = Compiled(tmp_path, headers, "-O1")
    for name, model in models.items():
        for batch in (1, 5):
            inputs = [torch.randn(batch, *shape).numpy() for shape in ((2, 6, 4), (6, 8))[: len(model["inputs"])]]
            if name == "founding":
                inputs[0][-1, 1, 2] = np.nan, np.inf, -np.inf, 0
            expected = service.outputs(model, inputs)
            run = program.run(name, batch, inputs, expected)
            assert (run.ok, run.allocations) == (True, 0)
            for got, wanted in zip(run.outputs, expected, strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@needs_compiler
def test_the_worked_example_prints_what_the_manual_says(service, tmp_path):
    (_, fetch), (_, source), (_, build), (_, printed) = re.findall(r"```(\w+)\n(.*?)```", MANUAL, re.DOTALL)[:4]
    model = succeeded(service.convert((ROOT / re.search(r"model=@(\S+)", fetch)[1]).read_bytes()))
    (tmp_path / "net.hpp").write_text(header(service, model))
    (tmp_path / "main.cpp").write_text(source)
    assert subprocess.check_output(build, shell=True, cwd=tmp_path, text=True) == printed
    (scores,) = service.outputs(model, [np.array(re.findall(r"(\d\.\d)f", source), np.float32).reshape(2, 4)])
    np.testing.assert_allclose(np.array(printed.split(), float), scores.ravel(), atol=6e-4)


def test_the_manual_lists_every_operator():
    assert RULES.keys() <= set(re.findall(r"\w+", MANUAL))


def test_refusals(service, mlp):
    assert "keyword" in refusal(service.client.get("/models/mlp/cpp?namespace=a::int"), 400, "bad_request")
    refusal(service.client.get("/models/nothing/cpp"), 404, "model_not_found")
    model = succeeded(service.convert(one_node("CumSum", "float32", ["batch", "length"], np.int64(1))))
    reply = service.client.get(f"/models/{model['id']}/cpp")
    assert "'signature'" in refusal(reply, 422, "unsupported_op")
    assert [entry["op"] for entry in reply.json()["unsupported"]] == ["input 'x'", "CumSum"]
    model = succeeded(service.convert(mlp_file(), precision="int8"))
    assert "without 'precision'" in refusal(service.client.get(f"/models/{model['id']}/cpp"), 422, "unsupported_op")
