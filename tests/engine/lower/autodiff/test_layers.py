"""The gradient of each kind of layer against autograd, at the example's sizes and at others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support.models import Apply
from tests.support.parity import differentiates, op_types


def each(*layers):
    """A model that returns each layer's output for the same input."""
    functions = [layer for layer in layers if not isinstance(layer, nn.Module)]
    modules = [layer for layer in layers if isinstance(layer, nn.Module)]
    return Apply(lambda *args: tuple(f(args[-1]) for f in (*args[:-1], *functions)), *modules).eval()


def with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    nn.init.normal_(norm.weight)
    return norm


IMAGES = {
    "convolutions": lambda: each(
        nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2),
        nn.Conv2d(4, 2, (2, 3), stride=(3, 1), dilation=2),
        nn.Conv2d(4, 4, 4, padding="same"),
        nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2),
    ),
    "pooling": lambda: each(
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.AdaptiveMaxPool2d(2),
    ),
    "norms": lambda: each(with_statistics(nn.BatchNorm2d(4)), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
    "padding": lambda: each(
        *(
            lambda x, mode=mode: F.pad(x, (2, 1, -1, 3), mode)
            for mode in ("constant", "reflect", "replicate", "circular")
        )
    ),
    "interpolation": lambda: each(
        nn.Upsample(scale_factor=2),
        nn.Upsample(size=(5, 7), mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True),
    ),
    "indexing": lambda: each(
        lambda x: x[:, [0, 0, 3], 1:, ::2],
        lambda x: x[x > 0],
        lambda x: torch.cat([x, x[:, 1:2]], 1).flatten(2).cumsum(-1),
        nn.Unfold(2),
        nn.PixelShuffle(2),
    ),
}


@pytest.mark.parametrize("kind", IMAGES)
def test_layers_on_images_keep_the_batch_and_image_axes_dynamic(kind):
    images = torch.randn(2, 4, 8, 9), torch.randn(3, 4, 12, 7), torch.randn(1, 4, 9, 10)
    local = differentiates(IMAGES[kind](), *images, find_axes=True)
    shape = local.model["outputs"][0]["shape"]
    assert [shape[0], *shape[2:]] == ["batch", "height", "width"]


@pytest.mark.parametrize("rank", [1, 3])
def test_convolutions_whose_weights_are_inputs(rank):
    def model(x, weight, bias):
        y = getattr(F, f"conv{rank}d")(x, weight, bias, 2, 1, 1, 2)
        return getattr(F, f"conv_transpose{rank}d")(y, weight, None, 2, 0, 1, 2, 2)

    weights = torch.randn(6, 2, *[3] * rank) / 3, torch.randn(6)
    differentiates(model, (torch.randn(2, 4, *[5] * rank), *weights), (torch.randn(3, 4, *[6] * rank), *weights))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 4, bidirectional=True, batch_first=True),
        lambda: nn.GRU(3, 4, num_layers=2),
    ],
    ids=["lstm", "gru"],
)
def test_recurrent_layers_backpropagate_through_any_length(layer):
    assert "Loop" in op_types(differentiates(layer().eval(), torch.randn(2, 5, 3), torch.randn(4, 7, 3)).model)


def test_packed_sequences():
    def model(rnn, x, lengths):
        return pad_packed_sequence(rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]

    sets = (torch.randn(5, 2, 3), torch.tensor([3, 5])), (torch.randn(6, 3, 3), torch.tensor([2, 4, 1]))
    differentiates(Apply(model, nn.RNN(3, 4)), *sets)


def test_attention_with_a_mask():
    def model(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask), F.scaled_dot_product_attention(q[0], k, v, is_causal=True)

    def inputs(batch, length):
        return *torch.randn(3, batch, 2, length, 4), torch.rand(batch, 1, length, length) > 0.3

    differentiates(model, inputs(2, 5), inputs(3, 7))


def test_the_fused_layers_of_a_traced_transformer_which_autograd_itself_refuses():
    def model(encoder, x, padding):
        return encoder(x, src_key_padding_mask=padding) * ~padding[..., None]

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    sets = [(torch.randn(len(n), 5, 8), torch.arange(5) >= torch.tensor(n)[:, None]) for n in ([3, 5], [5, 1, 4])]
    nodes = differentiates(Apply(model, encoder).eval(), *sets).model["graph"]["nodes"]
    assert {"aten::_transformer_encoder_layer_fwd", "aten::to_padded_tensor"} <= {n["source"]["op"] for n in nodes}


def test_spectra():
    def model(x):
        spectrum = torch.stft(x, 16, window=torch.hann_window(16), return_complex=True)
        return spectrum.abs(), torch.istft(spectrum * 1j, 16, window=torch.hann_window(16)), torch.fft.rfft(x).imag

    differentiates(model, torch.randn(2, 40), torch.randn(3, 52))


def test_subgradients_at_ties_and_kinks_match_autograd():
    model = each(
        torch.relu, torch.abs, nn.PReLU(), nn.LeakyReLU(), nn.Hardtanh(), nn.MaxPool1d(2, 1), lambda x: x.clamp(0, 1),
        lambda x: x.max(), lambda x: x.max(-1).values, lambda x: x.amin(-1), lambda x: torch.max(x, x.flip(-1)),
        lambda x: x.norm(dim=-1),
    )  # fmt: skip
    ties = torch.tensor([[[0.0, 0, 1, 1, -1, -1, 0], [0, 0, 0, 0, 0, 0, 0]]])
    differentiates(model, torch.randn(2, 2, 7), ties)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_precisions(dtype):
    model = nn.Sequential(nn.Conv1d(2, 3, 3, stride=2), nn.Tanh(), nn.AvgPool1d(2)).to(dtype)
    differentiates(model, torch.randn(2, 2, 9).to(dtype), torch.randn(3, 2, 12).to(dtype))
