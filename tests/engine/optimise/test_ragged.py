"""Requests of different lengths in one run: each gets its lone answer, or the model has no stages."""

import json
import os

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from engine.backends.base import SessionConfig
from engine.backends.onnxruntime import ragged_session
from engine.backends.onnxruntime.optimised_cache import RAGGED_STAGES, cache_folder_name
from engine.backends.onnxruntime.ragged_session import StagedGraph, stages_from_bytes
from engine.convert.cpu_cache import write_cpu_cache
from engine.errors import GraphferryError
from engine.optimise.ragged import stages
from engine.tensors.compare import agree
from engine.worker.onnx_worker import open_session
from tests.support.models import traced
from tests.support.parity import Local, pytorch_results

pytestmark = pytest.mark.skipif(not cache_folder_name(), reason="nothing is cached for this CPU")
WIDTH = 512
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": RANDOM.standard_normal((WIDTH, WIDTH), np.float32) / 23,
    "b": RANDOM.standard_normal(WIDTH, np.float32),
    "b3": RANDOM.standard_normal((1, 1, WIDTH), np.float32),
    "pair": RANDOM.standard_normal((2, 1, WIDTH), np.float32),
    "flat": np.array([-1, WIDTH]),
    "width": np.array([WIDTH]),
    "one": np.array([1]),
    "two": np.array([2]),
}
X = "float[n, s, 512] x"
SIZES = [(1, 1), (1, 7), (3, 5), (1, 400), (2, 2), (1, 7)]


class Build:
    def __init__(self, folder, graph, inputs, batchable=True):
        (folder / "model.onnx").write_bytes(graph)
        (folder / "model.json").write_text(json.dumps({"inputs": inputs, "batching": {"possible": batchable}}))
        write_cpu_cache(folder)
        self.cache = folder / cache_folder_name()
        self.paths = {
            "graph": folder / "model.onnx",
            "prepared": self.cache / "model.onnx",
            "prepared_folder": self.cache,
        }
        self.has_stages = (self.cache / RAGGED_STAGES).exists()

    def stages(self):
        return stages_from_bytes((self.cache / RAGGED_STAGES).read_bytes())

    def joined(self):
        graphs = [onnx.load_model_from_string(stage.graph).graph for stage in self.stages() if stage.joined_rank]
        return [node.op_type for graph in graphs for node in graph.node]

    def can_join(self, requests):
        folder = os.open(self.cache, os.O_RDONLY)
        try:
            return StagedGraph(self.stages(), folder).run(requests) is not None
        finally:
            os.close(folder)

    def session(self, threads=1, roles=None):
        files = {role: os.open(self.paths[role], os.O_RDONLY) for role in roles or self.paths}
        session = open_session(files, SessionConfig(threads=threads, ragged=True, has_stages=True))
        for descriptor in files.values():
            os.close(descriptor)
        return session


def build(folder, body, inputs=X, outputs="float[?, ?, ?] y", opset=21, **how):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in CONSTANTS.items())
    ports = [
        {
            "name": port.name,
            "dtype": onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type).name,
            "shape": [axis.dim_param or axis.dim_value for axis in port.type.tensor_type.shape.dim],
        }
        for port in model.graph.input
    ]
    return Build(folder, model.SerializeToString(), ports, **how)


def tokens(*leading):
    return RANDOM.standard_normal((*leading, WIDTH), np.float32)


def together(session, requests, outputs=None):
    results = session.run(session.stage({name: [each[name] for each in requests] for name in requests[0]}), outputs)
    return [dict(zip(results, arrays, strict=True)) for arrays in zip(*results.values(), strict=True)]


def assert_lone_answers(session, requests, outputs=None):
    for got, request in zip(together(session, requests, outputs), requests, strict=True):
        alone = session.run(request, outputs)
        assert list(got) == list(alone) and all(agree(got[name], alone[name]) for name in alone)


@pytest.mark.parametrize(
    "body, opset, joined",
    [
        ("h = MatMul(x, w) a = Add(h, x) y = LayerNormalization<axis=2>(a, b)", 21, ["MatMul", "Add", "LayerNormalization"]),
        ("h = MatMul(x, w) a = Mul(h, b3) s = Softmax<axis=1>(a) y = MatMul(s, w)", 21, ["MatMul", "Mul", "MatMul"]),
        ("h = MatMul(x, w) y = LayerNormalization<axis=1>(h, b)", 21, ["MatMul"]),
        ("h = MatMul(x, w) m = ReduceMean<axes=[1]>(h) g = MatMul(m, w) y = Mul(h, g)", 9, ["MatMul", "MatMul"]),
        (
            "h = MatMul(x, w) m = ReduceL2(h, two) r = Reciprocal(m) n = Mul(h, r) "
            "p, q = Split<axis=2, num_outputs=2>(n) y = Mul(p, q)",
            21,
            ["MatMul", "ReduceL2", "Reciprocal", "Mul", "Split", "Mul"],
        ),
        ("h = MatMul(x, w) m = ReduceMean<axes=[-1]>(h) y = Sub(h, m)", 11, ["MatMul", "ReduceMean", "Sub"]),
        ("m = ReduceMean<axes=[1]>(x) h = MatMul(m, w) y = ReduceMean<axes=[1, 2]>(h)", 11, ["MatMul"]),
        (
            "t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, t) h = MatMul(x, w) m = ReduceL2(h, two) y = Div(s, m)",
            21,
            ["MatMul", "ReduceL2"],
        ),
        ("s = Shape(x) f = Reshape(x, flat) h = Gemm<transB=1>(f, w, b) y = Reshape(h, s)", 11, ["Gemm"]),
        (
            "h = MatMul(x, w) m = ReduceSum<keepdims=0>(x) z = Constant<value_float=0.0>() c = Less(m, z) "
            "y = If(c) <then_branch = t () => (float[?, ?, ?] p) { p = Neg(h) }, "
            "else_branch = e () => (float[?, ?, ?] q) { q = MatMul(h, w) }>",
            21,
            ["MatMul"],
        ),
    ],
)  # fmt: skip
def test_only_row_wise_nodes_are_joined_and_each_request_gets_its_lone_answer(tmp_path, body, opset, joined):
    built, requests = build(tmp_path, body, opset=opset), [{"x": tokens(*size)} for size in SIZES]
    requests[1]["x"][0, 3, 0] = np.nan
    assert built.joined() == joined and built.can_join(requests)
    assert sum(len(stage.graph) for stage in built.stages()) < 10_000  # the weights stay in the cache's file
    for threads in (1, 3):
        assert_lone_answers(built.session(threads), requests)


