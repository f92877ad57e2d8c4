import io

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from engine.errors import Code, GraphferryError
from engine.passes import finalise
from engine.precision.reduce import at_precision
from tests.support.models import Apply, mlp_file, onnx_file, port, traced
from tests.support.onnx_models import converted, parsed, run
from tests.support.parity import Local, op_types, pytorch_results, refusal, warning_codes
from tests.support.service import npz, succeeded

RANDOM = np.random.default_rng(0)


def relative(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def linear(weight, *after, opset=21):
    """y = x @ weight, and then these operators."""
    names = ["x", *(f"t{n}" for n in range(len(after))), "y"]
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], [names[1]])]
    nodes += [onnx.helper.make_node(op, [names[n + 1]], [names[n + 2]]) for n, op in enumerate(after)]
    ports = [port("x", "float32", ["n", len(weight)])], [port("y", "float32", [None, None])]
    return onnx_file(nodes, *ports, opset, w=weight.astype(np.float32))


def reduced(file, precision, x):
    return at_precision(converted(file), precision, [npz([x])])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(50, 16), nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16)
        self.encode = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.recur, self.head = nn.GRU(16, 16, batch_first=True), nn.Linear(16, 5)

    def forward(self, ids, x):
        x = self.norm(self.conv((self.embed(ids) + x).transpose(1, 2))).relu().transpose(1, 2)
        scores = self.head(self.recur(self.encode(x))[0][:, -1])
        return scores, ids.sum(1)


@pytest.mark.parametrize(("precision", "bound"), [("float16", 3e-3), ("int8", 5e-2)])
def test_a_served_model_keeps_its_signature_and_its_error_is_the_reported_one(service, precision, bound):
    example = torch.randint(50, (4, 6)), torch.randn(4, 6, 16)
    file = traced(Mixed().eval(), *example)
    model = succeeded(service.convert(file, npz([tensor.numpy() for tensor in example]), precision=precision))
    assert [entry["dtype"] for entry in model["inputs"] + model["outputs"]] == ["int64", "float32", "float32", "int64"]
    assert model["precision"] == precision and "precision_reduced" in warning_codes(model)
    assert model["batching"]["possible"] == (precision == "float16")

    tensors = torch.randint(50, (8, 6)), torch.randn(8, 6, 16)
    arrays, (scores, sums) = [tensor.numpy() for tensor in tensors], pytorch_results(file, tensors)
    download = service.client.get(f"/models/{model['id']}/onnx").content
    onnx.checker.check_model(download, full_check=True)
    assert {node["domain"] for node in model["graph"]["nodes"]} == {""}
    stock = ort.InferenceSession(download, providers=["CPUExecutionProvider"])
    report = model["precision_error"]
    for got in (service.outputs(model, arrays), stock.run(None, dict(zip(("ids", "x"), arrays, strict=True)))):
        assert 0 < relative(got[0], scores.numpy()) < 2 * report["relative_error"] < 2 * bound
        assert np.abs(got[0] - scores.numpy()).max() < 2 * model["verification"]["max_abs_error"]
        assert (got[1] == sums.numpy()).all()
    matrices = [entry for entry in model["graph"]["initializers"] if np.prod(entry["shape"]) > 200]
    assert {entry["dtype"] for entry in matrices} == {precision}


def test_float32_is_the_default_and_each_other_precision_has_its_own_id(service, mlp):
    plain, tf32 = (succeeded(service.convert(mlp_file(), precision=each)) for each in ("Float32", "tf32"))
    assert (plain["id"], plain["precision"]) == (mlp["id"], "float32") and "precision_error" not in plain
    assert tf32["id"] != mlp["id"] and tf32["graph"] == mlp["graph"]
    assert 1e-5 < tf32["precision_error"]["relative_error"] < 2e-3
    assert "float16 or int8" in refusal(service.convert(mlp_file(), precision="int4"), 400, "bad_request")


def test_pytorch_can_have_tf32_and_nothing_lower(service):
    model = succeeded(service.convert(mlp_file(), runtime="torch", precision="tf32"))
    assert model["runtime"] == "torch" and 1e-5 < model["precision_error"]["relative_error"] < 2e-3
    assert "runtime=torch" in refusal(
        service.convert(mlp_file(), runtime="torch", precision="int8"), 400, "bad_request"
    )
    with pytest.raises(GraphferryError, match="not in int8"):
        Local(
            traced(lambda x: torch.linalg.eigvals(x).real, torch.eye(3)),
            [torch.eye(3)],
            runtime="auto",
            precision="int8",
        )


def test_an_exported_program_with_a_branch():
    layers = nn.Linear(16, 16), nn.Linear(16, 16)
    module, x, file = (
        Apply(lambda a, b, x: torch.cond(x.sum() > 0, a, b, (x,)), *layers),
        torch.randn(3, 16),
        io.BytesIO(),
    )
    torch.export.save(torch.export.export(module, (x,)), file)
    for precision in ("float16", "int8"):
        local = Local(file.getvalue(), [x], precision=precision)
        for given in (x, -x):
            assert 0 < relative(local(given)[0], module(given).detach().numpy()) < 0.03


