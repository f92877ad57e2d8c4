import io
import json
import os
import re
import socket
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from app.cli import run
from app.cli.files.outputs import Outputs
from app.routes.schemas import CONVERT_FIELDS
from tests.support.models import from_source, mlp_file, one_node, onnx_file, port, traced

X = np.array([[1, 2, 3, 4], [0, -1, 0.5, 2]], np.float32)
ESCAPE = "\x1b]0;owned\x07\x9b2J[bold]"


@pytest.fixture
def net(graphferry):
    Path("net.pt").write_bytes(mlp_file())
    return torch.jit.load("net.pt")(torch.from_numpy(X)).detach().numpy()


def test_convert_writes_the_download_and_reports(graphferry, net, service, mlp):
    ran = graphferry("convert", "net.pt", "-o", "deep/er/net.onnx")
    assert (ran.code, ran.err) == (0, "")
    assert "[batch, 4]" in ran.out
    assert "verification passed" in ran.out
    assert Path("deep/er/net.onnx").read_bytes() == service.client.get("/models/mlp/onnx").content
    assert os.listdir("deep/er") == ["net.onnx"]  # noqa: PTH208
    assert graphferry("convert", "mlp:1", "-o", "deep/", "--json").json["output"] == "deep/mlp-1.onnx"
    stored = graphferry("convert", "--json", "net.pt").json
    assert (stored["id"], stored["output"]) == (mlp["id"], None)
    assert graphferry("convert", "net.pt", "-o", os.devnull).code == 0
    assert Path(os.devnull).is_char_device()


def test_no_checks_writes_the_download_without_them(graphferry):
    Path("table.pt").write_bytes(traced(torch.nn.Embedding(5, 2), torch.tensor([[1, 4]])))
    assert graphferry("convert", "table.pt", "--no-checks").code == 0
    assert [node.op_type for node in onnx.load("table.onnx").graph.node] == ["Gather"]
    assert "--no-checks is for an ONNX file" in graphferry("convert", "table.pt", "--no-checks", "--to", "cpp").err


def test_every_field_of_convert_is_a_flag_and_every_flag_is_documented(capsys):
    with pytest.raises(SystemExit):
        run(["convert", "--help"])
    text = capsys.readouterr().out
    assert [field for field in CONVERT_FIELDS if f"--{field.replace('_', '-')} " not in text] == ["model"]
    manual = (Path(__file__).parents[3] / "docs/command-line.md").read_text()
    assert [flag for flag in re.findall(r"--[a-z-]+", text) if flag not in manual] == []


def test_a_scripted_model_says_what_it_needs_and_takes_it_in_any_form(graphferry):
    Path("s.pt").write_bytes(from_source("return x * n", "x, n"))
    ran = graphferry("convert", "s.pt", "-o", "s.onnx")
    assert (ran.code, ran.out, Path("s.onnx").exists()) == (1, "", False)
    assert "--shape batch,...:float32 --shape" in ran.err
    flags = ("--opset", 19, "--name", "scaled", "--batching", "off", "--json")
    model = graphferry("convert", "s.pt", "--shape", "[rows, 2]", "--shape", "1x1:long", *flags).json
    assert [(p["dtype"], p["shape"]) for p in model["inputs"]] == [("float32", ["rows", 2]), ("int64", [1, 1])]
    assert (model["graph"]["opset"], model["names"], model["batching"]["enabled"]) == (19, ["scaled:1"], False)
    signature = [{"shape": ["rows", 2]}, {"shape": [1, 1], "dtype": "int64"}]
    Path("signature.json").write_text(json.dumps(signature), encoding="utf-16")
    assert graphferry("convert", "s.pt", "--signature", "signature.json", *flags).json["id"] == model["id"]

    np.save("x.npy", np.array([[1, np.inf]], np.float32))
    np.save("n.npy", np.array([[3]]))
    for words in (["x.npy", "n.npy"], ["n=n.npy", "x=@x.npy"], ["x=x.npy", "--json", "n=[[3]]"]):
        assert graphferry("infer", "scaled", "--json", *words).json["outputs"]["output"]["data"] == [[3, "Infinity"]]
    assert "scaled:1" in graphferry("models").out
    assert graphferry("models", "--delete", "scaled").code == 0
    assert model["id"] not in [each["id"] for each in graphferry("models", "--json").json["models"]]


