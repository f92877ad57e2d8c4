"""The one way that tests compare a conversion with PyTorch."""

import io
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.service import npz, succeeded
from engine.convert.pipeline import convert
from engine.options import Options, parse_signature
from engine.runtimes.onnx_runtime import Session
from engine.tensors.torch_arrays import to_array, to_tensor
from tests.models import traced

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def pytorch_results(file, tensors):
    with torch.no_grad():
        leaves = tree_leaves(torch.jit.load(io.BytesIO(file))(*(tensor.clone() for tensor in tensors)))
    return [torch.as_tensor(leaf) for leaf in leaves]


def assert_same(arrays, expected, tolerance=None):
    assert len(arrays) == len(expected)
    for index, (array, tensor) in enumerate(zip(arrays, expected, strict=True)):
        relative = tolerance or _TOLERANCES.get(tensor.dtype, 0)
        torch.testing.assert_close(
            to_tensor(array), tensor, rtol=relative, atol=relative / 5, equal_nan=True, check_stride=False,
            msg=lambda text, index=index: f"Output {index}: {text}",
        )  # fmt: skip


def op_types(model):
    return [node["op_type"] for node in model["graph"]["nodes"]]


def warning_codes(model):
    return [warning["code"] for warning in model["warnings"]]


class Local:
    """A file converted in this process."""

    def __init__(self, file, *examples, signature=(), opset=None):
        self.file = file
        with tempfile.NamedTemporaryFile() as scratch:
            Path(scratch.name).write_bytes(file)
            contents = [npz([to_array(tensor) for tensor in example]) for example in examples]
            converted = convert(Path(scratch.name), Options(parse_signature(list(signature)), opset), contents)
        self.onnx, self.model = converted.onnx.graph, converted.description
        onnx.checker.check_model(self.onnx, full_check=True)
        self._session = Session(self.onnx)

    def __call__(self, *tensors):
        feed = {port["name"]: to_array(tensor) for port, tensor in zip(self.model["inputs"], tensors, strict=True)}
        return list(self._session.run(feed).values())

    def matches(self, *tensors, tolerance=None):
        assert_same(self(*tensors), pytorch_results(self.file, tensors), tolerance)
        return self


def converts(function, example, *others, tolerance=None, opset=None):
    """Traces `function` on `example`, then compares on every set. Axes whose size differs among the sets must be free."""
    sets = [tensors if isinstance(tensors, tuple) else (tensors,) for tensors in (example, *others)]
    signature = [
        {
            "shape": [
                sizes[0] if len(set(sizes)) == 1 else f"n{sizes}"
                for sizes in zip(*(t.shape for t in column), strict=True)
            ]
        }
        for column in zip(*sets, strict=True)
    ]
    examples = [] if any(tensor.dtype == torch.bfloat16 for tensor in sets[0]) else sets[:1]  # .npz has no bfloat16
    local = Local(traced(function, *sets[0]), *examples, signature=signature, opset=opset)
    for tensors in sets:
        local.matches(*tensors, tolerance=tolerance)
    return local


def served(service, file, example, *others, tolerance=None):
    """Converts over HTTP, then compares both /infer and the download in ONNX Runtime on every set."""
    sets = [tensors if isinstance(tensors, tuple) else (tensors,) for tensors in (example, *others)]
    model = succeeded(service.convert(file, npz([to_array(tensor) for tensor in sets[0]])))
    download = service.client.get(f"/models/{model['id']}/onnx").content
    onnx.checker.check_model(download, full_check=True)
    assert {node["domain"] for node in model["graph"]["nodes"]} <= {""}
    for tensors in sets:
        arrays, expected = [to_array(tensor) for tensor in tensors], pytorch_results(file, tensors)
        assert_same(service.outputs(model, arrays), expected, tolerance)
        feed = {port["name"]: array for port, array in zip(model["inputs"], arrays, strict=True)}
        assert_same([np.asarray(value) for value in Session(download).run(feed).values()], expected, tolerance)
    return model


def refusal(reply, status, code):
    """The detail of a problem that has this status and code."""
    assert reply.headers["content-type"] == "application/problem+json"
    body = reply.json()
    assert (reply.status_code, body["status"], body["code"]) == (status, status, code), body
    assert body["title"]
    assert not any(leak in body["detail"] for leak in ("Traceback", "/tmp/", "site-packages", "onnxruntime_src")), body
    return body["detail"]
