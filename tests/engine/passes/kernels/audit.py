"""Runs one ONNX node, with and without our corrections, against a reference in exact integers or float64."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

from engine.backends.onnxruntime.session import Session
from engine.passes.corrections.standard import needs_its_definition
from engine.passes.finalise import finalise, serialise
from engine.passes.legalise.functions import inline_definitions
from engine.passes.rewriter import infer_shapes
from engine.tensors.dtypes import DTYPES

_RELATIVE = {"float64": 1e-10, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""Relative tolerances. For float64, what a million additions may lose; for 16-bit floats, two units in the last place."""
_ONNX_NAMES = {"float32": "float", "float64": "double"}


@dataclass
class Constant:
    """An input that is part of the graph."""

    value: object


@dataclass
class Row:
    op: str
    draw: Callable
    """Takes a dtype, and gives sets of inputs that differ only in sizes and values. Every axis is free in the graph."""
    dtypes: str
    """The dtypes to test. Those that the standard does not allow for the operator are skipped."""
    faulty: str = ""
    """The dtypes in which ONNX Runtime's own kernel is wrong."""
    exact: Callable | None = None
    """Takes the inputs as tensors, with floats in float64. The default is onnx's evaluator, on the same."""
    attributes: dict = field(default_factory=dict)
    scale: float = 0.0
    """A result that comes from cancelling terms is judged against this size too."""
    outputs: int = 1
    opset: int = 21
    note: str = ""

    def allowed(self):
        if "::" in self.op:
            return self.dtypes.split()
        schema = onnx.defs.get_schema(self.op, self.opset)
        types = {name for constraint in schema.type_constraints for name in constraint.allowed_type_strs}
        variable = schema.inputs[self.op == "Where"].type_str
        types = next(
            (each.allowed_type_strs for each in schema.type_constraints if each.type_param_str == variable), types
        )
        return [name for name in self.dtypes.split() if f"tensor({_ONNX_NAMES.get(name, name)})" in types]

    def label(self, dtype):
        return "-".join(filter(None, (self.op, self.note, dtype)))


def _model(row, inputs):
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    ports, constants = [], []
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, Constant):
            constants.append(onnx.numpy_helper.from_array(np.asarray(x.value), name))
        elif x is not None:
            axes = [f"{name}_{axis}" for axis in range(x.ndim)]
            ports.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), axes))
    results = [f"y{at}" for at in range(row.outputs)]
    domain, _, op = row.op.rpartition("::")
    node = helper.make_node(op, names, results, domain=domain, **row.attributes)
    graph = helper.make_graph([node], "audit", ports, [onnx.ValueInfoProto(name=name) for name in results], constants)
    opsets = [helper.make_opsetid("", row.opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    model = ir.from_proto(helper.make_model(graph, opset_imports=opsets, ir_version=10))
    if domain == "com.microsoft":  # onnx knows nothing of its operators
        model.graph.outputs[0].type = model.graph.inputs[0].type
    infer_shapes(model)
    return model


def _feed(inputs):
    return {f"x{at}": np.asarray(x) for at, x in enumerate(inputs) if x is not None and not isinstance(x, Constant)}


def _reference(row, inputs, dtype):
    def widened(x):
        if isinstance(x, Constant):
            return Constant(widened(np.asarray(x.value)))
        return np.asarray(x, np.float64) if x is not None and x.dtype == dtype and dtype.name in _RELATIVE else x

    wide = list(map(widened, inputs))
    if row.exact is None:
        return ReferenceEvaluator(ir.to_proto(_model(row, wide))).run(None, _feed(wide))
    results = row.exact(*(x if x is None else torch.tensor(np.array(getattr(x, "value", x))) for x in wide))
    return [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]


def check(row, name, device="cpu", *, corrected=True):
    """Raises AssertionError where a result is wrong."""
    dtype = DTYPES[name]
    with np.errstate(all="ignore"):
        sets = list(row.draw(dtype))
        model = _model(row, sets[0])
        if corrected:
            inline_definitions(model, needs_its_definition)
            finalise(model, exact_halves=False)
        session = Session(serialise(model), device, threads=1)
        assert session.device == device
        for inputs in sets:
            results = session.run(_feed(inputs)).values()
            for got, expected in zip(results, _reference(row, inputs, dtype), strict=True):
                _compare(got, np.asarray(expected), row.scale)


def _compare(got, expected, scale):
    assert got.shape == expected.shape
    if got.dtype.name not in _RELATIVE:
        np.testing.assert_array_equal(got, expected.astype(got.dtype))
        return
    relative = _RELATIVE[got.dtype.name]
    least = torch.finfo(getattr(torch, got.dtype.name)).smallest_normal  # below it, digits are lost anyway
    rounded = expected.astype(got.dtype).astype(np.float64)
    np.testing.assert_allclose(got.astype(np.float64), rounded, relative, max(relative * scale, least))
