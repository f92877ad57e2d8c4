import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from tests.support.onnx_models import converted, parsed, run

# Inputs, the output, the nodes, and the opset.
CASES = {
    "batch first": ("float[2,3,4] x, float[1,20,4] w, float[1,20,5] r", "float[?,?,?,?]", "y, , c = LSTM <hidden_size = 5, layout = 1> (x, w, r)", 22),
    "dilated pool": ("float[1,1,6] x", "float[?,?,?]", 'y = AveragePool <auto_pad = "SAME_LOWER", dilations = [2], kernel_shape = [3], strides = [2]> (x)', 22),
    "dilated conv": ("float[1,2,7] x, float[3,2,2] w", "float[?,?,?]", 'y = Conv <auto_pad = "SAME_UPPER", dilations = [3]> (x, w)', 22),
    "zero points": ("uint8[1,2,4,4] x, uint8[3,2,2,2] w, uint8 a, uint8[3] b", "int32[?,?,?,?]", "y = ConvInteger <pads = [1, 1, 1, 1]> (x, w, a, b)", 21),
    "no booleans": ("bool[2,0] x", "bool[?,?]", "a = Constant <value = int64[1] {1}> ()  y = ReduceMax(x, a)", 21),
    "expand to 0": ("float[2,1] x", "float[?,?]", "s = Constant <value = int64[2] {2, 0}> ()  u = Neg(x)  e = Expand(u, s)  y = Neg(e)", 21),
    "DFT": ("float[1,4000,1] x", "float[?,?,?]", "y = DFT(x)", 21),
    "masked scores": ("float[1,1,2,4] q, float[1,1,3,4] k, float[2,3] m", "float[?,?,?,?]", "o, , , y = Attention <is_causal = 1, qk_matmul_output_mode = 2> (q, k, k, m)", 23),
    "nested function": ("float[3] x", "float[?]", "y = SwiGLU(x, x)", 28),
}  # fmt: skip


@pytest.mark.parametrize("kind", CASES)
def test_a_use_that_onnx_runtime_still_gets_wrong_is_corrected(kind):
    inputs, output, nodes, opset = CASES[kind]
    file = parsed(f"({inputs}) => ({output} y) {{ {nodes} }}", opset)
    model, feed = onnx.load_from_string(file), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        draw = np.random.default_rng(len(feed)).random([axis.dim_value for axis in tensor.shape.dim])
        feed[value.name] = np.asarray(draw * 255 if dtype == np.uint8 else draw - 0.5).astype(dtype)
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(run(converted(file), **feed)["y"], expected, 1e-5, 1e-5, strict=True)
    with pytest.raises((AssertionError, GraphferryError)):
        np.testing.assert_allclose(Session(file).run(feed)["y"], expected, 1e-5, 1e-5, strict=True)


def test_padding_that_cannot_be_corrected_is_refused():
    pool = 'y = MaxPool <auto_pad = "SAME_UPPER", dilations = [2], kernel_shape = [3], strides = [2]> (x)'
    with pytest.raises(GraphferryError, match=r"miscomputes MaxPool.*'signature'"):
        converted(parsed(f"(float[1,1,n] x) => (float[?,?,?] y) {{ {pool} }}"))


@pytest.mark.parametrize("opset", [15, 22])
def test_bernoulli_draws_1_with_the_given_probability(opset):
    graph, x = "(float[n] x) => (float[n] y) { y = Bernoulli(x) }", np.array([0, 1, 1], np.float32)
    assert run(converted(parsed(graph, opset)), x=x)["y"].tolist() == [0, 1, 1]
    assert Session(parsed(graph, 15)).run({"x": x})["y"].tolist() == [1, 0, 0]
