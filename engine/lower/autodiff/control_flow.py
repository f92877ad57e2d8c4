"""Differentiates a branch as a second `If` on the same condition, and a loop as a `Loop` that runs in reverse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from engine.lower.autodiff.backward import HAS_BODIES, Gradients, backpropagate, or_zeros
from engine.lower.control_flow.bodies import Subgraph, if_node
from engine.lower.control_flow.branches import trace_if
from engine.lower.control_flow.loops import trace_loop
from engine.lower.control_flow.packing import as_value
from engine.lower.control_flow.taping import TapedBody, append_to_stack
from engine.lower.loop_passes.appends import before_append
from engine.lower.loop_passes.editing import producer
from engine.lower.rules.helpers import Scalar, Size, UnsupportedError, as_tensor, like, op
from engine.lower.rules.views import take, take_range
from engine.lower.symbolic.sizes import INT64
from engine.lower.tracing.registry import derivative
from engine.lower.tracing.tracer import current
from engine.passes.nodes import subgraphs
from engine.tensors.torch_arrays import onnx_dtype

HAS_BODIES.update((trace_if, trace_loop))


@derivative(append_to_stack)
def append_backward(upstream: Sequence[Tensor], _needs_grad: list[bool], stack: Tensor, _item: Tensor) -> list[Tensor]:
    count = stack.shape[0]
    return [take_range(upstream[0], 0, 0, count), take(upstream[0], 0, as_tensor(count, torch.int64))]


@derivative(trace_if)
def if_backward(
    upstream: Gradients, _needs_grad: list[bool], condition: Scalar, bodies: Sequence[TapedBody], *sources: Tensor
) -> list[Tensor | None]:
    def step_backward(body: TapedBody) -> list[ir.Value]:
        return list(map(as_value, _body_backward(body, upstream, sources)))

    branches = list(map(_subgraph_like, bodies))
    finals = if_node(condition, branches, [partial(step_backward, body) for body in bodies])
    for subgraph, body in zip(branches, bodies, strict=True):
        _inline_forward(body.subgraph.graph, subgraph.graph, {})
    return [None, None, *map(like, finals, sources)]


@derivative(trace_loop)
def loop_backward(
    upstream: Gradients, _needs_grad: list[bool], node: ir.Node, body: TapedBody, shapes: list[list[Size]],
    *sources: Tensor,
) -> list[Tensor | None]:  # fmt: skip
    """`sources` are the loop's initial values, followed by the tensors that its body captures."""
    build, forward, subgraph = current().builder, body.subgraph.graph, _subgraph_like(body)
    outer = sources[len(shapes) :]
    ends = [source.new_zeros(shape) for source, shape in zip(sources, shapes, strict=False)]
    starts = or_zeros([*upstream, *[None] * len(outer)], [*ends, *outer])
    history = _history(node, forward)
    count = op.Gather(op.Shape(history[forward.inputs[0]]), 0)
    with subgraph.entered():
        index, keep_going = build.placeholder(INT64, []), build.placeholder(ir.DataType.BOOL, [])
        carried = [build.placeholder(onnx_dtype(start.dtype), [None] * start.ndim) for start in starts]
        iteration = op.Sub(op.Sub(count, 1), index)
        inputs = {
            value: iterations if isinstance(value.type, ir.SequenceType) else op.Gather(iterations, iteration)
            for value, iterations in history.items()
        }
        later = list(map(like, carried, [*body.results, *outer]))
        found = _body_backward(body, later[: len(shapes)], [*body.entering, *outer])
        found[len(shapes) :] = map(torch.add, later[len(shapes) :], found[len(shapes) :])
        graph = build.subgraph([index, keep_going, *carried], [keep_going, *map(as_value, found)])
    _inline_forward(forward, graph, inputs)
    results = build.node("Loop", [count, True, *map(as_value, starts)], {"body": graph}, len(starts))
    for result, value in zip(results, carried, strict=True):
        result.type = value.type
    return [None, None, None, *map(like, results, sources)]


def _subgraph_like(body: TapedBody) -> Subgraph:
    subgraph = Subgraph()
    subgraph.body.assumptions = body.subgraph.body.assumptions
    return subgraph


def _body_backward(body: TapedBody, upstream: Gradients, sources: Sequence[Tensor]) -> list[Tensor]:
    found = backpropagate(body.tape, body.steps, zip(body.results, upstream, strict=True))
    return or_zeros([found.get(body.tape.content(source)) for source in sources], sources)


def _history(node: ir.Node, forward: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Reruns the loop to stack each body input over all iterations. A list needs only its final value."""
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
                raise UnsupportedError("it changes a list other than by appending to it")
    copy.extend(nodes)
    results = build.node("Loop", list(node.inputs), {"body": copy}, len(copy.outputs) - 1)
    for result, output in zip(results, copy.outputs[1:], strict=True):
        result.type = output.type
    producer(results[0]).meta.update(node.meta)
    return history | dict(zip(kept, results[len(node.outputs) :], strict=True))


def _only_grows(entering: ir.Value, leaving: ir.Value | None) -> bool:
    if leaving is None or leaving is entering or (node := leaving.producer()) is None:
        return leaving is entering
    index, bodies = leaving.index() or 0, subgraphs(node)
    if node.op_type == "If":
        return all(_only_grows(entering, branch.outputs[index]) for branch in bodies)
    if node.op_type == "Loop" and index + 2 < len(node.inputs):
        grows = _only_grows(bodies[0].inputs[index + 2], bodies[0].outputs[index + 1])
        return grows and _only_grows(entering, node.inputs[index + 2])
    return any(_only_grows(entering, earlier) for earlier in before_append(node, index))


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


def _inline_forward(forward: ir.Graph, backward: ir.Graph, inputs: Mapping[ir.Value, ir.Value]) -> None:
    """Copies `forward`, run on `inputs`, into `backward`, since one subgraph cannot read the values of another."""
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
