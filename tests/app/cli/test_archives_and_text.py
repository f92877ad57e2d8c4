from pathlib import Path

from tests.app.routes.test_packaged_models import TEXTS, mar, with_extra_files
from tests.support.models import from_source, mlp_file
from tests.support.service import succeeded

CONFIG = """backend: "pytorch"
input [{ name: "WORDS__0", data_type: TYPE_STRING, dims: [-1] }]
output [{ name: "OUT__0", data_type: TYPE_STRING, dims: [-1] }]
"""


def test_a_folder_s_torchserve_archives_convert(graphferry):
    Path("store").mkdir()
    Path("store/net.mar").write_bytes(mar({"net.pt": with_extra_files(mlp_file(), TEXTS)}, serializedFile="net.pt"))
    assert graphferry("convert", "store", "-o", "out").code == 0
    assert TEXTS["config.txt"].encode() in Path("out/net.onnx").read_bytes()
    (line,) = [line for line in graphferry("inspect", "store/net.mar").out.splitlines() if "  metadata" in line]
    assert all(name in line for name in TEXTS)


def test_a_triton_model_may_take_and_return_lists_of_strings(graphferry, service):
    Path("repository/words/1").mkdir(parents=True)
    Path("repository/words/config.pbtxt").write_text(CONFIG)
    Path("repository/words/1/model.pt").write_bytes(from_source("return words[1:]", "words: List[str]"))
    ran = graphferry("convert", "repository", "--runtime", "auto")
    assert ran.code == 0, ran
    request = {"inputs": [{"name": "WORDS__0", "datatype": "BYTES", "shape": [3], "data": ["a", "b", "c"]}]}
    (output,) = succeeded(service.client.post("/v2/models/words/infer", json=request))["outputs"]
    assert (output["name"], output["shape"], output["data"]) == ("OUT__0", [2], ["b", "c"])
