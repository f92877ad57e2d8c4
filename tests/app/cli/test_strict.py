from pathlib import Path

import pytest
import torch
from torch import nn

from app.cli.client import Client
from tests.app.cli.test_folders import lay_out
from tests.support.models import mlp_file, one_node, traced

RANDOM = traced(nn.Dropout().train(), torch.ones(1, 4))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["random.pt"], "partial. Random results"),
        (["random.pt", "--json"], "training mode"),
        (["net.pt", "--runtime", "torch"], "--runtime onnxruntime"),
    ],
)
def test_a_model_that_has_not_passed_is_neither_written_nor_named(graphferry, flags, cause):
    lay_out("", {"random.pt": RANDOM, "net.pt": mlp_file()})
    ran = graphferry("convert", *flags, "--strict", "-o", "out.onnx", "--name", "unproven")
    assert (ran.code, "not_verified" in ran.err, cause in ran.err) == (1, True, True), ran.err
    assert not Path("out.onnx").exists()
    assert "model_not_found" in graphferry("inspect", "unproven").err


def test_no_model_outlives_its_name(graphferry):
    lay_out("", {"fine.onnx": one_node("Neg", "float32", ["strict"]), "dice.pt": traced(nn.Dropout().train(), torch.ones(7))})  # fmt: skip
    before = graphferry("models", "--json").json
    assert graphferry("convert", "dice.pt", "--strict", "--name", "brief").code == 1
    assert graphferry("convert", "fine.onnx", "--strict", "--name", "brief", "--json").json["names"] == ["brief:1"]
    assert graphferry("models", "--delete", "brief").code == 0
    assert graphferry("models", "--json").json == before


def test_a_stored_model_is_held_to_it_too(graphferry, mlp):
    Path("random.pt").write_bytes(RANDOM)
    stored = graphferry("convert", "random.pt", "--json").json
    problem = graphferry("convert", stored["id"], "--strict", "--json").json
    assert (problem["code"], problem["verification"]) == ("not_verified", stored["verification"])
    assert graphferry("convert", "mlp", "--strict", "-o", "out.onnx").code == 0


def test_the_rest_of_a_folder_or_a_triton_repository_still_converts(graphferry):
    lay_out("in", {"dice.pt": RANDOM, "proven/1/model.pt": mlp_file(), "proven/2/model.pt": RANDOM})
    ran = graphferry("convert", "in", "--strict", "-o", "out", "--json")
    assert (ran.code, [result["status"] for result in ran.json["results"]]) == (1, ["failed", "converted", "failed"])
    assert list(Path("out").rglob("*.onnx")) == [Path("out/proven/1/model.onnx")]
    for name in ("dice", "proven"):  # version 1 must not stand in for the latest
        assert "model_not_found" in graphferry("inspect", name).err
    lay_out("in", {"proven/config.pbtxt": "version_policy { specific { versions: 1 } }"})
    assert graphferry("convert", "in/proven", "--strict").code == 0
    assert graphferry("inspect", "proven", "--json").json["verification"]["status"] == "passed"
    graphferry("models", "--delete", "proven")


def test_an_unfinished_verification_is_finished_first(graphferry, monkeypatch):
    convert, first = Client.convert, [{"verification": {"status": "partial", "unfinished": True}}]
    monkeypatch.setattr(Client, "convert", lambda *words: convert(*words) | (first.pop() if first else {}))
    Path("net.pt").write_bytes(mlp_file())
    assert graphferry("convert", "net.pt", "--strict", "--json").json["verification"]["status"] == "passed"
