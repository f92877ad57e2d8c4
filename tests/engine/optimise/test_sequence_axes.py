"""The proof that sequences may be merged, and that merging them by its axes changes no answer."""

from typing import Optional

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from engine.backends.onnxruntime.session import Session
from engine.backends.state import STEPS, StatePlan
from engine.convert.declared_state import declared_state
from engine.errors import GraphferryError
from engine.optimise.optimiser import Optimiser
from engine.worker.sequences import SequenceSession
from tests.support.models import scripted
from tests.support.onnx_models import converted, parsed
from tests.support.service import npz


class Recurrent(nn.Module):
    """Resets itself when the batch size changes, as Silero's detector does."""

    state: Optional[Tensor]  # noqa: UP045

    def __init__(self):
        super().__init__()
        self.cell, self.state, self.rows, self.calls = nn.LSTMCell(3, 4), None, 0, 0

    def forward(self, x, scale: float):
        state = self.state
        if state is None or self.rows != len(x):
            state = torch.zeros(2, len(x), 4)
        h, c = self.cell(x * scale, (state[0], state[1]))
        self.state, self.rows, self.calls = torch.stack([h, c]), len(x), self.calls + 1
        return h + self.calls


def opened(model, state=None):
    model.description.update(declared_state(model.description, state, []) if state else {})
    plan = StatePlan.of(model.description | {"state_plan": Optimiser(model.onnx, model.description).sequence_axes()})
    return SequenceSession(Session(model.onnx, threads=1), plan, {}), plan


def test_merged_sequences_answer_as_each_would_alone():
    model = converted(scripted(Recurrent().eval()), [npz([np.ones((2, 3), np.float32), np.float64(1)])])
    session, plan = opened(model)
    assert plan.input_axes == {"x": 0, "scale": None, "state": 1, "rows": "rows", "calls": None}
    generator, scales = np.random.default_rng(0), np.float64([1, 2, 1, 1, 1, 2, 1])
    xs = generator.normal(size=(4, 7, 2, 3)).astype(np.float32)

    def alone(x, scale, read, write):
        return session.run({"x": x, "scale": np.array(scale), STEPS: np.array([[read, write]])}, ["output"])["output"]

    for n in range(7):
        alone(xs[0, n, : 1 if n == 3 else 2], scales[n], 0, 100 + n)  # one of them changes its number of rows
    alone(xs[0, 4], 1.0, 104, 104)  # and one is a call ahead
    for step in (1, 2, 3):
        handles = np.array([[100 * step + n, 100 * step + 100 + n] for n in range(7)])
        merged = session.run({"x": xs[step], "scale": scales, STEPS: handles}, ["output"])["output"]
        for n in range(7):
            expected = alone(xs[step, n], scales[n], 100 + n if step == 1 else 1000 + n, 1000 + n)
            np.testing.assert_allclose(merged[n], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("graph", "axes"),
    [
        ("(float[t, n] x, float[1, n] h) => (float[1, n] g) { s = ReduceSum(x, zero) g = Add(h, s) }", {"x": 1, "h": 1}),
        ("(float[?, 2] x, float[2, ?, 2] h) => (float[2, ?, 2] g) { g = Add(h, x) }", {"x": 0, "h": 1}),
        ("(float[n, 2] x, float[1, 2] h) => (float[1, 2] g) { s = ReduceSum(x, zero) g = Add(h, s) }", {}),
        ("(float[n, 2] x, float[n, 2] h) => (float[n, 2] g) { s = Softmax<axis=0>(x) g = Add(h, s) }", {}),
        ("(float[n, 2] x, float[m, 2] h) => (float[k, 2] g) { g = Concat<axis=0>(h, x) }", {}),
        ("(float[n, 2] x, int64 h) => (int64 g) { s = Size(x) g = Add(h, s) }", {}),
        ("""(float[n, 2] x, float[n, 2] h, bool b) => (float[n, 2] g) {
            s = Size(x) two = Constant<value_int=2>() e = Equal(s, two) o = Or(e, b) g = Where(o, x, h) }""", {}),
    ],
)  # fmt: skip
def test_only_independent_rows_are_proved(graph, axes):
    file = parsed(graph.replace("{", "{ zero = Constant<value_ints=[0]>()", 1))
    assert opened(converted(file), {"h": "g"})[1].input_axes == axes


@pytest.mark.parametrize(
    ("x", "h", "body", "shape"),
    [
        ("[n, t, 2]", "[n, p, 2]", "g = Concat<axis=1>(h, x)", (3, 5, 2)),
        ("[?, ?, 2]", "[?, ?, 2]", "g = Concat<axis=1>(h, x)", (3, 5, 2)),
        ("[?, 5, 2]", "[?, 5, 2]", "g = Concat<axis=0>(h, x)", (3, 5, 2)),
        ("[?, 5, 2]", "[4, ?, 5, 2]", "g = Add(h, x)", (4, 3, 5, 2)),
        ("[n, t, 2]", "[n, t, 2]", "g = Add(h, x)", (3, 5, 2)),
    ],
)
def test_state_starts_empty_where_it_grows_and_otherwise_zero(x, h, body, shape):
    graph = f"(float{x} x, float{h} h) => (float[{','.join('?' * len(shape))}] g) {{ {body} }}"
    session = opened(converted(parsed(graph)), {"h": "g"})[0]
    for _ in range(2):
        result = session.run({"x": np.ones((3, 5, 2), np.float32), STEPS: np.array([[0, 1]])}, ["g"])
        assert np.array_equal(result["g"], np.ones(shape))


def test_the_output_tells_the_sizes_that_the_input_leaves_free():
    graph = """(float[n, 1] x, float[layers, n, p] h) => (float[2, n, q] g) {
        i = Constant<value_ints=[1, 0]>()  old = Gather(h, i)  two = Constant<value_ints=[2, 1, 1]>()
        new = Expand(x, two)  g = Concat<axis=2>(old, new) }"""
    example = npz([np.ones((1, 1), np.float32), np.ones((2, 1, 3), np.float32)])
    model = converted(parsed(graph), [example])
    for stale in ({}, {"shape": [2, 1, 4]}):  # as an exporter leaves the example's sizes
        model.description["outputs"][0] |= stale
        result = opened(model, {"h": "g"})[0].run({"x": np.ones((3, 1), np.float32), STEPS: np.array([[0, 1]])}, ["g"])
        assert result["g"].shape == (2, 3, 1)


def test_a_state_whose_size_cannot_be_found_is_asked_for():
    graph = "(float[n, 2] x, float[n, w] h) => (float[n, w] g) { two = Constant<value_ints=[-1, 2, 2]>() r = Reshape(h, two) s = Shape(h) g = Reshape(r, s) m = MatMul(h, x) }"
    graph = graph.replace("(float[n, w] g)", "(float[n, w] g, float[n, 2] m)")
    session = opened(
        converted(parsed(graph), [npz([np.ones((4, 2), np.float32), np.ones((4, 4), np.float32)])]), {"h": "g"}
    )[0]
    with pytest.raises(GraphferryError, match="send it with the first request"):
        session.run({"x": np.ones((3, 2), np.float32), STEPS: np.array([[0, 1]])}, ["g"])
