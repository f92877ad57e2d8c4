"""The verifier catches deliberately wrong rules, and accepts correct models."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.backends.onnxruntime.session import Session
from engine.errors import Code, GraphferryError
from engine.importer.interpreter.operators import find
from engine.lower.rules import helpers
from engine.lower.tracing.registry import RULES, Rule
from engine.verify.calls import Reference
from engine.verify.report import MismatchError
from tests.support.models import Apply, from_source, traced
from tests.support.parity import Local, assert_same, converts, gradient_of, pytorch_results, warning_codes

POSITIVE = torch.linspace(0.1, 0.9, 24).reshape(4, 6)
IDS = torch.tensor([3, 0, 2, 1])


def skips_nan(x, dims, keep):
    return helpers.wrap(
        helpers.op.ReduceMax(x.nan_to_num(-torch.inf, torch.inf, -torch.inf), dims, keepdims=0), x.shape[:1]
    )


WRONG = {
    "sign": ("abs", lambda x: x, lambda x: x.abs(), [POSITIVE], "fresh values"),
    "tail": ("log_sigmoid", lambda x: (1 / (1 + (-x).exp())).clamp(min=1e-9).log(), F.logsigmoid, [POSITIVE], "large values"),
    "halves": ("round", lambda x: (x + 0.5).floor(), torch.round, [POSITIVE], "ties"),
    "last of equals": ("argmax", lambda x, *_: 5 - (-x).flip(1).argmin(1), lambda x: x.argmax(1), [POSITIVE], "ties"),
    "zero": ("sign", lambda x: x / x.abs(), torch.sign, [POSITIVE], "ties"),
    "NaN": ("amax", skips_nan, lambda x: x.amax(1), [POSITIVE], "NaN"),
    "infinity": ("neg", lambda x: x - 2 * x, torch.neg, [POSITIVE], "infinities"),
    "repeats": (
        "index_add", lambda x, dim, index, source, _: x.index_copy(dim, index, x[index] + source),
        lambda x, index: x.index_add(0, index, x), [POSITIVE, IDS], "repeated indices",
    ),
    "negative division": (
        "floor_divide", lambda a, b: a.div(b, rounding_mode="trunc"), lambda a: a // 2, [IDS], "negative integers and opposite masks",
    ),
    "closed row": (
        "scaled_dot_product_attention", lambda q, k, v, mask, *_: (q @ k.mT / 6**0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v,
        lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), [POSITIVE, torch.ones(4, 4, dtype=torch.bool)], "a closed mask row",
    ),
    "small bias": ("tanh", lambda x: 2.002 * (2 * x).sigmoid() - 1, torch.tanh, [POSITIVE], "example 1"),
    "dtype": ("sqrt", lambda x: helpers.like(helpers.op.Sqrt(x.double()), x), lambda x: x.abs().sqrt(), [POSITIVE], "example 1"),
}  # fmt: skip


@pytest.mark.parametrize(("name", "wrong", "function", "example", "probe"), WRONG.values(), ids=WRONG)
def test_a_wrong_rule_is_caught_and_located(monkeypatch, name, wrong, function, example, probe):
    model = Apply(lambda inner, x, *rest: inner(x.flip(0), *rest) + 1, Apply(function))
    file = traced(model, *example)
    Local(file, example)
    monkeypatch.setitem(RULES, find(name), Rule(wrong, True))
    with pytest.raises(GraphferryError) as raised:
        Local(file, example)
    mismatch = raised.value.extra["mismatch"]
    assert raised.value.code == Code.VERIFICATION_FAILED
    assert (mismatch["op"], mismatch["module"], mismatch["probe"]) == (f"aten::{name}", "layers.0", probe)
    assert mismatch["expected"] != mismatch["got"]
    assert all(mismatch[key] in raised.value.detail for key in ("op", "probe", "expected", "got"))


def test_a_rule_that_is_wrong_at_other_sizes_never_serves_them(monkeypatch):
    monkeypatch.setitem(RULES, find("mean.dim"), Rule(lambda x, dims, *_: x.sum(dims) / 6, True))
    file = traced(lambda x: x.mean(1), POSITIVE)
    local = Local(file)
    assert (local.model["inputs"][0]["shape"], warning_codes(local.model)) == (["batch", 6], ["axis_fixed"])
    with pytest.raises(GraphferryError, match="aten::mean") as raised:
        Local(file, signature=[{"shape": ["rows", "columns"]}])
    assert raised.value.code == Code.VERIFICATION_FAILED


def test_every_example_is_verified(monkeypatch):
    monkeypatch.setitem(RULES, find("abs"), Rule(lambda x: torch.where(x == 123, 0, x.maximum(-x)), True))
    with pytest.raises(GraphferryError, match="example 2"):
        Local(traced(torch.abs, POSITIVE), [POSITIVE], [POSITIVE * 0 + 123])


def deep():
    return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())))


def normalised(convolution, activation):
    norm = nn.BatchNorm2d(convolution.out_channels)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
        tensor.normal_()
    return nn.Sequential(convolution, norm, activation)


def mobile_block(activation, gate):
    excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 4, 1), nn.ReLU(), nn.Conv2d(4, 16, 1), gate)
    expand = normalised(nn.Conv2d(8, 16, 1), activation), normalised(nn.Conv2d(16, 16, 3, 1, 1, groups=16), activation)
    project = normalised(nn.Conv2d(16, 8, 1), nn.Identity())
    return Apply(lambda a, b, c, x: x + c((y := a(x)) * b(y)), nn.Sequential(*expand), excite, project)


RIGHT = {
    "a MobileNetV3 block": (lambda: mobile_block(nn.Hardswish(), nn.Hardsigmoid()), torch.randn(2, 8, 6, 6)),
    "an EfficientNet block": (lambda: mobile_block(nn.SiLU(), nn.Sigmoid()), torch.randn(2, 8, 6, 6)),
    "upsampling onto whole pixels": (lambda: nn.UpsamplingBilinear2d((42, 48)), torch.randn(2, 3, 14, 16)),
    "the deviation of flat float64": (lambda: Apply(lambda x: x.std(0)), torch.full((50_000, 2), 0.1, dtype=torch.float64)),
    "the tail of GELU": (nn.GELU, torch.randn(4, 6) / 9 - 5),
    "deep": (deep, torch.randn(4, 32)),
    "deep in half precision": (lambda: deep().half(), torch.randn(4, 32).half()),
    "cancellation": (lambda: Apply(lambda dense, x: dense(x + 1e3) - dense(x + 1e3 + 1e-2), nn.Linear(64, 8)), torch.randn(4, 64)),
    "a step after rounding": (lambda: Apply(lambda dense, x: (dense(x) * 1e4).floor().long(), nn.Linear(64, 64)), torch.randn(64, 64)),
    "the order of ties": (lambda: Apply(lambda x: x.gather(1, x.round().topk(9)[1])), torch.randn(4, 40)),
    "the signs of singular vectors": (lambda: Apply(lambda x: torch.linalg.svd(x)[0]), torch.randn(3, 4, 4)),
    "the signs of eigenvectors": (lambda: Apply(lambda x: torch.linalg.eigh(x)[1]), torch.randn(3, 4, 4)),
    "a nearly singular system": (lambda: Apply(lambda x: (x @ x.mT + 1e-3 * torch.eye(4)).inverse()), torch.randn(2, 4, 2)),
}  # fmt: skip


@pytest.mark.parametrize(("make", "example"), RIGHT.values(), ids=RIGHT)
def test_a_right_model_gets_through(make, example):
    assert Local(traced(make().eval(), example), [example]).model["verification"]["status"] == "passed"


def test_a_wholly_masked_row_of_attention_keeps_a_nan_that_it_reads():
    q, mask = torch.randn(3, 2, 4, 8), torch.ones(4, 4).tril(-1).bool()
    file = traced(lambda x: F.scaled_dot_product_attention(x, x, x, mask), q)
    local = Local(file, (q,)).matches(q)
    q[1, 0, 2, 5] = torch.nan
    keeps_nan(local, q)


def keeps_nan(local, x, *rest):
    """The NaN is in row 1."""
    (got,), (expected,) = local(x, *rest), pytorch_results(local.file, (x, *rest))
    assert expected.isnan().any()
    assert np.isnan(got[expected.isnan().numpy()]).all()
    assert_same([got[::2]], [expected[::2]])


GRID = torch.rand(3, 5, 5, 2, generator=torch.Generator().manual_seed(0)) * 3 - 1.5
KEEP_NAN = {
    "the edge of a sampled image": lambda x: F.grid_sample(x, GRID, padding_mode="border", align_corners=False),
    "a sampling grid": lambda x: F.grid_sample(GRID, x[..., :2], align_corners=False),
    "a complex product": lambda x: torch.view_as_real(torch.complex(x, x.nan_to_num()) * 2),
    "a complex sum": lambda x: torch.view_as_real(x.nan_to_num() + torch.complex(x, x.nan_to_num())),
    "the mode": lambda x: x[:, 0, 1, 1:2].mode(1)[0],
    "LU": lambda x: torch.linalg.lu_factor(x)[0],
}


@pytest.mark.parametrize("function", KEEP_NAN.values(), ids=KEEP_NAN)
def test_a_nan_is_kept_and_stays_in_its_row(function):
    x = torch.randn(3, 2, 4, 4)
    local = converts(function, x)
    x[1, :, 1, 1] = torch.nan
    keeps_nan(local, x)


def test_a_nan_that_spreads_to_other_rows_is_refused(monkeypatch):
    norm = RULES[find("layer_norm")].function
    monkeypatch.setitem(RULES, find("layer_norm"), Rule(lambda x, *rest: norm(x + 0 * x.sum(), *rest), True))
    with pytest.raises(MismatchError, match=r"on NaN.*aten::layer_norm"):
        converts(lambda x: F.layer_norm(x, [6]), POSITIVE)


def test_an_answer_that_is_nearer_to_float64_than_pytorchs_is_right():
    flat = torch.full((1_000_000, 2), 0.1)
    local = Local(traced(lambda x: torch.linalg.vector_norm(x, dim=0), flat), [flat], signature=[{"shape": flat.shape}])
    assert local(flat)[0] == pytest.approx(100, rel=1e-5)


def test_pytorchs_own_error_may_grow_in_later_steps():
    x, other = torch.full((5, 1 << 17), 0.1), torch.randn(5, 1 << 17)
    file = traced(lambda x, y: F.pairwise_distance(x, y) - 360, x, other)
    Local(file, [x, other], signature=[{"shape": x.shape}] * 2)


def test_a_mismatch_refutes_other_graphs_with_the_same_fault(monkeypatch):
    file = traced(torch.abs, POSITIVE)
    right = Local(file, [POSITIVE])
    monkeypatch.setitem(RULES, find("abs"), Rule(lambda x: x + 0, True))
    with pytest.raises(MismatchError) as raised:
        Local(file, [POSITIVE])
    assert not raised.value.refutes(Session(right.onnx))
    assert raised.value.refutes(Session(Local(traced(torch.clone, POSITIVE)).onnx))


UNREACHED = """
if bool(x.sum() == 12345):
    if bool(x.mean() == 7):
        return x.abs()
    return x.neg()
