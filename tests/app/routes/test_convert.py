import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

from tests.support.models import Mlp, countdown_file, mlp_file, one_node, onnx_file, port, saved, scripted, traced
from tests.support.parity import assert_same, op_types, pytorch_results, refusal
from tests.support.service import npz, succeeded


def test_a_traced_file_is_a_whole_request(service, mlp):
    assert mlp["source"] == {
        "format": "torchscript",
        "sha256": hashlib.sha256(mlp_file()).hexdigest(),
        "bytes": len(mlp_file()),
    }
    assert mlp["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 4]}]
    assert mlp["outputs"] == [{"name": "output", "dtype": "float32", "shape": ["batch", 3]}]
    assert (mlp["runtime"], mlp["graph"]["opset"], mlp["warnings"]) == ("onnxruntime", 21, [])
    assert mlp["verification"]["status"] == "passed"
    assert mlp["verification"]["runs"] > 5
    prelu = mlp["graph"]["nodes"][1]
    assert (prelu["op_type"], prelu["inputs"][1]) == ("PRelu", "act.weight")
    assert prelu["source"] == {"op": "aten::prelu", "module": "act"}
    assert {"name": prelu["outputs"][0], "dtype": "float32", "shape": ["batch", 8]} in mlp["graph"]["values"]
    x = torch.randn(7, 4)
    assert_same(service.outputs(mlp, [x.numpy()]), pytorch_results(mlp_file(), [x]))


def test_the_id_depends_on_bytes_and_options_alone(service, mlp):
    assert succeeded(service.convert(mlp_file(), name="other", runtime="auto", opset=""))["id"] == mlp["id"]
    assert succeeded(service.convert(mlp_file(), opset=20))["id"] != mlp["id"]
    spellings = ('[{"dtype": "float32", "shape": [null, 4]}]', '\ufeff[ {"shape": [-1, "4"], "dtype": "FP32"} ]')
    assert len({succeeded(service.convert(mlp_file(), signature=text))["id"] for text in spellings}) == 1


def test_the_same_upload_twice_at_once_gives_one_model(service):
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda file: succeeded(service.convert(file, name="at-once")), [mlp_file(41)] * 3))
    assert {(reply["id"], *reply["names"]) for reply in replies} == {(replies[0]["id"], "at-once:1")}


def test_a_scripted_file_asks_for_inputs_and_takes_the_filled_in_signature(service):
    file = scripted(torch.nn.Softmax(1))
    reply = service.convert(file)
    assert "forward(input: Tensor)" in refusal(reply, 422, "inputs_required")
    (entry,) = reply.json()["signature"]
    model = succeeded(service.convert(file, signature=[entry | {"name": "features", "shape": ["rows", 4]}]))
    assert model["inputs"] == [{"name": "features", "dtype": "float32", "shape": ["rows", 4]}]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def named_npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


ROWS = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.mark.parametrize(
    "example",
    [
        npz([ROWS]), named_npz(x=ROWS), npy(ROWS), npy(np.asfortranarray(ROWS, dtype=">f8")), b'{"x": [[1, 2, 3, 4]]}',
        "[[1.5, 2, 3, 4]]".encode("utf-16"), b'{"model": "net", "inputs": {"x": [[1, 2, 3, 4]]}}',
    ],
    ids=["npz", "named", "npy", "float64", "whole numbers", "utf-16", "request"],
)  # fmt: skip
def test_every_form_of_example(service, example):
    model = succeeded(service.convert(scripted(Mlp()), example))
    assert model["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 4]}]


@pytest.mark.parametrize(
    ("examples", "words"),
    [
        ([npz([ROWS[:, :3]])], ["example 1", "[2, 3]", "cannot be multiplied"]),
        ([npz([ROWS]), npz([ROWS[0]])], ["Example 2", "[4]", "[2, 4]"]),
        ([named_npz(y=ROWS)], ["'y'", "'x'"]),
        ([npz([ROWS])[:60]], ["Example 1", "np.savez"]),
        ([npy(np.array([{}], dtype=object))], ["Example 1", "Object arrays"]),
    ],
)
def test_a_bad_example_is_named(service, examples, words):
    detail = refusal(service.convert(scripted(Mlp()), *examples), 422, "invalid_input")
    assert all(word in detail for word in words), detail


def test_an_axis_that_cannot_be_free_is_an_error(service):
    reply = service.convert(mlp_file(), signature=[{"shape": ["batch", "features"]}])
    assert "axis 1 of input 'x' ('features'), but it must be 4" in refusal(reply, 422, "shape_not_dynamic")


class Exotic(nn.Module):
    def forward(self, x):
        return torch.detach_copy(torch.detach_copy(x))


class HoldsExotic(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.ReLU(), Exotic()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return torch.linalg.eigvals(x).real


@pytest.mark.parametrize(
    "form", [lambda module: traced(module, torch.randn(3, 3)), scripted], ids=["traced", "scripted"]
)
def test_every_unsupported_operator_is_reported_at_once(service, form):
    reply = service.convert(form(HoldsExotic()), npz([np.eye(3, dtype=np.float32)]))
    assert "aten::linalg_eigvals" in refusal(reply, 422, "unsupported_op")
    found = [(entry["op"], entry["count"], entry["module"], entry["source"]) for entry in reply.json()["unsupported"]]
    assert found == [
        ("aten::detach_copy", 2, "blocks.1", f"test_convert.py:{Exotic.forward.__code__.co_firstlineno + 1}"),
        ("aten::linalg_eigvals", 1, "", f"test_convert.py:{HoldsExotic.forward.__code__.co_firstlineno + 3}"),
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "../up"}, "'../up'"), ({"name": "0123456789abcdef"}, "like an id"), ({"opset": "new"}, "'new'"),
        ({"opset": 7}, "from 18 to 23"), ({"runtime": "tensorrt"}, "'tensorrt'"), ({"signature": "[{"}, "must be JSON"),
        ({"signature": [{"dtype": "float99"}]}, "'float99'"), ({"signature": [{"shape": [1.5]}]}, "1.5"),
        ({"signature": [{"shap": [1]}]}, "'shap'"), ({"nmae": "x"}, "'nmae'"),
    ],
)  # fmt: skip
def test_a_bad_field_is_named(service, fields, words):
    assert words in refusal(service.convert(mlp_file(), **fields), 400, "bad_request")


