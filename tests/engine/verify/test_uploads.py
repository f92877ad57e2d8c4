import math
import os
import signal

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from engine.backends.onnxruntime.session import Session
from engine.convert.onnx_import import convert
from engine.convert.onnx_import.saturation import with_signed_weights
from engine.errors import Code, GraphferryError
from engine.passes import finalise
from engine.passes.corrections import CORRECTIONS
from engine.verify.probes.budget import work_limit
from engine.verify.report import MismatchError
from engine.verify.uploads.deviation import differences
from tests.engine.passes.test_optimiser_guards import WRONG, noise
from tests.support.onnx_models import converted, run, with_weights

f32 = np.float32
WIDE = np.array([3_000_000_000, -3_000_000_000, 5, 2_200_000_000])
KERNEL_FAULTS = {
    "Clip": (with_weights("(int64[n] x) => (y) { y = Clip(x, low, high) }", low=-100, high=100), WIDE),
    "Sign": (with_weights("(int64[n] x) => (y) { y = Sign(x) }"), WIDE),
    "ReduceSum": (with_weights("(int64[n] x) => (y) { y = ReduceSum(x) }"), np.array([2**58, 1, 2, 4])),
    "Sigmoid": (with_weights("(float[n] x) => (y) { s = Sigmoid(x) y = Log(s) }"), f32([-10, -16, -18, -20])),
    "ReduceMean": (with_weights("(float[n,2] x) => (y) { y = ReduceMean(x, axes) }", axes=[0]), np.full((2**19, 2), f32(0.1))),
    "ReduceMax": (with_weights("(float[n,4] x) => (y) { y = ReduceMax(x, axes) }", axes=[1]), f32([[1, np.nan, 2, 0]])),
}  # fmt: skip


def verification(graph, examples=(), **weights):
    return converted(with_weights(graph, **weights), examples).description["verification"]


def op_types(model):
    return [node["op_type"] for node in model.description["graph"]["nodes"]]


@pytest.mark.parametrize("operator", KERNEL_FAULTS)
def test_a_kernels_fault_is_corrected_or_else_refused(operator, monkeypatch):
    file, x = KERNEL_FAULTS[operator]
    model = converted(file)
    assert (model.description["verification"]["status"], model.description["warnings"]) == ("passed", [])
    got, wide = run(model, x=x)["y"], x.astype(np.float64) if x.dtype == f32 else x
    expected = ReferenceEvaluator(onnx.load_from_string(file)).run(None, {"x": wide})[0]
    assert np.allclose(got, expected, 1e-4, 0, equal_nan=True) if x.dtype == f32 else np.array_equal(got, expected)

    for name in list(CORRECTIONS):
        monkeypatch.delitem(CORRECTIONS, name)
    with pytest.raises(MismatchError, match=f"an exact {operator}") as raised:
        converted(file)
    assert raised.value.refutes(Session(file))
    assert not raised.value.refutes(Session(model.onnx))


def test_float64_keeps_its_digits_in_a_resize():
    graph = '(double[1,1,1,2] x) => (y) { y = Resize<mode="linear">(x, , scales) }'
    model = converted(with_weights(graph, 19, scales=f32([1, 1, 1, 2])))
    assert (run(model, x=1.7e9 + np.array([[[[0.0, 10]]]]))["y"].ravel() - 1.7e9).tolist() == [0, 2.5, 7.5, 10]


@pytest.mark.parametrize(
    "name", ["norm without keepdims", "quantised twice", "transpose, cast and product", "reshaped shape"]
)
def test_an_optimisers_fault_that_has_no_guard_gets_a_barrier(name, monkeypatch):
    monkeypatch.setattr(finalise, "guard_fusions", lambda model: None)
    file, feed = WRONG[name]
    model = converted(file)
    np.testing.assert_allclose(run(model, **feed)["y"], Session(file, optimise=False).run(feed)["y"], 1e-4, 1e-5)
    assert len(op_types(model)) > len(onnx.load_from_string(file).graph.node)


def test_rounding_to_the_next_step_needs_no_barrier():
    """The fused kernel rounds ties the other way."""
    graph = """(float[n,64] x, float[n,64] u) => (y) {
        a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  c = QuantizeLinear(u, t, z)  d = DequantizeLinear(c, t, z)
        r = Add(b, d)  q = QuantizeLinear(r, s, z)  y = DequantizeLinear(q, s, z)
    }"""
    model = converted(with_weights(graph, 19, s=f32(0.02), t=f32(0.05), z=np.uint8(128)))
    assert (model.description["verification"]["status"], len(op_types(model))) == ("passed", 7)


@pytest.mark.parametrize(
    "nodes",
    [
        "m = MatMulInteger(x, w)  y = Cast<to=1>(m)",
        "a = DequantizeLinear(x, one)  b = DequantizeLinear(w, one)  y = MatMul(a, b)",
    ],
)
def test_int8_products_do_not_saturate(nodes):
    file = with_weights(f"(uint8[n,32] x) => (y) {{ {nodes} }}", w=np.full((32, 4), 127, np.int8), one=f32(1))
    assert run(converted(file), x=np.full((1, 32), 255, np.uint8))["y"].tolist() == [[255 * 127 * 32] * 4]

    signed = with_signed_weights(converted(file).onnx.graph)
    assert onnx.TensorProto.UINT8 not in {
        tensor.data_type for tensor in onnx.load_from_string(signed).graph.initializer if tensor.dims
    }
    assert Session(signed).run({"x": np.full((1, 32), 9, np.uint8)})["y"].tolist() == [[9 * 127 * 32] * 4]


