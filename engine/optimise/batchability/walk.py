"""The entry points of the analysis: walks a graph and its subgraphs, and applies each node's rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import sympy

import engine.optimise.batchability.lists
import engine.optimise.batchability.maths  # noqa: F401  (importing these two registers their rules)
from engine.errors import excerpt
from engine.graph.builder import RANDOM_OPS
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.optimise.batchability.asserts import analyse_assert
from engine.optimise.batchability.context import AnalysisContext, small_constant
from engine.optimise.batchability.facts import (
    BATCH,
    MAX_TRACKED,
    UNPROVEN,
    Fact,
    Interval,
    NotIndependentError,
    Size,
    join,
    known,
    unknown_size,
)
from engine.optimise.batchability.intervals import BOOLEAN, interval_of
from engine.optimise.batchability.layout import RULES
from engine.optimise.batchability.shortcuts import is_shortcut
from engine.optimise.batchability.sizes import evaluate
from engine.tensors.ports import Axis, TensorSpec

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
_MAX_ITERATIONS = 4


class _LocatedError(Exception):
    """A NotIndependentError as a complete sentence that names the node."""


def signature_reason(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> str | None:
    """Why the inputs and outputs do not allow requests to be merged along axis 0, or None if they do."""
    if not inputs:
        return "The model has no inputs."
    for side, specs in (("Input", inputs), ("Output", outputs)):
        for spec in specs:
            name = f"{side} {excerpt(spec.name)}"
            if spec.role == "state":
                return f"{name} is state, which the whole batch would share."
            if spec.optional or spec.kind != "tensor":
                return f"{name} is {'optional' if spec.optional else f'a {spec.kind}'}, so it has no rows to merge."
    firsts = {spec.shape[0] for spec in inputs if spec.shape} - {None}
    for spec in inputs:
        if not spec.shape or isinstance(spec.shape[0], int):
            return f"Input {excerpt(spec.name)} has no free axis 0 to merge requests along."
        if tied := [axis for axis in spec.shape[1:] if isinstance(axis, str) and axis in firsts]:
            return f"Input {excerpt(spec.name)} has the batch axis {excerpt(tied[0])} in a place other than axis 0."
    return None


def unbatchable_reason(model: ir.Model, inputs: Sequence[TensorSpec]) -> str | None:
    """Why the rows of a batch may not be independent, or None if they are proved to be."""
    outputs = output_facts(model, {spec.name: Fact((BATCH, *input_sizes(spec.shape)[1:]), 0) for spec in inputs})
    if isinstance(outputs, str):
        return outputs
    for name, fact in outputs.items():
        if fact.violation:
            return f"Output {excerpt(name)} {fact.violation}."
        if fact.axis != 0 or fact.shape[0] != BATCH:
            return f"Output {excerpt(name)} does not have one row for each row of the inputs."
    return None


def output_facts(model: ir.Model, inputs: Mapping[str, Fact]) -> dict[str, Fact] | str:
    """The facts about the outputs by name, or why a node may not keep the rows apart. No optional input is absent."""
    try:
        facts = _Analysis(model, inputs, has_all_inputs=True).graph(model.graph)
    except _LocatedError as error:
        return str(error)
    return {str(value.name): fact for value, fact in zip(model.graph.outputs, facts, strict=True)}


def shapes_of(model: ir.Model, inputs: Sequence[TensorSpec]) -> dict[ir.Value, tuple[Size, ...]]:
    """Symbolic shape inference: the same walk with no batch axis. It stops at the first node that it cannot analyse."""
    analysis = _Analysis(model, {spec.name: Fact(input_sizes(spec.shape)) for spec in inputs if spec.shape is not None})
    with suppress(_LocatedError):
        analysis.graph(model.graph)
    return {value: fact.shape for value, fact in analysis.facts.items()}


def input_sizes(shape: Sequence[Axis] | None) -> tuple[Size, ...]:
    return tuple(map(_input_size, shape or ()))


def _input_size(axis: Axis) -> Size:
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
        if array.size <= MAX_TRACKED:
            return known(array.astype(object))
        return replace(fact, interval=Interval(sympy.Integer(int(np.min(array))), sympy.Integer(int(np.max(array)))))
    return fact


class _Analysis:
    def __init__(self, model: ir.Model, inputs: Mapping[str, Fact], *, has_all_inputs: bool = False) -> None:
        self._present: set[ir.Value | None] = set(model.graph.inputs) if has_all_inputs else set()
        self._opsets = model.opset_imports
        self.facts: dict[ir.Value, Fact] = {}
        for value in model.graph.inputs:
            if value.name in inputs:
                self._record(value, inputs[str(value.name)])

    def _record(self, value: ir.Value, fact: Fact) -> None:
        is_bool = value.dtype == ir.DataType.BOOL
        integral = is_bool or (value.dtype is not None and value.dtype.is_integer())
        interval = fact.interval or (BOOLEAN if is_bool and not fact.condition else None)
        self.facts[value] = replace(fact, integral=fact.integral or integral, interval=interval)

    def _fact(self, value: ir.Value) -> Fact:
        if value not in self.facts:
            self._record(value, _constant(value))
        return self.facts[value]

    def graph(self, graph: ir.Graph, inputs: Sequence[Fact] = ()) -> list[Fact]:
        for value, fact in zip(graph.inputs, inputs, strict=False):
            self._record(value, fact)
        for node in graph:
            try:
                facts = [None if value is None else self._fact(value) for value in node.inputs]
                results = self._node(AnalysisContext(node, facts, self._opsets.get(node.domain, 1)))
            except NotIndependentError as error:
                name = _name(node)
                raise _LocatedError(f"{name[0].upper()}{name[1:]} {error}.") from None
            for value, fact in zip(node.outputs, results, strict=True):
                self._record(value, fact)
        return list(map(self._fact, graph.outputs))

    def _node(self, ctx: AnalysisContext) -> list[Fact]:
        if ctx.op in _RULED_OUT and (ctx.op in RANDOM_OPS or any(fact.axis is not None for fact in ctx.facts)):
            raise NotIndependentError(_RULED_OUT[ctx.op])
        if ctx.op == "Constant":
            return [_constant(ctx.node.outputs[0])]
        if ctx.op in ("OptionalHasElement", "OptionalGetElement") and self._present.intersection(ctx.node.inputs):
            return [known(1) if ctx.op == "OptionalHasElement" else ctx[0]]
        if ctx.op in ("If", "Loop"):
            return self._branch(ctx) if ctx.op == "If" else self._loop(ctx)
        if results := evaluate(ctx) or analyse_assert(ctx):
            return results
        if ctx.op in RULES:
            first, *others = RULES[ctx.op](ctx)
            return [replace(first, interval=first.interval or interval_of(ctx)), *others]
        has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in ctx.node.attributes.values())
        if ctx.node.domain or has_body or any(fact.axis is not None or fact.violation for fact in ctx.facts):
            raise NotIndependentError(UNPROVEN)
        return ctx.unbatched()

    def _branch(self, ctx: AnalysisContext) -> list[Fact]:
        if is_shortcut(ctx.node):
            return self.graph(ctx.attribute("else_branch"))
        condition = _control(ctx[0])
        bodies = [ctx.attribute("else_branch"), ctx.attribute("then_branch")]
        if condition.bounds and condition.bounds.only in (0, 1):
            return self.graph(bodies[int(condition.bounds.only)])
        return list(map(_either, *map(self.graph, bodies)))

    def _loop(self, ctx: AnalysisContext) -> list[Fact]:
        """Widens the facts about the loop-carried values until they reach a fixed point."""
        for fact in filter(None, ctx.inputs[:2]):
            _control(fact)
        carried = [join(fact, fact) for fact in ctx.inputs[2:] if fact]
        unknowns: set[Size] = set()
        for _ in range(_MAX_ITERATIONS):
            go_on, *results = self.graph(ctx.attribute("body"), [Fact(()), Fact(()), *carried])
            _control(go_on)
            widened = [join(a, b, unknowns) for a, b in zip(carried, results, strict=False)]
            if all((a.shape, a.is_empty) == (b.shape, b.is_empty) for a, b in zip(carried, widened, strict=True)):
                after = [join(a, replace(a, shape=_renewed(a.shape, unknowns))) for a in carried]
                return [*after, *(_stacked(fact) for fact in results[len(carried) :])]
            carried = widened
        raise NotIndependentError(UNPROVEN)


def _either(a: Fact, b: Fact) -> Fact:
    """Unlike `join`, it keeps a number that both branches give, such as the 0 of an assert that has passed."""
    first, second = (f.bounds.only if f.bounds and f.axis is None and not f.condition else None for f in (a, b))
    return a if first is not None and (first, a.shape) == (second, b.shape) else join(a, b)


def _renewed(shape: Sequence[Size], unknowns: set[Size]) -> tuple[Size, ...]:
    """New symbols for the sizes that vary between iterations, whose final values may differ from all earlier ones."""
    return tuple(unknown_size() if size in unknowns else size for size in shape)


def _control(fact: Fact) -> Fact:
    """Checks that a condition or a trip count is the same for all requests."""
    if fact.axis is not None or fact.violation:
        raise NotIndependentError(fact.violation or "decides by one row's data what happens to the whole batch")
    return fact


def _stacked(fact: Fact) -> Fact:
    fact = join(fact, fact)
    return Fact((unknown_size(), *fact.shape), None if fact.axis is None else fact.axis + 1, fact.outer)
