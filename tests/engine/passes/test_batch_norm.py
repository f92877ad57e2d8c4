import pytest
import torch
from torch import nn

from tests.support.models import Apply
from tests.support.parity import converts, differentiates, op_types


def trained(norm, **statistics):
    torch.manual_seed(0)
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.as_tensor(statistics.get(name, torch.rand_like(tensor) + 0.5)))
    return norm.eval()


def norms(local):
    return op_types(local.model).count("BatchNormalization")


def test_it_is_folded_into_each_kind_of_layer():
    def forward(*arguments):
        *blocks, x = arguments
        return *(block(x) for block in blocks[:-1]), blocks[-1](x[:, :, 0, 0])

    layers = [
        (nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6, affine=False)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), nn.BatchNorm2d(6)),
        (nn.Linear(4, 5), nn.BatchNorm1d(5)),
    ]
    model = Apply(forward, *(nn.Sequential(layer, trained(norm)) for layer, norm in layers))
    assert norms(converts(model, torch.randn(2, 4, 5, 5), torch.randn(3, 4, 5, 5))) == 0


@pytest.mark.parametrize(
    ("forward", "left"),
    [
        (lambda layer, a, _, x: a(layer(x)) - a(layer(-x)), 0),
        (lambda layer, a, b, x: a(layer(x)) - b(layer(-x)), 2),
        (lambda layer, a, _, x: a(layer(x)) - layer(-x), 1),
        (lambda layer, a, _, x: a(y := layer(x)) + y, 1),
        (lambda layer, a, _, x: (a(y := layer(x)), y), 1),
    ],
)
def test_a_shared_weight_or_result_keeps_its_other_uses_right(forward, left):
    model = Apply(forward, nn.Linear(4, 3), trained(nn.BatchNorm1d(3)), trained(nn.BatchNorm1d(3), weight=2))
    assert norms(converts(model, torch.randn(2, 4))) == left


@pytest.mark.parametrize(
    ("epsilon", "statistics", "left"),
    [(1e-5, {"running_var": 0, "running_mean": 0}, 0), (1e-5, {"weight": 0}, 0), (1e-12, {"running_var": 0}, 1)],
)
def test_it_is_kept_where_the_bias_would_cancel(epsilon, statistics, left):
    model = nn.Sequential(nn.Linear(4, 3), trained(nn.BatchNorm1d(3, epsilon), **statistics))
    assert norms(converts(model, torch.randn(2, 4))) == left


def test_half_precision_and_gradients_keep_their_answers():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), trained(nn.BatchNorm1d(3)))
    differentiates(model, torch.randn(2, 2, 3))
    assert norms(converts(model.half(), torch.randn(2, 2, 3).half())) == 1
