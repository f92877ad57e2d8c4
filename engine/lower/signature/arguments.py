"""Declares the graph inputs for the program's arguments, each as dynamic as the lowering options allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from engine.errors import Code, GraphferryError
from engine.importer.interface.axes import InputAxis
from engine.importer.interface.interface import InputSpec, Interface
from engine.importer.interface.pytree import NUMBERS, TEXTS
from engine.lower.control_flow import lists
from engine.lower.control_flow.bodies import select
from engine.lower.control_flow.lattice import AnyNumber, AnyTensor, Boundary, Invariant, abstract_of
from engine.lower.control_flow.loops import for_each
from engine.lower.control_flow.packing import as_value, from_value, new_dynamic_list, onnx_type
from engine.lower.options import Dynamism
from engine.lower.rules.helpers import number_of, op, wrap
from engine.lower.signature.inputs import GraphInputs, all_equal, from_input
from engine.lower.tracing.tracer import current
from engine.tensors.dtypes import Array
from engine.tensors.ports import Axis
from engine.tensors.torch_arrays import TORCH_DTYPES, onnx_dtype, to_array
from engine.torch_private import expression, untraced

_KINDS: dict[str, type] = {"int": int, "float": float, "bool": bool}
_FIRST_OPSET_WITH_TEXT = 19


class Arguments:
    def __init__(self, inputs: GraphInputs, dynamism: Dynamism) -> None:
        self._inputs, self._dynamism, self._is_dynamic = inputs, dynamism, dynamism == Dynamism.FULL
        self.symbols: dict[Any, InputSpec] = {}
        """The symbols for numeric arguments and for the lengths of list arguments."""
        self.fixed: dict[str, str] = {}
        """The inputs that are fixed at the example's value, each with a description of that value."""

    def declare(self, interface: Interface, sizes: Mapping[InputAxis, Any]) -> None:
        inputs = self._inputs
        for position, entry in enumerate(interface.inputs):
            example, sample = interface.examples[0][position], interface.sample(position)
            if not self._is_dynamic and example is None and entry.default is None:
                inputs.given[entry.name], self.fixed[entry.name] = False, "None"
                self._set_value(entry, None)
            elif entry.kind == "tensor" and entry.optional and self._is_dynamic:
                inputs.declare_optional(entry.name, _abstract_tensor(sample, entry.axes), entry.axes)
            elif entry.kind == "tensor":
                value = inputs.declare(entry.name, ir.TensorType(onnx_dtype(sample.dtype)), None, optional=False)
                self._set_value(entry, wrap(value, [sizes.get((position, i), n) for i, n in enumerate(sample.shape)]))
            elif entry.kind == "sequence":
                self._sequence(entry, sample)
            elif entry.kind in TEXTS or not self._is_dynamic or (entry.kind == "numbers" and not len(sample)):
                self._frozen(entry, entry.default if example is None and entry.default is not None else sample)
            elif entry.kind == "numbers":
                self._numbers(entry, sample)
            else:
                self._number(entry, sample)

    def _set_value(self, entry: InputSpec, value: Any) -> None:
        self._inputs.readers[entry.name] = lambda: value

    def _symbol(self, entry: InputSpec, example: float, *, is_size: bool) -> Any:
        number = current().shape_env.input_number(example, is_size=is_size)
        self.symbols[expression(number)] = entry
        return number

    def _value_or_default(self, entry: InputSpec, sample: Any) -> ir.Value:
        """The input, or its default if it is omitted. With no default, `sample` is a placeholder that is never read."""
        inputs, name = self._inputs, entry.name
        if inputs.given[name] is True:
            return inputs.values[name]
        absent = sample if entry.default is None else entry.default
        (value,) = select(inputs.given[name], lambda: [inputs.content(name)], lambda: [_constant(absent)])
        if entry.default is not None:
            inputs.given[name] = True
        return value

    def _assert_fixed(self, holds: ir.Value, entry: InputSpec, what: str) -> None:
        checks = current().checks
        message = f"argument {entry.name!r} is fixed at {what} (for another, convert with an example that has it)"
        checks.assertions.add(checks.assert_value(holds, message, Code.INVALID_INPUT))
        self.fixed[entry.name] = what

    def _frozen(self, entry: InputSpec, sample: Tensor | Array | str) -> None:
        plain, constant = _plain(sample), _constant(sample)
        assert constant.type is not None
        may_be_left_out = entry.default is not None and _plain(entry.default) == plain
        shape = [len(plain)] if isinstance(plain, list) else []
        self._inputs.declare(entry.name, constant.type, shape, optional=may_be_left_out)
        self._assert_fixed(all_equal(self._value_or_default(entry, sample), constant), entry, f"{plain!r:.60}")
        self._set_value(entry, plain)

    def _number(self, entry: InputSpec, sample: Tensor | None) -> None:
        tracer, inputs, kind = current(), self._inputs, _KINDS[entry.kind]
        dtype = onnx_dtype(TORCH_DTYPES[NUMBERS[entry.kind]])
        inputs.declare(entry.name, ir.TensorType(dtype), [], optional=entry.optional)
        if sample is None:
            inputs.readers[entry.name] = lambda: number_of(inputs.content(entry.name), kind)
            return
        number, value = self._symbol(entry, _plain(sample) + 0, is_size=False), self._value_or_default(entry, sample)
        tracer.sizes.bind(number, tracer.builder.cast(value, ir.DataType.INT64) if kind is bool else value)
        self._set_value(entry, number == 1 if kind is bool else number)

    def _numbers(self, entry: InputSpec, sample: Tensor) -> None:
        inputs, name = self._inputs, entry.name
        value = inputs.declare(name, ir.TensorType(onnx_dtype(sample.dtype)), [f"{name}_0"], optional=entry.optional)
        if entry.optional:
            inputs.readers[name] = lambda: lists.numbers_of(
                from_input(inputs.content(name), _abstract_tensor(sample, None))
            )
        else:
            self._set_value(entry, lists.numbers_of(wrap(value, [self._symbol(entry, len(sample), is_size=True)])))

    def _sequence(self, entry: InputSpec, sample: list[Tensor]) -> None:
        tracer, inputs, name = current(), self._inputs, entry.name
        items = [_abstract_tensor(tensor, entry.axes if self._dynamism else tuple(tensor.shape)) for tensor in sample]
        same_rank = len({tensor.ndim for tensor in sample}) == 1
        shape = [size if isinstance(size, int) else None for size in entry.axes or [None] * sample[0].ndim]
        optional = entry.optional and self._is_dynamic
        inputs.declare(name, ir.SequenceType(onnx_type(items[0])), shape if same_rank else None, optional=optional)

        def read() -> list[Any]:
            sequence = inputs.content(name)
            count = op.SequenceLength(sequence)
            if not self._is_dynamic or not same_rank:
                self._assert_fixed(op.Equal(count, len(items)), entry, f"{len(items)} items")
                return [from_value(item, _checked(sequence, i, item, name)) for i, item in enumerate(items)]
            if optional:
                length = number_of(count, int, natural=True)
            else:
                tracer.sizes.bind(length := self._symbol(entry, len(items), is_size=True), count)
            for_each(length, lambda index: _checked(sequence, index, items[0], name))
            return [new_dynamic_list(items[0], length, [tracer.checks.after(tracer.checks.passed[-1:], sequence)])]

        inputs.readers[name] = read


