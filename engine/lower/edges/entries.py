"""Declares the graph's inputs, and builds from them the values that the program is given."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.errors import Code, GraphferryError
from engine.export.axes import Place
from engine.export.interface import Input, Interface
from engine.export.slots import NUMBERS, Slot
from engine.lower.flow import lists
from engine.lower.flow.bodies import select
from engine.lower.flow.branches import choose
from engine.lower.flow.forms import Dense, Edge, Form, Number, OneOf, Repeated, Same, form_of
from engine.lower.flow.loops import repeat
from engine.lower.flow.packing import as_value, from_value, new_many, onnx_type
from engine.lower.kit import number_of, op, wrap
from engine.lower.target import Freedom
from engine.lower.tracer import current
from engine.tensors.ports import Axis
from engine.tensors.torch_arrays import onnx_dtype, to_array
from engine.torch_private import expression, untraced

_KINDS: dict[str, type] = {"int": int, "float": float, "bool": bool}
_FIRST_OPSET_WITH_TEXT = 19


class Entries:
    """The inputs, by name. An optional one is an ONNX optional, so the download needs no value for it either."""

    def __init__(self) -> None:
        self.values: dict[str, ir.Value] = {}
        self.symbols: dict[Any, Input] = {}
        """The symbols that stand for a number or for the length of a list."""
        self.fixed: dict[str, str] = {}
        """The inputs that are held to the example, each with what it must be."""
        self._readers: dict[str, Callable[[], Any]] = {}
        self._given: dict[str, Any] = {}

    def declare(self, name: str, kind: ir.TypeProtocol, shape: Sequence[Axis] | None, *, optional: bool) -> ir.Value:
        value = ir.Value(name=name, type=ir.OptionalType(kind) if optional else kind)
        value.shape = None if shape is None else ir.Shape(shape)
        current().builder.graph.inputs.append(value)
        self.values[name] = value
        self._given[name] = number_of(op.OptionalHasElement(value), bool) if optional else True
        return value

    def declare_form(self, name: str, form: Form, *, optional: bool, axes: Sequence[Axis] | None = None) -> None:
        """An input whose sizes are known only to the running graph."""
        shapes = [part for part in (form.options if isinstance(form, OneOf) else [form])]
        item = shapes[0].item if isinstance(shapes[0], Repeated) else shapes[0]
        sizes = item.shape if isinstance(item, Dense) else ()
        shape = [
            size.value
            if isinstance(size, Same)
            else None
            if item is not shapes[0]
            else (axes and axes[i]) or f"{name}_{i}"
            for i, size in enumerate(sizes)
        ]
        self.declare(name, onnx_type(shapes[0]), shape if len(shapes) == 1 else None, optional=optional)
        self._readers[name] = lambda: _as_form(self._raw(name), form)

    def read(self, slot: Slot, default: Any = None) -> Any:
        if slot.is_input:
            return self._readers[slot.name]()
        if slot.kind != "optional":
            value = slot.assemble(list(map(self.read, slot.parts)))
            current().memory.stamp(value)
            return value
        given = reduce(operator.or_, (self._given[leaf.name] for leaf in slot.leaves()), False)
        if slot.parts and slot.parts[0].kind in NUMBERS and default is not None and given is True:
            return self.read(slot.parts[0])
        return choose(given, lambda: [self.read(slot.parts[0])], lambda: [default])[0]

    def _raw(self, name: str) -> ir.Value:
        value, tracer = self.values[name], current()
        if not isinstance(value.type, ir.OptionalType):
            return value
        return tracer.builder.typed(value.type.elem_type, "OptionalGetElement", value)

    def declare_arguments(self, interface: Interface, free: Mapping[Place, Any], freedom: Freedom) -> None:
        for position, entry in enumerate(interface.inputs):
            example, sample = interface.examples[0][position], interface.sample(position)
            if freedom < Freedom.FULL and example is None and entry.default is None:
                self._given[entry.name], self.fixed[entry.name] = False, "None"
                self._readers[entry.name] = lambda: None
            elif entry.kind == "tensor" and (not entry.optional or freedom < Freedom.FULL):
                value = self.declare(entry.name, ir.TensorType(onnx_dtype(sample.dtype)), None, optional=False)
                shape = [free.get((position, axis), size) for axis, size in enumerate(sample.shape)]
                self._readers[entry.name] = partial(_same, wrap(value, shape))
            elif entry.kind == "tensor":
                self.declare_form(entry.name, _loose(sample, entry.axes), optional=True, axes=entry.axes)
            elif entry.kind == "sequence":
                self._sequence(entry, sample, freedom)
            else:
                self._number(entry, entry.default if example is None and freedom < Freedom.FULL else sample, freedom)

    def _insist(self, holds: ir.Value, entry: Input, what: str) -> None:
        checks = current().checks
        message = f"argument {entry.name!r} is fixed at {what} (convert with another example for another value)"
        checks.passed.append(checks.zero_if(holds, message, Code.INVALID_INPUT))
        checks.assertions.add(checks.passed[-1])
        self.fixed[entry.name] = what

    def _number(self, entry: Input, sample: Any, freedom: Freedom) -> None:
        """A number, a list of numbers, or text."""
        tracer, name = current(), entry.name
        is_text, is_list = entry.kind == "str", entry.kind == "numbers"
        with untraced():
            plain = sample.tolist() if isinstance(sample, Tensor) else sample
            is_default = entry.default is not None and plain == (entry.default if is_text else entry.default.tolist())
        frozen = is_text or freedom < Freedom.FULL or plain == []
        dtype = (
            ir.DataType.STRING
            if is_text
            else onnx_dtype(sample.dtype if is_list else getattr(torch, NUMBERS[entry.kind]))
        )
        shape: list[Axis] = [len(plain) if frozen else f"{name}_0"] if is_list else []
        self.declare(name, ir.TensorType(dtype), shape, optional=entry.optional and (is_default or not frozen))
        if is_list and not frozen and entry.optional:
            self._readers[name] = lambda: lists.numbers_of(_as_form(self._raw(name), _loose(sample, None)))
            return
        if plain is None:
            self._readers[name] = lambda: number_of(self._raw(name), _KINDS[entry.kind])
            return
        value = self.values[name]
        if self._given[name] is not True:
            absent = sample if entry.default is None else entry.default
            (value,) = select(self._given[name], lambda: [self._raw(name)], lambda: [_constant(absent)])
            self._given[name] = self._given[name] if entry.default is None else True
        if frozen:
            differing = op.Cast(op.Not(op.Equal(value, _constant(sample))), to=torch.int64)
            self._insist(op.Equal(op.ReduceSum(differing, keepdims=0), 0), entry, f"{plain!r:.60}")
            self._readers[name] = partial(_same, plain)
            return
        number = tracer.shape_env.input_number(len(plain) if is_list else plain + 0, is_size=is_list)
        self.symbols[expression(number)] = entry
        if is_list:
            self._readers[name] = partial(lists.numbers_of, wrap(value, [number]))
            return
        tracer.sizes.bind(number, tracer.builder.cast(value, ir.DataType.INT64) if entry.kind == "bool" else value)
        self._readers[name] = partial(_same, number == 1 if entry.kind == "bool" else number)

    def _sequence(self, entry: Input, sample: list[Tensor], freedom: Freedom) -> None:
        tracer, name = current(), entry.name
        items = [_loose(tensor, entry.axes if freedom else tuple(tensor.shape)) for tensor in sample]
        same_rank = len({tensor.ndim for tensor in sample}) == 1
        shape = [size if isinstance(size, int) else None for size in entry.axes or [None] * sample[0].ndim]
        optional = entry.optional and freedom == Freedom.FULL
        self.declare(name, ir.SequenceType(onnx_type(items[0])), shape if same_rank else None, optional=optional)

        def read() -> list[Any]:
            raw = self._raw(name)
            count = op.SequenceLength(raw)
            if freedom < Freedom.FULL or not same_rank:
                self._insist(op.Equal(count, len(items)), entry, f"{len(items)} items")
                return [from_value(item, _checked(raw, i, item, name)) for i, item in enumerate(items)]
            if optional:
                length = number_of(count, int, natural=True)
            else:
                tracer.sizes.bind(length := tracer.shape_env.input_number(len(items), is_size=True), count)
                self.symbols[expression(length)] = entry
            repeat(length, True, [], lambda index: [_checked(raw, index, items[0], name), True][1:])
            return [new_many(items[0], length, [tracer.checks.after(tracer.checks.passed[-1:], raw)])]

        self._readers[name] = read


def _same(value: Any) -> Any:
    return value


def _constant(datum: Tensor | str) -> ir.Value:
    build = current().builder
    if isinstance(datum, str):
        if build.opset < _FIRST_OPSET_WITH_TEXT:
            raise GraphferryError(Code.BAD_REQUEST, f"A text argument needs 'opset' {_FIRST_OPSET_WITH_TEXT} or later.")
        return build.typed(ir.TensorType(ir.DataType.STRING), "Constant", value_string=datum)
    with untraced():
        return build.constant(to_array(datum))


def _loose(sample: Tensor, axes: Sequence[Axis] | None) -> Dense:
    """Any size, except where `axes` has a number."""
    shape = tuple(
        form_of(size, Edge.here()) if axes and isinstance(axes[i], int) else Number(int, True, size == 1, size)
        for i, size in enumerate(sample.shape)
    )
    return Dense(sample.dtype, shape, frozenset([object()]))


def _checked(sequence: ir.Value, index: Any, item: Dense, name: str) -> ir.Value:
    """ONNX Runtime does not hold the items of a sequence to their declared shape."""
    checks = current().checks
    value = current().builder.typed(onnx_type(item), "SequenceAt", sequence, as_value(index))
    wanted = [size.value if isinstance(size, Same) else None for size in item.shape]
    shape = op.Concat(op.Shape(value), [-1] * (len(wanted) + 1), axis=0)
    tests = [op.Equal(op.Size(op.Shape(value)), len(wanted))]
    tests += [op.Equal(op.Gather(shape, axis), size) for axis, size in enumerate(wanted) if size is not None]
    message = f"an item of input {name!r} must have shape {str(wanted).replace('None', '?')}"
    checks.passed.append(checks.zero_if(reduce(op.And, tests), message, Code.INVALID_INPUT))
    return checks.after(checks.passed[-1:], value)


def _as_form(value: ir.Value, form: Form) -> Any:
    if isinstance(form, Repeated):
        return [new_many(form.item, number_of(op.SequenceLength(value), int, natural=True), [value])]
    if not isinstance(form, OneOf):
        assert isinstance(form, Number | Dense)
        return from_value(form, current().builder.fresh_copy(value))
    first, *rest = form.options  # tensors of different ranks
    assert isinstance(first, Dense)
    fits = number_of(op.Equal(op.Size(op.Shape(value)), len(first.shape)), bool)
    others = OneOf(tuple(rest)) if len(rest) > 1 else rest[0]
    return choose(fits, lambda: [_as_form(value, first)], lambda: [_as_form(value, others)])[0]
