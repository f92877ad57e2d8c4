"""The backward slice of a graph: every value that given values are computed from."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir


def dependencies(values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values` and their transitive inputs. Each output of an `If` or `Loop` is traced separately."""
    found: set[ir.Value] = set()
    carried: dict[ir.Value, list[ir.Value | None]] = {}
    stack: list[ir.Value | None] = list(values)
    while stack:
        value = stack.pop()
        if value is None or value in found:
            continue
        found.add(value)
        node, index = value.producer(), value.index() or 0
        if node is None:
            stack += carried.get(value, ())
        elif node.op_type == "If":
            stack += [*node.inputs, *(branch.as_graph().outputs[index] for branch in node.attributes.values())]
        elif node.op_type == "Loop":
            body = node.attributes["body"].as_graph()
            carried |= {inner: [node.inputs[i + 2], body.outputs[i + 1]] for i, inner in enumerate(body.inputs[2:])}
            stack += [*node.inputs[:2], body.outputs[0], body.outputs[index + 1], *node.inputs[index + 2 : index + 3]]
        else:
            stack += node.inputs
    return found
