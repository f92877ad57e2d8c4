"""Optimisation barriers: nodes that change no data, and that ONNX Runtime neither removes nor fuses across."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes import common as passes

Place = tuple[ir.Node, int]
"""A node, and the position of one of its inputs."""
_T = ir.DataType
_SUM_DTYPES = (_T.FLOAT, _T.DOUBLE, _T.FLOAT16)
_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Transpose")
_MAY_RETURN_NON_TENSOR = ("Sequence", "Optional", "If", "Loop", "Identity", "Map")


def takes_barrier(value: ir.Value) -> bool:
    """Whether a barrier can be put on `value`: it must be a tensor of a dtype that Reshape has a kernel for."""
    if (dtype := value.dtype) is None:
        source = value.producer()
        return source is not None and not any(word in source.op_type for word in _MAY_RETURN_NON_TENSOR)
    is_narrow = dtype != _T.STRING and (dtype.bitwidth < 8 or dtype.name.startswith("FLOAT8"))
    return isinstance(value.type, ir.TensorType) and not is_narrow


def insert_barriers(model: ir.Model, places: Iterable[Place]) -> bool:
    """Inserts a barrier before each of these node inputs. Returns whether it inserted any."""
    unique = list(dict.fromkeys(places))
    for reader, position in unique:
        value = reader.inputs[position]
        assert value is not None and reader.graph is not None
        nodes = _barrier(value, reader)
        for node in nodes:
            node.metadata_props.update(reader.metadata_props)
            node.name = f"{value.name}_barrier_{node.op_type}"
            node.outputs[0].name = f"{node.name}_out"
        (copy,) = nodes[-1].outputs
        copy.type, copy.shape = value.type, value.shape and value.shape.copy()
        reader.graph.insert_before(reader, nodes)
        reader.replace_input_with(position, copy)
    if unique:
        passes.NameFixPass()(model)
    return bool(unique)


def _barrier(value: ir.Value, reader: ir.Node) -> list[ir.Node]:
    """Reshape takes every dtype and rank, but is the last choice: ONNX Runtime merges it with Reshape and Transpose."""
    neighbours = {node.op_type for node in (value.producer(), reader) if node}
    if value.dtype in _SUM_DTYPES:
        return [ir.node("Sum", [value])]
    if neighbours & {*_RESHAPING} and value.shape:
        return [ir.node("Concat", [value], {"axis": 0})]
    shape = ir.node("Shape", [value])
    shape.outputs[0].dtype = _T.INT64
    return [shape, ir.node("Reshape", [value, shape.outputs[0]])]
