"""Makes asserts run before the nodes that they protect, which would otherwise fail cryptically or crash."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir

from engine.errors import Code
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.lower.tracing.tracer import Tracer

_SIZE_CHECK = "size check"


def _gated(tracer: Tracer, zeros: list[ir.Value], value: ir.Value) -> ir.Value:
    gated = tracer.checks.after(zeros, value)
    if value in tracer.shapes:
        tracer.shapes[gated] = tracer.shapes[value]
    tracer.checks.reordered = True
    return gated


def check_sizes_first(
    tracer: Tracer, conditions: Mapping[Any, tuple[str, str]], numbers: Collection[Any]
) -> list[ir.Value]:
    """Asserts each condition before any kernel reads a tensor input. `conditions` gives its text and reason."""
    tracer.builder.metadata = {SOURCE_OP: _SIZE_CHECK, SOURCE_MODULE: ""}
    zeros = [
        tracer.checks.zero_if(
            tracer.sizes.compute(term),
            f"its {'sizes' if term.free_symbols.isdisjoint(numbers) else 'arguments'} must satisfy {text}"
            + (reason and f" ({reason})"),
            Code.INVALID_INPUT,
        )
        for term, (text, reason) in conditions.items()
    ]
    for value in tracer.builder.graph.inputs if zeros else ():
        if value in tracer.shapes:
            uses = [use for use in value.uses() if use.node.op_type != "Shape"]
            checked = _gated(tracer, zeros, value)
            for node, position in uses:
                node.replace_input_with(position, checked)
    return zeros


def put_assertions_first(tracer: Tracer, earlier: Collection[ir.Value]) -> None:
    """Makes the nodes after each of the model's assertions wait for it, as in PyTorch, except those in `earlier`."""
    zero: ir.Value | None = None
    waiting: set[ir.Value | None] = set()
    gates: dict[ir.Value, ir.Value] = {}
    for node in list(tracer.builder.nodes):
        if node.outputs[0] in tracer.checks.assertions:
            zero, waiting, gates = node.outputs[0], {node.outputs[0]}, {}
            continue
        if zero is None or node.outputs[0] in earlier or node.metadata_props.get(SOURCE_OP) == _SIZE_CHECK:
            continue
        if waiting.isdisjoint(node.inputs):
            is_control = node.op_type in ("If", "Loop") or (node.name or "").startswith("check_")
            candidates = (
                (position, value)
                for position, value in enumerate(node.inputs)
                if value is not None and not value.is_initializer() and (is_control or value in tracer.shapes)
            )
            position, value = next(candidates, (0, None))
            if value is None or node.op_type == "Shape":
                continue
            if value not in gates:
                tracer.builder.metadata = dict(node.metadata_props)
                gates[value] = _gated(tracer, [zero], value)
            node.replace_input_with(position, gates[value])
        waiting.update(node.outputs)
