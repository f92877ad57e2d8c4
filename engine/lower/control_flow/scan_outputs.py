"""Turns a list that a loop only appends to, once per iteration, into a scan output of that loop.

ONNX Runtime copies a sequence's whole index for each item that is added, which makes such a loop quadratic.
"""

from __future__ import annotations

import onnx_ir as ir

from engine.graph.builder import Builder
from engine.lower.tracing.tracer import Tracer
from engine.torch_private import expression


def collect_by_scanning(tracer: Tracer) -> None:
    for loop in [node for node in tracer.builder.graph.all_nodes() if node.op_type == "Loop"]:
        body = loop.attributes["body"].as_graph()
        for position in reversed(range(len(body.inputs) - 2)):
            item = _appended(loop, body, position)
            if item is not None and _has_one_shape(tracer, item, loop.outputs[position]):
                loop = _scanning(tracer.builder, loop, body, position, item)  # noqa: PLW2901


def _appended(loop: ir.Node, body: ir.Graph, position: int) -> ir.Value | None:
    """The item that each iteration appends to this carried value, or None if the body does anything else with it."""
    start, inner, result = loop.inputs[position + 2], body.inputs[position + 2], body.outputs[position + 1]
    first, insert = start and start.producer(), result.producer()
    if not first or first.op_type not in ("SequenceEmpty", "SequenceConstruct") or not insert:
        return None
    is_private = list(inner.consumers()) == [insert] and not result.uses()
    return insert.inputs[1] if is_private and insert.op_type == "SequenceInsert" and len(insert.inputs) == 2 else None


def _has_one_shape(tracer: Tracer, item: ir.Value, final: ir.Value) -> bool:
    """Whether `item` has the same shape in every iteration, as a scan output must. A later `stack` implies it."""
    sizes = tracer.shapes.get(item)
    if sizes is not None and not any(tracer.shape_env.is_local(expression(size)) for size in sizes):
        return True
    return any(
        node.op_type == "ConcatFromSequence" and node.attributes.get_int("new_axis") and node.graph is final.graph
        for node in final.consumers()
    )


def _scanning(build: Builder, loop: ir.Node, body: ir.Graph, position: int, item: ir.Value) -> ir.Node:
    start, final = loop.inputs[position + 2], loop.outputs[position]
    insert = body.outputs.pop(position + 1).producer()
    assert insert and loop.graph is not None and start and final.type
    body.remove(insert, safe=True)
    body.inputs.pop(position + 2)
    build.metadata = dict(loop.metadata_props)
    with build.scope() as nodes:
        body.outputs.append(scanned := build.fresh_copy(item))
    scanned.shape = item.shape
    body.extend(nodes)

    with build.scope() as nodes:
        inputs = [value for index, value in enumerate(loop.inputs) if index != position + 2]
        *results, stacked = build.node("Loop", inputs, {"body": body}, len(loop.outputs))
        stacked.type = item.type
        sequence = build.typed(final.type, "SplitToSequence", stacked, keepdims=0)
        for index, earlier in enumerate(first.inputs if (first := start.producer()) else ()):
            sequence = build.typed(final.type, "SequenceInsert", sequence, earlier, index)
    results.insert(position, sequence)
    ir.convenience.replace_nodes_and_values(loop.graph, loop, [loop], nodes, loop.outputs, results)
    return nodes[0]