def _plain(datum: Tensor | Array | str) -> Any:
    with untraced():
        return datum if isinstance(datum, str) else datum.tolist()


def _constant(datum: Tensor | Array | str) -> ir.Value:
    build = current().builder
    if not isinstance(datum, Tensor):
        if build.opset < _FIRST_OPSET_WITH_TEXT:
            raise GraphferryError(Code.BAD_REQUEST, f"A text argument needs 'opset' {_FIRST_OPSET_WITH_TEXT} or later.")
        texts = np.array(datum, object)
        value = ir.StringTensor([text.encode() for text in texts.flat], shape=ir.Shape(texts.shape))
        return build.typed(ir.TensorType(ir.DataType.STRING), "Constant", value=value)
    with untraced():
        return build.constant(to_array(datum))


def _abstract_tensor(sample: Tensor, axes: Sequence[Axis] | None) -> AnyTensor:
    """An abstract tensor like `sample`, whose sizes are dynamic except where `axes` has a number."""
    shape = tuple(
        abstract_of(size, Boundary.here())
        if axes and isinstance(axes[i], int)
        else AnyNumber(int, True, size == 1, size)
        for i, size in enumerate(sample.shape)
    )
    return AnyTensor(sample.dtype, shape, frozenset([object()]))


def _checked(sequence: ir.Value, index: Any, item: AnyTensor, name: str) -> ir.Value:
    """An item of the sequence, with its shape asserted. ONNX Runtime does not enforce the declared one."""
    checks = current().checks
    value = current().builder.typed(onnx_type(item), "SequenceAt", sequence, as_value(index))
    wanted = [size.value if isinstance(size, Invariant) else None for size in item.shape]
    shape = op.Concat(op.Shape(value), [-1] * (len(wanted) + 1), axis=0)
    tests = [op.Equal(op.Size(op.Shape(value)), len(wanted))]
    tests += [op.Equal(op.Gather(shape, axis), size) for axis, size in enumerate(wanted) if size is not None]
    message = f"an item of input {name!r} must have shape {str(wanted).replace('None', '?')}"
    return checks.after([checks.assert_value(reduce(op.And, tests), message, Code.INVALID_INPUT)], value)
