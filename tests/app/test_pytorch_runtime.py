"""Models that PyTorch runs, behind the same routes."""

import json

import numpy as np

from benchmarks.service import children, decode, succeeded
from tests.app.processes import eventually
from tests.models import from_source
from tests.parity import refusal

MODULE = "engine.pool.torch_worker"


def test_a_model_that_cannot_convert_is_served_by_a_worker_of_its_own(service):
    file = from_source("assert bool(x.max() < 100), 'too high'\nreturn torch.special.airy_ai(x)")
    others = set(children(service, MODULE))

    def one_step(values):
        return service.client.post("/infer", files={"model": file}, data={"inputs": json.dumps(values)})

    reply = succeeded(one_step([0.0, 1.0]))
    assert (reply["runtime"], reply["device"]) == ("torch", "cpu")
    np.testing.assert_allclose(decode(reply["outputs"]["output"]), [0.35502805, 0.13529242], rtol=1e-5)
    assert "too high" in refusal(one_step([0.0, 200.0]), 422, "model_failed")
    assert succeeded(one_step([2.0, 3.0]))["model"] == reply["model"]
    assert len(set(children(service, MODULE)) - others) == 1

    model = succeeded(service.client.get(f"/models/{reply['model']}"))
    assert (model["runtime"], model["graph"]["opset"], "call" in model) == ("torch", None, False)
    assert "runtime=onnxruntime" in refusal(service.client.get(f"/models/{model['id']}/onnx"), 422, "invalid_model")
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [0, 1]}]}
    (output,) = succeeded(service.client.post(f"/v2/models/{model['id']}/infer", json=request))["outputs"]
    assert output["data"] == reply["outputs"]["output"]["data"]

    service.client.delete(f"/models/{model['id']}")
    eventually(lambda: set(children(service, MODULE)) <= others)
