"""The one way that tests compare a conversion with PyTorch."""

import copy
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from torch.utils._pytree import tree_leaves

from engine.backends.onnxruntime.session import Session
from engine.convert.pipeline import convert
from engine.options import Options, parse_signature
from engine.tensors.dtypes import DTYPES
from engine.tensors.torch_arrays import to_array, to_tensor
from tests.support.models import traced
from tests.support.service import encode, npz, succeeded

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def tensors_of(result):
    leaves = (leaf for leaf in tree_leaves(result) if leaf is not None)
    return [torch.as_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None) for leaf in leaves]


def pytorch_results(file, arguments):
    with torch.no_grad():
        return tensors_of(torch.jit.load(io.BytesIO(file))(*copy.deepcopy(list(arguments))))


def as_json(value):
    """Arguments as a JSON example."""
    return json.dumps(value, default=lambda tensor: encode(to_array(tensor))).encode()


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

    def __init__(self, file, *examples, signature=(), **options):
        self.file = file
        with tempfile.NamedTemporaryFile() as scratch:
            Path(scratch.name).write_bytes(file)
            contents = [
                as_json(example) if isinstance(example, dict) else npz(list(map(to_array, example)))
                for example in examples
            ]
            converted = convert(Path(scratch.name), Options(parse_signature(list(signature)), **options), contents)
        self.onnx, self.model = converted.onnx.graph, converted.description
        onnx.checker.check_model(self.onnx, full_check=True)
        self._session = Session(self.onnx)

    def run(self, inputs):
        """By name. Python's numbers and lists of them take the input's dtype."""
        ports = {port["name"]: port for port in self.model["inputs"]}

        def datum(value, port):
            if port.get("kind") == "sequence" and isinstance(value, list):
                return [datum(item, port | {"kind": "tensor"}) for item in value]
            return to_array(value) if isinstance(value, torch.Tensor) else np.array(value, DTYPES[port["dtype"]])

        return self._session.run(
            {name: datum(value, ports[name]) for name, value in inputs.items() if value is not None}
        )

    def __call__(self, *values):
        """The results, without any state."""
        outputs = self.run({port["name"]: value for port, value in zip(self.model["inputs"], values, strict=False)})
        results = [outputs[port["name"]] for port in self.model["outputs"] if "role" not in port]
        return [leaf for leaf in tree_leaves(results) if leaf is not None]

    def matches(self, *tensors, tolerance=None):
        assert_same(self(*tensors), pytorch_results(self.file, tensors), tolerance)
        return self


def _signature(sets):
    """Frees the axes whose size differs among the sets."""
    return [
        {
            "shape": [
                sizes[0] if len(set(sizes)) == 1 else f"n{sizes}"
                for sizes in zip(*(t.shape for t in column), strict=True)
            ]
        }
        for column in zip(*sets, strict=True)
    ]


def converts(function, example, *others, tolerance=None, opset=None):
    """Traces `function` on `example`, then compares on every set. Axes whose size differs among the sets must be free."""
    sets = [tensors if isinstance(tensors, tuple) else (tensors,) for tensors in (example, *others)]
    examples = [] if any(tensor.dtype == torch.bfloat16 for tensor in sets[0]) else sets[:1]  # .npz has no bfloat16
    local = Local(traced(function, *sets[0]), *examples, signature=_signature(sets), opset=opset)
    for tensors in sets:
        local.matches(*tensors, tolerance=tolerance)
    return local


def autograd(function, tensors):
    """Random upstream gradients for the floating-point results, and those that PyTorch finds for such inputs."""
    leaves = [t.detach().requires_grad_() if t.is_floating_point() else t for t in tensors]
    results = [y for y in tree_leaves(function(*(t.clone() for t in leaves))) if y.is_floating_point()]
    upstream = [torch.randn_like(y) for y in results]
    total = sum((y * dy).sum() for y, dy in zip(results, upstream, strict=True))
    return upstream, torch.autograd.grad(total, [t for t in leaves if t.requires_grad], materialize_grads=True)


def gradient_of(file, *examples, inputs=None, outputs=None, **options):
    return Local(file, *examples, gradient={"inputs": inputs, "outputs": outputs}, **options)


def differentiates(function, example, *others, file=None, tolerance=None, find_axes=False):
    """Compares the gradient model of `file`, or else of the traced `function`, with autograd on `function` itself.

    With `find_axes` there is no signature, so the converter tries every axis, which is slower.
    """
    sets = [tensors if isinstance(tensors, tuple) else (tensors,) for tensors in (example, *others)]
    local = gradient_of(file or traced(function, *sets[0]), sets[0], signature=() if find_axes else _signature(sets))
    for tensors in sets:
        upstream, expected = autograd(function, tensors)
        assert_same(local(*tensors, *upstream), expected, tolerance)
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