def test_infer_reads_and_writes_each_format(graphferry, net, mlp, monkeypatch):
    np.save("x.npy", X.astype(np.float64))
    np.savez("x.npz", x=X)
    Path("x.json").write_text(json.dumps({"x": X.tolist()}), encoding="utf-8-sig")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("x.npy").read_bytes())))
    for given in (json.dumps(X.tolist()), "x.npy", "x.npz", "x.json", "x=x.npy", "-"):
        assert graphferry("infer", "mlp", given, "-o", "y.npy").code == 0
        np.testing.assert_allclose(np.load("y.npy"), net, atol=1e-6)
    ran = graphferry("infer", "net.pt", "x.npy", "-o", "y.npz", "--only", "output", "--json")
    assert np.load("y.npz")["output"].tolist() == np.float32(ran.json["outputs"]["output"]["data"]).tolist()
    assert graphferry("--json", "infer", "mlp", "--input", "x.npz").json["outputs"] == ran.json["outputs"]
    assert graphferry("infer", "mlp", "x.npy").out.startswith("output  float32 [2, 3]\n[[")


def test_infer_warns_on_standard_error(graphferry):
    Path("dice.pt").write_bytes(traced(torch.nn.Dropout().train(), torch.ones(1, 4)))
    ran = graphferry("infer", "dice.pt", "[[1, 2, 3, 4]]", "--json")
    assert ran.err.startswith("warning training_mode: ")
    for words in (["dice.pt", "-o", "y.npy"], [ran.json["model"]]):
        again = graphferry("infer", *words, "[[1, 2, 3, 4]]")
        assert (again.code, again.err, "warning" in again.out) == (0, ran.err, False)


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ("convert absent.pt", 2, "no file absent.pt"),
        ("convert net.pt -o net.pt", 2, "is an input"),
        ("convert net.pt -o link.onnx", 2, "is an input"),
        ("convert net.pt -o net.pt/x.onnx", 2, "not a folder"),
        ("convert net.pt -e absent.npz", 2, "absent.npz: No such file"),
        ("convert net.pt --opset new", 2, "'opset' must be"),
        ("convert net.pt --namespace a", 2, "C++ header"),
        ("convert net.pt -o net.cpp", 2, ".hpp for a C++ header"),
        ("convert net.pt -o text.pt", 2, "would hold ONNX"),
        ("convert net.pt --colour", 2, "unrecognized arguments: --colour"),
        ("infer mlp", 2, "Give the inputs"),
        ("convert text.pt -o old.onnx", 1, "not_a_model"),
        ("convert mlp --opset 19", 2, "stored model"),
        ("convert . -o old.onnx", 2, "names a folder"),
        ("inspect unheard-of", 2, "model_not_found"),
        ("models --delete ..", 2, "model_not_found"),
        ("infer mlp [[1,2]]", 1, "axis 1 must be 4"),
        ("infer mlp absent.npy", 2, "neither a file nor JSON"),
        ("infer mlp [[1,2,3,4]] -o y.csv", 2, ".npz, .npy or .json"),
        ("models --url ftp://127.0.0.1", 2, "must look like"),
    ],
)
def test_a_failure_names_its_cause_and_touches_no_file(graphferry, net, mlp, words, code, cause):
    Path("link.onnx").symlink_to("net.pt")
    for name in ("text.pt", "old.onnx"):
        Path(name).write_text("as it was")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    ran = graphferry(*words.split(), "--json")
    assert (ran.code, cause in ran.err) == (code, True), ran.err
    assert {"code", "detail"} <= ran.json.keys()
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_absent_server_is_named(graphferry, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.delenv("GRAPHFERRY_URL")
        monkeypatch.setenv("GRAPHFERRY_HOST", "127.0.0.1")
        monkeypatch.setenv("GRAPHFERRY_PORT", str(deaf.getsockname()[1]))
        ran = graphferry("models")
        assert (ran.code, f"No server answers at http://127.0.0.1:{deaf.getsockname()[1]}" in ran.err) == (3, True)
        ran = graphferry("convert", "mistyped_folder", "-o", "out")
        assert (ran.code, "There is no file mistyped_folder" in ran.err) == (2, True)


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path):
    (tmp_path / "net.onnx").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), Outputs([]).writing(tmp_path / "net.onnx") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"net.onnx": "earlier"}


