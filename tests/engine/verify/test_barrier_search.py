import os
import signal

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from engine.passes.rewriter import infer_shapes
from engine.verify.barrier_search import find_barriers, minimal_subset
from tests.support.onnx_models import parsed

RECIPROCAL = """(int64[2] x) => (int64[2] y) <int64 one = {1}, int64[2] k = {10, 10}> {
    a = Abs(x)  r = Div(one, a)  m = Mul(r, k)  y = Neg(m)
}"""
UNLOADABLE = """(float16[n,1,4] x, float[4,3] w) => (float[1,n,3] y) {
    t = Transpose<perm=[1,0,2]>(x)  c = Cast<to=1>(t)  y = MatMul(c, w)
}"""


def loaded(graph):
    model = ir.from_proto(onnx.load_from_string(parsed(graph, 17)))
    infer_shapes(model)
    return model


def op_types(model):
    return [node.op_type for node in model.graph]


def truncates(session):
    return session.run({"x": np.array([2, 1])})["y"].tolist() == [0, -10]


def test_only_the_edge_at_fault_gets_a_barrier():
    model = loaded(RECIPROCAL)
    assert find_barriers(model, truncates)
    assert op_types(model) == ["Abs", "Div", "Shape", "Reshape", "Mul", "Neg"]


def test_a_graph_that_the_optimiser_cannot_load_gets_a_barrier():
    feed = {"x": np.ones((2, 1, 4), np.float16), "w": np.ones((4, 3), np.float32)}
    assert find_barriers(loaded(UNLOADABLE), lambda session: (session.run(feed)["y"] == 4).all())


def test_a_crash_counts_as_a_wrong_answer():
    model = loaded(RECIPROCAL)
    assert find_barriers(model, lambda session: truncates(session) or os.kill(os.getpid(), signal.SIGSEGV))
    assert "Reshape" in op_types(model)


def test_a_graph_that_no_barrier_helps_is_left_unchanged():
    model = loaded(RECIPROCAL)
    assert not find_barriers(model, lambda session: False)
    assert op_types(model) == ["Abs", "Div", "Mul", "Neg"]


@pytest.mark.parametrize("needed", [set(), {0}, {19}, {3, 4, 17}])
def test_bisection_finds_what_is_needed(needed):
    assert set(minimal_subset(range(20), lambda items: needed <= set(items))) == needed
