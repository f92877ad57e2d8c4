"""Static int8 must equal PyTorch bit for bit, so these compare with no tolerance."""

import numpy as np
import onnx
import pytest
import torch
import torch.ao.nn.quantized as nnq
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as Q
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from engine.errors import GraphferryError
from engine.importer.torchscript.loading import fbgemm_packing, load
from tests.support.models import Apply, from_source, saved, scripted, traced
from tests.support.parity import Local, converts, pytorch_results, warning_codes

SEVEN_BIT_WEIGHTS = {"dtype": torch.qint8, "quant_min": -64, "quant_max": 63}
"""No processor saturates with these settings, so PyTorch's answer is the same on all."""
PER_TENSOR = Q.QConfig(
    Q.MinMaxObserver, Q.MinMaxObserver.with_args(qscheme=torch.per_tensor_symmetric, **SEVEN_BIT_WEIGHTS)
)
PER_CHANNEL = Q.QConfig(
    Q.MinMaxObserver, Q.PerChannelMinMaxObserver.with_args(qscheme=torch.per_channel_symmetric, **SEVEN_BIT_WEIGHTS)
)


def exactly(file, *inputs):
    local = Local(file, inputs[:1])
    for x in inputs:
        for index, (got, expected) in enumerate(zip(local(x), pytorch_results(file, [x]), strict=True)):
            np.testing.assert_array_equal(got, expected.numpy(), err_msg=f"Output {index}", strict=True)
    return local


def batches(*shape):
    return [torch.randn(n, *shape) for n in (2, 1, 7)]


def grid(x, scale=0.037139, zero_point=61, dtype=torch.quint8):
    return torch.quantize_per_tensor(x, scale, zero_point, dtype)


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


ROWS = {
    "tables": """
        a.relu(), F.relu6(a), F.hardtanh(a, -1, 0.5), a.sigmoid(), F.hardsigmoid(a), a.tanh(), F.gelu(a),
        q.hardswish(a, 0.02113, 13), q.elu(a, 0.02113, 50), q.leaky_relu(a, 0.13, False, 0.02113, 11),
        q.add(a, 1.3), q.mul(a, -1.3), q.add(a, b, 0.06137, 63), q.add_relu(a, b, 0.06137, 0),
        q.mul(a, b[:, :, :1], 0.06137, 63), q.cat([a, b], 1, 0.05171, 61), q.cat([last(a), last(b)], 1, 0.05171, 61),
        q.batch_norm2d(a, w, w, w, w, 1e-5, 0.04177, 60), q.prelu(a, grid(w, 0.01, 0), 0.04177, 60),
        grid(x, 0.03, -3, torch.qint8).relu(), (lambda c: (q.relu6(c, True), c, b.clone().relu_()))(grid(x * 9, 0.1))
    """,
    "moves": """
        F.max_pool2d(a, 3, 2, 1), F.interpolate(a, scale_factor=2.0), F.pad(a, (1, 2), value=0.5), a.chunk(2, 3),
        F.pad(a, (1, 2, 1, 1), "reflect"), a.permute(0, 2, 3, 1).reshape(a.size(0), -1), a[:, torch.tensor([1, 3])],
        torch.stack([a, a]), F.channel_shuffle(a[:, :8], 2), a.topk(2)[0], a > b, a.int_repr(), F.dropout(a, 0.5, False)
    """,
    "averages": """
        F.avg_pool2d(a, 2), F.avg_pool2d(last(a), (2, 3)), F.avg_pool2d(a, 3, 2, 1, True, False),
        F.avg_pool3d(a[:, :, None], (1, 2, 2)), F.adaptive_avg_pool2d(a, 1), F.adaptive_avg_pool2d(last(a), (1, 2)),
        F.adaptive_avg_pool2d(a[..., :7], (3, 1)), a.mean((2, 3)), F.interpolate(a, scale_factor=2.0, mode="bilinear")
    """,
    "through floats": """
        q.matmul(a, b.transpose(2, 3), 0.2113, 60), q.softmax(a, 1, 1 / 256, 0),
        q.layer_norm(a, [8], w[:8], w[:8], 1e-5, 0.04177, 60), q.instance_norm(a, w, w, 1e-5, 0.04177, 60)
    """,
    "simulated": """
        torch.fake_quantize_per_tensor_affine(x, 0.03, 61, 0, 255),
        torch.fake_quantize_per_channel_affine(x, w / 50, torch.ones(11).int(), 1, -128, 127),
        torch._fake_quantize_learnable_per_tensor_affine(x, w[:1] / 50, w[:1] * 9, 0, 255)
    """,
}


