"""Gradients through writes, branches, loops and state, and what is refused."""

import io

import pytest
import torch
from torch import Tensor, nn

from engine.errors import GraphferryError
from tests.support.models import Apply, from_source, saved, scripted, traced
from tests.support.parity import assert_same, autograd, differentiates, gradient_of, op_types, warning_codes

X = torch.linspace(-1, 2, 6).reshape(2, 3)


def script_matches(file, *sets, **how):
    return differentiates(torch.jit.load(io.BytesIO(file)), *sets, file=file, **how)


def names(ports):
    return [port["name"] for port in ports]


def refused(file, *example):
    with pytest.raises(GraphferryError) as caught:
        gradient_of(file, example, signature=[{"shape": list(x.shape)} for x in example])
    assert caught.value.code == "unsupported_op"
    assert "runtime=auto" not in caught.value.detail
    return {entry["op"]: entry.get("reason") for entry in caught.value.extra["unsupported"]}


def test_integers_have_no_gradient_and_what_is_unused_gets_zeros():
    file = from_source("return x[ids].sin(), x.argmax(1), torch.ones(2), x, float(x.sum())", "x, ids, unused")
    local = gradient_of(file, (X, torch.tensor([1, 1, 0]), X))
    assert names(local.model["inputs"]) == ["x", "ids", "unused", "grad_output_0", "grad_output_2", "grad_output_3"]
    assert names(local.model["outputs"]) == ["grad_x", "grad_unused"]
    got = local(X, torch.tensor([1, 1]), X[:1], torch.ones(2, 3), torch.ones(2), X)
    assert_same(got, [X.cos() * torch.tensor([[0], [2]]) + X, torch.zeros(1, 3)])


def test_names_do_not_collide():
    local = gradient_of(from_source("return x * grad_x + grad_output", "x, grad_x, grad_output"), (X, X, X))
    assert names(local.model["inputs"]) == ["x", "grad_x", "grad_output", "grad_output_out"]
    assert names(local.model["outputs"]) == ["grad_x_out", "grad_grad_x", "grad_grad_output"]


def test_writes_to_inputs_and_through_views():
    body = "x.mul_(2)\ny = x.exp() + 1\nrow = y.t()[1]\ny[:, 1:].mul_(x[:, :2].sin())\ny[0] = 3\nreturn y.relu_(), row, x, x.data * x"
    script_matches(from_source(body), X, torch.randn(4, 3))


class Stops(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            scale = x.clone().exp()
        return x * scale + x.detach() * x


def exported(module, *example):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, example, dynamic_shapes=[{0: torch.export.Dim.AUTO}]), file)
    return file.getvalue()


@pytest.mark.parametrize("save", [scripted, lambda module: exported(module, X)], ids=["scripted", "pt2"])
def test_detach_and_no_grad_end_a_gradient(save):
    differentiates(Stops(), X, torch.randn(4, 3), file=save(Stops()))


def test_a_write_under_no_grad_lets_the_gradient_through():
    script_matches(from_source("y = x * 2\nwith torch.no_grad():\n    y[0].round_()\nreturn y * y"), X)


def test_a_frozen_file():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU(inplace=True)).eval()
    differentiates(model, X[None], torch.randn(3, 2, 5), file=saved(torch.jit.freeze(torch.jit.script(model))))


def test_the_gradient_of_a_data_dependent_branch_follows_the_branch_taken():
    body = """y = x.tanh() * 2
if bool(x.sum() > 0):
    z = y[y > 0].exp().sum() * x
    if bool(x[0, 0] > 0):
        z = z.sin()
        y.mul_(3)
else:
    z = x
return z * y"""
    local = script_matches(from_source(body), X, -X, X.abs(), torch.rand(4, 3))
    assert op_types(local.model).count("If") == 2


LOOPS = {
    "over an axis": """h, outs = x[:, 0], [x[:, 0] * 2]
for t in range(x.size(1)):
    h = (h * outs[-1] + x[:, t]).tanh()
    outs.append(h)
return torch.stack(outs, 1), torch.cat(outs), h""",
    "over rows, with a write": """y, t = torch.zeros_like(x), 0
for row in x.unbind(0):
    if bool(row.sum() > 0):
        row = row.sin()
    y[t] = row * y.sum(0).cos()
    t += 1
return y""",
    "until the data says, nested": """y = x
while bool(y.abs().sum() > 1):
    for t in range(x.size(0)):
        y = y.sin() * x[t].cos()
return y""",
}


