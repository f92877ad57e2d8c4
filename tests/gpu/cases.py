"""Each case makes a file from an example, and has a function that draws arguments with so many rows."""

import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support.models import Apply, from_source, saved, traced


def trace(function, layers=list):
    return lambda *example: traced(Apply(function, *layers()).eval(), *example)


def layer(make):
    return lambda *example: traced(make().eval(), *example)


def script(body, arguments="x"):
    return lambda *_: saved(torch.jit.load(io.BytesIO(from_source(body, arguments))).eval())


def normal(*shape, scale=1.0, dtype=torch.float32):
    return lambda n: ((torch.randn(n, *shape) * scale).to(dtype),)


def pair(n):
    return torch.randn(n, 6), torch.randn(n, 6)


def integers(n):
    return torch.randint(-40, 40, (n, 6)), torch.randint(2, 7, (n, 6)) * torch.tensor([1, -1] * 3)


def with_nan(n):
    return (torch.randn(n, 7).index_fill(1, torch.randint(7, (1,)), torch.nan),)


def systems(n):
    root = torch.randn(n, 3, 3)
    return root @ root.mT + 2 * torch.eye(3), torch.randn(n, 3, 2)


def ragged(n):
    return torch.randn(n, 6, 3), torch.cat([torch.randint(1, 6, (n - 1,)), torch.tensor([6])])


def closed_row(n):
    """Only at other sizes than the example's."""
    mask = torch.ones(n, 1, 3, 3, dtype=torch.bool).tril()
    mask[0, 0, 0, 0] = n == 4
    return torch.randn(n, 2, 3, 8), mask


def prelu(slopes):
    module = nn.PReLU(slopes)
    nn.init.uniform_(module.weight, -1, 1)
    return module


def classifier():
    norm = nn.BatchNorm2d(4)
    nn.init.normal_(norm.running_mean)
    return nn.Sequential(nn.Conv2d(2, 4, 3), norm, nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3))


def encoder():
    return nn.Sequential(nn.Embedding(30, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))


def tokens(n):
    return (torch.randint(30, (n, 7)),)


def packed(rnn, x, lengths):
    steps = rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
    return pad_packed_sequence(steps, batch_first=True, padding_value=-1.0)[0]


def round_trip(x):
    window = torch.hann_window(16)
    return torch.istft(torch.stft(x, 16, 4, window=window, return_complex=True) / 2, 16, 4, window=window)


def through_a_view(x):
    both = torch.stack([x, x + 1])
    both[1][:, :2] = x[:, 2:4] * 3
    return both


ROWS, IMAGES = normal(6), normal(2, 8, 8)

FOUNDING = {
    "rrelu": (layer(lambda: nn.RReLU(0.1, 0.9)), ROWS),
    "rrelu_in_place": (script("return torch.rrelu_(x.clone())"), ROWS),
    "prelu": (layer(lambda: prelu(1)), ROWS),
    "prelu_by_channel": (layer(lambda: prelu(2)), IMAGES),
    "reflection_pad_1d": (layer(lambda: nn.ReflectionPad1d((2, 1))), normal(2, 5)),
    "reflection_pad_2d": (layer(lambda: nn.ReflectionPad2d((1, 2, 3, 0))), IMAGES),
    "reflection_pad_3d": (layer(lambda: nn.ReflectionPad3d(1)), normal(1, 3, 3, 3)),
    "max_and_min_of_all": (trace(lambda x: (x.max(), x.min())), ROWS),
    "max_and_min_along": (trace(lambda x: (*x.max(1), *x.min(0, keepdim=True))), ROWS),
    "max_and_min_of_two": (script("return torch.max(x, y), torch.min(x, y)", "x, y"), pair),
    "erf": (trace(torch.erf), normal(6, scale=3)),
    "log_sigmoid": (trace(F.logsigmoid), normal(6, scale=30)),
}

