"""ONNX graphs written as Python expressions, and their headers."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from engine.codegen.header import header_text
from engine.codegen.plan import plan_header
from engine.graph.describe import tensor_spec
from tests.support.models import onnx_file, port

INPUTS = {
    "x": ("float32", ["batch", 4, 5, 6]),
    "m": ("float32", ["batch", 20]),
    "n": ("float32", ["batch", 20]),
    "i": ("int64", ["batch", 3]),
}


class _Names(dict):
    """A capitalised name is an operator. `w(2, 3)` is a random weight, a float is float32 and an integer int64."""

    def __init__(self, inputs):
        super().__init__({name: name for name in inputs}, w=self.weight, np=np, inf=np.inf)
        self.nodes, self.constants, self.random = [], {}, np.random.default_rng(0)

    def weight(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def __missing__(self, op):
        if not op[0].isupper():
            raise KeyError(op)

        def call(*inputs, results=1, **attributes):
            outputs = [f"{op}_{len(self.nodes)}_{at}" for at in range(results)]
            self.nodes.append(helper.make_node(op, list(map(self._name, inputs)), outputs, **attributes))
            return outputs[0] if results == 1 else outputs

        return call

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        self.constants[name := f"c{len(self.constants)}"] = array.astype("f") if array.dtype == "d" else array
        return name


def graph_of(expressions, opset=21, inputs=INPUTS):
    """A model with one output for each expression."""
    names = _Names(inputs)
    outputs = [onnx.ValueInfoProto(name=eval(expression, {}, names)) for expression in expressions]
    ports = [port(name, *what) for name, what in inputs.items()]
    model = onnx.load_from_string(onnx_file(names.nodes, ports, [], opset, **names.constants))
    model.ir_version = 10
    types = {value.name: value.type for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
    model.graph.output.extend(port(each.name, "float32", None) for each in outputs)
    for output in model.graph.output:
        if output.name in types:
            output.type.tensor_type.elem_type = types[output.name].tensor_type.elem_type
    return model.SerializeToString()


def header(file, namespace="graphferry", **example_sizes):
    model = ir.from_proto(onnx.load_from_string(file))
    inputs, outputs = (list(map(tensor_spec, side)) for side in (model.graph.inputs, model.graph.outputs))
    return header_text(plan_header(model, inputs, outputs, example_sizes), namespace)
