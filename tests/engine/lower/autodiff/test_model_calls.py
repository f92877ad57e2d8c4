"""Models that call autograd themselves, as force fields do."""

import io

import pytest
import torch
from torch import Tensor, nn

from engine.errors import GraphferryError
from engine.importer.opening import open_script
from tests.support.models import from_source, scripted
from tests.support.parity import Local, assert_same, differentiates, refusal, tensors_of, warning_codes
from tests.support.service import npz, succeeded

FREE = [{"shape": ["atoms", 3]}]


def plain_pytorch(file, *arguments):
    """A first call, with grad mode on."""
    return [result.detach() for result in tensors_of(torch.jit.load(io.BytesIO(file))(*arguments))]


def grad(output, by="x", options=""):
    return f"torch.jit._unwrap_optional(torch.autograd.grad([{output}], [{by}]{options})[0])"


def source(body):
    return from_source(f"x = x.detach().requires_grad_()\n{body}")


GRAPH, KEEP = ", create_graph=True", ", retain_graph=True"
PROGRAMS = {
    "backward, summed and reset": "e = x.exp()\ne.backward(x.detach(), retain_graph=True)\nx.grad.mul_(2)\nseen = x.grad\ntorch.autograd.backward([e.sum()])\nreturn seen, x.grad",
    "several outputs and inputs": "y, z = x * x, torch.ones(2).requires_grad_()\nupstream: List[Optional[Tensor]] = [x.detach(), None]\nreturn torch.autograd.grad([y.sin(), (y * x).sum()], [x, y, z], upstream, allow_unused=True)",
    "grad mode": f"torch.set_grad_enabled(False)\ny = x.exp()\ntorch.set_grad_enabled(not torch.is_grad_enabled())\nreturn {grad('(x * y + x.detach() * x).sum()')}",
    "a step of a simulation": "v = torch.zeros_like(x)\nfor i in range(len(x)):\n    x = x.detach().requires_grad_()\n    x.cos().sum().backward()\n    v = v - x.grad / 9\n    x = x + v\nreturn x",
    "descent in place": "for i in range(len(x)):\n    x.cos().sum().backward()\n    with torch.no_grad():\n        x -= x.grad / 9\n        x.grad.zero_()\nreturn x",
    "rows of a Hessian": f"f = {grad('(x.sum(0) * x).tanh().sum()', options=GRAPH)}\nh = torch.zeros(len(x), len(x))\nfor i in range(len(x)):\n    h[i] = {grad('f[i, 0]', options=KEEP)}[:, 1]\nreturn h",
    "through a layer norm, twice": f"f = {grad('torch.layer_norm(x, [3]).exp().sum()', options=GRAPH)}\nreturn {grad('f.sin().sum()')}",
    "terms appended under a condition": f"terms = [x.sum()]\nfor row in x:\n    if bool(row[0].abs() > 0.5):\n        terms.append(row.norm())\nreturn {grad('torch.stack(terms).square().sum()')}",
    "distances, which may be 0": f"return {grad('torch.pdist(x).reciprocal().sum()')}",
    "by the result of a branch": f"y, e = x, x.sin()\nif bool(x.sum() > 0):\n    y = x * 3\n    e = y * y\nreturn {grad('(e + y).sum()', 'y')}",
}  # fmt: skip


@pytest.mark.parametrize("body", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program(body):
    local = Local(source(body), [torch.randn(4, 3)], signature=FREE)
    for x in (torch.rand(2, 3), -torch.rand(7, 3)):
        assert_same(local(x), plain_pytorch(local.file, x))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"return {grad('torch.dropout(x, 0.5, True).sum()')}", "random draw"),
        (f"y = x\nwhile bool(y.max() > 0.9):\n    y = y.sin()\nreturn {grad(grad('(y * y).sum()', options=GRAPH) + '.sum()')}", "second derivative"),
        (f"y, t = x, x\nwhile bool(y.max() > 0.9):\n    y = y.sin()\n    t = {grad('y.sum()', options=KEEP)}\nreturn t", "earlier iterations"),
        (f"y = x\nwhile bool(y.max() > 0.9):\n    y = y.repeat(2, 1) / 2\nreturn {grad('y.sum() + x.sum()')}", "one shape"),
        (f"if bool(x.sum() < 0):\n    torch.set_grad_enabled(False)\nreturn {grad('x.sum()')}", "grad mode"),
    ],
)  # fmt: skip
def test_a_gradient_that_would_be_wrong_is_refused(body, reason):
    with pytest.raises(GraphferryError, match=reason) as raised:
        Local(source(body), [torch.ones(2, 3)], signature=[{"shape": [2, 3]}])
    assert raised.value.code == "unsupported_op"


def test_the_gradient_model_of_forces_gives_second_derivatives():
    file = from_source(f"return {grad('(x.sum(0) * x).sin().sum()', options=GRAPH)}")
    differentiates(torch.jit.load(io.BytesIO(file)), torch.randn(2, 3), torch.randn(5, 3), file=file)


class ForceField(nn.Module):
    """It relies on grad mode being on, and on its caller for `requires_grad`."""

    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, 4), nn.SiLU(), nn.Linear(4, 1))

    def forward(self, positions: Tensor):
        strain = torch.zeros(3, 3).requires_grad_()
        moved = positions + positions @ strain
        i, j = (torch.cdist(moved.detach(), moved.detach()) < 2).triu(1).nonzero().unbind(1)
        distances = (moved[i] - moved[j]).norm(2, 1, keepdim=True)
        energy = torch.zeros(len(moved), 1).index_add(0, i, self.pair(distances) * distances.cos()).square().sum()
        slope, stress = torch.autograd.grad([energy], [positions, strain], create_graph=True)
        return energy, slope, stress


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_a_force_field_is_served(service, runtime):
    file = scripted(ForceField())
    model = succeeded(service.convert(file, npz([torch.randn(5, 3).numpy()]), runtime=runtime, signature=FREE))
    assert model["batching"]["possible"] is False
    for positions in (torch.eye(3) * 9, torch.eye(2, 3), torch.randn(12, 3)):  # no pair, one, and many
        expected = plain_pytorch(file, positions.clone().requires_grad_())
        assert_same(service.outputs(model, [positions.numpy()]), expected)


class ReadsParameterGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x):
        self.layer(x).tanh().sum().backward()
        return self.layer.weight.grad

    @torch.jit.export
    def grad_mode(self, x):
        return x * int(torch.is_grad_enabled())


def test_a_parameter_s_gradient_never_leaks_between_requests(service):
    file, x = scripted(ReadsParameterGradient()), torch.randn(4, 3)
    assert "adds up over all calls" in refusal(service.convert(file, npz([x.numpy()])), 422, "unsupported_op")
    model = succeeded(service.convert(file, npz([x.numpy()]), runtime="torch"))
    assert warning_codes(model) == ["state_reset"]
    for _ in range(2):
        assert_same(service.outputs(model, [x.numpy()]), plain_pytorch(file, x))


def test_a_method_that_does_not_reach_autograd_runs_without_grad_mode(tmp_path):
    (tmp_path / "model.pt").write_bytes(scripted(ReadsParameterGradient()))
    assert open_script(tmp_path / "model.pt", "torchscript", "grad_mode").run([torch.ones(1)]) == 0
