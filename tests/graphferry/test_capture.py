import copy
import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import graphferry

X = torch.arange(12.0).reshape(3, 4)


class Unscriptable(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, **_):
        return self.function(x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, x, repeats: int = 1):
        for _ in range(repeats):
            x = self.layers(x) if x.max() < 1e6 else -x
        return x


def test_branches_and_loops_are_kept_and_the_module_is_left_as_it_was(client):
    net = Branching()
    net.lock = threading.Lock()
    before, random = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    with pytest.warns(UserWarning, match="training mode"), torch.inference_mode():
        model = client.convert(net, example=(X,))
    assert all(module.training for module in net.modules())
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert model.verification["status"] == "passed"
    for x in (X[:1], X * 1e6):
        np.testing.assert_allclose(client.infer(model, x, 3)["output"], net.eval()(x, 3).detach(), rtol=1e-4, atol=1e-5)


Pair = namedtuple("Pair", "left right")


@dataclass
class Scores:
    total: torch.Tensor
    parts: tuple
    nothing: None = None


class Nested(nn.Module):
    def forward(self, batch, pair, *, scale=1.0, **more):
        total = (batch["a"] + pair.left * pair.right + more["bias"]).view(batch["a"].size(0), -1) * scale
        return Scores(total, (batch["b"] + 1, total.sum(1)))


def test_a_traced_module_keeps_its_names_and_its_free_axes(client):
    def arguments(x):
        return {"batch": {"a": x, "b": x.long()}, "pair": Pair(x, x + 1), "bias": x.numpy() * 3}

    reordered = arguments(X) | {"batch": {"b": X.long(), "a": X}, "scale": 2.0}
    model = client.convert(Nested(), arguments(X) | {"scale": 2.0}, examples=[reordered])
    assert [port["name"] for port in model.inputs] == ["batch.a", "batch.b", "pair.left", "pair.right", "bias"]
    x = torch.rand(5, 7) * 9
    result = client.infer(model, *arguments(x).values())
    assert list(result) == ["total", "parts.0", "parts.1"]
    np.testing.assert_allclose(result["total"], 2 * (x + x * (x + 1) + 3 * x), rtol=1e-6)
    np.testing.assert_array_equal(client.infer(model, **arguments(x))["parts.0"], x.long() + 1)


def test_what_tracing_made_constant_is_enforced(client):
    def function(x):
        x = sum(x.data for _ in range(x.shape[1])) / 16
        return -x if x.shape[0] > 500 or x.max() > 1e9 else x

    with pytest.warns(
        UserWarning, match=r"reads a tensor or a size .* at test_capture\.py:\d+.*Other sizes are refused"
    ):
        model = client.convert(Unscriptable(function), X)
    assert model.inputs[0]["shape"][1] == 4
    np.testing.assert_array_equal(client.infer(model, X[:2])["output"], X[:2] / 4)
    for other in (torch.ones(3, 5), torch.ones(501, 4)):
        with pytest.raises(graphferry.GraphferryError):
            client.infer(model, other)
    with pytest.raises(graphferry.ModelError, match=r"takes a branch at test_capture\.py:\d+"):
        client.infer(model, X * 1e9)


def test_a_branch_for_size_one_is_enforced_only_if_it_changes_the_answer(client):
    shortcut = client.convert(Unscriptable(lambda x: x.sum(0) if x.shape[0] > 1 else x[0]), X)
    np.testing.assert_array_equal(client.infer(shortcut, X[1:2])["output"], X[1])
    different = client.convert(Unscriptable(lambda x: x.sum(0) if x.shape[0] > 1 else -x[0]), X)
    with pytest.raises(graphferry.GraphferryError, match=r"takes a branch|batch"):
        client.infer(different, X[1:2])


def doubling(x):
    while x.sum() < 100:
        x = x * 2
    return x


@pytest.mark.parametrize("function", [lambda x: x if x.sum() > 0 else -x, doubling, lambda x: x if torch.equal(x, x.abs()) else -x])  # fmt: skip
def test_a_branch_on_values_that_cannot_be_scripted_is_refused(client, function):
    with pytest.raises(graphferry.VerificationError, match=r"Scripting: .*takes a branch at test_capture\.py:\d+"):
        client.convert(Unscriptable(function), X)


def test_state_that_the_trace_would_lose_is_refused(client):
    calls = []
    with pytest.raises(graphferry.VerificationError, match=r"it gives \S+ where the module gives"):
        client.convert(Unscriptable(lambda x: calls.append(1) or x * len(calls)), X)


@pytest.mark.parametrize(
    ("model", "example", "code", "words"),
    [
        (Unscriptable(abs), None, "inputs_required", "needs an example"),
        (nn.Linear(5, 1), X, "invalid_input", r"PyTorch itself cannot run .*\[3, 4\]"),
        (nn.Linear(4, 1), (X, X), "invalid_input", "does not fit the arguments"),
        ({"weight": X}, X, "bad_request", "not a dict"),
        ("missing.pt", X, "bad_request", "no file missing.pt"),
    ],
)
def test_a_faulty_call_is_named(client, model, example, code, words):
    with pytest.raises(graphferry.RequestError, match=words) as raised:
        client.convert(model, example)
    assert raised.value.code == code


@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_captured_program_is_taken_as_it_is(client, kind):
    net = nn.Sequential(nn.Linear(4, 2), nn.Dropout()).bfloat16()
    program = torch.jit.script(net) if kind == "script" else torch.export.export(net.eval(), (X.bfloat16(),))
    model = client.convert(program, (X.bfloat16(),))
    assert kind == "export" or program.training
    output = client.infer(model, X.bfloat16())["output"]
    assert output.dtype.name == "bfloat16"
    np.testing.assert_allclose(output.astype(np.float32), net.eval()(X.bfloat16()).detach().float(), rtol=2e-2)
