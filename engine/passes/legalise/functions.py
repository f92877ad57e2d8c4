"""Inlines operators that the ONNX standard defines as functions of simpler ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.passes.rewriter import infer_shapes

_DOMAIN = "graphferry.inlined"
_WRONGLY_DEFINED = ("Bernoulli",)


def definition(node: ir.Node, model: ir.Model) -> onnx.FunctionProto | None:
    """The node's function body in the model's opset. None if it has none, or if that needs unknown types or shapes."""
    version = model.opset_imports.get(node.domain, 0)
    if node.op_type in _WRONGLY_DEFINED or not onnx.defs.has(node.op_type, version, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, version, node.domain)
    version = max((known for known in schema.all_function_opset_versions if known <= version), default=0)
    if version in schema.function_opset_versions:
        content = schema.get_function_with_opset_version(version)
    elif version:
        types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
        call = ir.serde.serialize_node(node).SerializeToString()
        try:
            content = schema.get_context_dependent_function_with_opset_version(
                version, call, [entry.SerializeToString() for entry in types]
            )
        except (onnx.shape_inference.InferenceError, onnx.defs.SchemaError, RuntimeError):
            return None
    else:
        return None
    if not content:
        return None
    body = onnx.FunctionProto.FromString(content)
    defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.type]
    declared = set(body.attribute) - {attribute.name for attribute in defaults}
    del body.attribute[:], body.attribute_proto[:], body.opset_import[:]
    body.attribute.extend(sorted(declared))
    body.attribute_proto.extend(defaults)
    used = [name for name, value in zip(body.output, node.outputs, strict=False) if value.name]
    del body.output[:]  # a body lists all optional outputs, but computes only those that the node has
    body.output.extend(used)
    return body


def inline_definitions(model: ir.Model, wanted: Callable[[ir.Node], bool]) -> None:
    """Inlines each node that `wanted` selects. It repeats, since a function body may call other functions."""
    while True:
        for node in model.graph.all_nodes():
            if wanted(node) and (body := definition(node, model)):
                body.domain, body.overload = _DOMAIN, str(len(model.functions))
                function = ir.serde.deserialize_function(body)
                model.functions[function.identifier()] = function
                _call(function, node)
        if not model.functions:
            return
        passes.InlinePass()(model)
        passes.NameFixPass()(model)
        infer_shapes(model)


def _call(function: ir.Function, node: ir.Node) -> None:
    """Replaces `node` with a call of `function`. Graph attributes are dropped, since the body already has them."""
    attributes = [attribute for attribute in node.attributes.values() if attribute.type != ir.AttributeType.GRAPH]
    used = [value for value in node.outputs if value.name]
    call = ir.Node(_DOMAIN, function.name, node.inputs, attributes, overload=function.overload, num_outputs=len(used))
    call.metadata_props.update(node.metadata_props)
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [call], used, call.outputs)
