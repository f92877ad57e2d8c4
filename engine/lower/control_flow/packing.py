"""Takes values apart into what an `If` or `Loop` node can carry, and puts them together again on the other side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interpreter.builtins import UNSET
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow import lattice
from engine.lower.control_flow.bodies import select
from engine.lower.control_flow.lattice import Dense, Edge, Form, Group, Number, OneOf, Repeated, Same
from engine.lower.control_flow.values import ABSENT, Choice, Many, many_of, narrowed
from engine.lower.rules.helpers import NUMBER_DTYPES, number_of, wrap
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import current
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import expression

Part = Number | Dense | Repeated
"""One ONNX value. As a part, `Repeated` is a sequence of one `Number` or `Dense`."""
_TAG = Number(int, natural=True)


def parts(form: Form) -> list[Part]:
    match form:
        case Number() | Dense():
            return [form]
        case Group(items=items):
            return [part for item in items for part in parts(item)]
        case OneOf(options=options):
            return [_TAG, *(part for option in options for part in parts(option))]
        case Repeated(item=item, length=length):
            if any(isinstance(part, Repeated) for part in parts(item)):
                raise UnsupportedError("a list of varying length holds other such lists")
            return [*parts(length), *(Repeated(part, length) for part in parts(item))]
    return []


def onnx_type(part: Form) -> ir.TypeProtocol:
    if isinstance(part, Repeated):
        return ir.SequenceType(onnx_type(part.item))
    assert isinstance(part, Number | Dense)
    return ir.TensorType(onnx_dtype(NUMBER_DTYPES[part.kind] if isinstance(part, Number) else part.dtype.to_real()))


def placeholder(part: Part) -> ir.Value:
    rank = len(part.shape) + part.dtype.is_complex if isinstance(part, Dense) else 0
    shape = None if isinstance(part, Repeated) else ir.Shape([None] * rank)
    return ir.Value(name=current().builder.new_name("carry"), type=onnx_type(part), shape=shape)


def as_value(item: Any) -> ir.Value:
    """One of the results of `take_apart`, in the graph."""
    tracer = current()
    if isinstance(item, Tensor):
        lattice.check_travels(item)
        return tracer.value(torch.view_as_real(item) if item.is_complex() else item)
    if isinstance(item, float):
        return tracer.builder.constant(item, ir.DataType.DOUBLE)
    return item if isinstance(item, ir.Value) else tracer.sizes.scalar(item)


def pack(form: Form, value: Any) -> list[ir.Value]:
    return list(map(as_value, take_apart(form, value)))


def take_apart(form: Form, value: Any) -> list[Any]:
    """A tensor, a number or an ONNX value for each of the form's parts."""
    value = narrowed(value)
    if not parts(form):
        return []
    if value is UNSET:
        return list(map(_filler, parts(form)))
    if isinstance(value, Choice):
        return by_option(value, lambda option: pack(form, option))
    match form:
        case Group(items=items):
            pairs = zip(items, members(form, value), strict=True)
            return [part for item, own in pairs for part in take_apart(item, own)]
        case OneOf(options=options):
            own = lattice.form_of(value, Edge.here())
            tag = next(
                i for growing in (False, True) for i, o in enumerate(options) if lattice.fits(o, own, growing=growing)
            )
            return [
                tag,
                *(p for i, option in enumerate(options) for p in take_apart(option, value if i == tag else UNSET)),
            ]
        case Repeated(item=item, length=length):
            many = as_many(value, item)
            return [*take_apart(length, many.length), *many.columns]
    return [value]


def members(form: Group, value: Any) -> Sequence[Any]:
    held = getattr(value, "attributes", value)
    return [held.get(key, ABSENT) for key in form.keys] if isinstance(held, dict) else held


def by_option(choice: Choice, convert: Callable[[Any], Sequence[ir.Value]]) -> list[ir.Value]:
    """What `convert` makes of the option that the running graph finds."""
    return list(choice.among(select, convert))


