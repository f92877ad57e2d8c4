"""A sequence's state stays on the device."""

import numpy as np
import torch
from torch import nn

from engine.backends.state import STEPS, StatePlan
from engine.convert.declared_state import declared_state
from engine.worker.sequences import SequenceSession
from tests.support.gpu import build
from tests.support.models import scripted


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 2))

    def forward(self, x, past):
        self.total += x
        present = torch.cat([past, x.exp()])
        return present.sum(0) + self.total, present


def test_state_is_kept_in_the_backend_s_own_tensors(tmp_path, runtime, device):
    (path := tmp_path / "model.pt").write_bytes(scripted(Cache()))
    built, reference, states = build(path, (torch.ones(1, 2), torch.ones(3, 2)), runtime), Cache(), {}
    plan = StatePlan.of(built.description | declared_state(built.description, {"past": 1}, []))
    session, past = SequenceSession(built.session(device), plan, states), torch.zeros(0, 2)
    for step, x in enumerate(torch.randn(4, 1, 2)):
        inputs = {"x": x.numpy(), STEPS: np.array([[step, step + 1]])} | ({} if step else {"past": past.numpy()})
        expected, past = reference(x, past)
        for _ in range(2):  # a second attempt finds the state unchanged
            results = session.run(dict(inputs), ["output_0", "output_1"])
            np.testing.assert_allclose(results["output_0"], expected, 1e-5, 1e-5)
            np.testing.assert_allclose(results["output_1"], past, 1e-5, 1e-5)
    assert results[STEPS].tolist() == [4 * (2 + 8)]
    assert not any(isinstance(value, np.ndarray) for value in states[4].values())
