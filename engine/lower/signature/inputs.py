"""Declares the graph's inputs, and reads the program's values from them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir

from engine.importer.interface.pytree import InputTree
from engine.lower.control_flow.branches import trace_if
from engine.lower.control_flow.lattice import AbstractValue, AnyList, AnyNumber, AnyTensor, Invariant, OneOf
from engine.lower.control_flow.packing import from_value, new_dynamic_list, onnx_type
from engine.lower.rules.helpers import number_of, op
from engine.lower.tracing.tracer import current
from engine.tensors.ports import Axis


class GraphInputs:
    """The inputs by name. An optional one is an ONNX optional, so it can be omitted in the downloaded file too."""

    def __init__(self) -> None:
        self.values: dict[str, ir.Value] = {}
        self.given: dict[str, Any] = {}
        """Whether each input is present. Symbolic for an optional one."""
        self.readers: dict[str, Callable[[], Any]] = {}
        """Functions that give each input's traced value. Call one only where its input is present."""

    def declare(self, name: str, kind: ir.TypeProtocol, shape: Sequence[Axis] | None, *, optional: bool) -> ir.Value:
        value = ir.Value(name=name, type=ir.OptionalType(kind) if optional else kind)
        value.shape = None if shape is None else ir.Shape(shape)
        current().builder.graph.inputs.append(value)
        self.values[name] = value
        self.given[name] = number_of(op.OptionalHasElement(value), bool) if optional else True
        return value

    def declare_optional(self, name: str, abstract: AbstractValue, axes: Sequence[Axis] | None = None) -> None:
        """Declares an optional input whose sizes are known only at run time. `axes` gives their names."""
        shape: list[Axis] | None = None
        match abstract:
            case AnyTensor():
                labels = [(axes[i] if axes else None) or f"{name}_{i}" for i in range(len(abstract.shape))]
                shape = [n.value if isinstance(n, Invariant) else labels[i] for i, n in enumerate(abstract.shape)]
            case AnyList(item=AnyTensor() as item):
                shape = [n.value if isinstance(n, Invariant) else None for n in item.shape]
            case AnyNumber() | AnyList():
                shape = []
        kind = onnx_type(abstract.options[0] if isinstance(abstract, OneOf) else abstract)
        self.declare(name, kind, shape, optional=True)
        self.readers[name] = lambda: from_input(self.content(name), abstract)

    def content(self, name: str) -> ir.Value:
        value = self.values[name]
        if not isinstance(value.type, ir.OptionalType):
            return value
        return current().builder.typed(value.type.elem_type, "OptionalGetElement", value)

    def read(self, tree: InputTree, default: Any = None) -> Any:
        """The traced counterpart of `InputTree.fill`."""
        if tree.is_input:
            return self.readers[tree.name]()
        if tree.kind != "optional":
            value = tree.assemble(list(map(self.read, tree.parts)))
            current().mutations.register(value)
            return value
        given = reduce(operator.or_, (self.given[leaf.name] for leaf in tree.leaves()), False)
        return trace_if(given, lambda: [self.read(tree.parts[0])], lambda: [default])[0]


def all_equal(a: Any, b: Any) -> ir.Value:
    differing = op.Cast(op.Not(op.Equal(a, b)), to=ir.DataType.INT64.value)
    return op.Equal(op.ReduceSum(differing, keepdims=0), 0)


def from_input(value: ir.Value, abstract: AbstractValue) -> Any:
    if isinstance(abstract, AnyList):
        return [new_dynamic_list(abstract.item, number_of(op.SequenceLength(value), int, natural=True), [value])]
    if not isinstance(abstract, OneOf):
        assert isinstance(abstract, AnyNumber | AnyTensor)
        return from_value(abstract, current().builder.fresh_copy(value))
    first, *rest = abstract.options  # tensors of different ranks
    assert isinstance(first, AnyTensor)
    fits = number_of(op.Equal(op.Size(op.Shape(value)), len(first.shape)), bool)
    others = OneOf(tuple(rest)) if len(rest) > 1 else rest[0]
    return trace_if(fits, lambda: [from_input(value, first)], lambda: [from_input(value, others)])[0]
