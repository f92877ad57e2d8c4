import numpy as np
import onnx
import pytest
import torch
from torch import nn

from engine.backends.failures import CheckFailedError, is_check
from engine.backends.onnxruntime.session import DATA_FILE, OnnxFiles, Session
from engine.convert.without_checks import write_graph
from engine.optimise.optimiser import Optimiser
from engine.passes import finalise
from engine.store.folder import ONNX_FILE
from tests.support.models import from_source, traced
from tests.support.onnx_models import converted, parsed
from tests.support.parity import Local, assert_same, autograd, gradient_of, pytorch_results


@pytest.fixture
def unchecked(tmp_path):
    def write(graph):
        (tmp_path / "build").mkdir()
        (tmp_path / "build" / ONNX_FILE).write_bytes(graph)
        write_graph(tmp_path, tmp_path, "build")
        return (tmp_path / ONNX_FILE).read_bytes()

    return write


def operators(graph):
    return [node.op_type for node in onnx.load_from_string(graph).graph.node]


def results(graph, *arrays):
    onnx.checker.check_model(graph, full_check=True)
    session = Session(graph, threads=1)
    return list(session.run({i.name: a for i, a in zip(session.native.get_inputs(), arrays, strict=True)}).values())


def test_an_assertion_goes_with_every_node_that_only_it_needs(unchecked):
    body = "assert x.size(0) > 1\nassert bool(x.sum() > 0)\nreturn x.exp(), x"
    local, x = Local(from_source(body), [torch.ones(3, 2)]), -torch.ones(1, 2)
    with pytest.raises(CheckFailedError):
        local(x)
    graph = unchecked(local.onnx)
    assert operators(graph) == ["Exp", "Identity"]
    assert_same(results(graph, x.numpy()), [x.exp(), x])


def test_checks_are_removed_from_loops_and_lists(unchecked):
    body = "out = []\nfor x in xs:\n    assert bool(x.sum() > 0)\n    out.append(x[ids])\nreturn out"
    xs, ids = [torch.rand(4), torch.rand(4)], torch.tensor([3, -1])
    local = Local(from_source(body, "xs: List[Tensor], ids"), {"xs": xs, "ids": ids})
    assert b"check_" in local.onnx
    graph = unchecked(local.onnx)
    assert b"check_" not in graph
    xs = [torch.rand(5) for _ in range(3)]
    assert_same(results(graph, [x.numpy() for x in xs], ids.numpy())[0], [x[ids] for x in xs])


def test_a_gradient_model_gives_the_same_gradients(unchecked):
    def function(x, ids):
        return x[ids].sin()

    inputs = torch.randn(4, 2), torch.tensor([3, 0, 3])
    graph = unchecked(gradient_of(traced(function, *inputs), inputs).onnx)
    assert b"check_" not in graph
    upstream, expected = autograd(function, inputs)
    assert_same(results(graph, *(tensor.numpy() for tensor in (*inputs, *upstream))), expected)


@pytest.mark.parametrize("head", [nn.Flatten(), nn.Identity()])
def test_pooling_takes_few_nodes_and_a_large_image_keeps_its_mean(unchecked, head):
    file = traced(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), head), torch.rand(2, 2, 8, 8))
    graph = unchecked(Local(file, signature=[{"shape": ["batch", 2, "height", "width"]}]).onnx)
    assert operators(graph) == ["Relu", "MaxPool", "ReduceMean", "ReduceMean"]
    for x in (torch.randn(3, 2, 7, 20), torch.full((1, 2, 1500, 1500), 0.1)):
        assert_same(results(graph, x.numpy()), [y.float() for y in pytorch_results(file, [x.double()])])


def test_the_stored_data_file_fits_the_new_graph(unchecked, monkeypatch):
    monkeypatch.setattr(finalise, "ONE_FILE_LIMIT", 1000)
    table, ids = nn.Embedding(50, 8).requires_grad_(False), torch.tensor([[1, 49]])
    files = converted(traced(table, ids)).onnx
    graph = unchecked(files.graph)
    assert (operators(graph), DATA_FILE.encode() in graph) == (["Gather"], True)
    assert_same([Session(OnnxFiles(graph, files.weights)).run({"input": ids.numpy()})["output"]], [table(ids)])


def test_a_check_reshapes_to_a_constant_shape_as_openvino_needs():
    graph = onnx.load_from_string(converted(traced(nn.Embedding(5, 2), torch.tensor([[1, 4]]))).onnx.graph).graph
    (check,) = (node for node in graph.node if is_check(node.name))
    assert check.input[1] in {tensor.name for tensor in graph.initializer}


def test_the_checks_of_an_earlier_release_are_still_batched_and_removed(unchecked):
    proto = onnx.load_from_string(
        parsed("""(int64[batch] x) => (int64[batch] y)
        <int64 zero = {0}, int64[1] zeros = {0}, int64[1] one = {1}, int64[1] two = {2}> {
            negative = Less(x, zero)
            flags = Cast <to = 2> (negative)
            largest = ReduceMax <keepdims = 0> (flags)
            any = Cast <to = 9> (largest)
            holds = Not(any)
            shape = Where(holds, one, two)
            checked = Reshape(zeros, shape)
            passed = Gather(checked, zero)
            y = Add(x, passed)
        }""")
    )
    proto.graph.node[6].name = "check_1 model_failed: it is negative"
    model = converted(proto.SerializeToString())
    assert Optimiser(model.onnx, model.description).batching()["possible"]
    graph = unchecked(model.onnx.graph)
    assert operators(graph) == ["Identity"]
    assert results(graph, np.array([-1]))[0] == -1