return x + 1
"""


@pytest.mark.parametrize("name", ["abs", "neg"])
def test_operators_on_a_side_that_no_input_reaches_are_checked(monkeypatch, name):
    file = from_source(UNREACHED)
    report = Local(file, [POSITIVE]).model["verification"]
    assert (report["status"], "checked one by one" in report["detail"]) == ("partial", True)
    monkeypatch.setitem(RULES, find(name), Rule(lambda x: x + 0, True))
    with pytest.raises(MismatchError, match=f"no input reached.*aten::{name}"):
        Local(file, [POSITIVE])


@pytest.mark.parametrize("rows", [0, 3])
def test_an_index_into_an_empty_tensor_is_refused_as_in_pytorch(rows):
    local = converts(lambda x: x.index_select(0, torch.tensor([3])), POSITIVE, torch.randn(5, 2))
    with pytest.raises(GraphferryError, match="out of range"):
        local(torch.zeros(rows, 3 - rows))
    with pytest.raises(GraphferryError, match="must fit"):
        converts(lambda x: x.narrow(0, 0, 1), POSITIVE, POSITIVE[:2])(POSITIVE[:0])


def test_an_example_that_could_not_be_compared_is_reported(monkeypatch):
    monkeypatch.setattr(Reference, "_run_model", lambda *_: {}["missing"])
    report = Local(traced(torch.abs, POSITIVE), [POSITIVE]).model["verification"]
    assert (report["status"], report["runs"], "example 1" in report["detail"]) == ("partial", 0, True)


def test_an_infinity_in_the_example_does_not_excuse_a_wrong_gradient(monkeypatch):
    example = [POSITIVE, torch.tensor([0, -torch.inf])]
    file = traced(lambda x, mask: x.mean(1).square() + mask.exp().sum(), *example)
    signature = [{"shape": [4, "columns"]}, {"shape": [2]}]
    gradient_of(file, example, signature=signature)
    monkeypatch.setitem(RULES, find("mean.dim"), Rule(lambda x, dims, *_: x.sum(dims) / 6, True))
    with pytest.raises(GraphferryError, match=r"other sizes.*aten::mean"):
        gradient_of(file, example, signature=signature)
