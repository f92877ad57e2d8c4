"""Zips and TorchServe archives around a PyTorch file, and the text that a file carries beside its program."""

import io
import json
import zipfile
from contextvars import copy_context

import numpy as np
import onnx
import pytest
import torch

from engine.convert.pipeline import convert
from engine.errors import GraphferryError
from engine.sandbox.limits import current_settings
from engine.settings import EngineSettings
from engine.tensors.protobuf import field
from tests.app.routes.test_wrong_files import torch_saved
from tests.support.models import Mlp, mlp_file, one_node, traced
from tests.support.onnx_models import zipped
from tests.support.parity import assert_same, pytorch_results, refusal, warning_codes
from tests.support.service import succeeded

X = torch.tensor([[1.0, -2.0, 3.0, 0.5]])
TEXTS = {"config.txt": '{"stride": 32, "names": {"0": "<b>猫</b>"}}\r\n', "labels/empty.txt": ""}


def mar(files, **model):
    return zipped({**files, "MAR-INF/MANIFEST.json": json.dumps({"runtime": "python", "model": model})})


def with_extra_files(file, extra_files):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.load(io.BytesIO(file)), saved, _extra_files=extra_files)
    return saved.getvalue()


def exported(**options):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(torch.nn.ReLU(), (X,)), saved, **options)
    return saved.getvalue()


def properties(service, model):
    download = onnx.load_from_string(service.client.get(f"/models/{model['id']}/onnx").content)
    onnx.checker.check_model(download)
    return {entry.key: entry.value for entry in download.metadata_props}


@pytest.mark.parametrize(
    ("entries", "runtime"),
    [
        ({"net/net.pt": mlp_file(), "__MACOSX/net/._net.pt": b"\0\5\26\7", "net/.DS_Store": b"\0", "net/": b""}, "auto"),
        ({"modèle\\weights.bin": mlp_file(), "modèle\\other.npz": zipped({"x.npy": b""})}, "torch"),
        ({"net.pt": mlp_file(), "state.pth": torch_saved(Mlp().state_dict())}, "torch"),
    ],
    ids=["macOS", "Windows", "beside a state_dict"],
)  # fmt: skip
def test_a_zip_around_one_file_is_that_model(service, entries, runtime):
    model = succeeded(service.convert(zipped(entries), runtime=runtime))
    assert (model["source"]["format"], model["warnings"]) == ("torchscript", [])
    assert_same(service.outputs(model, [X.numpy()]), pytorch_results(mlp_file(), [X]))
    service.client.delete(f"/models/{model['id']}")


def test_a_torchserve_archive_gives_its_manifest_s_file_without_its_handler(service):
    files = {"a.pt": mlp_file(1), "b.pt": with_extra_files(mlp_file(), TEXTS), "handler.py": "raise SystemExit"}
    model = succeeded(service.convert(mar(files, serializedFile="b.pt", handler="handler.py")))
    assert (warning_codes(model), model["metadata"]) == (["handler_ignored", "inputs_inferred"], TEXTS)
    assert "'handler.py' is not applied" in model["warnings"][0]["detail"]
    assert_same(service.outputs(model, [X.numpy()]), pytorch_results(mlp_file(), [X]))
    gradient = succeeded(service.client.post(f"/models/{model['id']}/gradient"))
    assert gradient["metadata"] == properties(service, gradient) == properties(service, model) == TEXTS


def test_a_header_is_written_at_the_traced_sizes_of_a_zipped_file(service):
    model = succeeded(service.convert(zipped({"net.pt": traced(torch.nn.ReLU(), torch.ones(2, 37))})))
    assert "37" in service.client.get(f"/models/{model['id']}/cpp").raise_for_status().text


REFUSED = {
    "several": (zipped({"a.pt": mlp_file(), "b.pt": mlp_file(1)}), 422, "invalid_model", "2 PyTorch files ('a.pt', 'b.pt')"),
    "eager": (mar({"w.pth": torch_saved(Mlp().state_dict()), "net.py": ""}, serializedFile="w.pth", modelFile="net.py"), 422, "not_a_model", "eager model", "'w.pth' is a state_dict"),
    "state_dict": (zipped({"w.pth": torch_saved(Mlp().state_dict(), legacy=True)}), 422, "not_a_model", "In the zip, 'w.pth' is a state_dict"),
    "cut off": (zipped({"net.pt": mlp_file()[:-200]}), 422, "invalid_model", "truncated"),
    "twice zipped": (zipped({"net.zip": zipped({"net.pt": mlp_file()})}), 422, "not_a_model", "around another, 'net.zip'"),
}  # fmt: skip


@pytest.mark.parametrize("kind", REFUSED)
def test_an_archive_without_one_program_is_refused_with_the_cause(service, kind):
    content, status, code, *words = REFUSED[kind]
    detail = refusal(service.convert(content), status, code)
    assert all(word in detail for word in words), detail


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_limit_on_expansion_covers_both_layers(tmp_path, compression):
    inner = zipped({"m/constants.pkl": b"", "m/data.pkl": bytes(2 << 20)}, compression)
    (tmp_path / "upload").write_bytes(zipped({"net.pt": inner}))
    context = copy_context()
    context.run(current_settings.set, EngineSettings(max_expanded_mb=8))
    with pytest.raises(GraphferryError, match="--max-expanded-mb"):
        context.run(convert, tmp_path / "upload")


@pytest.mark.parametrize("fields", [{"precision": "float16"}, {"runtime": "torch"}], ids=str)
def test_extra_files_that_are_text_become_metadata(service, fields):
    file = with_extra_files(
        mlp_file(), TEXTS | {"scaler.bin": b"\x80\x03", "zeros": bytes(4), "vocab": "a" * (5 << 20)}
    )
    model = succeeded(service.convert(file, **fields))
    assert model["metadata"] == succeeded(service.client.get(f"/models/{model['id']}"))["metadata"] == TEXTS
    assert warning_codes(model)[-1] == "metadata_omitted"
    assert all(repr(name) in model["warnings"][-1]["detail"] for name in ("scaler.bin", "zeros", "vocab"))
    if model["runtime"] != "torch":
        assert properties(service, model) == TEXTS


def test_a_zipped_pt2_file_keeps_its_extra_files(service):
    model = succeeded(service.convert(zipped({"net.pt2": exported(extra_files=TEXTS)})))
    assert (model["source"]["format"], model["metadata"], properties(service, model)) == ("pt2", TEXTS, TEXTS)


@pytest.mark.parametrize("fields", [{}, {"opset": 21, "precision": "int8"}], ids=str)
def test_an_onnx_file_keeps_its_properties(service, mlp, fields):
    proto = onnx.load_from_string(one_node("MatMul", "float32", ["n", 32], np.eye(32, dtype=np.float32), opset=13))
    onnx.helper.set_model_props(proto, TEXTS)
    model = succeeded(service.convert(proto.SerializeToString(), **fields))
    assert (model["metadata"], properties(service, model), mlp["metadata"]) == (TEXTS, TEXTS, {})


def test_a_property_that_is_not_text_does_not_stop_an_onnx_file(service):
    binary = field(14, field(1, b"blob") + field(2, b"\0\1"))
    model = succeeded(service.convert(one_node("Relu", "float32", [2]) + binary))
    assert (model["metadata"], warning_codes(model)) == ({}, ["metadata_omitted"])
