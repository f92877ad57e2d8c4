"""Arguments, results, assertions and state of TorchScript programs."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

from engine.errors import Code, GraphferryError
from tests.models import from_source, saved, scripted, traced
from tests.parity import Local, warning_codes

X = torch.tensor([[1.0, -2.0], [3.0, 4.0], [0.5, 0.0]])


def names(local, side="outputs"):
    return [port["name"] for port in local.model[side]]


def refused(file, *examples):
    with pytest.raises(GraphferryError) as raised:
        Local(file, *examples)
    return raised.value


class Heads(NamedTuple):
    scores: Tensor
    extra: dict[str, tuple[Tensor, Tensor]]


class Nested(nn.Module):
    def forward(self, x: Tensor) -> Heads:
        return Heads(x + 1, {"pair": (x, x * 2)})


def test_results_are_flattened_and_named():
    assert names(Local(scripted(Nested()), [X]).matches(X)) == ["scores", "extra.pair.0", "extra.pair.1"]
    assert names(Local(from_source("return x, (x, [x + 1]), x.size(0)"), [X]).matches(X[:2])) == [
        f"output_{i}" for i in range(4)
    ]
    assert names(Local(from_source("return {'x': -x}"), [X]).matches(X)) == ["x_out"]


def test_an_unused_input_stays_and_a_default_is_reported():
    local = Local(from_source("return b * scale", "a, b, scale: float = 2.5"), [X, X]).matches(X, -X)
    assert (names(local, "inputs"), warning_codes(local.model)) == (["a", "b"], ["argument_fixed"])


def test_the_model_s_own_assertions_fire_with_their_message():
    body = (
        "assert x.size(0) < 5, 'too many rows'\nif bool(x.sum() > 50):\n    raise ValueError('too much')\nreturn x * 2"
    )
    local = Local(from_source(body), [X]).matches(X[:1])
    for bad, words in ((torch.zeros(5, 2), "too many rows"), (X + 50, "too much")):
        with pytest.raises(GraphferryError, match=words) as raised:
            local(bad)
        assert raised.value.code == Code.MODEL_FAILED


class Stateful(nn.Module):
    def __init__(self, kind: str):
        super().__init__()
        self.kind, self.calls = kind, 0
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x: Tensor) -> Tensor:
        self.total.add_(x.sum(0))
        self.calls += 1
        if self.kind == "buffer":
            return x + self.total
        return x * 2 if self.kind == "counter" and self.calls > 100 else x


@pytest.mark.parametrize(("kind", "name"), [("buffer", "total"), ("counter", "calls")])
def test_state_that_reaches_a_result_is_never_frozen(kind, name):
    error = refused(scripted(Stateful(kind)), [X])
    assert (error.code, name in error.detail) == (Code.UNSUPPORTED_OP, True)


def test_state_that_reaches_no_result_is_dropped():
    Local(scripted(Stateful("statistics only")), [X]).matches(X)


@pytest.mark.parametrize("form", [scripted, lambda module: traced(module, X)], ids=["scripted", "traced"])
def test_batch_norm_in_training_mode_uses_the_batch_and_warns(form):
    assert warning_codes(Local(form(nn.BatchNorm1d(2).train()), [X]).matches(torch.randn(6, 2)).model) == [
        "training_mode"
    ]


def test_a_frozen_module():
    module = torch.jit.trace(nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3)).eval(), torch.randn(1, 2, 4))
    Local(saved(torch.jit.freeze(module)), [torch.randn(1, 2, 4)]).matches(torch.randn(3, 2, 9))


def test_a_traced_number_promotes_as_a_number():
    x = torch.arange(4)
    assert Local(traced(lambda x: x * 0.5 + 1.0, x)).matches(x).model["outputs"][0]["dtype"] == "float32"


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (lambda: from_source("return x * n", "x, n: List[int]"), "n: List[int]"),
        (lambda: from_source("return 'text'"), "is a str"),
        (lambda: from_source("return torch.fft.fft(x)"), "view_as_real"),
    ],
)
def test_what_cannot_be_an_input_or_a_result_is_named(file, words):
    assert words in refused(file(), [X]).detail


def test_a_branch_on_a_size_never_serves_the_side_that_was_not_converted():
    local = Local(from_source("if x.size(0) > 2:\n    return x / 2\nreturn x - 1"), [X]).matches(torch.randn(7, 2))
    assert local.model["constraints"] == ["batch > 2"]
    with pytest.raises(GraphferryError, match="only one side of prim::If"):
        local(X[:2])


def test_branches_and_loops_on_data_are_refused_together_with_what_they_hold():
    body = "y = x\nwhile bool(y.max() > 1):\n    y = y / 2\nif bool(x.sum() > 0):\n    y = torch.special.airy_ai(y)\nreturn y"
    listed = [entry["op"] for entry in refused(from_source(body), [X]).extra["unsupported"]]
    assert listed == ["prim::Loop", "prim::If", "aten::special_airy_ai"]
