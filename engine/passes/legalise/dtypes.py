"""The dtypes that onnx's inference leaves unknown: it gives up at ONNX Runtime's own operators, and all after them."""

from __future__ import annotations

from functools import cache

import onnx
import onnx_ir as ir
from onnxruntime.capi import _pybind_state

from engine.graph.builder import type_variables, variable_at
from engine.passes.nodes import is_on_tensors


@cache
def _own_variables() -> dict[tuple[str, str], tuple[list[str], list[str]]]:
    """The type variable of each input and output, for each operator that ONNX Runtime knows."""
    return {
        (schema.domain, schema.name): ([x.typeStr for x in schema.inputs], [y.typeStr for y in schema.outputs])
        for schema in _pybind_state.get_all_operator_schema()
    }


def fill_in_dtypes(node: ir.Node, opset: int) -> None:
    """Gives each output that has no type the dtype that the node's schema ties it to."""
    if all(value.type for value in node.outputs) or not is_on_tensors(node):
        return
    dtypes: dict[str, ir.DataType] = {}
    if not node.domain and onnx.defs.has(node.op_type, opset):
        inputs, outputs, fixed = type_variables(node.op_type, opset)
        dtypes |= fixed | ({"T2": ir.DataType(node.attributes.get_int("to", 0))} if node.op_type == "Cast" else {})
    else:
        inputs, outputs = _own_variables().get((node.domain, node.op_type), ([], []))
    for position, value in enumerate(node.inputs if inputs else ()):
        if value is not None and isinstance(value.type, ir.TensorType):
            dtypes.setdefault(variable_at(inputs, position), value.type.dtype)
    for position, value in enumerate(node.outputs if outputs else ()):
        if value.type is None and (dtype := dtypes.get(variable_at(outputs, position))):
            value.dtype = dtype