def test_a_correction_that_moves_an_ordinary_result_is_named():
    graph = "(float[1,4000,1] x) => (y) { s = Sigmoid(x)  f = DFT(s)  y = Sin(f) }"
    (warning,) = converted(with_weights(graph)).description["warnings"]
    assert warning["code"] == "kernel_corrected"
    assert "computes DFT" in warning["detail"]
    assert "% RMS" in warning["detail"]


def test_a_change_of_opset_that_changes_the_answer_is_refused(monkeypatch):
    def relabelled(model, opset):
        model.opset_imports[""] = opset
        return model

    monkeypatch.setattr(convert, "with_opset", relabelled)
    with pytest.raises(MismatchError, match="the file gives"):
        converted(with_weights("(float[2,3,4] x) => (y) { y = Softmax(x) }", 11), opset=13)


def test_random_results_are_left_out():
    report = verification("(float[n] x) => (y, z) { r = RandomNormalLike(x)  y = Add(x, r)  z = Neg(x) }")
    assert report["status"] == "partial"
    assert "('y')" in report["detail"]


def test_a_loop_that_does_not_end_on_synthetic_inputs_needs_an_example():
    graph = """(float x) => (float y) { yes = Not(no)
        y = Loop (, yes, x) <body = step (int64 i, bool go, float a) => (bool on, float b) {
            b = Add(a, one)  same = Equal(b, ten)  on = Not(same)
        }>
    }"""
    weights = {"no": False, "one": f32(1), "ten": f32(10)}
    report = verification(graph, **weights)
    assert (report["status"], "'example'" in report["detail"]) == ("skipped", True)
    assert verification(graph, [b'{"x": 3}'], **weights)["status"] == "passed"


def test_an_input_that_gives_a_size_is_not_made_large():
    assert verification("(int64[1] n) => (y) { y = ConstantOfShape(n) }")["runs"] == 1


def test_strings_sequences_and_optionals_are_generated():
    graph = """(string[n] s, seq(float[n]) q, optional(float[2]) o) => (string[n] a, float[m] b, bool c) {
        a = StringConcat(s, s)  b = ConcatFromSequence<axis=0>(q)  c = OptionalHasElement(o)
    }"""
    assert verification(graph)["status"] == "passed"


def test_a_crash_on_a_probe_is_no_refusal(monkeypatch):
    def crashing(session, feed, *rest, real=Session.run):
        return os.kill(os.getpid(), signal.SIGSEGV) if np.isnan(feed["x"]).any() else real(session, feed, *rest)

    monkeypatch.setattr(Session, "run", crashing)
    report = verification("(float[n] x) => (y) { y = Neg(x) }")
    assert (report["status"], "crashes" in report["detail"]) == ("partial", True)


def test_an_example_that_the_model_refuses_is_an_error():
    with pytest.raises(GraphferryError) as raised:
        verification("(int64[n] x) => (y) { y = Gather(table, x) }", [b'{"x": [7]}'], table=noise(2))
    assert raised.value.code == Code.MODEL_FAILED


@pytest.mark.parametrize(("limit", "status"), [(100, "partial"), (math.inf, "passed")])
def test_the_budget_counts_work(limit, status):
    token = work_limit.set(limit)
    try:
        report = verification("(float[n,4] x) => (y) { y = MatMul(x, w) }", w=noise(4, 4))
    finally:
        work_limit.reset(token)
    assert (report["status"], report.get("unfinished", False)) == (status, status == "partial")


def test_maps_with_other_keys_differ():
    one = np.array(1.0)
    assert differences({"y": [{3: one}]}, {"y": [{7: one}]}).keys() == {"y"}


def test_a_difference_whose_cause_cannot_be_found_is_reported(monkeypatch):
    def only_corrected(factory, skip=(), real=convert._GraphFactory.served):
        if skip:
            raise GraphferryError(Code.INVALID_MODEL, "It does not load.")
        return real(factory)

    monkeypatch.setattr(convert._GraphFactory, "served", only_corrected)
    report = verification("(float[1,4000,1] x) => (y) { s = Sigmoid(x)  f = DFT(s)  y = Sin(f) }")
    assert (report["status"], "unknown reason" in report["detail"]) == ("partial", True)


def test_an_output_that_jitter_turns_to_nan_does_not_pass_with_a_difference(monkeypatch):
    monkeypatch.setitem(CORRECTIONS, "Sigmoid", [])
    zero_or_nan = "p = Mul(x, w)  q = Mul(x, v)  d = Sub(p, q)  a = Abs(d)  m = Neg(a)  r = Sqrt(m)"
    graph = f"(float[n] x) => (y) {{ s = Sigmoid(x)  l = Log(s)  {zero_or_nan}  y = Add(l, r) }}"
    report = verification(graph, w=f32([0.3]), v=f32([[0.3]]))  # whole numbers are not jittered
    assert (report["status"], "unknown reason" in report["detail"]) == ("partial", True)
