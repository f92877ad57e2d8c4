"""Gives an ONNX file the inputs and outputs of a Triton config, since Triton's ONNX back end matches them by name.

The command line does not load the onnx package, so this declares the few fields that it edits. The others are kept.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from engine.tensors.triton_config import FREE, TritonConfig

_FIELDS = {
    "Model": {"graph": (7, "Graph")},
    "Graph": {
        "node": (1, "*Node"), "initializer": (5, "*Tensor"), "input": (11, "*Value"), "output": (12, "*Value"),
        "value_info": (13, "*Value"),
    },
    "Node": {
        "input": (1, "*string"), "output": (2, "*string"), "op_type": (4, "string"), "attribute": (5, "*Attribute"),
    },
    "Attribute": {"name": (1, "string"), "g": (6, "Graph"), "tp": (14, "Type"), "type": (20, "int64")},
    "Tensor": {"name": (8, "string")},
    "Value": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType"), "optional_type": (9, "OptionalType")},
    "OptionalType": {"elem_type": (1, "Type")},
    "TensorType": {"shape": (2, "Shape")},
    "Shape": {"dim": (1, "*Axis")},
    "Axis": {"dim_value": (1, "int64"), "dim_param": (2, "string")},
}  # fmt: skip
"""Each field's number in onnx.proto, and its type. A star marks a repeated field."""
_TYPE_PROTO = 13


def with_config_ports(content: bytes, config: TritonConfig, shapes: Mapping[str, Sequence[int]]) -> bytes:
    """`shapes` has the outputs whose declared shapes must change."""
    model = _classes()["Model"].FromString(content)
    graph = model.graph
    inputs, outputs = ({value.name: value for value in values} for values in (graph.input, graph.output))
    is_optional = {name: value.type.HasField("optional_type") for name, value in (*outputs.items(), *inputs.items())}
    new_inputs = [each for each in config.inputs if each.name != each.port or is_optional[each.port]]
    new_outputs = [t for t in config.outputs if t.name != t.port or is_optional[t.port] or t.name in shapes]
    absent = [name for name in inputs if is_optional[name] and all(each.port != name for each in config.inputs)]
    if not (new_inputs or new_outputs or absent):
        return content
    _free_names(graph, {each.name for each in (*new_inputs, *new_outputs)})
    for tensor in new_inputs:
        value, op_type = inputs[tensor.port], "Optional" if is_optional[tensor.port] else "Identity"
        graph.node.insert(0, _classes()["Node"](op_type=op_type, input=[tensor.name], output=[value.name]))
        value.CopyFrom(_plain(value, tensor.name))
    for value in (inputs[name] for name in absent):
        attribute = {"name": "type", "type": _TYPE_PROTO, "tp": value.type.optional_type.elem_type}
        graph.node.insert(0, _classes()["Node"](op_type="Optional", output=[value.name], attribute=[attribute]))
        graph.input.remove(value)
    declared = []
    for tensor in config.outputs:
        value = outputs[tensor.port]
        declared.append(_plain(value, tensor.name))
        if value.name != tensor.name:
            op_type = "OptionalGetElement" if is_optional[tensor.port] else "Identity"
            graph.node.add(op_type=op_type, input=[value.name], output=[tensor.name])
        if tensor.name in shapes:
            axes = [{} if size == FREE else {"dim_value": size} for size in shapes[tensor.name]]
            declared[-1].type.tensor_type.shape.CopyFrom(_classes()["Shape"](dim=axes))
    del graph.output[:]
    graph.output.extend(declared)
    return bytes(model.SerializeToString())


def _plain(value: Any, name: str) -> Any:
    """A renamed copy of the value's declaration that is not optional, since Triton has no optional tensors."""
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    return _classes()["Value"](name=name, type=kind)


def _free_names(graph: Any, wanted: set[str]) -> None:
    """Renames the graph's values that have one of the `wanted` names, so that those names can be used."""
    graphs = list(_graphs(graph))
    entries = [entry for each in graphs for entry in (*each.input, *each.output, *each.initializer, *each.value_info)]
    lists = [names for each in graphs for node in each.node for names in (node.input, node.output)]
    used = wanted | {entry.name for entry in entries} | {name for names in lists for name in names}
    suffix = "_inner"
    while any(name + suffix in used for name in wanted):
        suffix += "_"
    for entry in entries:
        entry.name += suffix * (entry.name in wanted)
    for names in lists:
        names[:] = [name + suffix * (name in wanted) for name in names]


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from _graphs(attribute.g)


@cache
def _classes() -> dict[str, Any]:
    schema = descriptor_pb2.FileDescriptorProto(name="onnx_ports.proto")
    for name, fields in _FIELDS.items():
        message = schema.message_type.add(name=name)
        for field_name, (number, spelling) in fields.items():
            field, kind = message.field.add(name=field_name, number=number), spelling.removeprefix("*")
            field.label = field.LABEL_OPTIONAL if kind == spelling else field.LABEL_REPEATED
            field.type = {"string": field.TYPE_STRING, "int64": field.TYPE_INT64}.get(kind, field.TYPE_MESSAGE)
            if kind in _FIELDS:
                field.type_name = kind
    return dict(message_factory.GetMessages([schema]))
