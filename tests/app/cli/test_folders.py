import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from app.cli.batch import triton_versions
from app.cli.sources import model_name
from tests.support.models import from_source, mlp_file, one_node

CONFIG = """
name: "../../elsewhere"  # only the folder's name counts
platform: "pytorch_libtorch"
max_batch_size: 8
version_policy: { specific: { versions: [ 2, 10 ] } }
input [
  { name: "scale" data_type: TYPE_INT64 dims: [ 1 ] },
  { name: "x", data_type: TYPE_FP32, format: FORMAT_NONE, dims: [ -1 ] }
]
output [ { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [ -1 ] } ]
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
parameters: { key: "INFERENCE_MODE" value: { string_value: "true" } }
"""


def lay_out(root, files):
    for name, content in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def test_a_folder_ends_with_a_table(graphferry, mlp):
    negate = one_node("Neg", "float32", [2])
    files = {"zoo.pt": mlp_file(), "zoo.onnx": negate, "sub/bare": negate, "bad.pt": "text", "notes.txt": "text"}
    lay_out("in", files | {"twice.pt": from_source("return 2 * x")})
    np.save("in/twice.npy", np.ones((2, 5), np.float32))
    Path("in/sub/loop").symlink_to("..")
    for _ in range(2):  # the second time, the output folder is there, and is not taken for input
        ran = graphferry("convert", "in", "-o", "in/out")
        rows = {line.split()[0]: line.split(maxsplit=2)[1:] for line in ran.out.splitlines()[1:-1]}
        assert (ran.code, ran.out.splitlines()[-1]) == (
            1,
            "4 of 5 models converted, 1 failed, 1 other file passed over",
        )
    assert rows["in/bad.pt"][1].startswith("not_a_model: ")
    assert rows["in/notes.txt"] == ["skipped", "It is not a model."]
    written = {str(path.relative_to("in/out")) for path in Path("in/out").rglob("*.onnx")}
    assert written == {"zoo.pt.onnx", "zoo.onnx.onnx", "sub/bare.onnx", "twice.onnx"}
    assert graphferry("inspect", "zoo.pt:1", "--json").json["id"] == mlp["id"]
    graphferry("models", "--delete", "zoo.pt")

    in_place = graphferry("convert", "in/out/sub", "-o", "in/out/sub", "--json").json["results"]
    assert [("is an input" in result["reason"], result["status"]) for result in in_place] == [(True, "failed")]


def test_a_triton_repository_converts_with_its_configs_as_signatures(graphferry):
    lay_out("repository", {
        "scaler/config.pbtxt": "\ufeff" + CONFIG.replace("\n", "\r\n"),
        "scaler/2/model.pt": from_source("return x * scale", "x, scale"),
        "scaler/10/model.pt": from_source("return x * scale + 1", "x, scale"),
        "scaler/11/notes.txt": "",
        "unconfigured/1/model.onnx/model.onnx": one_node("Neg", "float32", [2]),
        "chain/config.pbtxt": 'platform: "ensemble" ensemble_scheduling { step [ { model_name: "scaler" model_version: -1 } ] }',
        "tokenise/config.pbtxt": 'backend: "python"',
        "tokenise/1/model.py": "",
        "engine/1/model.plan": "",
        "typo/config.pbtxt": "input [ { data_type: FP32",
        "sneak/config.pbtxt": 'default_model_filename: "../../scaler/2/model.pt"',
        "sneak/1/model.pt": "",
    })  # fmt: skip
    graphferry("convert", "repository/scaler")  # doing it again must add no versions
    ran = graphferry("convert", "repository/", "-o", "out", "--json")
    results = {result["source"].removeprefix("repository/"): result for result in ran.json["results"]}
    assert ran.code == 1
    assert {source: result["output"] for source, result in results.items() if result["status"] == "converted"} == {
        "scaler/2/model.pt": "out/scaler/2/model.onnx",
        "scaler/10/model.pt": "out/scaler/10/model.onnx",
        "unconfigured/1/model.onnx/model.onnx": "out/unconfigured/1/model.onnx",
    }
    causes = {"chain": "ensemble", "tokenise": "python back end", "engine/1": "model.plan", "typo": "config.pbtxt"}
    for source, cause in (causes | {"scaler/11": "no model.pt", "sneak/1": "has no"}).items():
        assert (results[source]["status"], cause in results[source]["reason"]) == ("skipped", True)
    assert results["scaler/10/model.pt"]["model"]["names"] == ["scaler:10"]
    session = onnxruntime.InferenceSession("out/scaler/10/model.onnx", providers=["CPUExecutionProvider"])
    feed = {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "scale": np.array([[2], [0]])}
    assert session.run(None, feed)[0].tolist() == [[3, 5, 7], [1, 1, 1]]


