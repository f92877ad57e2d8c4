import itertools
import json
import os
import signal
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from engine.backends.onnxruntime.optimised_cache import CACHED_GRAPH, load_from_cache, save_to_cache
from engine.backends.onnxruntime.session import Session
from engine.convert.cpu_cache import write_cpu_cache
from engine.optimise.fusion.residuals import tie_residuals
from engine.optimise.winograd import layers, rewrite, trial
from engine.optimise.winograd.layers import BLOCKED, find_layers
from engine.optimise.winograd.rewrite import save_weights, with_winograd
from tests.support.models import one_node, traced
from tests.support.parity import Local

SIDE = 3


def conv(inputs=128, outputs=128, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, **{"padding": 1} | options)


class Blocks(nn.Module):
    """Every residual and activation that ONNX Runtime fuses into a convolution, and channel counts that it pads."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([conv(), conv(), conv(bias=False), conv(128, 140), conv(140, 128, bias=False)])

    def forward(self, x):
        a, b, c, d, e = self.convs
        first = a(x).relu()
        x = nn.functional.leaky_relu(b(first) + first, 0.3)
        x = c(x) + x
        return e(nn.functional.relu6(4 * d(x).sigmoid() - 1)) * first


class Cached:
    def __init__(self, module, folder, shape=("n", 128, "h", "w")):
        example = [torch.randn([axis if isinstance(axis, int) else 6 for axis in shape])]
        graph = Local(traced(module.eval(), *example), example, signature=[{"shape": list(shape)}]).onnx
        self.module, self.folder = module, folder
        self.plain = Session(graph, threads=1, configure=partial(save_to_cache, folder=folder))
        self.model = onnx.load(folder / CACHED_GRAPH, load_external_data=False)
        if not any(node.domain == BLOCKED for node in self.model.graph.node):
            pytest.skip("ONNX Runtime has no blocked convolutions for this CPU")
        self.layers = find_layers(self.model, folder)

    def winograd(self):
        tie_residuals(self.model.graph)
        graph = with_winograd(
            self.model, [(layer, SIDE) for layer in self.layers], save_weights(self.layers, self.folder)
        )
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            return Session(graph, threads=1, optimise=False, configure=partial(load_from_cache, folder=descriptor))  # fmt: skip
        finally:
            os.close(descriptor)


def run(session, x):
    (y,) = session.run({session.native.get_inputs()[0].name: x}).values()
    return y


def image(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    torch.manual_seed(0)
    cached = Cached(Blocks(), tmp_path_factory.mktemp("blocks"))
    assert len(cached.layers) == 5
    return cached, cached.winograd()


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    cached = Cached(conv(), tmp_path_factory.mktemp("single"))
    return cached, cached.winograd()


@pytest.mark.parametrize("rows, height, width", [(1, 3, 3), (1, 4, 4), (3, 7, 10), (2, 6, 5), (1, 3, 33)])
def test_winograd_matches_pytorch(blocks, rows, height, width):
    (cached, winograd), x = blocks, image(rows, 128, height, width)
    for _ in range(2):  # the second run follows a plan of the first one's memory
        np.testing.assert_allclose(run(winograd, x), cached.module(torch.tensor(x)).detach(), atol=1e-5)
    assert not np.array_equal(run(winograd, x), run(cached.plain, x)), "Winograd rounds differently"


@pytest.mark.parametrize("shape", [(0, 128, 4, 4), (2, 128, 1, 1), (1, 128, 2, 9), (1, 128, 9, 2)])
def test_a_small_input_uses_the_direct_kernel(blocks, shape):
    cached, winograd = blocks
    np.testing.assert_array_equal(run(winograd, image(*shape)), run(cached.plain, image(*shape)), strict=True)


def test_a_large_input_uses_the_direct_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_MAX_ELEMENTS", 256 * 5 * 5)
    cached = Cached(conv(128, 256), tmp_path)
    winograd, inputs = cached.winograd(), [image(1, 128, side, side) for side in (4, 5)]
    assert [np.array_equal(run(winograd, x), run(cached.plain, x)) for x in inputs] == [False, True]


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 3e38])
def test_an_extreme_image_gets_the_plain_answer_and_changes_no_other(single, value):
    (cached, winograd), x = single, image(3, 128, 6, 7)
    before = run(winograd, x)
    x[1, 5, 2, 2] = value
    x[1, 5, 3, 3] = value if np.isfinite(value) else 0
    after = run(winograd, x)
    np.testing.assert_array_equal(after[1], run(cached.plain, x)[1])
    np.testing.assert_array_equal(after[::2], before[::2])


def test_a_large_pixel_reaches_only_its_own_windows(single):
    (_, winograd), x = single, image(1, 128, 8, 8)
    before = run(winograd, x)
    for at in (3, 4):
        (changed := x.copy())[0, :, at, at] = 1e15
        is_reached = (run(winograd, changed) != before).any((0, 1))
        assert np.argwhere(is_reached).tolist() == [[at + down, at + right] for down in (-1, 0, 1) for right in (-1, 0, 1)]  # fmt: skip


def weighted(change):
    layer = conv()
    layer.weight.data = change(layer.weight.data)
    return layer


def test_other_convolutions_stay_as_they_are(tmp_path):
    one_tap = nn.functional.one_hot(torch.arange(128 * 128) % 9).reshape(128, 128, 3, 3)
    others = [
        conv(padding=(1, 2)), conv(dilation=2), conv(groups=2), conv(size=(3, 1)), conv(128, 64), conv(64, 128),
        conv(padding=0), conv(stride=2), weighted(torch.tril), weighted(lambda weight: weight * one_tap),
        weighted(lambda weight: weight * 1e12), weighted(lambda weight: weight * torch.tensor([100, 1, 1])),
        weighted(lambda weight: torch.cat([weight[:-1], weight[-1:].tril()])),
        weighted(lambda weight: torch.cat([weight[:, :-1], weight[:, -1:].tril()], 1)),
    ]  # fmt: skip
    cached = Cached(nn.Sequential(*others), tmp_path, ("n", 128, 12, 12))
    assert cached.layers == []


def test_a_shared_weight_is_transformed_once_and_the_rest_stop_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite, "_MAX_BYTES", 3 << 19)
    cached, x = Cached(nn.Sequential(*[conv()] * 3, conv()), tmp_path), image(1, 128, 5, 4)
    np.testing.assert_allclose(run(cached.winograd(), x), run(cached.plain, x), atol=1e-5)
    assert (len(cached.layers), (tmp_path / "tiles").stat().st_size) == (4, 1 << 20)


@pytest.mark.usefixtures("single")  # for its skip
@pytest.mark.parametrize(
    "height, ending, uses_winograd",
    [
        ("h", None, True),
        (40, None, True),
        (39, None, False),
        (60, None, False),
        ("h", lambda build, layer, sums: build.add("Neg", sums), False),
        ("h", lambda *_: os.kill(os.getpid(), signal.SIGKILL), False),
    ],
)
def test_a_build_gets_winograd_only_where_it_would_run_and_is_right(
    tmp_path, monkeypatch, height, ending, uses_winograd
):
    shape = ["n", 256, height, 40]
    (tmp_path / "model.onnx").write_bytes(one_node("Conv", "float32", shape, image(256, 256, 3, 3), pads=[1] * 4))
    (tmp_path / "model.json").write_text(json.dumps({"inputs": [{"name": "x", "dtype": "float32", "shape": shape}]}))
    monkeypatch.setattr(trial, "_min_side", lambda layer: 40)  # more than a free axis has in the synthetic input
    monkeypatch.setattr(layers, "_MAX_ELEMENTS", 256 * 50 * 40)
    monkeypatch.setattr(rewrite, "epilogue", ending or rewrite.epilogue)
    write_cpu_cache(tmp_path)
    names = {path.name for path in tmp_path.glob("cpu-*/*")}
    assert names == {"model.onnx", "weights", *(("tiled.onnx", "tiles") if uses_winograd else ())}


@pytest.mark.parametrize("ratios, winner", [([0.5, 0.5], 0), ([1, 0.5], 1), ([1, 0.99], None)])
def test_winograd_is_used_from_the_size_at_which_it_was_faster(single, monkeypatch, ratios, winner):
    ratio_at, is_winograd = {}, itertools.cycle([True, False])

    def seconds(_session, sample):
        if (side := sample["x"].shape[2]) not in ratio_at:
            ratio_at[side] = ratios[len(ratio_at)]
        return ratio_at[side] if next(is_winograd) else 1

    monkeypatch.setattr(trial, "_seconds", seconds)
    sides = [side for _, side in trial.min_sides(single[0].layers * 2, {})]
    assert sides == ([] if winner is None else [sorted(ratio_at)[winner]] * 2)


def test_winograd_is_not_used_if_its_result_differs(single, monkeypatch):
    monkeypatch.setattr(trial, "_GAIN", np.inf)
    monkeypatch.setattr(trial, "epilogue", lambda build, layer, sums: build.add("Neg", sums))
    assert trial.min_sides(single[0].layers, {}) == []
