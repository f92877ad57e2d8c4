import ast
import functools
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from engine.errors import GraphferryError
from engine.lower.support import family_of
from engine.lower.tracing.registry import COMPLEX_RULES, RULES
from engine.lower.tracing.tracer import Tracer
from tests.engine.lower.rule_cases import CASES, INPUTS
from tests.support.models import Apply, from_source, scripted
from tests.support.parity import Local, converts, op_types, warning_codes


def weights(*shape):
    return torch.from_numpy(np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32))


NAMES = {
    "torch": torch, "aten": torch.ops.aten, "F": F, "L": torch.linalg, "S": torch.special, "fft": torch.fft, "W": weights,
    "C": torch.complex, "sdpa": F.scaled_dot_product_attention, "up": F.interpolate, "tv": torch.ops.torchvision,
}  # fmt: skip
ROWS = [(family, row.strip()) for family, rows in CASES.items() for row in rows.strip().splitlines()]
followed = set()


def written(rule):
    """The function in the source, however many operators it is registered for."""
    function = rule.function
    while (inner := getattr(inspect.unwrap(function), "func", inspect.unwrap(function))) is not function:
        function = inner
    return function.__code__


@pytest.fixture(autouse=True)
def _record_rules(monkeypatch):
    follow = Tracer._apply_rule

    def recording(self, rule, op, args):
        if rule:
            followed.add(written(rule))
        return follow(self, rule, op, args)

    monkeypatch.setattr(Tracer, "_apply_rule", recording)


def as_function(row):
    names = sorted({node.id for node in ast.walk(ast.parse(f"[{row}]")) if isinstance(node, ast.Name)} & INPUTS.keys())

    def function(*tensors):
        results = tree_leaves(eval(f"[{row}]", NAMES | dict(zip(names, tensors, strict=True))))
        return tuple(torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in results)

    return function, names


@pytest.mark.parametrize(("family", "row"), ROWS, ids=[f"{family}: {row[:40]}" for family, row in ROWS])
def test_row(family, row):
    function, names = as_function(row)
    local = converts(function, *(tuple(INPUTS[name](n) for name in names) for n in (4, 7, 3)), tolerance=None)
    assert "precision_reduced" not in warning_codes(local.model)


SEQUENCES = [INPUTS["seq"](n) for n in (2, 5, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("op_type", "make"),
    [
        ("LSTM", lambda: nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True)),
        ("GRU", lambda: nn.GRU(8, 3, bias=False)),
        ("RNN", lambda: nn.RNN(8, 3, bidirectional=True)),
        ("RNN", lambda: nn.RNN(8, 3, 2, nonlinearity="relu")),
        ("Loop", lambda: nn.LSTM(8, 5, proj_size=2, bidirectional=True)),
    ],
)
def test_recurrent_layers(op_type, make, dtype):
    local = converts(
        Apply(lambda rnn, x: tuple(tree_leaves(rnn(x))), make().to(dtype)), *(x.to(dtype) for x in SEQUENCES)
    )
    assert (op_type if dtype == torch.float32 else "Loop") in op_types(local.model)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, functools.partial(nn.LSTM, proj_size=2)])
def test_packed_sequences(kind):
    def through(rnn, x, lengths):
        steps, state = rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return *pad_packed_sequence(steps, padding_value=-1.0), *tree_leaves(state)

    lengths = ([4, 4], [2, 6, 1, 5, 3], [2])
    converts(Apply(through, kind(8, 3, bidirectional=True)), *zip(SEQUENCES, map(torch.tensor, lengths), strict=True))


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_transformer_layers(norm_first):
    def through(layer, attention, x):
        padding = torch.arange(x.size(1)).expand(x.size(0), -1) == 1
        return layer(x), layer(x, src_key_padding_mask=padding), *attention(x, x, x, key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(
        8, 2, 16, batch_first=True, norm_first=norm_first, activation="gelu" if norm_first else "relu"
    )
    local = converts(Apply(through, layer, nn.MultiheadAttention(8, 2, batch_first=True)).eval(), *SEQUENCES)
    sources = {node["source"]["op"] for node in local.model["graph"]["nodes"]}
    assert {"aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention"} <= sources


def test_a_stock_encoder_with_a_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    sets = [(x, torch.arange(x.size(1)) > torch.arange(x.size(0))[:, None]) for x in SEQUENCES]
    local = converts(Apply(lambda model, x, padding: model(x, src_key_padding_mask=padding), encoder).eval(), *sets)
    assert "aten::to_padded_tensor" in {node["source"]["op"] for node in local.model["graph"]["nodes"]}


@pytest.mark.parametrize(
    ("expression", "mean", "deviation"),
    [
        ("torch.rand_like(x)", 0.5, 0.289), ("torch.rand(x.shape)", 0.5, 0.289), ("x.clone().uniform_(2., 4.)", 3, 0.577),
        ("torch.randn_like(x)", 0, 1), ("torch.randn(x.shape)", 0, 1), ("x.clone().normal_(1., 2.)", 1, 2),
        ("torch.normal(x, 0.5)", 1, 0.5), ("torch.bernoulli(x / 4)", 0.25, 0.433), ("x.clone().bernoulli_(0.25)", 0.25, 0.433), ("torch.dropout(x, 0.2, True)", 1, 0.5),
        ("torch.native_dropout(x, 0.2, True)[0]", 1, 0.5), ("torch.randint(2, 5, x.shape)", 3, 0.816),
        ("torch.randint(2, x.shape)", 0.5, 0.5), ("torch.randperm(x.size(0)) / x.size(0)", 0.5, 0.289),
        ("torch.rrelu(-x, 0.2, 0.4, True)", -0.3, 0.058), ("torch.ops.aten.rrelu_with_noise(-x, x.clone(), 0.2, 0.4, True)", -0.3, 0.058),
        ("torch.randint_like(x, 2, 5)", 3, 0.816), ("torch.randint_like(x, 2)", 0.5, 0.5),
        ("x.clone().exponential_(2.)", 0.5, 0.5), ("x.clone().geometric_(0.5)", 2, 1.414), ("x.clone().log_normal_(0., 0.5)", 1.133, 0.604),
        ("x.clone().cauchy_(1., 2.) > 3", 0.25, 0.433), ("torch.multinomial(x[:, None] * torch.tensor([1., 0., 3.]), 1)", 1.5, 0.866),
        ("torch.multinomial(torch.tensor([0., 1., 0., 3., 0.]), x.size(0), True)", 2.5, 0.866),
        ("torch.multinomial(x[:, None] * torch.tensor([1., 0., 3., 6.]), 2)[:, 1]", 1.938, 1.045),
    ],
)  # fmt: skip
def test_random_results_have_the_right_distribution(expression, mean, deviation):
    local = Local(from_source(f"return {expression}"), [torch.ones(50)])
    first, second = (local(torch.ones(40_000))[0] for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.05)
    assert (first != second).any()
    assert local.model["verification"]["status"] == "partial"


def test_operators_that_only_scripts_can_hold():
    x = torch.randn(3, 4)
    file = from_source("return x.equal(y), x.allclose(y), x.clone().resize_(2, 4), torch.tensor(x.size(0) > 2)", "x, y")
    Local(file, [x, x + 1]).matches(x, x).matches(x[:2], x[:2] + 1e-7)


def test_a_scripted_transposed_convolution():
    """Tracing records `_convolution` instead."""
    Local(scripted(nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, 2)), [INPUTS["image"](2)]).matches(INPUTS["image"](3))


