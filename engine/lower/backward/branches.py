"""Back through a branch: a second `If` on the same condition."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from engine.lower.backward.sweep import Gradients, sweep
from engine.lower.flow.bodies import Side, if_node
from engine.lower.flow.branches import Taped, choose
from engine.lower.flow.packing import as_value
from engine.lower.kit import UnsupportedError, like
from engine.lower.table import derivative
from engine.lower.tracer import current


@derivative(choose)
def choose_back(upstream: Gradients, _wanted: list[bool], branch: Taped, *sources: Tensor) -> list[Tensor | None]:
    if any(source.is_complex() for source in sources):
        raise UnsupportedError("complex numbers go into a branch")
    tape = branch.tape

    def go_back(side: int) -> list[ir.Value]:
        found = sweep(tape, branch.steps[side], zip(branch.results[side], upstream, strict=True))
        return [as_value(found.get(tape.content(source), torch.zeros_like(source))) for source in sources]

    sides = [Side(), Side()]
    for side, forward in zip(sides, branch.sides, strict=True):
        side.body.assumptions = forward.body.assumptions
    finals = if_node(branch.condition, sides, [partial(go_back, 0), partial(go_back, 1)])
    for side, forward in zip(sides, branch.sides, strict=True):
        _repeat(_graph(forward), _graph(side))
    return [None, *map(like, finals, sources)]


def _graph(side: Side) -> ir.Graph:
    graph = side.body.nodes[0][0].graph
    assert graph is not None
    return graph


def _repeat(forward: ir.Graph, backward: ir.Graph) -> None:
    """One body cannot see the values of another, so `backward` starts with a copy of what it uses of `forward`."""
    tracer, copy = current(), forward.clone(allow_outer_scope_values=True)
    copies = dict(zip(_values(forward), _values(copy), strict=True))
    for value, own in copies.items():
        own.name = tracer.builder.new_name("again")
        if value in tracer.shapes:
            tracer.shapes[own] = tracer.shapes[value]
    for node in backward.all_nodes():
        for position, used in enumerate(node.inputs):
            if used in copies:
                node.replace_input_with(position, copies[used])
    nodes = list(copy)
    copy.outputs.clear()
    copy.remove(nodes)
    backward.insert_before(backward[0], nodes)


def _values(graph: ir.Graph) -> Sequence[ir.Value]:
    return [value for node in graph.all_nodes() for value in node.outputs]