def test_an_old_file_that_lists_its_weights_as_inputs(tmp_path):
    text = f'<ir_version: 3, opset_import: ["": 8]> g ({X}, float[512, 512] w) => (float[n, s, 512] y) {{ y = MatMul(x, w) }}'
    (model := onnx.parser.parse_model(text)).graph.initializer.append(onnx.numpy_helper.from_array(CONSTANTS["w"], "w"))
    built = Build(tmp_path, model.SerializeToString(), [{"name": "x", "dtype": "float32", "shape": ["n", "s", WIDTH]}])
    assert built.joined() == ["MatMul"]


def test_a_constant_with_several_rows_is_added_for_each_request(tmp_path):
    built = build(tmp_path, "h = MatMul(x, w) y = Add(h, pair)")
    assert built.joined() == ["MatMul"]
    assert_lone_answers(built.session(), [{"x": tokens(*size)} for size in ((2, 1), (1, 3), (2, 4))])


def test_a_model_that_needs_true_lengths(tmp_path):
    body = (
        "h = MatMul(x, w) s = ReduceMax(lengths) n = Shape(lengths) to = Concat<axis=0>(n, s, width) y = Reshape(h, to)"
    )
    built = build(tmp_path, body, f"{X}, int64[n] lengths")
    requests = [{"x": tokens(rows, length), "lengths": np.full(rows, length)} for rows, length in SIZES]
    assert built.can_join(requests)
    assert_lone_answers(built.session(), requests)


@pytest.fixture(scope="module")
def two_inputs(tmp_path_factory):
    body = "h = MatMul(x, w) y = Add(h, other) z = ReduceSum(y, one)"
    inputs, outputs = f"{X}, float[m, t, 512] other", "float[?, ?, ?] y, float[?, ?, ?] z"
    return build(tmp_path_factory.mktemp("build"), body, inputs, outputs)


def pairs(*sizes):
    return [{"x": tokens(*size[:2]), "other": tokens(*size[2:] or size)} for size in sizes]


def test_outputs_may_be_chosen_and_inputs_empty(two_inputs):
    for outputs in (None, ["z"], ["z", "y"]):
        assert_lone_answers(two_inputs.session(), pairs((1, 3), (2, 0), (2, 5)), outputs)


def test_shapes_that_broadcast_are_not_joined_though_their_rows_add_up(two_inputs):
    requests = pairs((1, 3, 1, 1), (1, 1, 1, 3), (2, 1, 1, 2))
    assert two_inputs.joined() == ["MatMul", "Add"] and not two_inputs.can_join(requests)
    assert_lone_answers(two_inputs.session(), requests)


def test_a_request_that_fails_alone_fails_its_batch(two_inputs):
    with pytest.raises(GraphferryError, match="Add node"):
        together(two_inputs.session(), pairs((1, 2, 1, 3), (1, 3, 1, 2)))


def test_a_worker_without_the_cache_runs_the_requests_in_turn(two_inputs):
    assert_lone_answers(two_inputs.session(roles=["graph"]), pairs((1, 3), (2, 5)))


def test_a_worker_that_is_short_of_memory_does_too(two_inputs, monkeypatch, caplog):
    monkeypatch.setattr(ragged_session, "has_room", lambda *_: False)
    assert_lone_answers(two_inputs.session(), pairs((1, 3), (2, 5)))
    assert "--process-memory-mb" in caplog.text


@pytest.mark.parametrize(
    "body, inputs",
    [
        ("h = MatMul(x, w) r = RandomUniformLike(h) z = Sub(r, r) y = Add(h, z)", X),
        ("y = MatMul(x, w)", "float[n, 4, 512] x"),
        ("y = MatMul(w, x)", "float[n, 512, s] x"),
    ],
)
def test_no_stages_for_a_random_model_or_one_that_gains_nothing(tmp_path, body, inputs):
    built = build(tmp_path, body, inputs)
    assert built.cache.exists() and not built.has_stages


def test_stages_that_change_an_answer_are_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "is_row_wise", lambda *_: True)
    built = build(tmp_path, "h = MatMul(x, w) y = Softmax<axis=0>(h)")
    assert built.cache.exists() and not built.has_stages


def test_a_converted_encoder_whose_first_axis_is_the_sequence(tmp_path):
    example = torch.randn(5, 2, 128)
    converted = Local(traced(nn.TransformerEncoderLayer(128, 4, 1024).eval(), example), [example])
    built = Build(tmp_path, converted.onnx, converted.model["inputs"], batchable=False)
    inputs = [torch.randn(length, rows, 128) for rows, length in SIZES]
    requests = [{converted.model["inputs"][0]["name"]: x.numpy()} for x in inputs]
    assert built.can_join(requests)
    for got, x in zip(together(built.session(), requests), inputs, strict=True):
        assert agree(got["output"], np.asarray(pytorch_results(converted.file, [x])[0]))
