"""Rebuilds with the real converter in this process, so that a test can set its budget and take corrections away."""

from hashlib import sha256

import numpy as np
import onnx
import pytest
import torch

from engine.backends.onnxruntime.session import Session
from engine.convert import build as converter
from engine.convert.rebuild.attempt import RebuildAttempt
from engine.errors import Code, GraphferryError
from engine.options import Options
from engine.passes.corrections import CORRECTIONS
from engine.registry import rebuilder
from engine.store.folder import BuildSpec
from engine.store.publication import Publication
from engine.verify import verifier
from engine.verify.probes.budget import work_limit
from tests.engine.registry.test_registry import with_registry
from tests.support.models import mlp_file, one_node, traced
from tests.support.stores import NARROWED, write_old_model

GATE = traced(lambda x: x.sigmoid() / x.sigmoid().sum(-1, True), torch.randn(2, 16))


class Server:
    """Each call is a start of its own on the same store."""

    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch = root, monkeypatch
        self.attempts, self.fail, self.corrections = [], lambda attempt: None, dict(CORRECTIONS)

    async def _convert(self, folder, build):
        self.attempts.append(attempt := RebuildAttempt.read(folder))
        build.mkdir()
        if code := self.fail(attempt):
            raise GraphferryError(code, "It failed.")
        token = work_limit.set(0)
        try:
            converter.build(folder.path, build)
        finally:
            work_limit.reset(token)

    def upload(self, file, **options):
        async def scenario(registry):
            async with registry.store.staging() as staged:
                staged.source.write_bytes(file)
                return await registry.add(
                    BuildSpec(sha256(file).hexdigest(), [], Options(**options)), staged, Publication()
                )

        return with_registry(self.root, self._convert, scenario)

    def start(self, revision):
        for module in (rebuilder, converter):
            self.monkeypatch.setattr(module, "revision", lambda: revision)

        async def scenario(registry):
            await registry.rebuild_stale()
            return registry.store.find(*registry.store.ids())

        self.attempts.clear()
        return with_registry(self.root, self._convert, scenario)

    def lose_corrections(self):
        for op_type in list(CORRECTIONS):
            self.monkeypatch.delitem(CORRECTIONS, op_type)


@pytest.fixture
def server(tmp_path, monkeypatch):
    return Server(tmp_path, monkeypatch)


def status(model):
    verification = model.description()["verification"]
    return "unfinished" if verification.get("unfinished") else verification["status"]


def test_a_repeated_upload_finishes_the_verification_and_an_upgrade_keeps_it_so(server):
    assert status(server.upload(mlp_file())) == "unfinished"
    assert status(server.start("second")) == "unfinished"
    assert status(server.upload(mlp_file())) == "passed"
    model = server.start("third")
    assert (status(model), model.revision) == ("passed", "third")
    assert server.upload(mlp_file()).build == model.build


def test_a_time_limit_keeps_the_build_for_an_upload_but_not_after_an_upgrade(server):
    first = server.upload(mlp_file())
    server.fail = lambda attempt: attempt.exhaustive and Code.LIMIT_EXCEEDED
    assert server.upload(mlp_file()).build == first.build
    server.fail, time_limit = lambda attempt: None, server.fail
    assert status(server.upload(mlp_file())) == "passed"
    server.fail = time_limit
    model = server.start("second")
    assert (status(model), model.revision) == ("unfinished", "second")


def test_pytorch_takes_over_a_build_that_the_new_verification_refutes(server):
    server.lose_corrections()
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr(verifier.Verifier, "_compare", lambda *_: None)
        assert server.upload(GATE).servable.runtime == "onnxruntime"
    with pytest.raises(GraphferryError, match="sigmoid"):
        server.upload(GATE)
    model = server.upload(GATE, runtime="auto")
    assert (model.id, model.servable.runtime) == (BuildSpec(sha256(GATE).hexdigest(), [], Options()).id, "torch")
    assert server.start("second").servable.runtime == "torch"
    CORRECTIONS.update(server.corrections)
    model = server.start("third")
    assert (model.servable.runtime, status(model), model.fault) == ("onnxruntime", "passed", None)


def test_a_right_build_stays_when_a_new_one_is_wrong(server):
    server.upload(GATE)
    right = server.upload(GATE)
    server.lose_corrections()
    model = server.start("second")
    assert (model.build, model.withdrawal, model.awaits_review("second")) == (right.build, None, False)


def test_a_graph_with_a_data_file_is_corrected_too(server):
    graph = onnx.load_from_string(one_node("Max", "int64", [4], np.zeros(4, np.int64)))
    onnx.save(graph, server.root / "graph", save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    model_id = write_old_model(server.root, "net", b"no longer converts", (server.root / "graph").read_bytes())
    (server.root / "model.onnx.data").rename(server.root / "models" / model_id / "build-1/model.onnx.data")
    session = Session((server.start("second").build / "model.onnx").read_bytes())
    assert session.run({"x": np.full(4, 3_000_000_000)})["y"].tolist() == [3_000_000_000] * 4


def test_a_withdrawal_lasts_until_a_revision_rebuilds_the_model(server):
    write_old_model(server.root, "net", one_node("Neg", "float32", ["n"]), warnings=[NARROWED])
    server.fail = lambda attempt: Code.UNSUPPORTED_OP
    assert "It failed." in server.start("second").withdrawal.detail
    server.fail = lambda attempt: None
    assert (server.start("second").withdrawal.code, server.attempts) == (Code.MODEL_WITHDRAWN, [])
    assert (server.start("third").withdrawal, server.attempts) == (None, [RebuildAttempt(exhaustive=True)])


@pytest.mark.parametrize("code", [Code.OVERLOADED, Code.WORKER_CRASHED])
def test_a_busy_or_killed_converter_is_no_verdict(server, monkeypatch, code):
    monkeypatch.setattr("engine.registry.registry._RETRY_SECONDS", 0)
    write_old_model(server.root, "net", one_node("Neg", "float32", ["n"]), warnings=[NARROWED])
    server.fail = lambda attempt: len(server.attempts) == 1 and code
    model = server.start("second")
    assert (model.revision, model.withdrawal) == ("second", None)


@pytest.mark.parametrize(
    ("precision", "factor", "words"),
    [
        ("int8", 1, "its graph is the same"),
        ("int8", 1.001, "keeps serving"),
        ("int8", -1, "earlier build is wrong"),
        (None, 1.001, "earlier build is wrong"),
    ],
)
def test_a_rebuild_changes_answers_only_if_they_were_wrong(server, caplog, precision, factor, words):
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    old = server.upload(one_node("MatMul", "float32", ["n", 64], weights), precision=precision)
    if factor != 1:
        graph = onnx.load(old.build / "model.onnx")
        next(node for node in graph.graph.node if node.output[0] == "y").output[0] = "unscaled"
        graph.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
        graph.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "factor"], ["y"]))
        onnx.save(graph, old.build / "model.onnx")
    feed = {"x": weights[:4]}
    before = Session((old.build / "model.onnx").read_bytes()).run(feed)["y"]
    caplog.set_level("INFO", "graphferry")
    after = Session((server.start("second").build / "model.onnx").read_bytes()).run(feed)["y"]
    assert words in caplog.text
    assert np.array_equal(before, after) == ("wrong" not in words)
