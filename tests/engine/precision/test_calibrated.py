import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from engine.optimise.optimiser import Optimiser
from engine.precision.calibrated import plan
from engine.precision.reduce import at_precision
from tests.support.models import Apply, traced
from tests.support.onnx_models import converted, run, with_weights
from tests.support.parity import op_types
from tests.support.service import npz, succeeded

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def filters(*shape):
    return normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def relative(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def upload(body, axes="h, w", channels=16, opset=21, **weights):
    return converted(with_weights(f"(float[n, {channels}, {axes}] x) => (y) {{ {body} }}", opset, **weights))


def in_int8(model, *examples):
    return at_precision(model, "int8", [npz([each]) for each in examples])


def detail(model):
    return model.description["precision_error"]["detail"]


def can_batch(model):
    return Optimiser(model.onnx, model.description).batching()["possible"]


@pytest.fixture
def at_any_size(monkeypatch):
    """Lets layers as small as these pay."""
    monkeypatch.setattr(plan, "_ELEMENT_COST", 0)
    monkeypatch.setattr(plan, "_REGION_COST", 0)


@pytest.fixture(scope="module")
def chain():
    return upload("a = Conv(x, u) b = Relu(a) y = Conv(b, v)", u=filters(96, 16, 3, 3), v=filters(96, 96, 3, 3))


@pytest.fixture(scope="module")
def calibrated(chain):
    return in_int8(chain, normal(16, 16, 20, 20))


def test_a_served_network_runs_on_integer_kernels_and_batches(service, tmp_path):
    stem = nn.Sequential(nn.Conv2d(3, 72, 3), nn.ReLU(), nn.MaxPool2d(2))
    block = nn.Sequential(nn.Conv2d(72, 72, 3, padding=1), nn.ReLU(), nn.Conv2d(72, 72, 1))
    head = nn.Sequential(nn.Conv2d(72, 72, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(72, 1000))
    module = Apply(lambda stem, block, head, x: head(((y := stem(x)) + block(y)).relu()), stem, block, head)
    file, x = traced(module, torch.randn(2, 3, 32, 32)), normal(4, 3, 32, 32)
    model = succeeded(service.convert(file, npz([normal(8, 3, 32, 32)]), precision="int8"))
    assert model["batching"]["possible"] and "4 of its 4 convolutions" in model["precision_error"]["detail"]
    assert {node["domain"] for node in model["graph"]["nodes"]} == {""}

    download, options = service.client.get(f"/models/{model['id']}/onnx").content, ort.SessionOptions()
    onnx.checker.check_model(download, full_check=True)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    stock = ort.InferenceSession(download, options, ["CPUExecutionProvider"])
    kernels = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    assert [kernels.count(each) for each in ("QLinearConv", "QLinearAdd", "MatMulInteger", "If")] == [4, 1, 1, 1]
    expected = module(torch.tensor(x)).detach().numpy()
    for got in (service.outputs(model, [x]), stock.run(None, {model["inputs"][0]["name"]: x})):
        assert 0 < relative(got[0], expected) < 2 * model["precision_error"]["relative_error"] < 0.1


def test_the_reported_error_is_that_of_new_inputs(chain, calibrated):
    x = normal(8, 16, 20, 20)
    error = relative(run(calibrated, x=x)["y"], run(chain, x=x)["y"])
    assert error == pytest.approx(calibrated.description["precision_error"]["relative_error"], rel=0.15)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 100,
        lambda x: x / 100,
        lambda x: x - 20,
        lambda x: np.where(x == x.max(), 500, x),
        lambda x: np.where(x == x.max(), np.nan, x),
        lambda x: np.where(x == x.max(), -np.inf, x),
    ],
    ids=["large", "faint", "shifted", "spike", "nan", "infinity"],
)
def test_a_row_outside_the_range_gets_float32_s_answer_and_leaves_the_others_alone(chain, calibrated, change):
    x = normal(3, 16, 20, 20)
    x[1] = change(x[1])
    got, expected = run(calibrated, x=x)["y"], run(chain, x=x)["y"]
    np.testing.assert_array_equal(got[::2], run(calibrated, x=x[::2])["y"])
    finite = np.isfinite(expected[1])
    assert (np.isfinite(got[1]) == finite).all() and relative(got[1][finite], expected[1][finite]) < 0.03


def test_an_input_within_the_range_that_clips_an_inner_tensor_gets_float32_s_answer(at_any_size):
    model = upload("a = Conv(x, u) y = Conv(a, v)", u=np.ones((16, 16, 3, 3), "f"), v=filters(16, 16, 1, 1))
    reduced, x = in_int8(model, normal(16, 16, 8, 8)), np.abs(normal(1, 16, 8, 8))
    assert "If" in op_types(reduced.description) and relative(run(reduced, x=x)["y"], run(model, x=x)["y"]) < 0.03


def test_other_sizes_and_no_rows(chain, calibrated):
    x = normal(1, 16, 9, 31)
    assert relative(run(calibrated, x=x)["y"], run(chain, x=x)["y"]) < 0.08
    assert run(calibrated, x=x[:0])["y"].shape == (0, 96, 5, 27)


@pytest.mark.parametrize(
    ("channels", "shape", "groups"),
    [(16, (16, 16, 3, 3), 1), (3, (5, 3, 3, 3), 1), (1, (8, 1, 3, 3), 1), (16, (16, 1, 3, 3), 16), (5, (5, 1, 3, 3), 5), (6, (64, 3, 3, 3), 2)],
)  # fmt: skip
def test_no_kernel_saturates_where_weights_and_inputs_are_at_their_largest(at_any_size, channels, shape, groups):
    model = upload(f"y = Conv<group={groups}>(x, u)", channels=channels, u=np.ones(shape, "f"))
    examples = RANDOM.uniform(-1, 1, (8, channels, 8, 8)).astype("f")
    examples[:, :, :4] = 1
    reduced, x = in_int8(model, examples), examples[:1] * 2  # near the top of the headroom
    assert "If" in op_types(reduced.description)
    assert 1e-4 < relative(run(reduced, x=x)["y"], run(model, x=x)["y"]) < 0.02


