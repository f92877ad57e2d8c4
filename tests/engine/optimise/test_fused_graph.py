from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.optimise import optimiser
from engine.optimise.fusion import attention
from engine.optimise.optimiser import Optimiser
from engine.tensors.compare import agree
from tests.engine.optimise.graphs import parsed
from tests.support.models import mlp_file, traced
from tests.support.parity import Local, assert_same, pytorch_results


class Encoder(nn.Module):
    """Attention over its own sequence and over another, each with a mask and without."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(9, 8), nn.LayerNorm(8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(12))

    def attend(self, number, x, memory, mask):
        layers = list(self.layers)[3 * number :]
        q, k, v = (
            layer(y).unflatten(2, (2, 4)).transpose(1, 2) for layer, y in zip(layers, (x, memory, memory), strict=False)
        )
        return self.norm(x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

    def forward(self, ids, noise, memory):
        x = self.embed(ids) + noise
        x = self.attend(0, x, x, (ids > 0)[:, None, None])
        x = self.attend(2, self.attend(1, x, x, None), memory, None)
        return self.attend(3, x, memory, (ids > 0)[:, None, :, None] & (memory[:, None, None, :, 0] > -1))


def arguments(rows, length, remembered):
    return torch.randint(9, (rows, length)), torch.randn(rows, length, 8), torch.randn(rows, remembered, 8)


def operators(content):
    return Counter(node.op_type for node in onnx.load_model_from_string(content).graph.node)


@pytest.fixture(scope="module")
def encoder():
    example = arguments(2, 5, 3)
    shapes = (["n", "s"], ["n", "s", 8], ["n", "t", 8])
    return Local(traced(Encoder().eval(), *example), example, signature=[{"shape": shape} for shape in shapes])


@pytest.fixture(scope="module")
def fused_graph(encoder):
    return Optimiser(OnnxFiles(encoder.onnx), encoder.model).fused_graph()


def run(content, tensors):
    feed = dict(zip(("ids", "noise", "memory"), (tensor.numpy() for tensor in tensors), strict=True))
    return Session(content, threads=1).run(feed)["output"]


def optimised(content, path):
    def configure(options):
        options.optimized_model_filepath = str(path)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED

    Session(content, configure=configure)
    return operators(path.read_bytes())


def test_attention_is_fused_and_the_slow_layer_norm_is_avoided(encoder, fused_graph, tmp_path):
    before, after = (optimised(content, tmp_path / "optimised.onnx") for content in (encoder.onnx, fused_graph))
    assert before["Softmax"] == 4 and not before["SkipLayerNormalization"]
    assert (after["Attention"], after["MultiHeadAttention"], after["If"], after["LayerNormalization"]) == (0, 2, 2, 4)
    assert not after["Softmax"] and not after["Transpose"] and not after["SkipLayerNormalization"]


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 7, 2), (2, 300, 70)])
def test_the_fused_graph_gives_pytorchs_answer_with_a_fully_masked_row(encoder, fused_graph, sizes):
    tensors = arguments(*sizes)
    tensors[0][0] = 0
    assert_same([run(fused_graph, tensors)], pytorch_results(encoder.file, tensors))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("position", [1, 2])
def test_the_fused_graph_treats_nan_and_infinities_as_the_model_does(encoder, fused_graph, position, odd):
    tensors = arguments(2, 4, 3)
    tensors[position][0, 1, 2] = odd
    answer = run(fused_graph, tensors)
    assert agree(answer, run(encoder.onnx, tensors)) and np.isfinite(answer[1]).all()


@pytest.mark.parametrize("sizes", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_the_fused_graph_treats_empty_inputs_as_the_model_does(encoder, fused_graph, sizes):
    def outcome(content):
        try:
            return run(content, tensors)
        except GraphferryError as error:
            return np.array(error.code)

    tensors = arguments(*sizes)
    assert agree(outcome(fused_graph), outcome(encoder.onnx))


def test_the_fused_graph_refuses_what_the_model_refuses(fused_graph):
    ids, *others = arguments(2, 4, 3)
    with pytest.raises(GraphferryError, match="index is out of range"):
        run(fused_graph, (ids - 9, *others))


def test_a_fused_graph_that_differs_is_dropped(encoder, monkeypatch):
    def spoil(model, _shapes):
        next(
            node for node in model.graph if node.op_type == "Add" and node.outputs[0].dtype.is_floating_point()
        ).op_type = "Sub"
        return 1

    monkeypatch.setattr(optimiser, "fuse_attention", spoil)
    assert Optimiser(OnnxFiles(encoder.onnx), encoder.model).fused_graph() is None


def test_there_is_no_fused_graph_where_nothing_is_gained_or_it_cannot_be_made(encoder):
    mlp = Local(mlp_file())
    assert Optimiser(OnnxFiles(mlp.onnx), mlp.model).fused_graph() is None
    assert Optimiser(OnnxFiles(b"junk"), encoder.model).fused_graph() is None


@pytest.mark.parametrize(
    ("inputs", "fused"),
    [
        ("float[n, s, 2, 4] q, float[n, t, 2, 4] k, float[n, 1, 1, t] bias", True),
        ("float[n, s, 2, 4] q, float[n, t, 2, 4] k, float[s, t] bias", True),
        ("float[n, s, 2, 4] q, float[m, t, 2, 4] k, float[s, t] bias", False),
        ("float[n, s, 2, 4] q, float[n, t, 1, 4] k, float[s, t] bias", False),
        ("float[n, s, 2, 4] q, float[n, t, 2, 4] k, float[m, 1, s, t] bias", False),
    ],
)
def test_attention_that_may_broadcast_further_than_the_kernel_is_left_alone(inputs, fused):
    body = """a = Transpose<perm=[0,2,1,3]>(q) b = Transpose<perm=[0,2,3,1]>(k) v = Transpose<perm=[0,2,1,3]>(k) s = MatMul(a, b)
        m = Add(s, bias) p = Softmax<axis=-1>(m) r = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(r) y = Relu(t)"""
    assert (Optimiser(*parsed(inputs, body)).fused_graph() is not None) == fused


@pytest.mark.parametrize(
    ("closed", "reduced", "last", "standard"),
    [
        ("-inf", "keep", "Relu(t)", True),
        ("-3.4028235e38", "keep", "Relu(t)", False),
        ("-inf", "other", "Relu(t)", False),
        ("-inf", "keep", "MaxPool<kernel_shape=[1, 1]>(t)", False),
    ],
)
def test_the_standard_kernel_gets_only_what_it_computes_as_the_model_does(closed, reduced, last, standard):
    inputs = "float[n, s, 2, 4] q, float[n, t, 2, 4] k, bool[n, 1, s, t] keep, bool[n, 1, s, t] other"
    body = f"""zero = Constant<value_float=0.0>() closed = Constant<value_float={closed}>() axes = Constant<value_ints=[-1]>()
        bias = Where(keep, zero, closed) bytes = Cast<to=2>({reduced}) most = ReduceMax(bytes, axes) open = Cast<to=9>(most)
        a = Transpose<perm=[0,2,1,3]>(q) b = Transpose<perm=[0,2,3,1]>(k) v = Transpose<perm=[0,2,1,3]>(k) s = MatMul(a, b)
        m = Add(s, bias) p = Softmax<axis=-1>(m) r = MatMul(p, v) w = Where(open, r, zero)
        t = Transpose<perm=[0,2,1,3]>(w) y = {last}"""
    files, description = parsed(inputs, body)
    fused = Optimiser(files, description).fused_graph()
    assert operators(fused)["If"] == standard
    feed = {"q": torch.randn(2, 3, 2, 4).numpy(), "k": torch.randn(2, 5, 2, 4).numpy()}
    feed |= {"keep": np.arange(30).reshape(2, 1, 3, 5) % 13 > 5, "other": np.ones((2, 1, 3, 5), bool)}
    assert agree(Session(fused).run(feed)["y"], Session(files).run(feed)["y"])


def test_raising_the_opset_changes_no_other_operators():
    def meaning(op, opset):
        schema = onnx.defs.get_schema(op, opset)
        return schema.doc, {name: str(each.default_value) for name, each in schema.attributes.items()}

    old, new = attention.RAISED_OPSET, attention.STANDARD_OPSET
    names = {each.name for each in onnx.defs.get_all_schemas() if not each.domain and onnx.defs.has(each.name, old)}
    assert {op for op in names if meaning(op, old) != meaning(op, new)} == attention.CHANGED_OPERATORS
