import gzip
import io
import pickle
import tarfile

import numpy as np
import onnx
import pytest
import torch
from sklearn.linear_model import LinearRegression

from engine.convert.formats.detect import detect_format
from engine.tensors.protobuf import field
from tests.support.models import Mlp, mlp_file, one_node
from tests.support.onnx_models import zipped
from tests.support.parity import Local, refusal
from tests.support.service import npz, succeeded

RELU = one_node("Relu", "float32", ["n", 2])
EXPORT = "torch.export.save(torch.export.export(model.eval(), "
GRAPH_DEF = field(1, field(1, b"x") + field(2, b"Placeholder")) + field(4, field(1, 1882))
SAVED_MODEL = field(1, 1) + field(2, field(1, field(4, b"serve")) + field(2, GRAPH_DEF))


def torch_saved(thing, legacy=False):
    file = io.BytesIO()
    torch.save(thing, file, _use_new_zipfile_serialization=not legacy)
    return file.getvalue()


def checkpoint():
    model = Mlp()
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 4)).sum().backward()
    optimiser.step()
    return {"epoch": 3, "optimizer": optimiser.state_dict(), "loss": torch.tensor(0.5), "net": model.state_dict()}


def tarred():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return file.getvalue()


NOT_MODELS = {
    **{
        f"{name}{' legacy' * legacy}": (torch_saved(thing, legacy), *words)
        for legacy in (False, True)
        for name, (thing, *words) in {
            "state_dict": (Mlp().state_dict(), "is a state_dict", "model.load_state_dict(torch.load(", EXPORT),
            "checkpoint": (checkpoint(), "is a training checkpoint", "'epoch'", "weights_only=False)['net'])", EXPORT),
            "checkpoint of a module": ({"model": Mlp(), "epoch": 1}, "training checkpoint", "model = torch.load("),
            "nested checkpoint": ({"run": {"step": 1, "ema": Mlp().state_dict()}}, "training checkpoint", "['run']['ema'])"),
            "whole model": (Mlp(), "pickled whole model ('tests.support.models.Mlp')", "weights_only=False", EXPORT),
            "tensor": (torch.ones(2), "a lone tensor", "numpy.save"),
        }.items()
    },
    "plain pickle of a model": (pickle.dumps(Mlp()), "pickled whole model", EXPORT),
    "scikit-learn": (pickle.dumps(LinearRegression()), "LinearRegression", "skl2onnx.to_onnx("),
    "other pickle": (pickle.dumps({"a": 1}), "a Python pickle"),
    "empty": (b"", "empty (0 bytes)"),
    "safetensors": (b'\x18\0\0\0\0\0\0\0{"__metadata__":{}}     ', "safetensors.torch.load_file(", EXPORT),
    "safetensors that starts like a zip": (b'PK\0\0\0\0\0\0{"w":', "safetensors file"),
    "LFS": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS pointer", "git lfs pull"),
    "LFS in a zip": (zipped({"m.onnx": b"version https://git-lfs.github.com/spec/v1\n"}), "in the zip is a Git LFS"),
    "HTML": (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML", "urlretrieve("),
    "HTML in UTF-16": ("<html>".encode("utf-16"), "HTML"),
    "JSON": (b'{"error": "Invalid token"}', "JSON"),
    "Python": (b"# the net\nimport torch\n", "Python source", EXPORT),
    "ONNX as text": (str(onnx.load_from_string(RELU)).encode(), "ONNX written as text", "onnx.save("),
    "SavedModel": (SAVED_MODEL, "TensorFlow SavedModel", "tf2onnx.convert --saved-model"),
    "SavedModel zip": (zipped({"m/saved_model.pb": SAVED_MODEL, "m/variables/v.index": b""}), "TensorFlow SavedModel"),
    "GraphDef": (GRAPH_DEF, "TensorFlow GraphDef", "tf2onnx.convert --graphdef"),
    "TFLite": (b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite", "tf2onnx.convert --tflite"),
    "h5": (b"\x89HDF\r\n\x1a\n\0\0", "Keras", "load_model('model.h5').export("),
    "keras": (zipped({"config.json": "{}", "model.weights.h5": b"\x89HDF"}), "Keras", "load_model('model.keras')"),
    "GGUF": (b"GGUF\x03\0\0\0", "GGUF", "gguf_file=", EXPORT),
    "Core ML": (field(1, 4) + field(2, field(1, field(1, b"x"))), "Core ML", EXPORT),
    "ORT": (b"\x14\0\0\0ORTM", ".ort format"),
    "ExecuTorch": (b"\x14\0\0\0ET12", "ExecuTorch"),
    "TensorRT": (b"ftrt\0\0\0\0", "TensorRT"),
    "OpenVINO": (b'<?xml version="1.0"?>\n<net name="m">', "OpenVINO"),
    "npz": (npz([np.ones(2)]), "NumPy arrays", "'example'"),
    "gzip": (gzip.compress(RELU), "gzip", "gunzip"),
    "tar": (tarred(), "tar archive"),
    "zeros": (bytes(999), "unfinished download"),
    "other zip": (zipped({"readme": "hello"}), "'readme'"),
    "text": (b'"hello,\nworld"', "no model that is known", "hello"),
}  # fmt: skip


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_a_wrong_file_is_named_with_the_way_to_a_right_one(service, kind):
    content, *words = NOT_MODELS[kind]
    detail = refusal(reply := service.convert(content), 422, "not_a_model")
    assert all(word in detail for word in words), detail
    snippet = reply.json().get("snippet", "")
    assert "\0" not in detail + snippet
    assert (EXPORT in snippet) == (EXPORT in detail)
    if "(" in snippet:
        compile(snippet, kind, "exec")


def test_the_snippet_for_weights_makes_a_model_that_takes_any_batch(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained, x = Mlp(), torch.rand(5, 4)
    snippet = service.convert(weights := torch_saved(trained.state_dict())).json()["snippet"]
    exec(snippet, {"torch": torch, "FILE": io.BytesIO(weights), "model": Mlp(), "batch_of_two": x[:2]})
    local = Local((tmp_path / "model.pt2").read_bytes())
    for rows in (x[:1], x):
        np.testing.assert_allclose(local(rows)[0], trained(rows).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "content",
    [mlp_file()[:-200], mlp_file()[:3], RELU[:30], RELU[:2], RELU[:-3], zipped({"m.onnx": RELU})[:-9], zipped({"m.onnx": RELU[:30]})],
    ids=range(7),
)  # fmt: skip
def test_a_cut_off_download_is_named_and_the_next_request_works(service, mlp, content):
    assert "truncated" in refusal(service.convert(content), 422, "invalid_model")
    assert service.infer(mlp, [np.ones((1, 4), np.float32)]).status_code == 200


def test_a_pickle_is_never_run(service, tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    for content in (pickle.dumps(Touches()), torch_saved(Touches()), torch_saved(Touches(), legacy=True)):
        assert "never unpickled" in refusal(service.convert(content), 422, "not_a_model")
    assert not (tmp_path / "ran").exists()


def test_a_lite_interpreter_file_is_torchscript(service):
    lite = torch.jit.load(io.BytesIO(mlp_file()))._save_to_buffer_for_lite_interpreter()
    assert succeeded(service.convert(lite, npz([np.ones((2, 4), np.float32)])))["source"]["format"] == "torchscript"


def test_an_exported_program_is_recognised(tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path / "model.pt2")
    assert detect_format(tmp_path / "model.pt2") == "pt2"
