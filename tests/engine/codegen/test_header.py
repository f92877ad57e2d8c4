"""What a header holds and what it refuses, where no comparison of operators shows it."""

import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from engine.codegen.namespaces import checked_namespace
from engine.errors import Code, GraphferryError
from tests.engine.codegen.graphs import graph_of, header
from tests.support.compiled import Compiled
from tests.support.models import helper, onnx_file, port, traced
from tests.support.onnx_models import converted

FLAT = {"m": ("float32", ["batch", 1000])}
FUNCTIONS = {"Exp": torch.exp, "Log": torch.log, "Tanh": torch.tanh, "Erf": torch.erf, "Softplus": F.softplus}
TABLE = torch.nn.Embedding(5, 2).requires_grad_(False)
WEIGHTS = np.random.default_rng(0).integers(0, 2**32, 1000, np.uint32).view(np.float32)


def faults(expressions, **inputs):
    with pytest.raises(GraphferryError) as caught:
        header(graph_of(expressions, **inputs))
    assert caught.value.code == Code.UNSUPPORTED_OP
    return [(entry["op"], entry["count"], entry["reason"]) for entry in caught.value.extra["unsupported"]]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    picks = helper.make_node("Gather", ["w", "i"], ["y"])
    files = {
        "maths": graph_of([f"{op}(m)" for op in FUNCTIONS], inputs=FLAT),
        "weights": onnx_file([picks], [port("i", "int64", ["n"])], [port("y", "float32", ["n"])], w=WEIGHTS),
        "table": converted(traced(TABLE, torch.tensor([1, 4]))).onnx.graph,
        "one_row": graph_of(["Neg(m)"], inputs={"m": ("float32", [1, 3])}),
        "two_rows": graph_of(["Neg(m)"], inputs={"m": ("float32", [2, 3])}),
        "middle": graph_of(["ReduceSum(m, [0])"], inputs={"m": ("float32", [2, "batch", 3])}),
    }
    headers = {name: header(file, name) for name, file in files.items()}
    return Compiled(tmp_path_factory.mktemp("headers"), headers, "-O2")


def test_the_polynomials_are_right_to_a_few_last_bits_over_all_of_float32(program):
    sizes = np.concatenate([np.geomspace(1e-45, 3e38, 25000), np.linspace(0, 110, 25000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32).reshape(-1, 1000)
    expected = [function(torch.from_numpy(x).double()).float().numpy() for function in FUNCTIONS.values()]
    for got, wanted in zip(program.run("maths", len(x), [x], expected).outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=6e-7, atol=1e-44)


def test_weights_are_exact(program):
    np.testing.assert_array_equal(program.run("weights", 1000, [np.arange(1000)], [WEIGHTS]).outputs[0], WEIGHTS)


def test_the_batch_may_be_fixed_or_in_the_middle(program):
    x = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    np.testing.assert_array_equal(program.run("one_row", 8, [x], [x]).outputs[0], -x)
    np.testing.assert_array_equal(program.run("two_rows", 2, [x[:, 0]], [x[:, 0]]).outputs[0], -x[:, 0])
    assert not any(program.run("two_rows", batch, [x], [x]).ok for batch in (1, 8))
    np.testing.assert_array_equal(program.run("middle", 4, [x], [x[0]]).outputs[0], x.sum(0))


def test_a_chain_is_one_loop_with_no_buffer_and_a_slope_stays_small():
    text = header(graph_of(["Tanh(PRelu(Mul(x, Sigmoid(Add(x, 1.0))), w(4, 1, 1)))"]))
    assert len(re.findall(r"inline void step", text)) == 1
    assert "Scratch" not in text
    assert re.findall(r"float w\d+\[(\d+)\]", text) == ["4"]


def test_layers_reuse_their_buffers_and_equal_weights():
    text = header(graph_of(["Relu(MatMul(" * 12 + "m" + ", np.eye(20)))" * 12]))
    assert int(re.search(r"float32s\[(\d+)\]", text)[1]) <= 64
    assert len(re.findall(r"float w\d+\[", text)) == 1


def test_no_text_of_the_model_is_in_the_header():
    x, w, y = (f"SECRET{n} */ \\\n#error" for n in range(3))
    node = helper.make_node("Add", [x, w], [y], name=x, doc_string=x)
    ports = [port(name, "float32", ["SECRET", 2]) for name in (x, y)]
    assert "SECRET" not in header(onnx_file([node], ports[:1], ports[1:], **{w: np.float32([1, 2])}))


def test_every_fault_is_listed_at_once():
    across = ["Gather(m, 0)", "MatMul(m, Transpose(n))", "Concat(m, n, axis=0)"]
    others = ["Hardmax(Hardmax(m))", "RandomUniformLike(m)", "Exp(Cast(m, to=11))", "Reshape(m, Gather(i, 0))"]
    listed = faults([*across, *others, "Gather(w(4_200_000), i)"])
    assert [(op.split()[0], count) for op, count, _ in listed] == [
        ("output", 1), ("Gather", 2), ("MatMul", 1), ("Concat", 1), ("Hardmax", 2), ("RandomUniformLike", 1), ("weights", 1)
    ]  # fmt: skip
    assert (listed[0][2], listed[1][2]) == ("is float64, and not float32", "works across the batch axis")


def test_a_converted_model_keeps_its_checks(program):
    rows = TABLE.weight.numpy()[[4, 0]]
    np.testing.assert_array_equal(program.run("table", 2, [np.array([4, 0])], [rows]).outputs[0], rows)
    assert not program.run("table", 2, [np.array([-1, 0])], [rows]).ok  # Gather alone would count from the end


def test_a_free_axis_is_fixed_at_its_example_size_or_refused():
    inputs = {"m": ("float32", ["batch", "length"])}
    assert faults(["Neg(m)"], inputs=inputs) == [("input 'm'", 1, "leaves axis 1 free")]
    assert "[batch, 7]  (free in the model" in header(graph_of(["Neg(m)"], inputs=inputs), m=[2, 7])


@pytest.mark.parametrize(
    "namespace",
    ["a b", "1a", "a::", "::a", "a:b", "é", "class", "a::std", "_a", "a::_B", "a__b", "NAN", "exp", "sinf", "size_t", "a" * 201, "a{}int x;"],
)  # fmt: skip
def test_a_namespace_that_would_not_compile_is_refused(namespace):
    with pytest.raises(GraphferryError, match="'namespace' cannot be"):
        checked_namespace(namespace)


def test_good_namespaces():
    assert list(map(checked_namespace, ["", " net ", "physics::gamma", "a::_b"])) == [
        "graphferry",
        "net",
        "physics::gamma",
        "a::_b",
    ]