@pytest.mark.parametrize("family", ROWS)
def test_operators(family):
    w = torch.rand(11) + 0.5

    def function(x):
        names = {"x": x, "w": w, "a": grid(x), "b": grid(x.flip(3), 0.043371, 70), "q": torch.ops.quantized}
        results = tree_leaves(eval(f"[{ROWS[family]}]", globals() | names | {"F": F}))
        return tuple(result.dequantize() if result.is_quantized else result for result in results)

    inputs = batches(11, 8, 8)
    exactly(traced(function, inputs[0]), *inputs)


def test_ties_round_as_in_pytorch():
    halves = (torch.arange(-70, 200) + 0.5) * 0.037139
    exactly(traced(lambda x: grid(x).dequantize(), halves), halves, torch.tensor([torch.nan, torch.inf, -torch.inf]))


def unit(inputs, outputs, size, activation, groups=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, 1, size // 2, groups=groups), nn.BatchNorm2d(outputs), activation
    )


class Blocks(nn.Module):
    """ResNet's residual block, then MobileNet's depthwise one with its gate."""

    def __init__(self):
        super().__init__()
        self.enter, self.leave = Q.QuantStub(), Q.DeQuantStub()
        self.skip, self.gated = nnq.FloatFunctional(), nnq.FloatFunctional()
        self.stem, self.residual = unit(3, 8, 3, nn.ReLU()), unit(8, 8, 3, nn.Identity())
        self.depthwise = unit(8, 8, 3, nn.Hardswish(), groups=8)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, x):
        x = self.stem(self.enter(x))
        x = self.depthwise(self.skip.add_relu(self.residual(x), x))
        return self.leave(self.head(self.gated.mul(self.gate(x), x)))


def eager(model, qconfig, calibration):
    model.qconfig = qconfig
    observed = Q.prepare(model.eval())
    observed(calibration)
    return Q.convert(observed)


def test_an_eager_model_keeps_its_weights_in_8_bits():
    groups = [["stem.0", "stem.1", "stem.2"], ["residual.0", "residual.1"], ["depthwise.0", "depthwise.1"]]
    inputs = batches(3, 8, 8)
    model = eager(Q.fuse_modules(Blocks().eval(), groups), PER_CHANNEL, inputs[2])
    local = exactly(traced(model, inputs[0]), *inputs, torch.randn(2, 3, 16, 4))
    graph = onnx.load_from_string(local.onnx).graph
    assert {node.domain for node in graph.node} == {""}
    weights = [tensor for tensor in graph.initializer if tensor.name.endswith(".weight")]
    assert len(weights) == 5
    assert {tensor.data_type for tensor in weights} <= {onnx.TensorProto.INT8, onnx.TensorProto.UINT8}
    assert "int8_saturation" not in warning_codes(local.model)


def test_the_default_qconfig_passes_probes_on_which_pytorch_may_saturate():
    layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(2), nn.Conv1d(3, 2, 3), nn.Flatten())
    model = eager(Q.QuantWrapper(layers), Q.get_default_qconfig("x86"), torch.randn(16, 2, 8, 8))
    inputs = batches(2, 8, 8)
    exactly(traced(model, inputs[0]), *inputs)


def test_a_frozen_fx_model():
    inputs, mapping = batches(3, 8, 8), Q.get_default_qconfig_mapping().set_global(PER_TENSOR)
    for kind, qconfig in list(mapping.object_type_qconfigs.items()):
        if qconfig and not isinstance(qconfig.activation(), Q.FixedQParamsObserver):
            mapping.set_object_type(kind, PER_TENSOR)
    observed = prepare_fx(Blocks().eval(), mapping, inputs[:1])
    observed(inputs[2])
    exactly(saved(torch.jit.freeze(torch.jit.script(convert_fx(observed)).eval())), *inputs)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Conv1d(4, 6, 3, 2, 1, 2, 2), nn.ConvTranspose1d(6, 2, 3, 2, 1, 1), nn.Linear(10, 3)], (4, 11)),
        (
            lambda: [nn.Conv2d(4, 4, 3, 1, 1, padding_mode="reflect"), nn.ConvTranspose2d(4, 6, 3, 2, groups=2)],
            (4, 5, 4),
        ),
        (lambda: [nn.Conv3d(4, 6, 2, padding=1, bias=False), nn.ConvTranspose3d(6, 2, 2, 2)], (4, 2, 3, 2)),
    ],
)
def test_scripted_convolutions(layers, shape):
    inputs = batches(*shape)
    with fbgemm_packing():
        exactly(scripted(eager(Q.QuantWrapper(nn.Sequential(*layers())), PER_TENSOR, inputs[2])), *inputs)


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
def test_the_reference_transposed_convolution_is_correct_on_every_processor(form, tmp_path):
    x, layer = torch.randn(7, 4, 5, 4), nn.ConvTranspose2d(4, 6, 3, 2)
    expected, model = layer(x).detach(), eager(Q.QuantWrapper(layer), PER_TENSOR, x)
    module = torch.jit.trace(model, x) if form == "traced" else torch.jit.script(model)
    (path := tmp_path / "model.pt").write_bytes(saved(torch.jit.freeze(module.eval()) if form == "frozen" else module))
    torch.testing.assert_close(load(path)[0].forward(x), expected, rtol=0, atol=0.03)


