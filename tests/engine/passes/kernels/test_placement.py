"""A correction is applied wherever it can matter, in any opset, and nowhere else."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.backends.onnxruntime.session import OnnxFiles
from engine.optimise.optimiser import Optimiser
from engine.precision.reduce import at_precision
from tests.support.models import Apply, traced
from tests.support.onnx_models import converted, parsed, run
from tests.support.parity import converts, op_types
from tests.support.service import npz

X, TAIL = torch.randn(4, 8), torch.randn(4, 8) - 18


def gated(first, second, x):
    return x + second(F.silu(first(x)) * first(x))


ABSORBED = {
    "a bias": lambda: nn.Sequential(nn.SiLU(), nn.Linear(8, 8)),
    "a residual": lambda: nn.Sequential(nn.Linear(8, 8), Apply(gated, nn.Linear(8, 8, False), nn.Linear(8, 8, False))),
}
MAGNIFIED = {
    "the result": nn.SiLU,
    "no bias": lambda: nn.Sequential(nn.SiLU(), nn.Linear(8, 8, False), Apply(F.normalize)),
    "one path of two": lambda: Apply(lambda dense, x: dense(y := F.silu(x)) + F.normalize(y), nn.Linear(8, 8)),
    "a large gain": lambda: nn.Sequential(Apply(lambda x: F.silu(x) * 1e6), nn.Linear(8, 8)),
    "a logarithm of probabilities": lambda: Apply(lambda x: F.pad(x * 0.1 - 88, (0, 1)).softmax(1).log()),
}


@pytest.mark.parametrize("make", ABSORBED.values(), ids=ABSORBED)
def test_silu_keeps_its_quick_kernel_where_its_error_is_absorbed(make):
    assert "Sigmoid" in op_types(converts(make(), X, TAIL).model)


@pytest.mark.parametrize("make", MAGNIFIED.values(), ids=MAGNIFIED)
def test_a_tail_is_exact_where_it_is_not(make):
    assert "Exp" in op_types(converts(make(), X, TAIL).model)


def test_short_sums_and_sizes_stay_as_they_are():
    kinds = op_types(converts(lambda x: (x.sum(1), x.mean(1), torch.arange(x.size(0)).clamp(max=2)), X, X[:3]).model)
    assert kinds.count("ReduceMean") == 1 and "Min" in kinds and "Cast" not in kinds


def test_a_layer_norm_in_a_file_without_shapes_stays_whole():
    nodes = "r = Reshape(x, s)  h = Add(r, bias)  m = ReduceMean <axes = [-1]> (h)  y = Sub(h, m)"
    file = parsed(f"(float[n] x, int64[k] s) => (float[?,?] y) <float[3] bias = {{1, 2, 3}}> {{ {nodes} }}", 11)
    assert op_types(converted(file).description) == ["Reshape", "Add", "ReduceMean", "Sub"]


BY_ROW = {
    "pooling": (lambda x: F.adaptive_avg_pool2d(F.max_pool2d(F.instance_norm(x).sigmoid() - 1, 2), 1), lambda n, m: torch.randn(n, 2, m, m)),
    "reductions": (lambda x: (x.mean(1), x.amax(1), x.argmin(1), x.softmax(1), x.norm(dim=1)), torch.randn),
    "integers": (lambda x: (x.amax(1), x.sum(1), x.clamp(0, 9), x.prod(1)), lambda *shape: torch.randint(2**40, shape)),
    "LSTM": (Apply(lambda rnn, x: rnn(x)[0], nn.LSTM(3, 4, batch_first=True)), lambda n, m: torch.randn(n, m, 3)),
    "GRU": (Apply(lambda rnn, x: rnn(x)[0], nn.GRU(3, 4, batch_first=True, bidirectional=True)), lambda n, m: torch.randn(n, m, 3)),
}  # fmt: skip


@pytest.mark.parametrize(("function", "draw"), BY_ROW.values(), ids=BY_ROW)
def test_a_corrected_model_can_still_be_batched(function, draw):
    local = converts(function, draw(2, 6), draw(3, 9))
    verdict = Optimiser(OnnxFiles(local.onnx), local.model).batching()
    assert verdict["possible"], verdict


def test_a_gru_keeps_its_kernel_though_it_is_probed_with_infinities():
    torch.manual_seed(1)
    x = torch.randn(2, 5, 16)
    assert "Loop" not in op_types(converts(Apply(lambda rnn, x: rnn(x)[0], nn.GRU(16, 32, batch_first=True)), x).model)


@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 7), (torch.float32, 1000), (torch.float64, 10**5)])
def test_a_constant_signal_has_a_deviation_of_exactly_0(dtype, length):
    stuck = torch.linspace(0.1, 900, 20, dtype=dtype)[:, None].repeat(1, length)
    (deviations,) = converts(lambda x: x.std(1), torch.randn_like(stuck))(stuck)
    assert not deviations.any()


def test_an_infinite_target_spoils_its_whole_least_squares_problem():
    a, b = torch.randn(2, 2, 3), torch.randn(2, 2, 3)
    local = converts(lambda a, b: torch.linalg.lstsq(a, b, driver="gelsd")[0], (a, b))
    b[0, 0, 0] = torch.inf
    assert np.isnan(local(a, b)[0]).all((1, 2)).tolist() == [True, False]


def test_a_long_nansum_converts_though_pytorch_loses_opposite_infinities_in_it():
    converts(torch.nansum, torch.full([1 << 17], 0.1))


def test_the_sum_inside_a_loss_is_corrected():
    model = converted(parsed("(float[n,2] x, int64[n] t) => (float y) { y = SoftmaxCrossEntropyLoss(x, t) }"))
    loss = run(model, x=np.zeros((10**6, 2), np.float32), t=np.zeros(10**6, np.int64))["y"]
    np.testing.assert_allclose(loss, np.log(2), 1e-6)


@pytest.mark.parametrize("opset", [7, 9, 11, 12, 13, 17])
def test_an_old_upload_is_corrected_at_its_own_opset(opset):
    nodes = """s = Sigmoid(x)  c = Clip(s)  p = MaxPool <kernel_shape = [1, 1]> (c)  g = GlobalAveragePool(p)
        m = ReduceMean <axes = [2, 3]> (p)  t = ReduceMax <axes = [2, 3]> (p)  y = Concat <axis = 2> (g, m, t)"""
    model = converted(parsed(f"(float[n,1,h,w] x) => (float[?,?,?,?] y) {{ {nodes} }}", opset))
    x = np.full((2, 1, 700, 700), -18, np.float32)
    x[1, 0, 5, 5] = np.nan
    np.testing.assert_allclose(run(model, x=x)["y"].reshape(2, 3), [[1 / (1 + np.exp(18))] * 3, [np.nan] * 3], 1e-5)
    assert model.description["graph"]["opset"] == opset or opset == 7


def test_a_body_and_what_follows_an_operator_of_onnx_runtime_are_corrected():
    body = "() => (float[?] s) { s = Sigmoid(n) }"
    nodes = f"g = com.microsoft.Gelu(x)  n = Neg(g)  y = If <then_branch = a {body}, else_branch = b {body}> (c)"
    model = converted(parsed(f"(float[k] x, bool c) => (float[?] y) {{ {nodes} }}", domains=', "com.microsoft" : 1'))
    np.testing.assert_allclose(run(model, x=np.float32([20]), c=np.array(True))["y"], np.exp(-20), 1e-5)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_lower_precision_keeps_a_nan_in_its_row_and_shrinks_recurrent_weights(precision):
    model, x = (
        Apply(lambda dense, rnn, x: rnn(dense(x))[0], nn.Linear(4, 8), nn.LSTM(8, 8, batch_first=True)),
        torch.randn(2, 3, 4),
    )
    reduced = at_precision(converted(traced(model, x)), precision, [npz([x.numpy()])])
    assert {
        entry["dtype"] for entry in reduced.description["graph"]["initializers"] if entry["shape"] == [1, 32, 8]
    } == {precision}
    x[0, 0, 1] = torch.nan
    (result,) = run(reduced, **{reduced.description["inputs"][0]["name"]: x.numpy()}).values()
    np.testing.assert_allclose(result, model(x).detach(), atol=0.02)