HARD = {
    "classifier": (layer(classifier), IMAGES),
    "frozen": (lambda x: saved(torch.jit.freeze(torch.jit.trace(classifier().eval(), x))), IMAGES),
    "encoder": (layer(encoder), tokens),
    "closed_mask_row": (trace(lambda x, mask: F.scaled_dot_product_attention(x, x / 2, x + 1, mask)), closed_row),
    "lstm": (trace(lambda rnn, x: rnn(x)[0], lambda: [nn.LSTM(3, 4, batch_first=True, bidirectional=True)]), normal(5, 3)),
    "packed_gru": (trace(packed, lambda: [nn.GRU(3, 2, batch_first=True)]), ragged),
    "embedding_bag": (layer(lambda: nn.EmbeddingBag(30, 3)), tokens),
    "uneven_pools": (trace(lambda x: (F.adaptive_avg_pool2d(x, (3, 5)), F.avg_pool2d(x, 3, 2, 1, True), F.max_pool2d(x, 3, 3, 1, ceil_mode=True))), IMAGES),
    "unpool": (trace(lambda x: torch.ops.aten.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), [8, 8])), IMAGES),
    "resizes": (trace(lambda x: (F.interpolate(x, (3, 5), mode="bilinear", antialias=True), F.interpolate(x, scale_factor=1.7, mode="bilinear"))), IMAGES),
    "warp": (trace(lambda x, t: F.grid_sample(x, F.affine_grid(t, x.shape, False), align_corners=False)), lambda n: (torch.randn(n, 2, 5, 6), torch.eye(2, 3) + torch.randn(n, 2, 3) / 5)),
    "fourier": (trace(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) ** 2 / 64)), IMAGES),
    "stft": (trace(round_trip), normal(48)),
    "linear_algebra": (trace(lambda a, b: (a.inverse(), torch.linalg.solve_triangular(torch.linalg.cholesky(a), b, upper=False))), systems),
    "order_statistics": (trace(lambda x: (x.median(1)[0], x.kthvalue(2, 1)[0], x.cummax(1)[0], x.cumprod(1), torch.bucketize(x, torch.linspace(-1, 1, 5)))), ROWS),
    "nan": (trace(lambda x: (*x.max(1), x.topk(3)[0])), with_nan),
    "repeated_indices": (trace(lambda x, i: (torch.ones(2, 6).index_add(0, i, x), torch.zeros(2, 6).scatter_reduce(0, i[:, None].expand(-1, 6), x, "mean", include_self=False))), lambda n: (torch.randn(n, 6), torch.randint(2, (n,)))),
    "integer_division": (trace(lambda a, b: (a // b, a % b, a.fmod(b), a.relu() + b.clamp(-3, 3))), integers),
    "booleans": (trace(lambda a, b: ((a > 0).cumsum(1), torch.where(a > 0, b > 0, a < b))), pair),
    "float64": (trace(lambda conv, x: conv(x).erf(), lambda: [nn.Conv2d(2, 3, 3).double()]), normal(2, 5, 5, dtype=torch.float64)),
    "float16": (trace(lambda x: x + torch.arange(x.size(0), dtype=torch.float16)[:, None]), normal(4, dtype=torch.float16)),
    "write_through_a_view": (trace(through_a_view), ROWS),
    "masked_assignment": (trace(lambda a, b: a.index_put((b > 0,), b[b > 0])), pair),
    "size_from_the_data": (trace(lambda x, n: x.repeat_interleave(n, 0)), lambda n: (torch.randn(n, 4), torch.randint(1, 4, (n,)))),
    "unused_input": (trace(lambda _, x: x.tanh()), pair),
    "branch_on_data": (script("return x.relu() if bool(x.mean() > 0) else x - 1"), ROWS),
    "branch_on_size": (script("return x / len(x) if x.size(0) > 2 else x - 1"), ROWS),
    "while": (script("while bool(x.abs().max() > 1):\n    x = x / 2\nreturn x"), normal(6, scale=9)),
    "loop_and_stack": (script("h, all = torch.zeros(6), []\nfor row in x:\n    h = torch.tanh(row + h)\n    all.append(h)\nreturn torch.stack(all)"), ROWS),
    "break_and_continue": (script("s = torch.zeros(6)\nfor i in range(len(x)):\n    if bool(x[i, 0] < 0):\n        continue\n    s = s + x[i]\n    if bool(s.sum() > 2):\n        break\nreturn s"), ROWS),
    "list_of_results": (script("return [row[row > 0] for row in x]"), ROWS),
    "dict_of_results": (script("return {'scores': x.softmax(1), 'label': x.argmax(1)}"), ROWS),
}  # fmt: skip
