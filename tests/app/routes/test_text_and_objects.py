"""Lists of strings, returned objects, arguments that are named like our own fields, and when `auto` uses PyTorch."""

import io
import json

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from torch import Tensor, nn

from tests.support.models import from_source, scripted
from tests.support.parity import Local, as_json, refusal, warning_codes
from tests.support.service import npz, succeeded

LABEL = from_source(
    "kept: List[str] = []\nfor word in words:\n    if word != skip:\n        kept.append(word + '!')\nreturn kept, x * len(words)",
    "x, words: List[str], skip: str = '-'",
)
WORDS = [[], ["é"], ["a", "-", "NaN", "", "日本語"]]


def infer(service, model, /, **inputs):
    return service.client.post("/infer", content=as_json({"model": model["id"], "inputs": inputs}))


@pytest.fixture(scope="module")
def label(service):
    return succeeded(service.convert(LABEL, b'{"x": [1.0], "words": ["-"]}', runtime="auto"))


def test_lists_of_strings_have_any_length(service, label):
    assert (label["runtime"], warning_codes(label)) == ("torch", ["not_converted"])
    assert label["inputs"][1] == {"name": "words", "dtype": "string", "shape": [None]}
    for words in WORDS:
        outputs = succeeded(infer(service, label, x=[2.0], words=words))["outputs"]
        assert [item["data"] for item in outputs["output_0"]] == [word + "!" for word in words if word != "-"]
        assert outputs["output_1"]["data"] == [2 * len(words)]
    outputs = succeeded(infer(service, label, x=[2.0], skip="a", **{"words.0": "a", "words.1": "-"}))["outputs"]
    assert [item["data"] for item in outputs["output_0"]] == ["-!"]
    for wrong in ("abc", [1], [["a"]]):
        refusal(infer(service, label, x=[2.0], words=wrong), 422, "invalid_input")


@pytest.mark.parametrize("binary", [True, False])
def test_lists_of_strings_are_bytes_vectors_for_triton_s_client(service, label, binary):
    with triton.InferenceServerClient(service.url.removeprefix("http://")) as client:
        assert client.get_model_metadata(label["id"])["outputs"][0] == {"name": "output_0", "datatype": "BYTES", "shape": [-1]}  # fmt: skip
        for words in WORDS:
            x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))
            texts = triton.InferInput("words", [len(words)], "BYTES")
            texts.set_data_from_numpy(np.array([word.encode() for word in words], object), binary)
            wanted = [triton.InferRequestedOutput("output_0", binary)]
            got = client.infer(label["id"], [x, texts], outputs=wanted).as_numpy("output_0")
            assert [each.decode() if binary else each for each in got] == [w + "!" for w in words if w != "-"]


def test_a_graph_holds_text_to_the_example_s_and_auto_does_not_reuse_it(service):
    file = from_source("return x * len(words[-1])", "x, words: List[str]")
    example = npz([np.ones(2, np.float32), np.array(["a", "bcd"])])
    graph = succeeded(service.convert(file, example))
    assert (graph["runtime"], warning_codes(graph), "restriction" in graph) == (
        "onnxruntime",
        ["argument_fixed"],
        False,
    )
    assert succeeded(infer(service, graph, x=[1.0], words=["a", "bcd"]))["outputs"]["output"]["data"] == [3]
    for words in (["a", "b"], ["a"]):
        refusal(infer(service, graph, x=[1.0], words=words), 422, "invalid_input")
    model = succeeded(service.convert(file, example, runtime="auto"))
    assert succeeded(infer(service, model, x=[1.0], words=["ab"]))["outputs"]["output"]["data"] == [2]
    assert succeeded(service.convert(file, example, runtime="auto"))["id"] == model["id"] != graph["id"]


def test_outputs_that_a_caller_s_strings_name_are_not_kept(service):
    file = from_source("return {keys[0]: x}", "x, keys: List[str]")
    for key in ("swordfish", "other"):
        reply = service.client.post("/infer", files={"model": file}, data={"inputs": json.dumps({"x": [1.0], "keys": [key]})})  # fmt: skip
        assert list(succeeded(reply)["outputs"]) == [key]
    assert "swordfish" not in service.client.get("/models").text