def _filler(part: Part) -> Any:
    """For a part that is never read. It has the declared shape, since ONNX Runtime plans its memory by that."""
    if isinstance(part, Repeated):
        kind = onnx_type(part)
        return current().builder.typed(kind, "SequenceEmpty", dtype=kind.dtype)
    if isinstance(part, Number):
        return part.kind(0)
    return torch.zeros([torch.sym_max(n.value, 0) if isinstance(n, Same) else 0 for n in part.shape], dtype=part.dtype)


def as_many(items: list[Any], item: Form) -> Many:
    """A list's items as sequences. `item` covers them all."""
    build = current().builder
    if many := many_of(items):
        current().memory.check(many)
        if many.stack is not None and (tape := current().tape):
            tape.check_read(tape.content(many.stack))
        if not _same_layout(many.item, item):
            raise UnsupportedError("a list of varying length holds items of several kinds, dtypes or ranks")
        return new_many(item, many.length, many.columns)
    columns = [Repeated(part, _TAG) for part in parts(item)]
    if not items:
        return new_many(item, 0, list(map(_filler, columns)))
    rows = zip(*(pack(item, value) for value in items), strict=True)
    made = [build.typed(onnx_type(c), "SequenceConstruct", *row) for c, row in zip(columns, rows, strict=True)]
    return new_many(item, len(items), made)


def _same_layout(a: Form, b: Form) -> bool:
    first, second = list(lattice.walk(a)), list(lattice.walk(b))
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        type(x) is type(y)
        and getattr(x, "keys", ()) == getattr(y, "keys", ())
        and (isinstance(x, OneOf) or lattice.fits(x, y))
        for x, y in pairs
    )


def new_many(item: Form, length: Any, columns: list[ir.Value]) -> Many:
    many = Many(item, length, columns)
    current().memory.link(many, (source for form in lattice.walk(item) for source in getattr(form, "sources", ())))
    return many


def from_value(part: Part, value: ir.Value) -> Any:
    """The inverse of `as_value`."""
    tracer = current()
    value.type = onnx_type(part)
    if isinstance(part, Number):
        return _number(part, value)
    if isinstance(part, Repeated):
        return value
    shape = [size.value if isinstance(size, Same) else _number(size) for size in part.shape]
    tensor = torch.view_as_complex(wrap(value, [*shape, 2])).clone() if part.dtype.is_complex else wrap(value, shape)
    tracer.memory.link(binding_of(tensor), part.sources)
    binding_of(tensor).any_layout = part.any_layout
    return tensor


def _number(form: Form, value: ir.Value | None = None) -> Any:
    """Without a value, it is a size that is read from the first tensor to have it."""
    assert isinstance(form, Number)
    facts = current().shape_env
    known = {"natural": form.natural, "likely": form.likely}
    number = facts.computed_number(int, **known) if value is None else number_of(value, form.kind, **known)
    if form.may_be_one:
        facts.may_be_one.add(expression(number))
    return number


def unpack(form: Form, values: Sequence[ir.Value]) -> Any:
    return put_together(form, map(from_value, parts(form), values))


def put_together(form: Form, items: Iterator[Any]) -> Any:
    """The inverse of `take_apart`."""
    memory = current().memory
    match form:
        case Same():
            return form.value
        case OneOf(options=options):
            return Choice(next(items), [put_together(option, items) for option in options])
        case Repeated(item=item):
            length = put_together(form.length, items)
            held: Any = [new_many(item, length, [next(items) for _ in parts(item)])]
        case Group(kind=kind):
            held = [put_together(item, items) for item in form.items]
            if isinstance(kind, tuple):
                return type(form.model)(*held) if kind else tuple(held)
            held = held if kind is list else dict(zip(form.keys, held, strict=True))
        case _:
            return next(items)
    memory.link(memory.container(held), form.sources)
    return replace(form.model, attributes=held) if isinstance(form, Group) and isinstance(form.kind, str) else held
