"""The safety net catches deliberately wrong rules, and lets right models through."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.errors import Code, GraphferryError
from engine.export.operators import find
from engine.lower import kit
from engine.lower.table import RULES, Rule
from engine.verify import verifier
from tests.models import Apply, traced
from tests.parity import Local, warning_codes

POSITIVE = torch.linspace(0.1, 0.9, 24).reshape(4, 6)
IDS = torch.tensor([3, 0, 2, 1])


def skips_nan(x, dims, keep):
    return kit.wrap(kit.op.ReduceMax(x.nan_to_num(-torch.inf, torch.inf, -torch.inf), dims, keepdims=0), x.shape[:1])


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
    "dtype": ("sqrt", lambda x: kit.like(kit.op.Sqrt(x.double()), x), lambda x: x.abs().sqrt(), [POSITIVE], "example 1"),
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


RIGHT = {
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


def test_a_spent_budget_is_reported(monkeypatch):
    monkeypatch.setattr(verifier, "BUDGET_SECONDS", 0)
    report = Local(traced(torch.abs, POSITIVE)).model["verification"]
    assert (report["status"], report["runs"], "ran out" in report["detail"]) == ("partial", 1, True)


def test_a_wholly_masked_row_of_attention_may_ignore_values_that_are_not_finite():
    q, mask = torch.randn(2, 2, 4, 8), torch.ones(4, 4).tril(-1).bool()
    file = traced(lambda x: F.scaled_dot_product_attention(x, x, x, mask), q)
    assert warning_codes(Local(file, (q,)).matches(q).model) == ["nan_differs"]
