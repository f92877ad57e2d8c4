"""Goes through a graph and its branches, giving each node to its rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import sympy

import engine.optimise.batchability.lists
import engine.optimise.batchability.maths  # noqa: F401  (these two add their rules to the table)
from engine.errors import excerpt
from engine.graph.builder import RANDOM_OPS
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.optimise.batchability.asserts import count_votes
from engine.optimise.batchability.facts import (
    BATCH,
    MOST_ELEMENTS,
    UNPROVEN,
    Fact,
    NotIndependentError,
    Size,
    Span,
    either,
    known,
    unknown_size,
)
from engine.optimise.batchability.intervals import TRUTH, span_of
from engine.optimise.batchability.layout import RULES
from engine.optimise.batchability.sizes import evaluate
from engine.optimise.batchability.step import Step, small_constant
from engine.tensors.ports import TensorSpec

_DYNAMIC_QUANTISATION = (
    "takes one quantisation scale from the whole batch, so one request would change another's answer"
)
_RULED_OUT = {
    **dict.fromkeys(RANDOM_OPS, "draws random numbers, which merged requests would share out"),
    **dict.fromkeys(("NonZero", "Compress", "Unique", "NonMaxSuppression"), "gives a size that depends on the data"),
    "DynamicQuantizeLinear": _DYNAMIC_QUANTISATION,
    "com.microsoft::DynamicQuantizeMatMul": _DYNAMIC_QUANTISATION,
    "com.microsoft::DynamicQuantizeLSTM": _DYNAMIC_QUANTISATION,
}
_MOST_PASSES = 4


class _LocatedError(Exception):
    """A whole sentence, which names the node."""


def obstacle(model: ir.Model, inputs: Sequence[TensorSpec]) -> str | None:
    """Why the rows of a batch may not be independent, or None where they are shown to be."""
    walk = _Walk(model, {port.name: Fact((BATCH, *_sizes(port)[1:]), 0) for port in inputs})
    try:
        outputs = walk.graph(model.graph)
    except _LocatedError as error:
        return str(error)
    for value, fact in zip(model.graph.outputs, outputs, strict=True):
        if fact.objection:
            return f"Output {excerpt(value.name)} {fact.objection}."
        if fact.axis != 0 or fact.shape[0] != BATCH:
            return f"Output {excerpt(value.name)} does not have one row for each row of the inputs."
    return None


def shapes_of(model: ir.Model, inputs: Sequence[TensorSpec]) -> dict[ir.Value, tuple[Size, ...]]:
    """With no axis taken for the batch, the walk is a symbolic shape inference. It goes as far as it can."""
    walk = _Walk(model, {port.name: Fact(_sizes(port)) for port in inputs if port.shape is not None})
    with suppress(_LocatedError):
        walk.graph(model.graph)
    return {value: fact.shape for value, fact in walk.facts.items()}


def _sizes(port: TensorSpec) -> tuple[Size, ...]:
    return tuple(map(_input_size, port.shape or ()))


def _input_size(axis: int | str | None) -> Size:
    if isinstance(axis, int):
        return sympy.Integer(axis)
    symbol = sympy.Dummy if axis is None else sympy.Symbol
    return symbol(f"axis {axis}", integer=True, positive=True)


def _name(node: ir.Node) -> str:
    if SOURCE_OP not in node.metadata_props:
        return f"the {node.op_type} node {excerpt(node.name or node.outputs[0].name)}"
    module = node.metadata_props.get(SOURCE_MODULE)
    op = node.metadata_props[SOURCE_OP]
    return (f"the operator {op}" if "::" in op else f"a {op}") + (f" in module {excerpt(module)}" if module else "")


def _constant(value: ir.Value) -> Fact:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None:
        raise NotIndependentError(UNPROVEN)
    fact = Fact(tuple(map(sympy.Integer, tensor.shape.numpy())))
    if (tensor.dtype.is_integer() or tensor.dtype == ir.DataType.BOOL) and small_constant(value) is not None:
        array = tensor.numpy()
        if array.size <= MOST_ELEMENTS:
            return known(array.astype(object))
        return replace(fact, span=Span(sympy.Integer(int(np.min(array))), sympy.Integer(int(np.max(array)))))
    return fact


class _Walk:
    def __init__(self, model: ir.Model, inputs: Mapping[str, Fact]) -> None:
        self._opsets = model.opset_imports
        self.facts: dict[ir.Value, Fact] = {}
        for value in model.graph.inputs:
            if value.name in inputs:
                self._note(value, inputs[str(value.name)])

    def _note(self, value: ir.Value, fact: Fact) -> None:
        is_bool = value.dtype == ir.DataType.BOOL
        integral = is_bool or (value.dtype is not None and value.dtype.is_integer())
        span = fact.span or (TRUTH if is_bool and not fact.vote else None)
        self.facts[value] = replace(fact, integral=fact.integral or integral, span=span)

    def _fact(self, value: ir.Value) -> Fact:
        if value not in self.facts:
            self._note(value, _constant(value))
        return self.facts[value]

    def graph(self, graph: ir.Graph, inputs: Sequence[Fact] = ()) -> list[Fact]:
        for value, fact in zip(graph.inputs, inputs, strict=False):
            self._note(value, fact)
        for node in graph:
            try:
                facts = [None if value is None else self._fact(value) for value in node.inputs]
                results = self._node(Step(node, facts, self._opsets.get(node.domain, 1)))
            except NotIndependentError as error:
                name = _name(node)
                raise _LocatedError(f"{name[0].upper()}{name[1:]} {error}.") from None
            for value, fact in zip(node.outputs, results, strict=True):
                self._note(value, fact)
        return list(map(self._fact, graph.outputs))

    def _node(self, step: Step) -> list[Fact]:
        if step.op in _RULED_OUT and (step.op in RANDOM_OPS or any(fact.axis is not None for fact in step.facts)):
            raise NotIndependentError(_RULED_OUT[step.op])
        if step.op == "Constant":
            return [_constant(step.node.outputs[0])]
        if step.op in ("If", "Loop"):
            return self._branch(step) if step.op == "If" else self._loop(step)
        if results := evaluate(step) or count_votes(step):
            return results
        if step.op in RULES:
            first, *others = RULES[step.op](step)
            first = replace(first, span=first.span or span_of(step))
            return [first, *others]
        has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in step.node.attributes.values())
        if step.node.domain or has_body or any(fact.axis is not None or fact.objection for fact in step.facts):
            raise NotIndependentError(UNPROVEN)
        return step.unbatched()

    def _branch(self, step: Step) -> list[Fact]:
        condition = _control(step[0])
        bodies = [step.attribute("else_branch"), step.attribute("then_branch")]
        if condition.bounds and condition.bounds.only in (0, 1):
            return self.graph(bodies[int(condition.bounds.only)])
        return list(map(either, *map(self.graph, bodies)))

    def _loop(self, step: Step) -> list[Fact]:
        """Widens what is known of the carried values until the body keeps it true."""
        for fact in filter(None, step.inputs[:2]):
            _control(fact)
        carried = [either(fact, fact) for fact in step.inputs[2:] if fact]
        loosened: set[Size] = set()
        for _ in range(_MOST_PASSES):
            go_on, *results = self.graph(step.attribute("body"), [Fact(()), Fact(()), *carried])
            _control(go_on)
            widened = [either(a, b, loosened) for a, b in zip(carried, results, strict=False)]
            if all((a.shape, a.no_items) == (b.shape, b.no_items) for a, b in zip(carried, widened, strict=True)):
                after = [either(a, replace(a, shape=_renewed(a.shape, loosened))) for a in carried]
                return [*after, *(_stacked(fact) for fact in results[len(carried) :])]
            carried = widened
        raise NotIndependentError(UNPROVEN)


def _renewed(shape: Sequence[Size], loosened: set[Size]) -> tuple[Size, ...]:
    """A size that changes from turn to turn is not, after the loop, what it was in any turn."""
    return tuple(unknown_size() if size in loosened else size for size in shape)


def _control(fact: Fact) -> Fact:
    if fact.axis is not None or fact.objection:
        raise NotIndependentError(fact.objection or "decides by one row's data what happens to the whole batch")
    return fact


def _stacked(fact: Fact) -> Fact:
    fact = either(fact, fact)
    return Fact((unknown_size(), *fact.shape), None if fact.axis is None else fact.axis + 1, fact.outer)