@pytest.mark.parametrize(
    ("between", "regions"),
    [
        ("b = Clip(a, zero, one)", 1),
        ("s = Sigmoid(a) b = Mul(a, s)", 1),
        ("b = LeakyRelu<alpha=0.2>(a)", 1),
        ("s = Add(a, x) b = Relu(s)", 1),
        ("p = Conv<pads=[1, 1]>(x, u) b = Add(a, p)", 1),
        ("c = Concat<axis=1>(a, x) b = Conv(c, wide)", 1),
        ("b = Pad(a, pads)", 1),
        ("p = Pad(a, deeper) b = Conv(p, wide)", 1),
        ("r = Relu(a) b = MaxPool<kernel_shape=[2]>(r)", 1),
        ("s = Shape(a) p = Concat<axis=0>(s, s) q = Min(p, pads) b = Pad(a, q)", 1),
        ("b = Gelu(a)", 2),
        ("g = GlobalAveragePool(a) t = Tanh(g) m = Mul(a, t) c = Conv(m, v) b = Add(c, a)", 2),
    ],
)
def test_the_layers_between_convolutions(at_any_size, between, regions):
    constants = {"zero": np.float32(0), "one": np.float32(1), "pads": [0, 0, 1, 0, 0, 2], "deeper": [0, 8, 0] * 2}
    weights = {"u": filters(16, 16, 3), "v": filters(16, 16, 1), "wide": filters(16, 32, 1), "bias": normal(16) / 4}
    model = upload(f"a = Conv<pads=[1, 1]>(x, u) {between} y = Conv(b, v, bias)", "t", **constants, **weights)
    reduced = in_int8(model, normal(8, 16, 40))
    assert op_types(reduced.description).count("If") == regions and can_batch(reduced) == can_batch(model)
    for x in (normal(2, 16, 50), normal(2, 16, 50) * 30):
        assert relative(run(reduced, x=x)["y"], run(model, x=x)["y"]) < 0.08


@pytest.mark.parametrize(("rows", "outputs"), [(1, "y, p"), ("m", "y")])
def test_a_tensor_of_one_row_that_is_added_to_every_row(at_any_size, rows, outputs):
    body = "p = Conv(r, u) a = Conv(x, v) b = Add(a, p) y = Conv(b, w)"
    weights = {name: filters(16, 16, 1) for name in "uvw"}
    ports = f"(float[n, 16, t] x, float[{rows}, 16, t] r) => ({outputs})"
    model = converted(with_weights(f"{ports} {{ {body} }}", **weights))
    reduced = at_precision(model, "int8", [npz([normal(1, 16, 20), normal(1, 16, 20)]) for _ in range(8)])
    assert "3 of its 3 convolutions" in detail(reduced)
    for scale in (1, 30):
        feed = {"x": scale * normal(3, 16, 20), "r": normal(1, 16, 20)}
        got = run(reduced, **feed)
        for name, expected in run(model, **feed).items():
            assert got[name].shape == expected.shape and relative(got[name], expected) < 0.08


def test_the_layer_that_hurts_stays_in_float32(at_any_size):
    """The first layer takes the difference of channels that are nearly equal."""
    first = filters(16, 16, 1)
    first -= first.mean(1, keepdims=True)
    body = "a = Conv(x, u) b = Conv(a, v) c = Relu(b) y = Conv(c, w)"
    model = upload(body, "t", u=first, v=filters(16, 16, 3), w=filters(16, 16, 3))
    x = normal(20, 16, 40) + 50 * normal(20, 1, 40)
    reduced = in_int8(model, x[:16])
    assert "2 of its 3 convolutions" in detail(reduced)
    assert relative(run(reduced, x=x[16:])["y"], run(model, x=x[16:])["y"]) < 0.08


@pytest.mark.parametrize(
    "examples",
    [[], [normal(1, 16, 20, 20)], [normal(1, 16, 20, 20).repeat(4, 0)] * 2, [np.zeros((4, 16, 20, 20), "f")]],
    ids=["none", "one", "copies", "zeros"],
)
def test_without_real_examples_the_reply_says_what_they_would_gain(chain, examples):
    reduced = in_int8(chain, *examples)
    assert "If" not in op_types(reduced.description) and "Send about 32 real inputs" in detail(reduced)


def test_examples_with_nan_are_left_out_and_only_so_many_are_used(chain, at_any_size):
    x = normal(100, 16, 6, 6)
    x[:10, 0, 0, 0] = np.nan
    assert "calibrated on 48 of the examples' inputs and measured on 16 more" in detail(in_int8(chain, x[:50], x[50:]))


def test_convolutions_too_small_to_gain_stay_in_float32_and_the_model_still_batches():
    body = "a = Conv(x, u) b = Flatten(a) y = MatMul(b, v)"
    reduced = in_int8(upload(body, "4, 4", u=filters(8, 16, 3, 3), v=normal(32, 4)), normal(8, 16, 4, 4))
    assert "would not make the model faster" in detail(reduced) and can_batch(reduced)
    assert "QuantizeLinear" not in op_types(reduced.description)


def test_an_old_opset_is_named():
    assert "'opset' from 13" in detail(in_int8(upload("y = Conv(x, u)", opset=11, u=filters(8, 16, 1, 1))))
