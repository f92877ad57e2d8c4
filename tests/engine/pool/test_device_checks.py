"""The check of a model as a GPU loads it: real builds, the real pool, and a worker that answers wrongly."""

import asyncio
import hashlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import orjson
import pytest

from app.routes.models.description import model_json
from engine.backends.base import BACKENDS
from engine.backends.probes import probes_from_bytes, tensors
from engine.cluster.on_node import supervisor
from engine.cluster.transport.stream import socket_pair
from engine.cluster.worker import ActorHandle
from engine.convert.build import build
from engine.devices import installed_gpus
from engine.errors import GraphferryError
from engine.options import Options
from engine.pool import pool as pool_module
from engine.pool.pool import Pool
from engine.scheduler.workers import WorkerSpec
from engine.settings import EngineSettings
from engine.store.checksums import file_sha256
from engine.store.folder import BuildSpec, ModelFolder
from engine.store.reader import StoreReader
from tests.support.models import from_source
from tests.support.onnx_models import parsed
from tests.support.service import npz

X = np.float32([[1, 2, 3]])


def built(path, file, example=None, *, stored_as=None, **options):
    folder = ModelFolder(path)
    folder.build(1).mkdir(parents=True)
    folder.source.write_bytes(file)
    if example:
        folder.example(0).write_bytes(example)
    digests = [stored_as or hashlib.sha256(example).hexdigest()] if example else []
    folder.write_request(BuildSpec(file_sha256(folder.source), digests, Options(**options)))
    build(path, folder.build(1))
    return StoreReader.read_folder(None, path.name, folder).servable


def described(pool, path):
    registry = SimpleNamespace(pool=pool, store=SimpleNamespace(names=lambda _: []))
    return model_json(registry, StoreReader.read_folder(None, path.name, ModelFolder(path)))["devices"]


def doubling(output, more_outputs="", more_nodes=""):
    return parsed(f"(float[n, 3] x) => (float[n, 3] {output}{more_outputs}) {{ {output} = Add(x, x) {more_nodes} }}")


def kept_probes(model):
    return probes_from_bytes(Path(model.files["probes"]).read_bytes())


@pytest.fixture
def on_gpus(monkeypatch, tmp_path):
    for name in ("onnxruntime", "torch"):
        faulty = replace(BACKENDS[name], worker_module="tests.engine.pool.wrong_gpu_worker", forkserver_module=None)
        monkeypatch.setitem(BACKENDS, name, faulty)
    monkeypatch.setattr(pool_module, "count_gpus", lambda: 2)

    async def run(scenario, device):
        pool = Pool(EngineSettings(device, confine=False, data_dir=tmp_path))
        try:
            await pool.start()
            await scenario(pool)
        finally:
            await pool.stop()

    return lambda scenario, device="auto": asyncio.run(run(scenario, device))


async def outcome(pool, model):
    """The device that answered, whether its first output is right, and the model's check."""
    answer = await pool.run(model, {"x": X})
    (check,) = pool.device_checks.of(model.key)
    assert check.device == "Test GPU"
    return answer.device, np.allclose(next(iter(answer.outputs.values())), 2 * X, 1e-4), check.status


def test_a_model_that_is_wrong_on_the_gpu_is_served_on_the_cpu(on_gpus, tmp_path):
    random = ", float[n, 3] noise", "noise = RandomUniformLike(x)"
    # Rounding in x alone decides the sign of this difference.
    unstable = ", float[n, 3] wrong", "a = Mul(x, x) b = Div(a, x) c = Sub(b, x) wrong = Sign(c)"
    cases = [
        (doubling("close"), {}, ("cuda:0", True, "passed")),
        (doubling("wrong"), {}, ("cpu", True, "failed")),
        (doubling("rounded"), {}, ("cpu", True, "failed")),
        (doubling("rounded"), {"precision": "tf32"}, ("cuda:0", False, "passed")),
        (doubling("wrong"), {"precision": "tf32"}, ("cpu", True, "failed")),
        (doubling("y", *random), {}, ("cuda:0", True, "partial")),
        (doubling("wrong", *random), {}, ("cpu", True, "failed")),
        (doubling("y", *unstable), {}, ("cuda:0", True, "partial")),
        (doubling("unsupported"), {}, ("cpu", True, "failed")),
        (doubling("large"), {}, ("cuda:0", True, "unchecked")),
    ]
    example = npz([np.random.default_rng(0).standard_normal((40, 3), np.float32)])
    models = [built(tmp_path / str(n), file, example, **options) for n, (file, options, _) in enumerate(cases)]
    old = models[0]._replace(key="old/build-1", files={"graph": models[0].files["graph"]})
    lost = built(tmp_path / "lost", doubling("lost"))

    async def scenario(pool):
        assert (list(pool.scheduler.snapshot().devices), list(pool.unused_gpus)) == (["cuda:0"], ["cuda:1"])
        assert [await outcome(pool, model) for model in models] == [expected for *_, expected in cases]
        assert described(pool, tmp_path / "0") == [{"device": "Test GPU", "status": "passed"}]
        assert "output 'wrong' differed in 100%" in described(pool, tmp_path / "1")[0]["detail"]
        assert await outcome(pool, old) == ("cuda:0", True, "unchecked")
        with pytest.raises(GraphferryError, match="made cuda:0 fail"):
            await pool.run(lost, {"x": X})
        # The new worker is told of the outcomes. It would be lost again if it ran the probes.
        assert [await outcome(pool, model) for model in (lost, models[1])] == [("cpu", True, "failed")] * 2

    on_gpus(scenario)


