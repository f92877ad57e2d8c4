"""These run real OpenVINO. A CPU without bfloat16 is said to have it, and OpenVINO then computes in float32."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from engine.backends.base import SessionConfig
from engine.backends.onnxruntime.session import Session
from engine.backends.openvino import layers, machine
from engine.backends.openvino.machine import Machine
from engine.backends.openvino.session import OpenVinoSession, open_openvino
from engine.errors import GraphferryError
from engine.precision.editing import EditableModel
from engine.precision.partition import partition
from engine.precision.reduce import at_precision
from engine.process.forked import run_forked
from engine.resources import usable_cores
from engine.sandbox.enter import confine
from engine.settings import EngineSettings
from engine.store.reader import StoreReader
from tests.support.models import traced
from tests.support.onnx_models import converted, with_weights
from tests.support.service import children, npz, serving, succeeded

HAS_BFLOAT16 = bool(machine.instructions())
TOLERANCE = 3e-2 if HAS_BFLOAT16 else 1e-5
RANDOM = np.random.default_rng(0)
PRETEND = "from engine.backends.openvino import machine\nmachine.instructions = lambda: 'none'\n"


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def relative(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


LINEAR = with_weights("(float[n, 8] x) => (y) { t = MatMul(x, w) y = Relu(t) }", w=floats(8, 8))


@pytest.fixture
def become(monkeypatch):
    """Sets this machine's instructions, and whether it has OpenVINO."""

    def change(instructions, has_openvino=True):
        monkeypatch.setattr(machine, "instructions", lambda: instructions)
        if not has_openvino:
            monkeypatch.setattr(machine, "Machine", lambda name, _: Machine(name, None))
        machine.this_machine.cache_clear()

    change(machine.instructions() or "none")
    yield change
    machine.this_machine.cache_clear()


def in_sandbox(function):
    """OpenVINO is never imported in a process that has a network."""

    def confined():
        confine(EngineSettings(), [Path(__file__).parent], [Path(tempfile.gettempdir())], forks=True)
        return function()

    return run_forked(confined)


def opened(model, device="cpu", threads=1):
    """The session that a worker would open."""
    with tempfile.TemporaryFile() as file:
        file.write(model.openvino)
        file.flush()
        config = SessionConfig(device, threads)
        return open_openvino({"openvino": file.fileno()}, config, lambda *_: Session(model.onnx, threads=1))


def outcome(session, feed):
    try:
        return session.run(feed, None)["y"]
    except GraphferryError as error:
        return error.detail


ATTENTION = "q = MatMul(x, w) k = Transpose<perm = [1, 0]>(q) s = MatMul(q, k)"
DIFFERENCES = {
    "an index out of range": (
        "(int64[n] x) => (y) { e = Gather(w, x) y = MatMul(e, w) }",
        [np.array([1, 2]), np.array([8]), np.array([2**32 + 1]), np.array([-1])],
    ),
    "a constant index past a free axis": (
        "(float[n, 8] x) => (y) <int64 i = {2}> { t = MatMul(x, w) y = Gather(t, i) }",
        [floats(4, 8), floats(2, 8)],
    ),
    "NaN, infinities and no rows": (
        "(float[n, 8] x) => (y) { t = MatMul(x, w) y = Relu(t) }",
        [floats(2, 8), np.full((1, 8), np.nan, np.float32), np.full((1, 8), -np.inf, np.float32), floats(0, 8)],
    ),
    "a NaN between layers": (
        "(float[n, 8] x) => (y) <float c = {50}> "
        "{ t = MatMul(x, w) u = Add(t, c) r = Sqrt(u) v = MatMul(r, w) y = Relu(v) }",
        [floats(2, 8), 1000 * floats(2, 8)],
    ),
    "a row that a mask hides whole": (
        f"(float[n, 8] x) => (y) <float z = {{0}}, float c = {{-inf}}, int64[1] a = {{1}}> {{ {ATTENTION} "
        "m = ReduceMax(x, a) h = Less(m, z) g = Where(h, c, s) p = Softmax(g) o = MatMul(p, q) y = Relu(o) }",
        [abs(floats(3, 8)), -abs(floats(3, 8))],
    ),
    "int64 results": (
        "(float[n, 8] x) => (y) <int64 c = {1099511627776}> { t = MatMul(x, w) i = ArgMax<axis = 1>(t) y = Add(i, c) }",
        [np.eye(8, dtype=np.float32)],
    ),
    "the tail of a sigmoid": (
        "(float[n, 8] x) => (y) { t = MatMul(x, w) s = Sigmoid(t) y = Log(s) }",
        [-np.eye(8, dtype=np.float32), -40 * np.eye(8, dtype=np.float32)],
    ),
    "the shape of an int64 result": (
        "(float[n, 8] x) => (y) { i = Cast<to = 7>(x) t = MatMul(x, w) s = Shape(i) y = Reshape(t, s) }",
        [floats(2, 8), floats(3, 8)],
    ),
    "sizes that are divided when negative": (
        "(float[n, 8] x) => (y) <int64 c = {4}, int64 two = {2}> { t = MatMul(x, w) s = Shape<end = 1>(t) "
        "d = Sub(c, s) h = Div(d, two) f = Cast<to = 1>(h) y = Add(t, f) }",
        [floats(2, 8), floats(7, 8)],
    ),
}
WEIGHT = (floats(8, 8) / 8 + np.eye(8)).astype(np.float32)