def test_windows_and_frequencies_of_any_length():
    file = from_source(
        "n = x.size(0)\n"
        "windows = torch.hamming_window(n), torch.blackman_window(n, False), torch.bartlett_window(n, True)\n"
        "return windows, torch.ops.aten.fft_fftfreq(n, 0.1), torch.ops.aten.fft_rfftfreq(n)"
    )
    Local(file, [torch.ones(6)]).matches(torch.ones(9)).matches(torch.ones(1))


def test_a_kernel_for_each_row():
    """Tracing records the number of groups as a constant."""
    file = from_source(
        "rows, n = x.flatten(0, 1)[None], x.size(0)\n"
        "plain = torch.conv2d(rows, kernels, kernels[:, 0, 0, 0], groups=n)\n"
        "return plain, torch.conv_transpose2d(rows, kernels.flatten(0, 1)[:, None], stride=2, groups=2 * n)",
        "x, kernels",
    )
    sets = [(torch.randn(n, 2, 4 + n, 5), torch.randn(n, 2, 3, 3)) for n in (2, 5, 1)]
    Local(file, sets[0]).matches(*sets[1]).matches(*sets[2])


def test_resizing_to_a_computed_size():
    file = from_source(
        "h, w = x.size(2), x.size(3)\n"
        "size = [6, int(6 * w / h)] if h <= w else [int(6 * h / w), 6]\n"
        "scale = float(9 / torch.tensor(x.shape[2:]).max())\n"
        "return torch.ops.aten._upsample_bicubic2d_aa(x, size, False, None), torch.ops.aten.upsample_bilinear2d(x, None, False, [scale, scale])"
    )
    local = Local(file, [torch.randn(1, 2, 9, 12)])
    for size in (20, 7), (6, 6), (4, 9):
        local.matches(torch.randn(2, 3, *size))


def test_nearest_neighbours_follow_both_of_pytorchs_kernels():
    converts(
        lambda x: F.interpolate(x, scale_factor=2.15), *(torch.randn(1, 1, *size) for size in ((9, 8), (6, 5), (6, 70)))
    )


def test_antialiasing_to_one_column_is_refused_while_pytorch_gets_it_wrong():
    def halved(x):
        return F.interpolate(x, scale_factor=0.4, mode="bilinear", antialias=True)

    x = torch.randn(1, 1, 21, 3)
    assert not halved(x).allclose(halved(x.mT).mT, atol=1e-3)
    with pytest.raises(GraphferryError, match="one pixel wide"):
        converts(halved, torch.randn(1, 1, 9, 8), x)


def test_offsets_past_the_data_are_refused_by_both_runtimes():
    file = from_source("return torch.segment_reduce(x, 'sum', offsets=ends)", "x, ends")
    x, ends = torch.randn(6, 2), torch.tensor([0, 2, 6])
    with pytest.raises(GraphferryError, match="out of range"):
        Local(file, [x, ends]).matches(x[:5], ends - 1 + (ends == 0))(x[:5], ends)
    with pytest.raises(GraphferryError, match=r"PyTorch itself cannot run.*out of range"):
        Local(file, [x[:5], ends])


def test_a_scripted_encoder_with_a_padding_mask():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding)

    def inputs(*lengths):
        return torch.randn(len(lengths), max(lengths), 4), torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]

    Local(scripted(Encoder().eval()), inputs(5, 3)).matches(*inputs(2, 7, 4))


def test_every_rule_has_a_case(request):
    if sum(item.module is request.module for item in request.session.items) < len(ROWS):
        pytest.skip("only some of the cases were selected")
    rules = [rule for rule in (*RULES.values(), *COMPLEX_RULES.values()) if family_of(rule) != "quantised"]
    missing = {written(rule) for rule in rules} - followed
    # A saved file drops calls that have no result, so only PyTorch's decompositions reach these.
    assert {code.co_name for code in missing} <= {"assert_async", "assert_scalar", "hints_for_the_compiler"}