def test_another_model_s_fault_during_the_probes_is_not_held_against_a_model(on_gpus, tmp_path):
    culprit, bystander = (built(tmp_path / name, doubling(name), npz([X.repeat(2, 0)])) for name in ("culprit", "y"))

    async def scenario(pool):
        hanging = asyncio.create_task(pool.run(culprit, {"x": X}))
        while not pool.device_checks.of(culprit.key):
            await asyncio.sleep(0.01)
        overtaking = asyncio.create_task(outcome(pool, bystander))
        while pool.scheduler.workers:
            await asyncio.sleep(0.01)
        hanging.cancel()
        assert await overtaking == ("cuda:0", True, "passed")

    on_gpus(scenario, "cuda:0")


def test_pytorch_s_workers_check_too(on_gpus, tmp_path):
    model = built(tmp_path / "model", from_source("return {'wrong': x + x}"), npz([X]), runtime="torch")

    async def scenario(pool):
        assert await outcome(pool, model) == ("cpu", True, "failed")

    on_gpus(scenario, "cuda:0")


class Node:
    """Its actor runs in this process, and has the files where they are."""

    def __init__(self, folder):
        self.folder = str(folder)

    def open(self, resources, handlers, on_message):
        ours, theirs = socket_pair()
        self.actor = supervisor.WorkerSupervisor(theirs, "3")
        return supervisor.Peer(ours, handlers, on_message)

    async def send_model(self, lease, model, device):
        return model

    def lease(self):
        return 0

    def release(self, lease):
        pass


def test_a_node_opens_the_driver_before_its_sandbox_and_reports_its_checks(on_gpus, tmp_path, monkeypatch):
    opened, model = [], built(tmp_path / "model", doubling("lost"))
    monkeypatch.setattr(supervisor, "count_gpus", lambda: opened.append(True))

    async def start(pool):
        pool.actor = ActorHandle(Node(tmp_path), {}, pool._settings, pool.scheduler.on_result, pool.device_checks)
        assert (await pool.actor.peer.call("gpu"), opened) == ("3", [True])
        (worker,) = await pool._start_workers(pool.actor.create, [WorkerSpec("cuda:3", 1, host="node")])
        pool._start_task(pool._supervise(pool.actor.create, worker))

    async def scenario(pool):
        with pytest.raises(GraphferryError, match="made cuda:0 fail"):
            await pool.run(model, {"x": X})
        assert await outcome(pool, model) == ("cpu", True, "failed")

    monkeypatch.setattr(Pool, "start", start)
    on_gpus(scenario)


def test_a_gpu_that_was_asked_for_must_work(on_gpus):
    with pytest.raises(GraphferryError, match="fallen off the bus"):
        on_gpus(None, "cuda:1")


def test_a_gpu_without_its_driver_is_reported(tmp_path, monkeypatch, caplog):
    for address, vendor, kind in [("gpu", "0x10de", "0x030200"), ("audio", "0x10de", "0x040300"), ("other", "0x8086", "0x030000")]:  # fmt: skip
        (tmp_path / address).mkdir()
        (tmp_path / address / "vendor").write_text(vendor + "\n")
        (tmp_path / address / "class").write_text(kind + "\n")
    monkeypatch.setattr(pool_module, "installed_gpus", lambda: installed_gpus(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def no_driver():
        raise pool_module.no_gpu_error("there is no driver")

    async def unused():
        pool = Pool(EngineSettings("auto"))
        assert await pool._gpu_workers(None, no_driver) == []
        return list(pool.unused_gpus)

    assert asyncio.run(unused()) == ["gpu"]
    assert "The GPU gpu is not used" in caplog.text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert asyncio.run(unused()) == []


@pytest.mark.parametrize("runtime", [None, "torch"])
def test_a_one_step_caller_s_values_are_not_in_the_probes(tmp_path, runtime):
    file = from_source("return x * ids", "x, ids")
    example = orjson.dumps({"x": [[0.8125, 7.5]], "ids": [[4321, 8765]]})

    def values(name, **how):
        probes, _ = kept_probes(built(tmp_path / name, file, example, runtime=runtime, **how))
        assert [probe.shapes for probe in probes] == [{"x": [1, 2], "ids": [1, 2]}] * 2
        return {value for probe in probes for _, array in tensors(probe.values) for value in array.tolist()}

    assert values("public") == {0.8125, 7.5, 4321, 8765}
    assert values("private", stored_as="another digest").isdisjoint({0.8125, 7.5, 4321, 8765})


def test_nor_are_the_keys_of_a_one_step_caller_s_map(tmp_path):
    graph = '(map(string, float) x) => (float[1, 1] y) { y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a"]>(x) }'
    file, example = parsed(graph, domains=', "ai.onnx.ml" : 1'), b'{"x": {"a": 1, "secret": 2}}'
    model = built(tmp_path, file, example, stored_as="another digest")
    assert b"secret" not in Path(model.files["probes"]).read_bytes()


def test_the_probes_of_a_model_with_large_tensors_are_small(tmp_path):
    model = built(tmp_path, parsed("(float[1, 3, 640, 640] x) => (float[1, 3, 640, 640] y) { y = Neg(x) }"))
    assert Path(model.files["probes"]).stat().st_size < 300_000
    (probe, *_), tolerance = kept_probes(model)
    x = probe.inputs()["x"]
    assert probe.differences({"y": -x}, tolerance) == {}
    assert probe.differences({"y": -x.transpose(0, 1, 3, 2)}, tolerance)["y"] > 0.9
    assert probe.differences({"y": -x[:, :2]}, tolerance) == {"y": 1}
