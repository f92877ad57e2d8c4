"""A GPU worker's sessions, on the CPU. tests/gpu runs many more models, on a GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Timer
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from engine.backends.cuda.capture_lock import CaptureLock
from engine.backends.cuda.pinned_memory import PinnedBuffers
from engine.backends.onnxruntime.input_asserts import GuardedGraph
from engine.backends.pytorch.cuda_session import own_stream
from engine.errors import GraphferryError
from tests.support.gpu import RUNTIMES, build
from tests.support.models import Apply, scripted, traced


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    module = Apply(lambda embed, head, ids: head(embed(ids)).sum(1), nn.Embedding(9, 4), nn.Linear(4, 3)).eval()
    example, path = torch.randint(9, (2, 5)), tmp_path_factory.mktemp("text") / "model.pt"
    path.write_bytes(traced(module, example))
    return module, {runtime: build(path, [example], runtime) for runtime in RUNTIMES}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_replays_from_two_slots_give_pytorchs_answers_and_refusals(text, runtime):
    module, built = text[0], text[1][runtime]
    session, given = built.session("cpu"), [torch.randint(9, (3, 5)) for _ in range(8)]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        answers = [
            (first, second)[n % 2].submit(session.run, built.feed([ids])).result() for n, ids in enumerate(given)
        ]
    for ids, answer in zip(given, answers, strict=True):  # only now, so that a buffer that is used again would show
        np.testing.assert_allclose(answer["output"], module(ids).detach(), 1e-5, 1e-6)
    assert session.graph_cache.replayed >= 3
    with pytest.raises(GraphferryError, match="out of range"):
        session.run(built.feed([given[0] - 9]))


def test_the_recorded_graph_has_no_check_left(text):
    with open(text[1]["onnxruntime"].servable.files["graph"], "rb") as file:  # noqa: PTH123
        graph = GuardedGraph(memoryview(file.read()))
    guard, rest = (onnx.load_model_from_string(part).graph for part in (graph.guard(), graph.unguarded()))
    assert any(node.name.startswith("check") for node in guard.node)
    assert {node.op_type for node in rest.node} <= {"Add", "Cast", "Gather", "MatMul", "ReduceSum"}
    assert not any(node.name.startswith("check") for node in rest.node)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) + 1


def test_a_model_with_state_is_not_frozen(tmp_path):
    (path := tmp_path / "model.pt").write_bytes(scripted(Counting().eval()))
    session = build(path, [torch.ones(2)], "torch").session("cpu")
    assert [session.run({"x": np.ones(2, np.float32)})["output"].tolist() for _ in range(6)] == [[2, 2]] * 6
    assert session.frozen is None


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_large_input_goes_through_a_buffer_that_no_result_shares(tmp_path, runtime):
    (path := tmp_path / "model.pt").write_bytes(traced(Apply(lambda x: x).eval(), torch.ones(2, 3)))
    built = build(path, [torch.ones(2, 3)], runtime)
    session = built.session("cpu")
    answers = [session.run(session.stage(built.feed([torch.full((600, 600), n / 2)])))["output"] for n in range(3)]
    assert [answer.mean() for answer in answers] == [0, 0.5, 1]


def test_each_thread_keeps_one_buffer():
    sizes = []
    stage = PinnedBuffers(lambda size: sizes.append(size) or np.empty(size, np.uint8))
    large = {"a": np.arange(300_001, dtype=np.int32), "b": np.arange(3.0)}
    assert stage.hold({"b": large["b"]}) is None
    for staged in (stage.hold(large), stage.hold(large), ThreadPoolExecutor(1).submit(stage.hold, large).result()):
        assert all((staged[name] == array).all() for name, array in large.items())
    assert sizes == [1 << 21] * 2


def test_a_capture_waits_a_while_for_the_other_slot():
    lock = CaptureLock()
    with lock.shared(), lock.exclusive(0) as is_alone:
        assert not is_alone
    running = lock.shared()
    running.__enter__()
    Timer(0.02, running.__exit__, (None, None, None)).start()
    with lock.exclusive(60) as is_alone:
        assert is_alone


def test_no_two_live_graphs_share_a_stream(monkeypatch):
    turns = itertools.cycle(range(32))  # as PyTorch lends them
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: SimpleNamespace(cuda_stream=next(turns)))
    kept = nn.Identity()
    taken = own_stream(kept, "cuda:0").cuda_stream
    assert taken not in {own_stream(nn.Identity(), "cuda:0").cuda_stream for _ in range(100)}