def test_a_script_can_ask_about_a_quantised_tensor():
    body = (
        "a = torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)\n"
        "assert a.is_quantized and not x.is_quantized and a.dtype == torch.quint8\n"
        "return a.dequantize() / a.q_scale() + a.q_zero_point() + x.dequantize()"
    )
    Local(from_source(body), batches(4)[:1]).matches(torch.randn(5, 4))


def test_a_quantised_result_is_given_as_floats_with_a_warning():
    x = torch.randn(3, 4)
    local = Local(traced(grid, x), [x])
    np.testing.assert_array_equal(local(x)[0], grid(x).dequantize(), strict=True)
    assert "result_dequantised" in warning_codes(local.model)


def test_an_operator_without_a_quantised_rule_is_not_taken_for_its_float_form():
    x = torch.randn(3, 4)
    with pytest.raises(GraphferryError, match=r"aten::masked_fill_.*on a quantised tensor"):
        Local(traced(lambda x: grid(x).masked_fill_(x > 0, 0.51).dequantize(), x), [x])


def test_dynamic_linear_layers():
    layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32, bias=False), nn.Linear(32, 3))
    model = Q.quantize_dynamic(layers, {"0": Q.per_channel_dynamic_qconfig, nn.Linear: Q.default_dynamic_qconfig})
    x, *others = batches(3, 16)
    local = exactly(traced(model, x), x, *others, x * 1e-4, x * 0, x.abs(), -x.abs(), x.sign())
    assert "int8_sensitive" not in warning_codes(local.model)
    with pytest.raises(GraphferryError, match="takes no NaN or infinity"):
        local(x / 0)


def test_dynamic_quantisation_of_a_float_result_gets_a_warning():
    model = Q.quantize_dynamic(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2)))
    assert "int8_sensitive" in warning_codes(converts(model, *batches(4)).model)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamic_recurrent_layers(dtype):
    def through(lstm, gru, lstm_cell, gru_cell, cell, linear, x):
        first = x[:, 0]
        return tuple(tree_leaves([lstm(x), gru(x), lstm_cell(first), gru_cell(first), cell(first), linear(x)]))

    layers = nn.LSTM(4, 3, 2, batch_first=True), nn.GRU(4, 3, bidirectional=True)
    cells = nn.LSTMCell(4, 3), nn.GRUCell(4, 3), nn.RNNCell(4, 3), nn.Linear(4, 3)
    converts(Q.quantize_dynamic(Apply(through, *layers, *cells), dtype=dtype), *batches(5, 4))


def test_finished_sequences_do_not_widen_the_scale():
    def through(rnn, x, lengths):
        steps, state = rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(steps)[0], state

    sets = [(torch.randn(n, 3, 4), torch.tensor([1, n, 2])) for n in (4, 7)]
    converts(Q.quantize_dynamic(Apply(through, nn.GRU(4, 3, 2, bidirectional=True))), *sets)


def test_embeddings():
    def through(table, bags, ids):
        flat = ids.flatten()
        return table(ids), bags(ids), bags(flat, torch.arange(ids.size(0)) * 2, flat / 9)

    model = Apply(through, nn.Embedding(20, 8), nn.EmbeddingBag(20, 8, mode="sum"))
    model.qconfig = Q.float_qparams_weight_only_qconfig
    converts(Q.convert(Q.prepare(model)), *(torch.randint(20, (n, 3)) for n in (2, 5)))


def test_a_model_trained_for_int8_converts_once_its_observers_are_off():
    model = Q.QuantWrapper(nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)))
    model.qconfig = Q.get_default_qat_qconfig("x86")
    model = Q.prepare_qat(model.train())
    model(torch.randn(32, 4))
    with pytest.raises(GraphferryError, match="disable_observer"):
        converts(model.eval(), *batches(4))
    converts(model.apply(Q.disable_observer), *batches(4))