@pytest.mark.parametrize(
    ("arguments", "inputs", "expected"),
    [
        ("a, b", 'input { name: "IN__1" dims: 2 dims: 3 } input { name: "IN__0" dims: 1 reshape { shape: [] } }', [("IN__0", []), ("IN__1", [2, 3])]),
        ("a, b", 'max_batch_size: 4 input [ { name: "z" dims: [ 1 ] reshape: { } }, { name: "y" dims: [ 7 ] allow_ragged_batch: true } ]', [("z", ["batch"]), ("y", [-1])]),
        ("a: Dict[str, Tensor]", 'input [ { name: "ids" dims: [ -1 ] } ]', [("a.ids", [-1])]),
    ],
)  # fmt: skip
def test_a_config_s_inputs_are_ordered_and_shaped_as_triton_does(tmp_path, arguments, inputs, expected):
    lay_out(tmp_path, {"config.pbtxt": inputs, "1/model.pt": from_source("return a", arguments)})
    (source,) = triton_versions.versions(tmp_path, Path("net"))
    assert [(entry["name"], entry["shape"]) for entry in json.loads(source.fields["signature"])] == expected


def test_a_name_depends_on_its_own_file_and_never_passes_to_another(graphferry):
    def names(*words):
        results = graphferry("convert", *words, "--json").json["results"]
        return {result["source"]: result["model"]["names"] for result in results}

    files = {
        name: one_node(op, "float32", ["stable"]) for name, op in (("模型", "Neg"), ("сеть", "Abs"), ("网络", "Exp"))
    }
    lay_out("far", {f"{name}.onnx": files[name] for name in ("模型", "网络")})
    before = names("far")
    lay_out("far", {"сеть.onnx": files["сеть"]})
    after = names("far")
    assert before.items() < after.items()
    assert [name[-2:] for (name,) in after.values()] == [":1"] * 3
    lay_out(".", {"a/twin.onnx": files["模型"], "b/twin.onnx": files["网络"]})
    assert names("a/twin.onnx", "b/twin.onnx") == names("b/twin.onnx", "a/twin.onnx")
    assert model_name("re\u0301seau") == model_name("réseau") != model_name("rèseau")
    assert model_name("x" * 200 + "a") != model_name("x" * 200 + "b")


@pytest.mark.parametrize("has_attributes", [True, False])
def test_without_o_only_a_file_that_we_wrote_is_replaced(graphferry, mlp, monkeypatch, has_attributes):
    if not has_attributes:
        monkeypatch.delattr("os.setxattr")
    theirs = one_node("Neg", "float32", [2])
    lay_out(".", {"net.pt": mlp_file(), "net.onnx": theirs, "net.hpp": "// mine", "sub/neg.onnx": theirs})
    for kind in ("onnx", "cpp"):
        ran = graphferry("convert", "net.pt", "--to", kind)
        assert (ran.code, "not as graphferry wrote it" in ran.err) == (2, True)
    assert (Path("net.onnx").read_bytes(), Path("net.hpp").read_text()) == (theirs, "// mine")
    assert graphferry("convert", "net.pt", "-o", "net.onnx").code == 0
    Path("net.hpp").unlink()
    for source, kind in [("net.pt", "onnx"), ("net.pt", "cpp"), ("sub/neg.onnx", "onnx")] * 2:
        assert graphferry("convert", source, "--to", kind).code == 0
    Path("neg.onnx").write_bytes(one_node("Abs", "float32", [2]))
    assert graphferry("convert", "sub/neg.onnx", "--to", "onnx").code == 2
