"""Back through a branch, as a second `If` on the same condition, and through a loop, as a `Loop` the other way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from engine.lower.autodiff.backward import Gradients, or_zeros, sweep
from engine.lower.control_flow.bodies import Side, if_node
from engine.lower.control_flow.branches import choose
from engine.lower.control_flow.loops import repeat
from engine.lower.control_flow.packing import as_value
from engine.lower.control_flow.stacks import with_item
from engine.lower.control_flow.taping import TapedBody
from engine.lower.rules.helpers import Scalar, Size, UnsupportedError, as_tensor, like, op
from engine.lower.rules.views import take, take_range
from engine.lower.symbolic.sizes import INT64
from engine.lower.tracing.registry import derivative
from engine.lower.tracing.tracer import current
from engine.tensors.torch_arrays import onnx_dtype


@derivative(with_item)
def with_item_back(upstream: Sequence[Tensor], _wanted: list[bool], stack: Tensor, _item: Tensor) -> list[Tensor]:
    count = stack.shape[0]
    return [take_range(upstream[0], 0, 0, count), take(upstream[0], 0, as_tensor(count, torch.int64))]


@derivative(choose)
def choose_back(
    upstream: Gradients, _wanted: list[bool], condition: Scalar, bodies: Sequence[TapedBody], *sources: Tensor
) -> list[Tensor | None]:
    def go_back(body: TapedBody) -> list[ir.Value]:
        return list(map(as_value, _through(body, upstream, sources)))

    sides = list(map(_side_like, bodies))
    finals = if_node(condition, sides, [partial(go_back, body) for body in bodies])
    for side, body in zip(sides, bodies, strict=True):
        _repeat(body.side.graph, side.graph, {})
    return [None, None, *map(like, finals, sources)]


@derivative(repeat)
def repeat_back(
    upstream: Gradients, _wanted: list[bool], node: ir.Node, body: TapedBody, shapes: list[list[Size]],
    *sources: Tensor,
) -> list[Tensor | None]:  # fmt: skip
    """`sources` are what the loop starts with, and then what its body takes from outside."""
    build, forward, side = current().builder, body.side.graph, _side_like(body)
    outer = sources[len(shapes) :]
    ends = [source.new_zeros(shape) for source, shape in zip(sources, shapes, strict=False)]
    starts = or_zeros([*upstream, *[None] * len(outer)], [*ends, *outer])
    history = _history(node, forward)
    count = op.Gather(op.Shape(history[forward.inputs[0]]), 0)
    with side.entered():
        index, going = build.placeholder(INT64, []), build.placeholder(ir.DataType.BOOL, [])
        carried = [build.placeholder(onnx_dtype(start.dtype), [None] * start.ndim) for start in starts]
        round_ = op.Sub(op.Sub(count, 1), index)
        inputs = {
            value: rounds if isinstance(value.type, ir.SequenceType) else op.Gather(rounds, round_)
            for value, rounds in history.items()
        }
        later = list(map(like, carried, [*body.results, *outer]))
        found = _through(body, later[: len(shapes)], [*body.entering, *outer])
        found[len(shapes) :] = map(torch.add, later[len(shapes) :], found[len(shapes) :])
        graph = build.subgraph([index, going, *carried], [going, *map(as_value, found)])
    _repeat(forward, graph, inputs)
    results = build.node("Loop", [count, True, *map(as_value, starts)], {"body": graph}, len(starts))
    for result, value in zip(results, carried, strict=True):
        result.type = value.type
    return [None, None, None, *map(like, results, sources)]


def _side_like(body: TapedBody) -> Side:
    side = Side()
    side.body.assumptions = body.side.body.assumptions
    return side


def _through(body: TapedBody, upstream: Gradients, sources: Sequence[Tensor]) -> list[Tensor]:
    found = sweep(body.tape, body.steps, zip(body.results, upstream, strict=True))
    return or_zeros([found.get(body.tape.content(source)) for source in sources], sources)


def _history(node: ir.Node, forward: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Runs the loop again, to stack what each input of its body holds. A list's items are all in its last state."""
    build, copy = current().builder, _copied(forward)[0]
    history, kept = {}, []
    with build.scope() as nodes:
        for position, (value, own) in enumerate(zip(forward.inputs, copy.inputs, strict=True)):
            if not isinstance(value.type, ir.SequenceType):
                kept.append(value)
                copy.outputs.append(build.fresh_copy(own))
            elif _only_grows(value, forward.outputs[position - 1]):
                history[value] = node.outputs[position - 2]
            else:
                raise UnsupportedError("it changes a list other than by appending to it in each round")
    copy.extend(nodes)
    results = build.node("Loop", list(node.inputs), {"body": copy}, len(copy.outputs) - 1)
    for result, output in zip(results, copy.outputs[1:], strict=True):
        result.type = output.type
    return history | dict(zip(kept, results[len(node.outputs) :], strict=True))


def _only_grows(entering: ir.Value, leaving: ir.Value | None) -> bool:
    while leaving and (node := leaving.producer()) and node.op_type == "SequenceInsert" and len(node.inputs) == 2:
        leaving = node.inputs[0]
    return leaving is entering


def _copied(graph: ir.Graph) -> tuple[ir.Graph, dict[ir.Value, ir.Value]]:
    tracer, copy = current(), graph.clone(allow_outer_scope_values=True)
    copies = dict(zip(_values(graph), _values(copy), strict=True))
    for value, own in copies.items():
        own.name = tracer.builder.new_name("again")
        if value in tracer.shapes:
            tracer.shapes[own] = tracer.shapes[value]
    return copy, copies


def _values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]


def _repeat(forward: ir.Graph, backward: ir.Graph, inputs: Mapping[ir.Value, ir.Value]) -> None:
    """One body cannot see the values of another, so `backward` gets a copy of `forward`, which runs on `inputs`."""
    copy, copies = _copied(forward)
    nodes = list(copy)
    copy.outputs.clear()
    copy.remove(nodes)
    backward.extend(nodes)
    own = copies | dict(inputs) | {copies[value]: given for value, given in inputs.items()}
    for node in backward.all_nodes():
        for position, used in enumerate(node.inputs):
            if used in own:
                node.replace_input_with(position, own[used])
    current().checks.reordered = True
