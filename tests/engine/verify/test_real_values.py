"""Models with a small, well-behaved example, tested on realistic values and sizes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.errors import GraphferryError
from engine.importer.interpreter.operators import find
from engine.lower.tracing.registry import RULES, Rule
from engine.passes import finalise
from engine.passes.corrections import CORRECTIONS
from engine.verify import verifier
from engine.verify.report import MismatchError
from tests.support.models import Apply, traced
from tests.support.parity import Local, assert_same, converts, pytorch_results

torch.manual_seed(0)
SMALL, NOISE = torch.randint(-200, 200, (4, 8)), torch.randn(4, 16)
LARGE = torch.randint(2**31, 2**32, (5, 8)) * torch.tensor([1, -1]).repeat(4)
TIMESTAMPS = 1_760_000_000_000 - torch.randint(90 * 86_400_000, (5, 8))
IMAGE, FLAT_IMAGE = torch.rand(1, 8, 8, 3), torch.full((1, 512, 512, 3), 200 / 255)
SIGNAL = torch.randn(3, 2, 16)
STUCK = torch.cat([SIGNAL, SIGNAL.index_fill(1, torch.tensor(0), 3)])


def gate(x):
    return x.sigmoid() / x.sigmoid().sum(-1, True)


def standardised(x):
    return (x - x.mean(-1, True)) / x.std(-1, keepdim=True)


def pooled():
    layers = nn.Conv1d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(32, 2), nn.Softmax(-1)
    return nn.Sequential(Apply(standardised), *layers)


def nearly_layer_norm(keep=True, power=2):
    def norm(affine, x):
        centred = x - x.mean(-1, keep)
        return centred / (centred.pow(power).mean(-1, keep) + 1e-5).sqrt() * affine.weight + affine.bias

    return Apply(norm, nn.LayerNorm(4))


def half_projection():
    return Apply(lambda dense, x: x.transpose(0, 1).float() @ dense.weight, nn.Linear(3, 4))


CASES = {
    "clamped integers": (lambda x: (x.clamp(-100, 100), x.relu()), SMALL, LARGE),
    "extreme timestamps": (lambda t: (t.amax(1), t.amin(0), t.maximum(t.flip(1)), t.sum(1)), SMALL, TIMESTAMPS),
    "a normalised gate": (gate, NOISE, NOISE - 18),
    "a ranking by sigmoid": (lambda x: x.sigmoid().topk(3)[1], NOISE, NOISE - 18),
    "the upper incomplete gamma function": (lambda x: torch.igammac(x.abs(), x.flip(0).abs()), NOISE.double(), NOISE.double() * 1e-5),
    "sinh near overflow": (torch.sinh, torch.rand(14, 8, 5, 90), torch.full((1, 1, 1, 2), 88.5)),
    "a million rows": (lambda x: x.sum(0), torch.randn(50, 2), torch.full((1_000_000, 2), 0.1)),
    "the mean of a flat image": (lambda x: x.mean((1, 2)), IMAGE, FLAT_IMAGE),
    "the instance norm of a flat image": (lambda x: F.instance_norm(x.permute(0, 3, 1, 2).contiguous()) + 1, IMAGE, FLAT_IMAGE),
    "the mean of nothing": (lambda x: x[3:].mean(0), torch.randn(5, 4), torch.randn(3, 4)),
    "a stuck sensor, pooled": (pooled(), SIGNAL, STUCK),
    "a stuck sensor's peaks": (lambda x: F.max_pool1d(standardised(x), 2), SIGNAL, STUCK),
    "a stuck sensor in an LSTM": (Apply(lambda rnn, x: rnn(standardised(x))[0], nn.LSTM(16, 4, batch_first=True)), SIGNAL, STUCK),
    "a norm without keepdim": (nearly_layer_norm(keep=False), torch.randn(4, 4)),
    "a norm of the fourth power": (nearly_layer_norm(power=4), torch.randn(3, 4), torch.randn(5, 4)),
    "a norm whose gain widens it": (Apply(lambda dense, x: x / (x.pow(2).mean(-1, True) + 1e-5).sqrt() * dense.bias, nn.Linear(1, 3)), torch.randn(3, 1)),
    "a transposed half": (half_projection(), torch.randn(3, 1, 4).half(), torch.randn(5, 1, 4).half()),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_answer_is_pytorchs(case):
    local = converts(*case)
    assert (local.model["verification"]["status"], local.model["warnings"]) == ("passed", [])


UNCORRECTED = {
    "large integers": ("clamped integers", "large integers"),
    "tails": ("a ranking by sigmoid", "large values|the lower tail"),
    "long sums": ("a million rows", "a long axis of flat values"),
    "dropped NaN": ("a stuck sensor's peaks", "zeros|NaN|ties"),
}


@pytest.fixture
def uncorrected(monkeypatch):
    for op_type in list(CORRECTIONS):
        monkeypatch.delitem(CORRECTIONS, op_type)


@pytest.mark.parametrize(("case", "probe"), UNCORRECTED.values(), ids=UNCORRECTED)
def test_without_the_corrections_the_model_is_refused(uncorrected, case, probe):
    with pytest.raises(MismatchError, match=f"differs from PyTorch on ({probe})"):
        converts(*CASES[case])


def test_small_results_are_judged_relatively(uncorrected):
    with pytest.raises(MismatchError, match=r"the lower tail.*aten::sigmoid"):
        converts(torch.sigmoid, NOISE)


def test_float64_that_is_computed_in_float32_is_refused(monkeypatch):
    monkeypatch.setitem(RULES, find("neg"), Rule(lambda x: (0 - x.float()).double(), True))
    with pytest.raises(MismatchError, match=r"tiny values.*aten::neg"):
        converts(torch.neg, NOISE.double())


@pytest.fixture
def unguarded(monkeypatch):
    monkeypatch.setattr(finalise, "guard_fusions", lambda _: None)


OPTIMISED_WRONGLY = ["a norm without keepdim", "a norm of the fourth power", "a norm whose gain widens it", "a transposed half"]  # fmt: skip


@pytest.mark.parametrize("case", OPTIMISED_WRONGLY)
def test_an_unknown_fault_of_the_optimiser_gets_a_barrier(unguarded, case):
    converts(*CASES[case])


def test_an_unspecified_result_does_not_hide_a_fault_of_the_optimiser(unguarded):
    model, x = Apply(lambda norm, x: (norm(x), torch.rand_like(x)), nearly_layer_norm(power=4)), torch.randn(3, 4)
    file = traced(model, x)
    assert_same(Local(file)(x)[:1], pytorch_results(file, [x])[:1])


@pytest.mark.parametrize("case", OPTIMISED_WRONGLY)
def test_where_no_barrier_helps_the_optimiser_is_blamed(unguarded, monkeypatch, case):
    monkeypatch.setattr(verifier, "find_barriers", lambda *_: False)
    with pytest.raises(GraphferryError, match="optimiser is at fault") as raised:
        converts(*CASES[case])
    assert "aten::" not in raised.value.detail


def test_a_recurrent_layer_whose_tiny_gates_matter_is_exact():
    rnn = nn.LSTM(1, 2)
    nn.init.constant_(rnn.weight_ih_l0, 1)
    x = torch.randn(4, 3, 1)
    local = converts(Apply(lambda rnn, x: rnn(x)[0], rnn), x)
    np.testing.assert_allclose(local(x - 16)[0], pytorch_results(local.file, [x - 16])[0], rtol=1e-3)
