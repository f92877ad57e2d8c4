"""Models that PyTorch runs, behind the same routes."""

import json
from pathlib import Path

import numpy as np

from tests.app.processes import eventually, is_gone
from tests.support.models import from_source
from tests.support.parity import refusal
from tests.support.service import children, decode, succeeded

MODULE, FORKSERVER = "engine.worker.torch_worker", "engine.worker.torch_forkserver"


def test_a_model_that_cannot_convert_is_served_by_a_worker_of_its_own(service):
    file = from_source("assert bool(x.max() < 100), 'too high'\nreturn torch.detach_copy(x) + 2")
    others = set(children(service, MODULE))

    def one_step(values):
        return service.client.post("/infer", files={"model": file}, data={"inputs": json.dumps(values)})

    reply = succeeded(one_step([0.0, 1.0]))
    assert (reply["runtime"], reply["device"]) == ("torch", "cpu")
    np.testing.assert_allclose(decode(reply["outputs"]["output"]), [2, 3], rtol=1e-5)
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


def test_many_models_keep_their_workers_which_are_forks_that_share_no_sockets_or_random_numbers(service):
    others = set(children(service, MODULE))
    files = [from_source(f"return torch.rand(4) + {number} * x") for number in range(6)]
    models = [succeeded(service.convert(file, b"[1.0]", runtime="torch")) for file in files]

    def in_turn():
        answers = {service.outputs(model, [np.zeros(1, np.float32)])[0].tobytes() for model in models}
        assert len(answers) == len(models)
        return set(children(service, MODULE)) - others

    workers = in_turn()
    assert (len(workers), in_turn()) == (len(models), workers)
    (forkserver,) = children(service, FORKSERVER)
    assert {worker.ppid() for worker in workers} == {forkserver.pid}
    assert forkserver.num_threads() == 1
    held = [each for process in (forkserver, *workers) for each in sockets_and_pipes(process)]
    assert len(held) == len(set(held))

    forkserver.kill()
    eventually(lambda: all(map(is_gone, workers)))
    assert service.infer(models[0], [np.zeros(1, np.float32)]).is_success
    for model in models:
        service.client.delete(f"/models/{model['id']}")
    eventually(lambda: not children(service, MODULE))


def sockets_and_pipes(process):
    targets = (str(link.readlink()) for link in Path(f"/proc/{process.pid}/fd").iterdir())
    return {target for target in targets if target.startswith(("socket:", "pipe:"))}
