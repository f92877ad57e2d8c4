"""Describes an ONNX model as the API's JSON, without its weights."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from engine.tensors.ports import Axis, TensorSpec

SOURCE_OP, SOURCE_MODULE = "graphferry.op", "graphferry.module"
"""Keys of a node's metadata: the PyTorch operator and the module that it was lowered from."""
_MAX_LIST_LENGTH = 64
"""A longer attribute list holds weights, as in a tree ensemble, so only its dtype and length are shown."""
_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64"}
_Kind = ir.AttributeType


def describe(model: ir.Model) -> dict[str, Any]:
    """The `inputs`, `outputs` and `graph` fields of a model's description."""
    graph = _graph(model.graph)
    inputs, outputs = graph.pop("inputs"), graph.pop("outputs")
    return {"inputs": inputs, "outputs": outputs, "graph": {"opset": model.opset_imports.get(""), **graph}}


def _graph(graph: ir.Graph) -> dict[str, Any]:
    return {
        "inputs": [tensor_spec(value).to_json() for value in graph.inputs if not value.is_initializer()],
        "outputs": [tensor_spec(value).to_json() for value in graph.outputs],
        "nodes": [_node(node) for node in graph],
        "initializers": [{"name": name, **_tensor(value.const_value)} for name, value in graph.initializers.items()],
        "values": [
            tensor_spec(value).to_json() for node in graph for value in node.outputs if value.name and value.type
        ],
    }


def dtype_name(dtype: ir.DataType) -> str:
    return _RENAMED.get(dtype.name, dtype.name.lower())


def tensor_spec(value: ir.Value) -> TensorSpec:
    kind = value.type
    optional = isinstance(kind, ir.OptionalType)
    if isinstance(kind, ir.OptionalType):
        kind = kind.elem_type
    shape: tuple[Axis, ...] | None = None
    if value.shape is not None:
        shape = tuple(axis if isinstance(axis, int) else axis.value for axis in value.shape)
    dtype = dtype_name(value.dtype) if value.dtype is not None else "undefined"
    return TensorSpec(
        str(value.name), dtype, shape, "sequence" if isinstance(kind, ir.SequenceType) else "tensor", optional
    )


def _node(node: ir.Node) -> dict[str, Any]:
    metadata = node.metadata_props
    return {
        "name": node.name or "",
        "op_type": node.op_type,
        "domain": node.domain,
        "inputs": [(value and value.name) or "" for value in node.inputs],
        "outputs": [value.name or "" for value in node.outputs],
        "attributes": {name: _attribute(attribute) for name, attribute in node.attributes.items()},
        "source": {"op": metadata[SOURCE_OP], "module": metadata.get(SOURCE_MODULE, "")}
        if SOURCE_OP in metadata
        else None,
    }


def _tensor(tensor: Any) -> dict[str, Any]:
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}


def _attribute(attribute: ir.Attr) -> Any:
    if attribute.type in (_Kind.INTS, _Kind.FLOATS, _Kind.STRINGS) and len(attribute.value) > _MAX_LIST_LENGTH:
        dtype = {_Kind.INTS: "int64", _Kind.FLOATS: "float32", _Kind.STRINGS: "string"}[attribute.type]
        return {"dtype": dtype, "shape": [len(attribute.value)]}
    return _plain(attribute.value)


def _plain(value: Any) -> Any:
    if isinstance(value, ir.Graph):
        return _graph(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, ir.TensorProtocol):
        is_scalar = value.size == 1 and value.dtype != ir.DataType.STRING and "COMPLEX" not in value.dtype.name
        return _tensor(value) | ({"value": _plain(value.numpy().item())} if is_scalar else {})
    return str(value)