def test_int8_does_not_saturate_where_all_weights_and_inputs_are_at_their_largest():
    x = np.ones((2, 64), np.float32)
    model = reduced(linear(np.ones((64, 8))), "int8", x)
    assert "MatMulInteger" in op_types(model.description)
    np.testing.assert_allclose(run(model, x=x)["y"], 64, rtol=0.01)


@pytest.mark.parametrize("outputs", [8, 256])
def test_int8_sets_outliers_apart(outputs):
    weight, x = RANDOM.normal(size=(128, outputs)), RANDOM.normal(size=(16, 128)).astype(np.float32)
    x[:, 5] *= 100
    weight[5] /= 100
    model = reduced(linear(weight), "int8", x)
    assert "MatMulInteger" in op_types(model.description) and relative(run(model, x=x)["y"], x @ weight) < 0.06


def test_int8_quantises_a_shared_input_once_and_approximates_only_a_gelu_that_is_rounded_anyway():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow, self.twin = nn.Linear(32, 64), nn.Linear(32, 8), nn.Linear(32, 8)

        def forward(self, x):
            hidden = nn.functional.gelu(x)
            return self.wide(hidden), self.narrow(hidden) + self.twin(hidden), nn.functional.gelu(x / 2)

    module, x = Forked().eval(), torch.randn(16, 32)
    x[:, 5] *= 30
    local = Local(traced(module, x), [x], precision="int8")
    nodes = onnx.load_model_from_string(local.onnx).graph.node
    assert sum(node.op_type == "DynamicQuantizeLinear" for node in nodes) == 2  # the outliers are handled in two ways
    assert sum(node.op_type == "Gelu" and b"tanh" in node.SerializeToString() for node in nodes) == 1
    errors = [relative(got, wanted.detach().numpy()) for got, wanted in zip(local(x), module(x), strict=True)]
    assert max(errors) < 0.03 and errors[2] < 1e-6


def test_an_overflow_that_only_a_gpu_would_have_leaves_the_arithmetic_in_float32():
    """The product is beyond float16, and the softmax after it is not. The CPU provider keeps float32 between them."""
    x = np.full((2, 4), 300, np.float32)
    model = reduced(linear(np.diag([300, 1, 1, 1]), "Softmax"), "float16", x)
    assert "Only the weights" in (detail := model.description["precision_error"]["detail"]) and "overflows" in detail
    assert run(model, x=x)["y"].tolist() == [[1, 0, 0, 0]] * 2


@pytest.mark.parametrize("size", [1e6, 1e-9])
def test_weights_that_float16_cannot_hold_are_left_alone(size):
    weight, x = RANDOM.normal(size=(4, 4)) * size, np.ones((1, 4), np.float32)
    model = reduced(linear(weight), "float16", x)
    assert "unchanged" in model.description["precision_error"]["detail"]
    assert relative(run(model, x=x)["y"], x @ weight) < 1e-6


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_model_that_becomes_garbage_is_refused(precision):
    with pytest.raises(GraphferryError, match=f"cannot be used in {precision}: (the error is|it overflows)") as raised:
        reduced(linear(RANDOM.normal(size=(8, 8)) * 5000, "Sin"), precision, RANDOM.normal(size=(8, 8)).astype("f"))
    assert raised.value.code == Code.VERIFICATION_FAILED


@pytest.mark.parametrize(("opset", "dynamic"), [(9, False), (13, True)])
def test_an_upload_without_an_example_is_measured_on_synthetic_inputs(opset, dynamic):
    description = converted(linear(RANDOM.normal(size=(32, 8)), opset=opset), precision="int8").description
    assert description["verification"]["status"] == "passed" and description["verification"]["max_abs_error"] > 0
    assert "synthetic inputs" in description["precision_error"]["detail"]
    assert ("MatMulInteger" in op_types(description)) == dynamic


def test_changed_labels_are_counted():
    weight = RANDOM.normal(size=(32, 8))
    file = parsed(f"""(float[n, 32] x) => (int64[n, 1] y) <float[32, 8] w = {{{", ".join(map(str, weight.flat))}}}>
        {{ s = Gemm(x, w) y = ArgMax<axis=1>(s) }}""")  # fmt: skip
    report = reduced(file, "int8", RANDOM.normal(size=(64, 32)).astype("f")).description["precision_error"]
    assert 0 < report["mismatched"] < 0.1 and "discrete results change" in report["detail"]


def test_random_results_have_no_error_to_report():
    report = converted(linear(np.eye(4), "RandomNormalLike"), precision="float16").description["precision_error"]
    assert report["max_abs_error"] is None and "random" in report["detail"]


def test_a_model_that_refuses_synthetic_inputs_needs_an_example():
    file = parsed("(float[n, m] x) => (float[7] y) <int64[1] s = {7}> { y = Reshape(x, s) }")
    with pytest.raises(GraphferryError, match="'example'") as raised:
        converted(file, precision="float16")
    assert raised.value.code == Code.INPUTS_REQUIRED


def test_a_model_with_a_data_file(monkeypatch):
    monkeypatch.setattr(finalise, "ONE_FILE_LIMIT", 3000)
    weight, x = RANDOM.normal(size=(64, 32)), RANDOM.normal(size=(4, 64)).astype(np.float32)
    for precision in ("float16", "int8"):
        assert 0 < relative(run(reduced(linear(weight), precision, x), x=x)["y"], x @ weight) < 0.03
