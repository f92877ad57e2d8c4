"""How the results of TorchScript models are named, and which ways of saving them convert."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

from engine.errors import GraphferryError
from tests.support.models import from_source, saved, scripted, traced
from tests.support.parity import Local, warning_codes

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
        (lambda: from_source("return x.to(d)", "x, d: Device"), "is a Device"),
        (lambda: from_source("return 'text'"), "is a str"),
        (lambda: from_source("return torch.fft.fft(x)"), "view_as_real"),
    ],
)
def test_what_cannot_be_an_input_or_a_result_is_named(file, words):
    assert words in refused(file(), [X]).detail


def test_an_opset_without_random_kernels_is_refused_with_the_range():
    with pytest.raises(GraphferryError, match="from 18 to 21"):
        Local(from_source("return x + torch.rand_like(x)"), [X], opset=22)
