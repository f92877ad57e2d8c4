import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from engine.backends.onnxruntime.session import Session
from engine.optimise.fusion.residuals import tie_residuals
from tests.support.models import traced
from tests.support.parity import Local


class Blocks(nn.Module):
    """The first residual is needed again after its sum, and the last is of another size."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(7))
        self.pool = nn.MaxPool2d(2)

    def forward(self, x):
        a, b, c, d, e, f, g = self.convs
        first = a(x).relu()
        x = (c(b(first).relu()) + first).relu()
        x = (d(x.sigmoid()) + x).relu()
        x = self.pool(x) + self.pool(e(first * x))
        return g(f(x).relu()) + x


@pytest.fixture(scope="module")
def optimised(tmp_path_factory):
    module, example, path = Blocks().eval(), [torch.randn(2, 16, 8, 6)], tmp_path_factory.mktemp("tied") / "model.onnx"
    local = Local(traced(module, *example), example, signature=[{"shape": ["n", 16, "h", "w"]}])
    Session(local.onnx, configure=lambda options: setattr(options, "optimized_model_filepath", str(path)))
    model = onnx.load(path)
    if not any(node.domain == "com.microsoft.nchwc" for node in model.graph.node):
        pytest.skip("ONNX Runtime has no blocked convolutions for this CPU")
    return module, model


def tied(model):
    tie_residuals((model := onnx.load_from_string(model.SerializeToString())).graph)
    return model


@pytest.mark.parametrize("shape", [(1, 16, 2, 2), (3, 16, 9, 14)])
def test_tied_residuals_give_the_same_answers(optimised, shape):
    module, model = optimised
    session, x = Session(tied(model).SerializeToString(), optimise=False), torch.randn(shape)
    for _ in range(2):  # the second run follows a plan of the first one's memory
        (got,) = session.run({"x": x.numpy()}).values()
        np.testing.assert_allclose(got, module(x).detach().numpy(), atol=1e-5)


def test_onnx_runtime_copies_a_residual_unless_it_is_tied(optimised, tmp_path):
    def allocated(model):
        """By each convolution that has a residual, in bytes."""
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        session.run(None, {"x": np.ones((1, 16, 8, 8), np.float32)})
        events = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text())]
        sums = [each for each in events if each.get("op_name") == "Conv" and len(each["input_type_shape"]) == 4]
        return [int(each["mem_in_use_delta"]) for each in sums]

    plain, with_ties = allocated(optimised[1]), allocated(tied(optimised[1]))
    assert all(plain) and 0 in with_ties
    assert with_ties[0], "the first residual is still needed"