def test_unsupported_operators_are_listed(graphferry):
    Path("exotic.pt").write_bytes(traced(torch.detach_copy, torch.ones(2)))
    ran = graphferry("convert", "exotic.pt")
    assert ran.code == 1
    assert ran.err.splitlines()[2].split()[:2] == ["aten::detach_copy", "1"]
    assert "`graphferry ops` lists" in ran.err
    Path("det.onnx").write_bytes(onnx_file([helper.make_node("Det", ["x"], ["y"])], [port("x", "float32", [2, 2])], [port("y", "float32", [])]))  # fmt: skip
    ran = graphferry("convert", "det.onnx", "-o", "det.hpp")
    assert (ran.code, "REASON" in ran.err, "hint" in ran.err) == (1, True, False)
    assert graphferry("ops", "detach_copy").code == 1
    assert ["aten::prelu", "rule"] in [line.split() for line in graphferry("ops", "PReLU").out.splitlines()]


def test_a_header_and_a_gradient_model(graphferry, net):
    assert graphferry("convert", "net.pt", "-o", "net.hpp", "--namespace", "lab::nets").code == 0
    assert "namespace lab::nets" in Path("net.hpp").read_text()
    Path("square.pt").write_bytes(traced(lambda x, y: x * x * y, torch.ones(2), torch.ones(2)))
    x, y = (port["name"] for port in graphferry("inspect", "square.pt", "--json").json["inputs"])
    model = graphferry("convert", "square.pt", "--wrt", x, "--name", "slope", "--to", "onnx", "--json").json
    assert (model["names"], model["output"]) == (["slope:1"], "square-gradient.onnx")
    upstream = model["inputs"][-1]["name"]
    ran = graphferry("infer", "slope", f"{x}=[1, 2]", f"{y}=[3, 4]", f"{upstream}=[1, 1]", "--json")
    assert [tensor["data"] for tensor in ran.json["outputs"].values()] == [[6, 16]]


def test_names_stay_text(graphferry):
    output = f"../../{ESCAPE}"
    node = helper.make_node("Neg", [ESCAPE], [output], name=ESCAPE)
    file = Path(f"{ESCAPE}\udcff\n.onnx")
    file.write_bytes(onnx_file([node], [port(ESCAPE, "int64", [1])], [port(output, "int64", [1])]))
    for words in (["inspect", file, "--nodes"], ["infer", file, "[7]", "-o", "y.npz"], ["infer", file, "[1.5]"], ["convert", "."], ["models"]):  # fmt: skip
        ran = graphferry(*words)
        assert "\\x1b]0;owned\\x07\\x9b2J[bold]" in ran.out + ran.err
        assert (ran.out + ran.err).replace("\n", "").isprintable()
    assert {name: array.tolist() for name, array in np.load("y.npz").items()} == {f".._.._{ESCAPE}": [-7]}


def test_weights_beside_an_onnx_file_go_with_it_but_none_from_elsewhere(graphferry):
    Path("in").mkdir()
    model = onnx.load_from_string(one_node("Add", "float32", [2], np.float32([10, 20])))
    onnx.save(model, "in/net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    assert graphferry("infer", "in/net.onnx", "[1, 2]", "--json").json["outputs"]["y"]["data"] == [11, 22]
    assert "is an input" in graphferry("convert", "in/net.onnx", "-o", "in/net.data").err
    Path("in/net.data").rename("outside")
    Path("in/net.data").symlink_to("../outside")
    assert graphferry("inspect", "in/net.onnx").code == 1