@pytest.mark.parametrize(
    ("body", "runtime"),
    [
        ("return x.unfold(0, x.size(0), 1) * len(str(x.size(0)))", "torch"),
        ("return torch.linalg.eigvals(x.diag()).abs() if x.size(0) > 5 else x", "torch"),
        ("return x + torch.ones(8)[: x.size(0)]", "onnxruntime"),
        ("return x + torch.ones(3)", "onnxruntime"),
    ],
    ids=["a fixed axis", "a constraint", "the model's own constraint", "the model's own size"],
)
def test_auto_uses_pytorch_only_for_sizes_that_the_graph_alone_refuses(service, body, runtime):
    model = succeeded(service.convert(from_source(body), b"[1.0, 2.0, 3.0]", runtime="auto"))
    assert model["runtime"] == runtime
    if runtime == "torch":
        assert "axis 0 of input 'x'" in model["warnings"][0]["detail"]
        succeeded(infer(service, model, x=[1.0] * 12))


@pytest.mark.parametrize(
    ("body", "runtime"),
    [("return torch.ones(1) * len(str(len(xs)))", "torch"), ("a, b = xs\nreturn a + b", "onnxruntime")],
    ids=["fixed by the graph", "fixed by the model"],
)
def test_auto_uses_pytorch_for_a_list_whose_length_only_the_graph_fixes(service, body, runtime):
    model = succeeded(service.convert(from_source(body, "xs: List[Tensor]"), b"[[1.0], [2.0]]", runtime="auto"))
    assert (model["runtime"], "to 2 items" in model["warnings"][0]["detail"]) == (runtime, runtime == "torch")


@torch.jit.script
class Box:
    def __init__(self, corners: Tensor, score: float):
        self.corners = corners
        self._score = score


@torch.jit.script
class Found:
    def __init__(self, best: Box, rest: list[Box], mask: Tensor | None):
        self.best = best
        self.rest = rest
        self.mask = mask


class Finder(nn.Module):
    def __init__(self):
        super().__init__()
        self.fallback = Box(torch.tensor([7.0, 8.0]), 0.5)

    def forward(self, x: Tensor) -> tuple[Found, Box]:
        rest = [Box(x[i], float(i)) for i in range(2, x.size(0))]
        return Found(Box(x[0] * 2, 1.0), rest, x > 0 if x.size(0) < 3 else None), self.fallback


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_a_returned_object_gives_its_fields(service, runtime):
    model = succeeded(service.convert(scripted(Finder()), b"[[1.0, 2.0], [3.0, 4.0]]", runtime=runtime))
    outputs = succeeded(infer(service, model, x=[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]))["outputs"]
    assert {name: value and ([item["data"] for item in value] if isinstance(value, list) else value["data"]) for name, value in outputs.items()} == {
        "best.corners": [2, 4], "best._score": 1, "rest.corners": [[5, 6]], "rest._score": [2], "mask": None, "corners": [7, 8], "_score": 0.5,
    }  # fmt: skip


def named_npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    ("a", "b"), [("inputs", "target"), ("model", "inputs"), ("inputs", "outputs"), ("data", "shape"), ("arr_1", "x")]
)
def test_arguments_may_be_named_like_fields_of_a_request(service, a, b):
    file, first, second = from_source(f"return {a} - {b}", f"{a}, {b}"), np.float32([5, 6]), np.float32([1, 4])
    named = {a: first.tolist(), b: second.tolist()}
    forms = (npz([first, second]), named_npz(**{b: second, a: first}), as_json(named), as_json({"inputs": named}))
    model = succeeded(service.convert(file, *forms))
    assert succeeded(infer(service, model, **named))["outputs"]["output"]["data"] == [4, 2]
    for form in forms:
        reply = service.client.post("/infer", files={"inputs": form}, data={"model": model["id"]})
        assert succeeded(reply)["outputs"]["output"]["data"] == [4, 2]


@pytest.mark.parametrize(
    ("arguments", "body", "example", "names"),
    [
        ("data", "data * 2", {"data": [1.0, 2.0], "shape": [1, 2]}, ["data"]),
        ("inputs: Dict[str, Tensor], y", "inputs['inputs'] - y", {"inputs": {"inputs": [1.0]}, "y": [1.0]}, ["inputs.inputs", "y"]),
        ("batch: Dict[str, Tensor]", "batch['inputs'] - batch['y']", {"inputs": [1.0], "y": [1.0]}, ["batch.inputs", "batch.y"]),
    ],
)  # fmt: skip
def test_a_value_s_own_keys_are_not_taken_for_a_request_s(arguments, body, example, names):
    local = Local(from_source(f"return {body}", arguments), example)
    assert [port["name"] for port in local.model["inputs"]] == names
