import pytest
import torch
from torch import nn

from engine.importer.interpreter import operators
from engine.verify.diagnosis.unspecified import VALIDITY_CHECKS, stem


def grid(values, scale=1.0, dtype=torch.quint8):
    return torch.quantize_per_tensor(torch.tensor(values), scale, 0, dtype)


def excused(name, args, change):
    """Whether PyTorch's own result, after `change`, would pass as ours."""
    op = operators.find(name)
    bound = operators.bind(op, args, {})
    result = operators.invoke(op, bound)
    theirs = [tensor.dequantize() for tensor in (result if isinstance(result, tuple) else [result])]
    named = {parameter.name: arg for parameter, arg in zip(operators.parameters(op), bound, strict=True)}
    return VALIDITY_CHECKS[stem(operators.base_name(op))](named, [change(tensor) for tensor in theirs], theirs)


@pytest.mark.parametrize(
    ("ours", "valid"),
    [([2.0, 4.0], True), ([0.0, 4.0], True), ([4.0, 4.0], False), ([2.0, 6.0], False), ([1.0, 4.0], False)],
)
def test_only_a_tie_may_go_the_other_way(ours, valid):
    args = [grid([1.0, 2.0]), grid([0.0, 2.0]), 2.0, 0]
    assert excused("quantized::add", args, lambda _: torch.tensor(ours)) is valid


def test_float_operators_of_the_same_name_get_no_allowance():
    assert not excused("aten::add.Tensor", [torch.ones(2), torch.ones(2)], lambda tensor: tensor + 0.4)


def test_the_exact_sum_is_valid_where_pytorch_may_saturate():
    packed = torch.ops.quantized.linear_prepack(grid([[127.0, 127.0]], dtype=torch.qint8))
    args = [grid([[255.0, 255.0]]), packed, 255.0, 0]
    assert excused("quantized::linear", args, lambda tensor: torch.full_like(tensor, 254 * 255))
    assert not excused("quantized::linear", args, lambda tensor: torch.full_like(tensor, 253 * 255))


@pytest.mark.parametrize("tie", [True, False])
def test_a_recurrent_layer_may_drift_only_after_a_tie(tie):
    gru = nn.GRU(1, 2)
    with torch.no_grad():
        gru.weight_ih_l0.zero_()
        gru.weight_hh_l0.copy_(torch.tensor([[0.0, 0.0]] * 4 + [[1.0, 1.0]] * 2))
        gru.bias_hh_l0.zero_()
        # The first state is half of these, so its second element is at 40.5 or 40.2 of 127 steps.
        first = torch.tensor([127, 40.5 if tie else 40.2]) / 254
        gru.bias_ih_l0.copy_(torch.cat([torch.zeros(4), first.atanh()]))
    params = [torch.ao.quantization.quantize_dynamic(nn.Sequential(gru))[0]._all_weight_values[0].param]
    args = [torch.zeros(2, 1, 1), torch.zeros(1, 1, 2), params, True, 1, 0.0, False, False, False]
    assert excused("quantized_gru.input", args, lambda tensor: tensor + 4e-4) is tie
    assert not excused("quantized_gru.input", args, lambda tensor: tensor + 0.02)
