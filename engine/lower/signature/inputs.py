"""The graph's inputs, and the values that the program is given from them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir

from engine.importer.interface.pytree import Slot
from engine.lower.control_flow.branches import choose
from engine.lower.control_flow.lattice import Dense, Form, Number, OneOf, Repeated, Same
from engine.lower.control_flow.packing import from_value, new_many, onnx_type
from engine.lower.rules.helpers import number_of, op
from engine.lower.tracing.tracer import current
from engine.tensors.ports import Axis


class Entries:
    """By name. An optional input is an ONNX optional, so the download needs no value for it either."""

    def __init__(self) -> None:
        self.values: dict[str, ir.Value] = {}
        self.given: dict[str, Any] = {}
        """Whether each has a value."""
        self.readers: dict[str, Callable[[], Any]] = {}
        """Each is called only where its input has a value."""

    def declare(self, name: str, kind: ir.TypeProtocol, shape: Sequence[Axis] | None, *, optional: bool) -> ir.Value:
        value = ir.Value(name=name, type=ir.OptionalType(kind) if optional else kind)
        value.shape = None if shape is None else ir.Shape(shape)
        current().builder.graph.inputs.append(value)
        self.values[name] = value
        self.given[name] = number_of(op.OptionalHasElement(value), bool) if optional else True
        return value

    def declare_optional(self, name: str, form: Form, axes: Sequence[Axis] | None = None) -> None:
        """One whose sizes only the running graph knows. `axes` has names for them."""
        shape: list[Axis] | None = None
        match form:
            case Dense():
                labels = [(axes[i] if axes else None) or f"{name}_{i}" for i in range(len(form.shape))]
                shape = [n.value if isinstance(n, Same) else label for n, label in zip(form.shape, labels, strict=True)]
            case Repeated(item=Dense() as item):
                shape = [n.value if isinstance(n, Same) else None for n in item.shape]
            case Number() | Repeated():
                shape = []
        self.declare(name, onnx_type(form.options[0] if isinstance(form, OneOf) else form), shape, optional=True)
        self.readers[name] = lambda: as_form(self.content(name), form)

    def content(self, name: str) -> ir.Value:
        value = self.values[name]
        if not isinstance(value.type, ir.OptionalType):
            return value
        return current().builder.typed(value.type.elem_type, "OptionalGetElement", value)

    def read(self, slot: Slot, default: Any = None) -> Any:
        """As `Slot.fill` does for real values."""
        if slot.is_input:
            return self.readers[slot.name]()
        if slot.kind != "optional":
            value = slot.assemble(list(map(self.read, slot.parts)))
            current().memory.stamp(value)
            return value
        given = reduce(operator.or_, (self.given[leaf.name] for leaf in slot.leaves()), False)
        return choose(given, lambda: [self.read(slot.parts[0])], lambda: [default])[0]


def as_form(value: ir.Value, form: Form) -> Any:
    if isinstance(form, Repeated):
        return [new_many(form.item, number_of(op.SequenceLength(value), int, natural=True), [value])]
    if not isinstance(form, OneOf):
        assert isinstance(form, Number | Dense)
        return from_value(form, current().builder.fresh_copy(value))
    first, *rest = form.options  # tensors of different ranks
    assert isinstance(first, Dense)
    fits = number_of(op.Equal(op.Size(op.Shape(value)), len(first.shape)), bool)
    others = OneOf(tuple(rest)) if len(rest) > 1 else rest[0]
    return choose(fits, lambda: [as_form(value, first)], lambda: [as_form(value, others)])[0]
