"""Sequences through the real scheduler and the worker's own code, with a model that appends each input to its state."""

import random
from collections import deque

import numpy as np
import pytest

from engine.backends.base import ModelSession
from engine.backends.state import StatePlan
from engine.errors import Code, GraphferryError
from engine.scheduler.types import InferResult, SequenceRequest, Servable
from engine.scheduler.workers import RunResult
from engine.tensors.ports import TensorSpec
from engine.worker.sequences import SequenceSession
from tests.engine.scheduler.rig import KILLED, MB, Recorder, Rig

PLAN = StatePlan(
    {"past": "present"},
    [TensorSpec("x", "int64", ("n", 1)), TensorSpec("past", "int64", ("n", "length"))],
    input_axes={"x": 0, "past": 0},
    output_axes={"present": 0},
)
LOG = Servable("log/1", "onnxruntime", {}, 0, state=PLAN.to_json(), merges_sequences=True)


class Appender(ModelSession):
    largest_batch = 0

    def run(self, inputs, _):
        if not inputs["x"].all():
            raise GraphferryError(Code.MODEL_FAILED, "zero")
        Appender.largest_batch = max(Appender.largest_batch, len(inputs["x"]))
        return {"present": np.concatenate([inputs["past"], inputs["x"]], 1)}


class Holder(Recorder):
    def __init__(self, runtime="onnxruntime"):
        super().__init__(runtime)
        self.states, self.runs = {}, (deque(), deque())
        self.session = SequenceSession(Appender(), PLAN, self.states)

    def run(self, slot, _, runs):
        self.runs[slot].extend(runs)

    def cancel(self, *_):
        pass

    def release(self, _, handles):
        for handle in handles:
            self.states.pop(handle, None)


class Streams(Rig):
    def __init__(self, workers=2, **settings):
        super().__init__([Holder() for _ in range(workers)], **settings)

    def spawn(self, runtime):
        self.workers.append(Holder(runtime))
        return self.workers[-1]

    def send(self, name, number, start=False, end=False, model=LOG, timeout=None, rows=1):
        """Its outcome is kept under `number`."""
        inputs, key = {"x": np.full((rows, 1), number)}, ("", "log", name)
        request = SequenceRequest(model, inputs, ["present"], lambda outcome: self.outcomes.update({number: outcome}), timeout, key, 1, start, end)  # fmt: skip
        try:
            self.scheduler.submit(request)
        except GraphferryError as error:
            request.finish(error)
        self.settle()
        return request

    def settle(self):
        while self.due:
            self.due.pop(0)()

    def busy(self):
        return [(worker, slot) for worker in self.workers for slot in (0, 1) if worker.runs[slot]]

    def answer(self, worker, slot):
        try:
            outcome = InferResult(worker.session.run(*worker.runs[slot].popleft()), "cpu")
        except GraphferryError as error:
            outcome = error
        self.scheduler.on_result(worker, slot, RunResult(outcome, 1e-5))
        self.settle()

    def result(self, number):
        while busy := self.busy():
            self.answer(*busy[0])
        outcome = self.outcomes[number]
        return outcome.outputs["present"][0].tolist() if isinstance(outcome, InferResult) else outcome.code

    def ask(self, name, number, **how):
        self.send(name, number, **how)
        return self.result(number)

    def replace(self, worker):
        self.workers[self.workers.index(worker)] = successor = Holder()
        self.scheduler.remove_worker(worker, KILLED)
        self.scheduler.add_worker(successor)
        self.settle()


@pytest.fixture
def streams(monkeypatch):
    def make(*arguments, **settings):
        rig = Streams(*arguments, **settings)
        monkeypatch.setattr("time.monotonic", lambda: rig.now)
        return rig

    return make


@pytest.mark.parametrize("seed", range(3))
def test_a_state_is_exactly_its_answered_requests_whatever_fails(streams, seed):
    rig, generator, sent = streams(), random.Random(seed), {}
    for number in range(1, 2500):
        name, dice = generator.randrange(24), generator.random()
        start, end = generator.random() < 0.06, generator.random() < 0.02
        sent[number] = name, start, end, rig.send(name, number, start, end, timeout=1 if dice < 0.1 else None)
        if dice > 0.97:
            rig.send(name, 0)
        if 0.1 < dice < 0.15:
            rig.scheduler.cancel(sent[generator.randint(max(1, number - 20), number)][-1])
        if 0.2 < dice < 0.202:
            rig.replace(generator.choice(rig.workers))
        if 0.3 < dice < 0.31:
            rig.now += 1
            rig.scheduler.tick()
        rig.settle()
        while generator.random() < 0.42 and (busy := rig.busy()):
            rig.answer(*generator.choice(busy))
    rig.result(0)
    logs, answered = {}, 0
    for number, (name, start, end, request) in sent.items():
        assert request.done is None
        if isinstance(rig.outcomes.get(number), InferResult):
            logs[name] = [*([] if start else logs[name]), number]
            assert rig.result(number) == logs[name]
            answered += 1
            if end:
                del logs[name]
    assert answered > 800
    assert Appender.largest_batch > 1
    rig.now += 1000
    for _ in range(2):
        rig.scheduler.tick()
    left = rig.scheduler.snapshot().sequences
    assert (left.open, left.bytes, [worker.states for worker in rig.workers]) == (0, 0, [{}, {}])


