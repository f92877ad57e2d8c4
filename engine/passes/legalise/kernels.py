"""Which dtypes ONNX Runtime's CPU kernels take. A CUDA session falls back on them for what it cannot run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnxruntime.capi import _pybind_state

from engine.graph.builder import schema_of, type_variables, variable_at
from engine.passes.nodes import is_on_tensors

_LISTED_BUT_NOT_IMPLEMENTED = {"LSTM", "GRU"}
"""Their float64 kernels load, and then fail on every call."""
_OPEN_END = 2**31 - 1


@cache
def _kernels() -> dict[str, list[Any]]:
    # get_all_opkernel_def would crash the process where onnxruntime-gpu finds no CUDA libraries.
    listing = getattr(_pybind_state, "get_registered_ep_kernel_defs", lambda _: _pybind_state.get_all_opkernel_def())
    found = defaultdict(list)
    for kernel in listing("CPUExecutionProvider"):
        if kernel.domain == "" and kernel.provider == "CPUExecutionProvider":
            found[kernel.op_name].append(kernel)
    return found


@cache
def _kernels_at(op_type: str, opset: int) -> list[Any]:
    since = schema_of(op_type, opset).since_version
    # A kernel with an open-ended version range matches only the first version of that range.
    return [
        kernel
        for kernel in _kernels().get(op_type, ())
        if since == kernel.version_range[0] or kernel.version_range[0] <= since <= kernel.version_range[1] < _OPEN_END
    ]


def is_implemented(op_type: str, opset: int) -> bool:
    """Whether the operator has a CPU kernel for any dtype."""
    return op_type == "Constant" or bool(_kernels_at(op_type, opset))


@cache
def _signatures(op_type: str, opset: int) -> list[dict[str, set[str]]]:
    schema = schema_of(op_type, opset)
    standard = {constraint.type_param_str: set(constraint.allowed_type_strs) for constraint in schema.type_constraints}
    kernels = _kernels_at(op_type, opset)
    if not kernels:  # ONNX Runtime runs the operator's function body, which has kernels for float32 at least
        return [
            {
                name: types - {"tensor(double)", "tensor(bfloat16)", "tensor(float16)"} or types
                for name, types in standard.items()
            }
        ]
    unusable = {"tensor(double)"} if op_type in _LISTED_BUT_NOT_IMPLEMENTED else set()
    return [
        {name: types & set(kernel.type_constraints.get(name, types)) - unusable for name, types in standard.items()}
        for kernel in kernels
    ]


def has_kernel(op_type: str, opset: int, dtypes: Mapping[str, ir.DataType]) -> bool:
    """`dtypes` gives the dtype of each of the operator's type variables."""
    names = {variable: f"tensor({dtype.name.lower()})" for variable, dtype in dtypes.items()}
    return any(
        all(name in kernel.get(v, (name,)) for v, name in names.items()) for kernel in _signatures(op_type, opset)
    )


def runs_in_float32(op_type: str, opset: int, dtypes: Mapping[str, ir.DataType]) -> bool:
    """Whether the node is valid in float16, which ONNX Runtime's CPU provider then computes in float32."""
    halves = [variable for variable, dtype in dtypes.items() if dtype == ir.DataType.FLOAT16]
    standard = {c.type_param_str: c.allowed_type_strs for c in schema_of(op_type, opset).type_constraints}
    if not halves or any("tensor(float16)" not in standard.get(variable, ()) for variable in halves):
        return False
    return has_kernel(op_type, opset, {**dtypes, **dict.fromkeys(halves, ir.DataType.FLOAT)})


@cache
def own_operators() -> dict[tuple[str, str], tuple[list[str], list[str]]]:
    """Every operator that ONNX Runtime knows, by domain and name, with the type variables of its inputs and outputs."""
    return {
        (schema.domain, schema.name): ([x.typeStr for x in schema.inputs], [y.typeStr for y in schema.outputs])
        for schema in _pybind_state.get_all_operator_schema()
    }


def fill_in_dtypes(node: ir.Node, opset: int) -> None:
    """Types the outputs from the node's schema. onnx's inference stops at ONNX Runtime's contrib operators."""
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
