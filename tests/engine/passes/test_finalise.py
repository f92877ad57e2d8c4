import os
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx import numpy_helper

from engine.backends.onnxruntime.session import DATA_FILE, OnnxFiles, Session
from engine.passes import finalise
from engine.tensors.torch_arrays import to_array
from tests.support.models import traced
from tests.support.onnx_models import converted, run


def test_past_the_limit_every_weight_goes_to_a_data_file(monkeypatch, tmp_path):
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]> test (float[301] x, bool c) => (float[301] y) {
            k = Constant <value = float[1] {0}> ()
            h = Sum(x, k, w)
            y = If (c) <then_branch = a () => (float[301] t) { t = Mul(h, inner) },
                        else_branch = b () => (float[301] e) { e = Neg(h) }>
        }
    """)
    k, w, inner, x = np.random.default_rng(0).random((4, 301), np.float32)
    proto.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(k))
    proto.graph.initializer.append(numpy_helper.from_array(w, "w"))
    proto.graph.node[2].attribute[0].g.initializer.append(numpy_helper.from_array(inner, "inner"))
    model = ir.from_proto(proto)
    assert finalise.serialise(model).weights is None

    monkeypatch.setattr(finalise, "ONE_FILE_LIMIT", 3000)
    files = finalise.serialise(model)
    assert len(files.graph) < x.nbytes
    np.testing.assert_array_equal(model.graph.initializers["w"].const_value.numpy(), w)

    (tmp_path / "model.onnx").write_bytes(files.graph)
    shutil.copy(files.weights.name, tmp_path / DATA_FILE)
    with os.fdopen(os.dup(files.weights.fileno()), "rb") as descriptor:
        files.weights.close()
        session = Session(OnnxFiles(files.graph, descriptor))
    feed = {"x": x, "c": np.array(True)}
    stock = ort.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    for result in (session.run(feed)["y"], stock.run(None, feed)[0]):
        np.testing.assert_allclose(result, (x + k + w) * inner, rtol=1e-6)


def test_a_transposed_weight_reaches_the_data_file_without_a_lasting_copy(monkeypatch):
    monkeypatch.setattr(finalise, "ONE_FILE_LIMIT", 1000)
    layer, x = torch.nn.Linear(24, 32).requires_grad_(False), torch.randn(2, 3, 24)
    assert np.shares_memory(to_array(layer.weight.t()), layer.weight.numpy())
    model = converted(traced(layer, x))
    assert model.onnx.weights is not None
    np.testing.assert_allclose(run(model, input=x.numpy())["output"], layer(x), atol=1e-5)