def test_requests_that_are_no_whole_form(service):
    post = service.client.post
    assert "model=@" in refusal(post("/convert", content=mlp_file()), 400, "bad_request")
    assert "'model.pt'" in refusal(post("/convert", files={"model": (None, "model.pt")}), 400, "bad_request")
    cut_off = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\n' + mlp_file()
    reply = post("/convert", content=cut_off, headers={"Content-Type": "multipart/form-data; boundary=b"})
    assert "cut off" in refusal(reply, 400, "bad_request")
    assert "--max-upload-mb" in refusal(service.convert(bytes(17 << 20)), 413, "too_large")


def test_an_onnx_upload_gets_the_same_description(service):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], name="dense"),
        helper.make_node("LeakyRelu", ["h"], ["y"], alpha=0.5),
    ]
    weights = np.full((4, 2), 1234.5, np.float32)
    file = onnx_file(nodes, [port("x", "float32", [None, 4])], [port("y", "float32", [None, 2])], w=weights)
    reply = service.convert(file)
    model = succeeded(reply)
    assert (model["source"]["format"], model["verification"]["status"]) == ("onnx", "passed")
    assert model["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["x_0", 4]}]
    assert {"name": "h", "dtype": "float32", "shape": ["x_0", 2]} in model["graph"]["values"]
    assert (op_types(model), model["graph"]["nodes"][1]["attributes"]) == (["MatMul", "LeakyRelu"], {"alpha": 0.5})
    assert "1234.5" not in reply.text
    np.testing.assert_array_equal(service.outputs(model, [ROWS])[0], ROWS @ weights)


def test_loop_bodies_nest_in_the_graph(service):
    (loop,) = succeeded(service.convert(countdown_file()))["graph"]["nodes"]
    assert [node["op_type"] for node in loop["attributes"]["body"]["nodes"]] == ["Identity", "Add"]


def test_onnx_that_is_invalid_foreign_or_incomplete_is_refused(service):
    ports = [port("x", "float32", [2])], [port("y", "float32", [2])]
    dangling = onnx_file([helper.make_node("Add", ["x", "missing"], ["y"])], *ports)
    assert "missing" in refusal(service.convert(dangling), 422, "invalid_model")
    mismatched = one_node("Add", "float32", [2], np.ones(3, np.float32))
    assert "cannot load" in refusal(service.convert(mismatched), 422, "invalid_model")
    foreign = onnx_file([helper.make_node("Magic", ["x"], ["y"], domain="org.example")], *ports)
    assert "org.example::Magic" in refusal(service.convert(foreign), 422, "unsupported_op")
    split = onnx.load_from_string(one_node("Add", "float32", [2], np.ones(2, np.float32)))
    onnx.external_data_helper.set_external_data(split.graph.initializer[0], "weights.bin")
    assert "separate data file" in refusal(service.convert(split.SerializeToString()), 422, "invalid_model")


def test_names_from_a_model_stay_text(service):
    name = '<b>"; DROP TABLE versions; ../é\\'
    model = succeeded(service.convert(mlp_file(), signature=[{"name": name, "shape": [name, 4]}]))
    assert model["inputs"][0] == {"name": name, "dtype": "float32", "shape": [name, 4]}
    assert service.outputs(model, [ROWS])[0].shape == (2, 3)
    assert onnx.load_from_string(service.client.get(f"/models/{model['id']}/onnx").content).graph.input[0].name == name


def test_a_module_without_forward_is_refused(service):
    assert "no method 'forward'" in refusal(service.convert(saved(torch.jit.ScriptModule())), 422, "invalid_model")


def test_a_reply_s_inputs_are_a_valid_signature(service, mlp):
    assert succeeded(service.convert(mlp_file(), signature=json.dumps(mlp["inputs"])))["inputs"] == mlp["inputs"]
