"""Model files for tests, made at run time."""

import functools
import io

import numpy as np
import onnx
import torch
from onnx import helper
from torch import nn

from engine.tensors.dtypes import DTYPES


class Apply(nn.Module):
    """Calls `function(*layers, *arguments)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*self.layers, *args)


def saved(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return file.getvalue()


def traced(model, *example):
    module = model if isinstance(model, nn.Module) else Apply(model)
    with torch.no_grad():
        return saved(torch.jit.trace(module, tuple(t.clone() for t in example), check_trace=False, strict=False))


def scripted(module):
    return saved(torch.jit.script(module))


def from_source(body, arguments="x"):
    """A scripted module whose forward has this body."""
    module = torch.jit.script(type("Source", (nn.Module,), {})())
    module.define(f"def forward(self, {arguments}):\n" + "".join(f"    {line}\n" for line in body.splitlines()))
    return saved(module)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.act, self.head = nn.Linear(4, 8), nn.PReLU(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.act(self.hidden(x)))


@functools.cache
def mlp_file(seed=0):
    torch.manual_seed(seed)
    return traced(Mlp().eval(), torch.randn(1, 4))


def port(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(DTYPES[dtype]), shape)


def onnx_file(nodes, inputs, outputs, opset=21, **constants):
    weights = [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    domains = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in nodes} - {""}]
    graph = helper.make_graph(nodes, "test", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset), *domains]).SerializeToString()


def one_node(op_type, dtype, shape, *constants, opset=21, **attributes):
    """y = op(x, *constants), with y of the same dtype and rank as x."""
    names = {f"c{i}": constant for i, constant in enumerate(constants)}
    node = helper.make_node(op_type, ["x", *names], ["y"], **attributes)
    return onnx_file([node], [port("x", dtype, shape)], [port("y", dtype, [None] * len(shape))], opset, **names)


def countdown_file():
    """Loops as many times as its input says, so that a test can keep a worker busy."""
    body = helper.make_graph(
        [helper.make_node("Identity", ["going"], ["still"]), helper.make_node("Add", ["total", "i"], ["more"])],
        "body",
        [port("i", "int64", []), port("going", "bool", []), port("total", "int64", [])],
        [port("still", "bool", []), port("more", "int64", [])],
    )
    loop = helper.make_node("Loop", ["n", "true", "zero"], ["y"], body=body)
    return onnx_file([loop], [port("n", "int64", [])], [port("y", "int64", [])], true=True, zero=np.int64(0))
