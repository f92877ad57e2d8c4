from pathlib import Path

import orjson
import torch
from torch import nn

from tests.support.models import traced
from tests.support.parity import assert_same, pytorch_results
from tests.support.service import succeeded


def test_a_build_holds_the_verdict_and_the_fused_graph_and_its_download_is_standard(service):
    file = traced(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8))
    model, x = succeeded(service.convert(file)), torch.randn(3, 7, 8)
    assert_same(service.outputs(model, [x.numpy()]), pytorch_results(file, [x]))
    assert b"com.microsoft" not in service.client.get(f"/models/{model['id']}/onnx").content
    command = service.process.args
    (build,) = Path(command[command.index("--data-dir") + 1], "models", model["id"]).glob("build-*")
    assert orjson.loads((build / "model.json").read_bytes())["batching"]["possible"]
    assert b"MultiHeadAttention" in (build / "served.onnx").read_bytes()