def test_sequences_spread_over_the_workers_and_a_crash_loses_only_its_own(streams):
    rig = streams()
    for name in range(1, 7):
        rig.ask(name, name, start=True)
    rig.send(1, 11)
    rig.replace(rig.workers[0])
    answers = [rig.result(11), *(rig.ask(name, 10 + name) for name in range(2, 7))]
    assert answers == [Code.SEQUENCE_LOST, [2, 12], Code.SEQUENCE_LOST, [4, 14], Code.SEQUENCE_LOST, [6, 16]]
    assert "worker" in rig.outcomes[13].detail
    assert rig.scheduler.snapshot().sequences.lost["crash"] == 3


def test_a_busy_worker_does_not_hold_up_the_sequences_of_another(streams):
    rig = streams()
    for name in range(1, 5):
        rig.ask(name, name, start=True)
    for name in (1, 3, 2):
        rig.send(name, 10 + name)
    assert len(rig.busy()) == 2


def test_a_second_start_begins_afresh_unless_it_fails(streams):
    rig = streams()
    assert [rig.ask("a", 1, start=True), rig.ask("a", 0, start=True), rig.ask("a", 2)] == [
        [1],
        Code.MODEL_FAILED,
        [1, 2],
    ]
    assert [rig.ask("a", 3, start=True), rig.ask("a", 0, end=True), rig.ask("a", 4, end=True)] == [
        [3],
        Code.MODEL_FAILED,
        [3, 4],
    ]
    assert rig.ask("a", 5) == Code.SEQUENCE_LOST


def test_the_limits_refuse_newcomers_and_keep_what_is_open(streams):
    rig, rows = streams(max_sequences=2, max_sequence_mb=1, sequence_idle=10), MB // 8
    assert rig.ask("huge", 1, start=True, rows=rows + 1) == Code.LIMIT_EXCEEDED
    assert rig.ask("a", 2, start=True, rows=rows // 3) == [2]
    assert rig.ask("b", 3, start=True, rows=rows // 2) == [3]
    assert (rig.ask("c", 4, start=True), rig.ask("a", 5, rows=rows // 3)) == (Code.OVERLOADED, Code.OVERLOADED)
    assert ("--max-sequences" in rig.outcomes[4].detail, "--max-sequence-mb" in rig.outcomes[5].detail) == (True, True)
    rig.now += 6
    assert rig.ask("a", 0, rows=rows // 3) == Code.MODEL_FAILED
    rig.now += 6
    rig.scheduler.tick()
    assert (rig.ask("b", 6), rig.ask("a", 7, rows=rows // 3)) == (Code.SEQUENCE_LOST, [2, 7])
    assert "--sequence-idle" in rig.outcomes[6].detail


def test_state_outlives_eviction_and_a_rebuild_but_not_a_deletion(streams):
    rig = streams(1, memory_mb=1)
    large = LOG._replace(size=MB)
    rig.ask("a", 1, start=True, model=large)
    rig.ask("b", 2, start=True, model=large._replace(key="other/1"))
    assert "log/1" not in rig.held()
    assert rig.ask("a", 3, model=large) == [1, 3]
    rig.scheduler.unload(large, for_good=True)
    assert rig.ask("a", 4, model=large._replace(key="log/2")) == [1, 3, 4]
    assert rig.ask("b", 5, model=large._replace(key="other/2", runtime="torch")) == Code.SEQUENCE_LOST
    rig.scheduler.revoke(large)
    assert rig.ask("a", 6, model=large) == Code.SEQUENCE_LOST


def test_a_pytorch_worker_with_sequences_is_not_evicted(streams):
    rig, model = streams(memory_mb=1, torch_idle=1), LOG._replace(runtime="torch")
    rig.ask("a", 1, start=True, model=model)
    rig.ask("b", 2, start=True, model=model._replace(key="other/1"))
    rig.now += 5
    rig.scheduler.tick()
    assert rig.ask("a", 3, model=model) == [1, 3]


def test_a_request_that_disagrees_with_its_state_fails_alone_in_a_batch(streams):
    rig = streams(1)
    for name, rows in enumerate([1, 1, 2]):
        rig.ask(name, 1, start=True, rows=rows)
    for number in range(10, 40):  # the policy tries both ways
        for name in range(3):
            rig.send(name, 100 * name + number)
        assert rig.result(200 + number) == Code.INVALID_INPUT
        assert [rig.result(100 * name + number)[-1] for name in range(2)] == [number, 100 + number]
    assert rig.ask(2, 5, rows=2) == [1, 5]
