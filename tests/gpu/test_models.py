"""What a GPU's worker runs, in this process."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from engine.backends.probes import probes_from_bytes
from engine.torch_private import tree_leaves
from tests.gpu.cases import FOUNDING, HARD, normal, trace
from tests.support.gpu import build

CASES = FOUNDING | HARD
ROWS = (2, 5, 1, 3, 3, 3, 3, 3, 3, 20)
"""The size that comes again is recorded, proven and replayed."""


def opened(folder, make, draw, runtime, device, precision=None, is_random=False):
    example, path = draw(4), folder / "model.pt"
    path.write_bytes(make(*example))
    built = build(path, example, runtime, precision)
    session, reference = built.session(device), torch.jit.load(path)
    assert session.device == device
    probes, tolerance = probes_from_bytes(Path(built.servable.files["probes"]).read_bytes())
    if not is_random:  # the check at load must not send a model that is right to the CPU
        assert not any(probe.differences(session.run(probe.inputs()), tolerance) for probe in probes)

    def both(rows):
        given = draw(rows)
        with torch.no_grad():
            expected = [tensor.numpy() for tensor in tree_leaves(reference(*given))]
        return tree_leaves(list(session.run(session.stage(built.feed(given))).values())), expected

    return session, both


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_answer_of_pytorch_on_the_cpu(tmp_path, runtime, device, name):
    _, both = opened(tmp_path, *CASES[name], runtime, device)
    for rows in ROWS:
        for got, expected in zip(*both(rows), strict=True):
            tolerance = 4e-3 if expected.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True, err_msg=f"{rows} rows")


@pytest.mark.parametrize("name", ["classifier", "encoder"])
def test_graphs_are_replayed(tmp_path, runtime, device, name):
    session, both = opened(tmp_path, *HARD[name], runtime, device)
    for _ in range(10):
        np.testing.assert_allclose(*both(1), 1e-4, 1e-4)
    assert session.graph_cache.replayed >= 5


def test_rrelu_in_training_mode_draws_afresh_in_every_call(tmp_path, runtime, device):
    make, draw = trace(lambda x: torch.rrelu(x, training=True)), lambda n: (-torch.ones(n, 500),)
    _, both = opened(tmp_path, make, draw, runtime, device, is_random=True)
    slopes = -np.array([both(2)[0][0] for _ in range(8)])
    assert 1 / 8 - 1e-6 <= slopes.min() < 0.13 and 0.33 < slopes.max() <= 1 / 3 + 1e-6
    assert (slopes[1:] != slopes[:-1]).mean() > 0.99


@pytest.mark.parametrize(("precision", "bound"), [(None, 2e-5), ("tf32", 2e-3), ("float16", 4e-3), ("int8", 4e-2)])
def test_only_the_precision_that_was_asked_for_is_lost(tmp_path, runtime, device, precision, bound):
    """TF32's error here is about 3e-4, so the first row shows that it is off."""
    if runtime == "torch" and precision in ("float16", "int8"):
        pytest.skip(f"PyTorch runs the original file, which has no {precision} form.")
    make = trace(lambda conv, head, x: head(conv(x).flatten(1)), lambda: [nn.Conv2d(32, 32, 3), nn.Linear(1152, 64)])
    _, both = opened(tmp_path, make, normal(32, 8, 8), runtime, device, precision)
    for rows in (16,) * 6 + (300,):
        (got,), (expected,) = both(rows)
        assert np.linalg.norm(got - expected) < bound * np.linalg.norm(expected)
