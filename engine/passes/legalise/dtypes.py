"""Infers the dtypes that onnx leaves unknown. Its inference stops at ONNX Runtime's contrib operators."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from engine.graph.builder import type_variables, variable_at
from engine.passes.legalise.kernels import own_operators
from engine.passes.nodes import is_on_tensors


def fill_in_dtypes(node: ir.Node, opset: int) -> None:
    """Sets the dtype of each untyped output from the type variables of the node's schema."""
    if all(value.type for value in node.outputs) or not is_on_tensors(node):
        return
    dtypes: dict[str, ir.DataType] = {}
    if not node.domain and onnx.defs.has(node.op_type, opset):
        inputs, outputs, fixed = type_variables(node.op_type, opset)
        dtypes |= fixed | ({"T2": ir.DataType(node.attributes.get_int("to", 0))} if node.op_type == "Cast" else {})
    else:
        inputs, outputs = own_operators().get((node.domain, node.op_type), ([], []))
    for position, value in enumerate(node.inputs if inputs else ()):
        if value is not None and isinstance(value.type, ir.TensorType):
            dtypes.setdefault(variable_at(inputs, position), value.type.dtype)
    for position, value in enumerate(node.outputs if outputs else ()):
        if value.type is None and (dtype := dtypes.get(variable_at(outputs, position))):
            value.dtype = dtype