@pytest.mark.parametrize("kind", LOOPS)
def test_the_gradient_of_a_loop_covers_every_iteration(kind):
    local = script_matches(from_source(LOOPS[kind]), X, torch.randn(4, 5), X[:1] / 100, find_axes=True)
    assert (local.model["inputs"][0]["shape"], local.model["warnings"]) == (["batch", "x_1"], [])


def test_a_loop_whose_tensors_grow_is_unrolled_and_fixes_its_axis():
    file = from_source("h = x\nfor t in range(x.size(1)):\n    h = torch.cat([h, h[:, :1] * x], 1).tanh()\nreturn h")
    local = script_matches(file, X, torch.randn(4, 3), find_axes=True)
    assert (local.model["inputs"][0]["shape"], warning_codes(local.model)) == (["batch", 3], ["axis_fixed"])


class Arguments(nn.Module):
    def forward(self, xs: list[Tensor], mask: Tensor | None = None, power: int = 2):
        total = torch.stack(xs).sum(0) ** power
        return total if mask is None else total * mask


def test_lists_optionals_and_numbers():
    local = gradient_of(scripted(Arguments()), {"xs": [X, X + 1], "mask": X})
    assert names(local.model["outputs"]) == ["grad_xs.0", "grad_xs.1", "grad_mask"]
    got = local.run({"xs": [X, X], "mask": -X, "grad_output": X})
    assert_same(list(got.values()), [-4 * X**3, -4 * X**3, 4 * X**3])


def test_an_optional_input_that_is_not_differentiated_stays_optional():
    file = from_source("if mask is not None:\n    x = x * mask\nreturn x * x", "x, mask: Optional[Tensor] = None")
    local = gradient_of(file, {"x": X, "mask": X > 0})
    assert_same(list(local.run({"x": X, "grad_output": X}).values()), [2 * X * X])
    assert_same(list(local.run({"x": X, "mask": X < 0, "grad_output": X}).values()), [2 * X * X * (X < 0)])


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total += x.sum(0)
        return x * self.total


def test_state_comes_last_and_is_a_constant_of_each_call():
    local = gradient_of(scripted(Running()), (X,))
    assert names(local.model["inputs"]) == ["x", "grad_output", "total"]
    (upstream,), expected = autograd(lambda x: x * (X[0] + x.sum(0)), [X])
    got = local.run({"x": X, "grad_output": upstream, "total": X[0]})
    assert_same(list(got.values()), [*expected, X[0] + X.sum(0)])


def test_an_upstream_gradient_of_another_size_is_not_broadcast():
    local = gradient_of(traced(lambda x: x[1:] * x[:-1], X), (torch.randn(4, 3),))
    with pytest.raises(GraphferryError, match="'grad_output' must have the shape of the output"):
        local(torch.randn(4, 3), torch.ones(1, 3))


def test_every_operator_without_a_derivative_is_named_unless_no_gradient_needs_it():
    file = from_source("return torch.igamma(x + 3, y + 3), x // y, x * y", "x, y")
    reason = "PyTorch has no derivative for it"
    assert refused(file, X, X + 2) == {"aten::igamma": reason, "aten::floor_divide": reason}
    narrowed = gradient_of(file, (X, X + 2), inputs=["y"], outputs=["output_2"], signature=[{"shape": [2, 3]}] * 2)
    assert_same(narrowed(X, X + 2, X), [X * X])


@pytest.mark.parametrize(
    ("body", "op", "reason"),
    [
        ("while bool(x.abs().max() > 1):\n    x = x.repeat(2, 1) / 2\nreturn x", "prim::Loop", "one shape"),
        ("y = x * 2\ny.data.clamp_(0, 1)\nreturn y", "aten::clamp_", "writes through detach()"),
        ("return torch.dropout(x, 0.5, True)", "aten::dropout", "eval()"),
        ("return torch.rrelu(x, 0.1, 0.3, True)", "aten::rrelu", "eval()"),
        ("return torch.quantize_per_tensor(x, 0.1, 9, torch.quint8).dequantize()", "aten::dequantize", "no derivative"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(body, op, reason):
    assert reason in refused(from_source(body), X)[op]


def test_a_quantised_layer_is_refused_though_autograd_gives_zeros():
    model = torch.ao.quantization.quantize_dynamic(Apply(lambda layer, x: layer(x), nn.Linear(3, 2)))
    assert list(refused(traced(model, X), X)) == ["quantized::linear_dynamic"]
