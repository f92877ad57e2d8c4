import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.errors import Code, GraphferryError
from tests.support.models import Apply, from_source, scripted, traced
from tests.support.parity import Local, warning_codes


def shapes(local, side="inputs"):
    return [port["shape"] for port in local.model[side]]


def test_a_trace_with_batch_1_and_one_channel_is_dynamic_only_where_it_can_vary():
    def shuffle(conv, x):
        n, _, h, w = x.shape
        return conv(x).view(n, 2, 2, h, w).transpose(1, 2).reshape(n, 4, h * w)

    local = Local(traced(Apply(shuffle, nn.Conv2d(1, 4, 1)), torch.randn(1, 1, 5, 5)))
    assert (shapes(local), local.model["warnings"]) == ([["batch", 1, "height", "width"]], [])
    local.matches(torch.randn(3, 1, 2, 7)).matches(torch.randn(1, 1, 1, 1))


def classifier(pool, features):
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), pool, nn.Flatten(), nn.Dropout()]
    return nn.Sequential(*layers, nn.Linear(features, 3)).eval()


def test_a_dense_head_fixes_the_image_size():
    local = Local(traced(classifier(nn.MaxPool2d(2), 36), torch.randn(1, 2, 8, 8))).matches(torch.randn(5, 2, 8, 8))
    assert (shapes(local), shapes(local, "outputs")) == ([["batch", 2, 8, 8]], [["batch", 3]])
    assert local.model["warnings"] == local.model["constraints"] == []


def test_a_scripted_classifier_keeps_its_image_size_dynamic():
    Local(scripted(classifier(nn.AdaptiveAvgPool2d(2), 16)), [torch.randn(1, 2, 8, 8)]).matches(
        torch.randn(3, 2, 11, 6)
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 4, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


def test_a_scripted_lstm_is_dynamic_in_batch_and_time_and_survives_an_empty_batch():
    local = Local(scripted(Tagger().eval()), [torch.randn(1, 5, 3)]).matches(torch.randn(4, 9, 3))
    with pytest.raises(GraphferryError, match="batch >= 1"):  # ONNX Runtime's kernel would abort the process
        local(torch.randn(0, 5, 3))


def test_a_position_table_limits_the_length():
    table = torch.randn(1, 8, 2)
    local = Local(traced(lambda x: x + table[:, : x.size(1)], torch.randn(1, 4, 2))).matches(torch.randn(3, 8, 2))
    assert local.model["constraints"] == [f"{shapes(local)[0][1]} <= 8"]
    with pytest.raises(GraphferryError, match="<= 8") as raised:
        local(torch.randn(1, 9, 2))
    assert raised.value.code == Code.INVALID_INPUT


def test_inputs_that_must_agree_share_a_name_and_a_broadcast_axis_stays_1():
    example = torch.randn(3, 4), torch.randn(3, 4), torch.randn(1, 4), torch.ones(3, 4)
    local = Local(traced(lambda a, b, c, mask: (a + b + c) * mask.view(a.size(0), -1), *example))
    a, b, c, mask = shapes(local)
    assert (a, c) == (b, [1, a[1]])
    assert mask == a


def test_a_batch_that_tracing_baked_in_is_reported():
    named_like_a_reason = [{"name": "the conversion needs to know it"}]
    local = Local(traced(lambda x: x.view(1, 4) * 2, torch.randn(1, 4)), signature=named_like_a_reason)
    assert (shapes(local), warning_codes(local.model)) == ([[1, 4]], ["axis_fixed"])
    assert "restriction" not in local.model


def test_squeeze_never_changes_rank_silently():
    local = Local(traced(lambda x: x.sum(1).squeeze(), torch.randn(3, 4))).matches(torch.randn(5, 4))
    with pytest.raises(GraphferryError, match="rank would change"):
        local(torch.randn(1, 4))
    from_one = Local(traced(lambda x: x.sum(1).squeeze(), torch.randn(1, 4))).matches(torch.randn(1, 6))
    assert (shapes(from_one)[0][0], warning_codes(from_one.model)) == (1, ["axis_fixed"])


def test_an_axis_that_the_conversion_needs_is_fixed_with_a_warning_or_refused_if_asked_for():
    file, x = from_source("return torch.stack(x.tensor_split(len(x))[::2])"), torch.randn(4, 2)
    assert warning_codes(Local(file, [x]).matches(torch.randn(4, 5)).model) == ["axis_fixed"]
    with pytest.raises(GraphferryError, match="aten::tensor_split") as raised:
        Local(file, [x], signature=[{"shape": ["rows", 2]}])
    assert raised.value.code == Code.SHAPE_NOT_DYNAMIC


def test_a_kernel_size_can_come_from_a_dynamic_axis():
    Local(from_source("return torch.max_pool1d(x, [x.size(2)])"), [torch.randn(1, 3, 4)]).matches(torch.randn(2, 3, 9))


class Upsample(nn.Module):
    def forward(self, x):
        return F.interpolate(x, scale_factor=2.0), F.interpolate(x, size=[x.size(2) + 1, 3], mode="bilinear")


def test_scripted_interpolation():
    Local(scripted(Upsample()), [torch.randn(1, 2, 4, 4)]).matches(torch.randn(2, 3, 5, 7))


@pytest.mark.parametrize("features", [1, 3])
def test_a_traced_lstm_fixes_only_its_features(features):
    model = Apply(lambda rnn, x: rnn(x)[0], nn.LSTM(features, 4))
    local = Local(traced(model, torch.randn(5, 1, features))).matches(torch.randn(2, 6, features))
    assert shapes(local)[0][2] == features
    assert "axis_fixed" not in warning_codes(local.model)


def test_a_mask_that_is_read_by_the_row_numbers_of_the_ids_shares_their_batch_axis():
    def masked(ids, mask):
        return ids * mask[torch.arange(ids.shape[0])[:, None], torch.arange(mask.shape[1]) + 0]

    example = torch.randint(9, (2, 5)), torch.randint(2, (2, 5))
    file, larger = traced(masked, *example), torch.randint(2, (4, 3))
    local = Local(file, example).matches(torch.randint(9, (4, 3)), larger)
    assert shapes(local) == [["batch", "sequence"]] * 2
    assert b"check_" not in local.onnx
    apart = [{"shape": [rows, "length"], "dtype": "int64"} for rows in ("a", "b")]
    assert shapes(Local(file, example, signature=apart).matches(torch.randint(9, (1, 3)), larger))[1][0] == "b"


def test_a_table_that_is_read_by_row_numbers_keeps_its_own_length():
    example = torch.randn(3, 2), torch.randn(3, 2)
    file = traced(Apply(lambda layer, x, table: layer(x + table[torch.arange(x.shape[0])]), nn.Linear(2, 2)), *example)
    local = Local(file, example).matches(torch.randn(2, 2), torch.randn(7, 2))
    assert shapes(local)[0][0] != shapes(local)[1][0]


def test_an_axis_does_not_take_the_name_of_an_unrelated_number_argument():
    file = from_source("return x, torch.ones(batch)", "x, batch: int")
    local = Local(file, {"x": torch.ones(2), "batch": 3})
    assert shapes(local, "outputs") == [["x_0"], ["batch"]]