@pytest.mark.parametrize(("graph", "values"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_where_openvino_differs_the_answer_or_the_refusal_is_that_of_float32(become, graph, values):
    exact = converted(with_weights(graph, w=WEIGHT), [npz(values[:1])])

    def outcomes():
        model = at_precision(exact, "bfloat16", [npz(values[:1])])
        assert model.runtime == "openvino", model.description["precision_error"]
        session = opened(model)
        first = outcome(session, {"x": values[0]})
        assert isinstance(session, OpenVinoSession) and session._float32 is None
        return [first, *(outcome(session, {"x": x}) for x in values[1:])]

    for x, got in zip(values, in_sandbox(outcomes), strict=True):
        expected = outcome(Session(exact.onnx, threads=1), {"x": x})
        if isinstance(expected, str) or expected.dtype.kind == "i":
            assert np.array_equal(got, expected)
        else:
            np.testing.assert_allclose(got, expected, TOLERANCE, 3 * TOLERANCE, strict=True)


def test_sigmoid_gates_do_not_cut_a_model_into_parts():
    graph = "(float[n, 8] x) => (y) { t = MatMul(x, w) s = Sigmoid(t) g = Mul(s, x) y = MatMul(g, w) }"
    exact = converted(with_weights(graph, w=WEIGHT))
    assert b"Reciprocal" in exact.onnx.graph  # the correction of ONNX Runtime's kernel
    assert [part.on_openvino for part in partition(EditableModel(exact.onnx).model).parts] == [True]


def test_a_model_that_openvino_gets_wrong_or_crashes_on_stays_in_float32_with_the_reason(become, monkeypatch):
    exact, run = converted(LINEAR), layers.CompiledLayers.run
    for fault, reason in (
        (lambda *given: {name: 1.01 * y for name, y in run(*given).items()}, "even in float32"),
        (lambda *_: os.abort(), "SIGABRT"),
    ):
        monkeypatch.setattr(layers.CompiledLayers, "run", fault)
        model = in_sandbox(lambda: at_precision(exact, "bfloat16", []))
        report = model.description["precision_error"]
        assert model.runtime == "onnxruntime" and reason in report["detail"] and report["relative_error"] == 0


def test_a_model_without_layers_stays_in_float32_with_the_reason(become):
    model = converted(with_weights("(float[n] x) => (y) { y = Tanh(x) }"), precision="bfloat16")
    assert model.runtime == "onnxruntime" and "no float32 convolution" in model.description["warnings"][-1]["detail"]


@pytest.mark.parametrize(("instructions", "cause"), [(None, "neither AVX-512"), ("AMX", "pip install '.[openvino]'")])
def test_without_the_cpu_or_the_extra_there_is_no_gain_and_the_error_is_emulated(become, instructions, cause):
    become(instructions, has_openvino=False)
    model, x = converted(LINEAR, precision="bfloat16"), floats(500, 8)
    report = model.description["precision_error"]
    exact = converted(LINEAR)
    assert model.runtime == "onnxruntime" and model.onnx.graph == exact.onnx.graph
    assert model.description["verification"] == exact.description["verification"]
    assert "no gain" in report["detail"] and cause in report["detail"]
    a, b = torch.from_numpy(x), torch.from_numpy(WEIGHT)
    in_pytorch = relative((a.bfloat16() @ b.bfloat16()).float().numpy(), x @ WEIGHT)
    assert in_pytorch / 2 < report["relative_error"] < 2 * in_pytorch


def test_a_gpu_or_another_kind_of_cpu_gets_the_float32_graph(become):
    model = in_sandbox(lambda: converted(LINEAR, precision="bfloat16"))
    assert isinstance(opened(model, "cuda:0"), Session)
    become("other")
    assert isinstance(opened(model), Session)


@pytest.mark.skipif(usable_cores() < 2, reason="OpenVINO cannot interrupt a run on one thread")
def test_an_interrupted_run_stops_and_the_next_one_is_answered(become):
    chain = " ".join(f"t{n + 1} = MatMul(t{n}, w)" for n in range(30))
    file = with_weights(f"(float[n, 256] t0) => (y) {{ {chain} y = Relu(t30) }}", w=np.eye(256, dtype=np.float32))
    exact, small = converted(file), np.ones((1, 256), np.float32)

    def outcomes():
        session, ended = opened(at_precision(exact, "bfloat16", []), threads=2), threading.Event()

        def watchdog():
            while not ended.wait(0.005):
                session.interrupt()

        (thread := threading.Thread(target=watchdog)).start()
        stopped = outcome(session, {"t0": np.ones((20000, 256), np.float32)})
        ended.set()
        thread.join()
        return stopped, outcome(session, {"t0": small}), session._float32 is None

    stopped, answer, is_on_openvino = in_sandbox(outcomes)
    assert "cancelled" in stopped and (answer == small).all() and is_on_openvino


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(50, 16), nn.Conv1d(16, 16, 3, padding=1)
        self.head = nn.Linear(16, 5)

    def forward(self, ids):
        x = self.conv(self.embed(ids).transpose(1, 2)).relu().transpose(1, 2)
        return self.head(x.mean(1)), ids.sum(1) << 33


def test_a_server_runs_it_on_openvino_refuses_as_float32_does_and_never_imports_the_telemetry(tmp_path):
    packages, store = tmp_path / "packages", tmp_path / "store"
    (packages / "openvino_telemetry-1.dist-info").mkdir(parents=True)  # which makes the folder readable in the sandbox
    (packages / "openvino_telemetry.py").write_text("import os\nos._exit(77)\n")
    (packages / "sitecustomize.py").write_text("" if HAS_BFLOAT16 else PRETEND)
    search_path = [str(packages), str(Path(machine.__file__).parents[3])]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRAPHFERRY_")}
    env["PYTHONPATH"] = os.pathsep.join(search_path)
    unguarded = "from engine.sandbox.enter import *; confine(EngineSettings(), []); import openvino"
    assert subprocess.call([sys.executable, "-c", unguarded], env=env | {"OPENBLAS_NUM_THREADS": "1"}) == 77

    original, example, ids = Classifier().eval(), torch.randint(50, (2, 6)), torch.randint(50, (5, 6))
    with serving("--device", "cpu", "--workers", "1", data_dir=store, env=env) as service:
        model = succeeded(service.convert(traced(original, example), npz([example.numpy()]), precision="bfloat16"))
        report = model["precision_error"]
        assert (model["runtime"], model["batching"]["possible"]) == ("openvino", True), report
        assert report["relative_error"] < TOLERANCE and (report["relative_error"] > 1e-4) == HAS_BFLOAT16

        scores, sums = service.outputs(model, [ids.numpy()])
        expected = [each.detach().numpy() for each in original(ids)]
        assert relative(scores, expected[0]) < max(3 * report["relative_error"], 1e-5) and (sums == expected[1]).all()
        (worker,) = children(service, "engine.worker.onnx_worker")
        assert any("openvino_intel_cpu" in each.path for each in worker.memory_maps())
        for bad in (50, -1, 2**32):
            assert "refused this input" in service.infer(model, [np.full((1, 6), bad)]).json()["detail"]

        download = service.client.get(f"/models/{model['id']}/onnx").content
        exact = Session(download, threads=1).run({"ids": ids.numpy()})
        assert relative(next(iter(exact.values())), expected[0]) < 1e-5

    stored = StoreReader(store).find(model["id"])
    assert stored.is_for_other_machine != HAS_BFLOAT16
