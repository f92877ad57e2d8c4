"""The inputs that make up the program's arguments, each as free as the target allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.errors import Code, GraphferryError
from engine.importer.interface.axes import Place
from engine.importer.interface.interface import Input, Interface
from engine.importer.interface.pytree import NUMBERS
from engine.lower.control_flow import lists
from engine.lower.control_flow.bodies import select
from engine.lower.control_flow.lattice import Dense, Edge, Number, Same, form_of
from engine.lower.control_flow.loops import for_each
from engine.lower.control_flow.packing import as_value, from_value, new_many, onnx_type
from engine.lower.options import Specialisation
from engine.lower.rules.helpers import number_of, op, wrap
from engine.lower.signature.inputs import Entries, as_form
from engine.lower.tracing.tracer import current
from engine.tensors.ports import Axis
from engine.tensors.torch_arrays import TORCH_DTYPES, onnx_dtype, to_array
from engine.torch_private import expression, untraced

_KINDS: dict[str, type] = {"int": int, "float": float, "bool": bool}
_FIRST_OPSET_WITH_TEXT = 19


class Arguments:
    def __init__(self, entries: Entries, freedom: Specialisation) -> None:
        self._entries, self._freedom, self._is_free = entries, freedom, freedom == Specialisation.FULL
        self.symbols: dict[Any, Input] = {}
        """The symbols that stand for a number or for the length of a list."""
        self.fixed: dict[str, str] = {}
        """The inputs that are held to the example, each with what it must be."""

    def declare(self, interface: Interface, free: Mapping[Place, Any]) -> None:
        entries = self._entries
        for position, entry in enumerate(interface.inputs):
            example, sample = interface.examples[0][position], interface.sample(position)
            if not self._is_free and example is None and entry.default is None:
                entries.given[entry.name], self.fixed[entry.name] = False, "None"
                self._stands_for(entry, None)
            elif entry.kind == "tensor" and entry.optional and self._is_free:
                entries.declare_optional(entry.name, _loose(sample, entry.axes), entry.axes)
            elif entry.kind == "tensor":
                value = entries.declare(entry.name, ir.TensorType(onnx_dtype(sample.dtype)), None, optional=False)
                self._stands_for(entry, wrap(value, [free.get((position, i), n) for i, n in enumerate(sample.shape)]))
            elif entry.kind == "sequence":
                self._sequence(entry, sample)
            elif entry.kind == "str" or not self._is_free or (entry.kind == "numbers" and not len(sample)):
                self._frozen(entry, entry.default if example is None and entry.default is not None else sample)
            elif entry.kind == "numbers":
                self._numbers(entry, sample)
            else:
                self._number(entry, sample)

    def _stands_for(self, entry: Input, value: Any) -> None:
        self._entries.readers[entry.name] = lambda: value

    def _symbol(self, entry: Input, example: float, *, is_size: bool) -> Any:
        number = current().shape_env.input_number(example, is_size=is_size)
        self.symbols[expression(number)] = entry
        return number

    def _or_else(self, entry: Input, sample: Any) -> ir.Value:
        """The input or, where it is left out, its default. Without one, `sample` stands in and is not used."""
        entries, name = self._entries, entry.name
        if entries.given[name] is True:
            return entries.values[name]
        absent = sample if entry.default is None else entry.default
        (value,) = select(entries.given[name], lambda: [entries.content(name)], lambda: [_constant(absent)])
        if entry.default is not None:
            entries.given[name] = True
        return value

    def _insist(self, holds: ir.Value, entry: Input, what: str) -> None:
        checks = current().checks
        message = f"argument {entry.name!r} is fixed at {what} (for another, convert with an example that has it)"
        checks.passed.append(checks.zero_if(holds, message, Code.INVALID_INPUT))
        checks.assertions.add(checks.passed[-1])
        self.fixed[entry.name] = what

    def _frozen(self, entry: Input, sample: Tensor | str) -> None:
        plain, constant = _plain(sample), _constant(sample)
        assert constant.type is not None
        may_be_left_out = entry.default is not None and _plain(entry.default) == plain
        shape = [len(plain)] if isinstance(plain, list) else []
        self._entries.declare(entry.name, constant.type, shape, optional=may_be_left_out)
        differing = op.Cast(op.Not(op.Equal(self._or_else(entry, sample), constant)), to=torch.int64)
        self._insist(op.Equal(op.ReduceSum(differing, keepdims=0), 0), entry, f"{plain!r:.60}")
        self._stands_for(entry, plain)

    def _number(self, entry: Input, sample: Tensor | None) -> None:
        tracer, entries, kind = current(), self._entries, _KINDS[entry.kind]
        dtype = onnx_dtype(TORCH_DTYPES[NUMBERS[entry.kind]])
        entries.declare(entry.name, ir.TensorType(dtype), [], optional=entry.optional)
        if sample is None:
            entries.readers[entry.name] = lambda: number_of(entries.content(entry.name), kind)
            return
        number, value = self._symbol(entry, _plain(sample) + 0, is_size=False), self._or_else(entry, sample)
        tracer.sizes.bind(number, tracer.builder.cast(value, ir.DataType.INT64) if kind is bool else value)
        self._stands_for(entry, number == 1 if kind is bool else number)

    def _numbers(self, entry: Input, sample: Tensor) -> None:
        entries, name = self._entries, entry.name
        value = entries.declare(name, ir.TensorType(onnx_dtype(sample.dtype)), [f"{name}_0"], optional=entry.optional)
        if entry.optional:
            entries.readers[name] = lambda: lists.numbers_of(as_form(entries.content(name), _loose(sample, None)))
        else:
            self._stands_for(entry, lists.numbers_of(wrap(value, [self._symbol(entry, len(sample), is_size=True)])))

    def _sequence(self, entry: Input, sample: list[Tensor]) -> None:
        tracer, entries, name = current(), self._entries, entry.name
        items = [_loose(tensor, entry.axes if self._freedom else tuple(tensor.shape)) for tensor in sample]
        same_rank = len({tensor.ndim for tensor in sample}) == 1
        shape = [size if isinstance(size, int) else None for size in entry.axes or [None] * sample[0].ndim]
        optional = entry.optional and self._is_free
        entries.declare(name, ir.SequenceType(onnx_type(items[0])), shape if same_rank else None, optional=optional)

        def read() -> list[Any]:
            sequence = entries.content(name)
            count = op.SequenceLength(sequence)
            if not self._is_free or not same_rank:
                self._insist(op.Equal(count, len(items)), entry, f"{len(items)} items")
                return [from_value(item, _checked(sequence, i, item, name)) for i, item in enumerate(items)]
            if optional:
                length = number_of(count, int, natural=True)
            else:
                tracer.sizes.bind(length := self._symbol(entry, len(items), is_size=True), count)
            for_each(length, lambda index: _checked(sequence, index, items[0], name))
            return [new_many(items[0], length, [tracer.checks.after(tracer.checks.passed[-1:], sequence)])]

        entries.readers[name] = read


def _plain(datum: Tensor | str) -> Any:
    with untraced():
        return datum if isinstance(datum, str) else datum.tolist()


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
