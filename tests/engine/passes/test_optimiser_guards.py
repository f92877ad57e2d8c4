"""Each pattern is answered wrongly by stock ONNX Runtime, and rightly once it is guarded."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.passes.optimiser_guards.fusions import guard_fusions
from engine.passes.rewriter import infer_shapes
from engine.process.forked import CrashError, run_forked
from engine.verify.barrier_search import enable_all_passes
from tests.support.onnx_models import with_weights

RANDOM = np.random.default_rng(0)
f32, u8, i8 = np.float32, np.uint8, np.int8


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(f32)


def steps(*shape):
    return RANDOM.integers(-63, 64, shape).astype(i8)


def case(nodes, feed, opset=17, outputs="y", **weights):
    dtypes = {"float32": "float", "float64": "double"}
    ports = ", ".join(
        f"{dtypes.get(a.dtype.name, a.dtype.name)}{list(a.shape) or ''} {name}" for name, a in feed.items()
    )
    return with_weights(f"({ports}) => ({outputs}) {{ {nodes} }}", opset, **weights), feed


def norm(old="", new="", x=None, **weights):
    nodes = """m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) s = Pow(c, p) v = ReduceMean<axes=[-1]>(s) e = Add(v, eps)
        d = Sqrt(e) q = Div(c, d) t = Mul(q, gain) y = Add(t, bias)"""
    usual = {"p": f32(2), "eps": f32(1e-5), "gain": noise(4), "bias": noise(4)}
    return case(nodes.replace(old, new), x or {"x": noise(4, 4)}, **usual | weights)


def rms(x, gain):
    nodes = "s = Pow(x, p) v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) d = Sqrt(e) q = Div(x, d) y = Mul(gain, q)"
    return case(nodes, {"x": x}, p=f32(2), eps=f32(1e-5), gain=gain)


def quantised(nodes, x, **weights):
    nodes = f"a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) {nodes} c = QuantizeLinear(r, t, z) y = DequantizeLinear(c, t, z)"
    return case(nodes, {"x": x}, 19, **{"s": f32(0.03125), "t": f32(0.0625), "z": u8(128)} | weights)


def after_sum(axis, gain):
    return case(
        f"a = Add(x, z) y = LayerNormalization<axis={axis}>(a, gain)",
        {"x": noise(4, 4, 4), "z": noise(4, 4, 4)},
        gain=gain,
    )


def gemm(bias_scale):
    nodes = "d = DequantizeLinear(w, s, zero) e = DequantizeLinear(bias, u) r = Gemm(b, d, e)"
    return quantised(
        nodes, noise(4, 4), w=steps(4, 4), zero=i8(0), bias=np.int32([500, -900, 300, 700]), u=f32(bias_scale)
    )


WRONG = {
    "norm without keepdims": norm("axes=[-1]", "axes=[-1], keepdims=0"),
    "norm with a fourth power": norm(p=f32(4)),
    "norm with a fourth power behind an Identity": norm("d = Sqrt(e)", "i = Identity(e) d = Sqrt(i)", p=f32(4)),
    "norm with the mean first": norm("Sub(x, m)", "Sub(m, x)"),
    "norm upside down": norm("Div(c, d)", "Div(d, c)"),
    "norm after a cast": norm("m = ", "x = Cast<to=1>(n) m = ", {"n": RANDOM.integers(-9, 9, (4, 4))}),
    "norm whose epsilon adds axes": norm(eps=f32([[[1e-5]]])),
    "RMS norm with a widening gain": rms(noise(2, 1), noise(3)),
    "RMS norm of a vector": rms(noise(4), noise(2, 4)),
    "norm of two axes after a sum": after_sum(1, noise(4)),
    "norm with one gain after a sum": after_sum(-1, noise(1)),
    "integer reciprocal": case("r = Div(one, x) y = Mul(r, k)", {"x": np.array([2, 1])}, one=1, k=[10, 10]),
    "reciprocal that adds axes": case("r = Div(one, x) y = Mul(r, x)", {"x": noise(2)}, one=f32([[1]])),
    "transposed matrix times vector": case("t = Transpose<perm=[1,0]>(x) y = MatMul(t, v)", {"x": noise(4, 4), "v": noise(4)}),
    "transpose, cast and product": case("t = Transpose<perm=[1,0,2]>(x) c = Cast<to=1>(t) y = MatMul(c, w)", {"x": noise(2, 1, 4).astype("float16")}, w=noise(4, 3)),
    "transposed Gemm that is an output": case("t = Transpose<perm=[1,0]>(x) m = Gemm(z, t) y = Transpose<perm=[1,0]>(m)", {"x": noise(4, 4), "z": noise(4, 4)}, outputs="y, m"),
    "reshaped shape": case("t = Reshape(s, flat) y = Reshape(x, t)", {"x": noise(6), "s": np.array([[2, 3]])}, 21, "float[2,3] y", flat=[2]),
    "range from a negative index": case("r = Range(start, end, one) y = Gather(x, r)", {"x": noise(4), "start": np.array(-2)}, end=2, one=1),
    "float64 Relu and Clip": case("r = Relu(x) y = Clip(r, low, high)", {"x": np.array([-1, 0.2, 3])}, low=-0.5, high=0.5),
    "quantised twice": quantised("r = Identity(b)", f32([0.1, -1.42, 0.7]), s=f32(0.5), t=f32(0.02)),
    "quantised softmax": quantised("r = Softmax(b)", noise(8, 2), t=f32(0.13)),
    "float weights between quantisers": quantised("r = Conv(b, w)", noise(1, 4, 8, 8), w=noise(4, 4, 3, 3)),
    "bias with a scale of its own": gemm(0.002),
    "quantised weights with float data": case("d = DequantizeLinear(w, s) y = MatMul(x, d)", {"x": noise(4, 32)}, 21, w=steps(32, 4), s=f32(0.01)),
    "integer product scaled by row": case("m = MatMulInteger(x, w, z, zero) c = Cast<to=1>(m) k = Mul(a, s) r = Mul(c, k) y = Add(r, bias)", {"x": steps(4, 8).astype(u8), "a": noise(1)}, w=steps(8, 4), s=noise(4, 1), bias=noise(4), z=u8(128), zero=i8(0)),
}  # fmt: skip
RIGHT = {
    "layer norm": norm(),
    "RMS norm": rms(noise(2, 4), noise(4)),
    "layer norm after a sum": after_sum(-1, noise(4)),
    "float reciprocal": case("r = Div(one, x) y = Mul(r, k)", {"x": noise(2)}, one=f32(1), k=noise(2)),
    "transposed product": case("t = Transpose<perm=[1,0]>(x) y = MatMul(t, x)", {"x": noise(4, 4)}),
    "quantised Gemm": gemm(0.03125**2),
    "quantised twice alike": quantised("r = Identity(b)", noise(3), t=f32(0.03125)),
}


def guarded(file):
    model = ir.from_proto(onnx.load_from_string(file))
    infer_shapes(model)
    guard_fusions(model)
    return ir.to_proto(model)


def is_right_when_optimised(file, feed, expected):
    try:
        got = run_forked(lambda: Session(file, threads=1, configure=enable_all_passes).run(feed))
    except (CrashError, GraphferryError):
        return False
    return all(got[name].shape == a.shape and np.allclose(got[name], a, 1e-4, 1e-5) for name, a in expected.items())


@pytest.mark.parametrize("name", WRONG)
def test_a_guard_is_needed_and_suffices(name):
    file, feed = WRONG[name]
    expected = Session(file, threads=1, optimise=False).run(feed)
    assert not is_right_when_optimised(file, feed, expected)
    assert is_right_when_optimised(guarded(file).SerializeToString(), feed, expected)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_fusion_gets_no_barrier(name):
    file, _ = RIGHT[name]
    assert len(guarded(file).graph.node) == len(onnx.load_from_string(file).graph.node)


def test_a_pattern_in_a_branch_is_guarded():
    branch = "b () => (int64[2] o) { r = Div(one, x) o = Mul(r, k) }"
    file, feed = case(f"y = If(c) <then_branch = {branch}, else_branch = {branch}>", {"x": np.array([2, 1]), "c": np.array(True)}, 11, one=1, k=[10, 10])  # fmt: skip
    assert is_right_when_optimised(guarded(file).SerializeToString(), feed, {"y": np.array([0, 10])})
