import pytest
import torch
from torch import nn

from tests.support.models import Apply, traced
from tests.support.parity import Local

WIDTH = 96
MATRIX_BYTES = 4 * WIDTH * WIDTH


@pytest.mark.parametrize(("precision", "size", "tolerance"), [(None, 1, None), ("float16", 0.5, 0.05)])
def test_an_embedding_that_is_also_a_layer_is_stored_once(precision, size, tolerance):
    table, layer = nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
    layer.weight = nn.init.normal_(table.weight, std=0.1)
    ids = torch.randint(WIDTH, (2, 3))
    local = Local(traced(Apply(lambda t, f, x: f(f(t(x)).tanh()), table, layer), ids), [ids], precision=precision)
    local.matches(torch.randint(WIDTH, (3, 5)), tolerance=tolerance)
    assert len(local.onnx) < 1.4 * size * MATRIX_BYTES


def test_weights_that_differ_in_one_element_stay_apart():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight.data = first.weight.data.t().clone()
    second.weight.data[30, 31] += 1
    Local(traced(nn.Sequential(first, second), torch.randn(2, 32))).matches(torch.randn(3, 32))
