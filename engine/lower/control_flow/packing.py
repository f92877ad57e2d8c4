"""Flattens values into the ONNX values that an `If` or `Loop` can carry, and rebuilds them afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interpreter.builtins import UNSET
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow import lattice
from engine.lower.control_flow.bodies import Subgraph, select
from engine.lower.control_flow.lattice import (
    AbstractValue,
    AnyList,
    AnyNumber,
    AnyTensor,
    Boundary,
    Invariant,
    OneOf,
    Struct,
)
from engine.lower.control_flow.values import ABSENT, Choice, DynamicList, dynamic_list_of, narrowed
from engine.lower.rules.helpers import NUMBER_DTYPES, number_of, op, wrap
from engine.lower.tracing.aliasing import Binding, binding_of
from engine.lower.tracing.side_effects import Attribute, Container, Location
from engine.lower.tracing.tracer import current
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import expression

Part = AnyNumber | AnyTensor | AnyList
"""Describes one ONNX value. Here an `AnyList` is a sequence whose item is a single number or tensor."""
_TAG = AnyNumber(int, natural=True)


def parts(abstract: AbstractValue) -> list[Part]:
    match abstract:
        case AnyNumber() | AnyTensor():
            return [abstract]
        case Struct(items=items):
            return [part for item in items for part in parts(item)]
        case OneOf(options=options):
            return [_TAG, *(part for option in options for part in parts(option))]
        case AnyList(item=item, length=length):
            if any(isinstance(part, AnyList) for part in parts(item)):
                raise UnsupportedError("a list of varying length holds other such lists")
            return [*parts(length), *(AnyList(part, length) for part in parts(item))]
    return []


def onnx_type(part: AbstractValue) -> ir.TypeProtocol:
    if isinstance(part, AnyList):
        return ir.SequenceType(onnx_type(part.item))
    assert isinstance(part, AnyNumber | AnyTensor)
    return ir.TensorType(onnx_dtype(NUMBER_DTYPES[part.kind] if isinstance(part, AnyNumber) else part.dtype.to_real()))


def placeholder(part: Part) -> ir.Value:
    rank = len(part.shape) + part.dtype.is_complex if isinstance(part, AnyTensor) else 0
    shape = None if isinstance(part, AnyList) else ir.Shape([None] * rank)
    return ir.Value(name=current().builder.new_name("carry"), type=onnx_type(part), shape=shape)


def as_value(item: Any) -> ir.Value:
    """Converts one result of `flatten_value` to an ONNX value."""
    tracer = current()
    if isinstance(item, Tensor):
        lattice.check_carriable(item)
        return tracer.value(torch.view_as_real(item) if item.is_complex() else item)
    if isinstance(item, float):
        return tracer.builder.constant(item, ir.DataType.DOUBLE)
    return item if isinstance(item, ir.Value) else tracer.sizes.scalar(item)


def pack(abstract: AbstractValue, value: Any) -> list[ir.Value]:
    return list(map(as_value, flatten_value(abstract, value)))


def flatten_value(abstract: AbstractValue, value: Any) -> list[Any]:
    """Returns a tensor, a number or an ONNX value for each of `parts(abstract)`."""
    value = narrowed(value)
    if not parts(abstract):
        return []
    if value is UNSET:
        return list(map(_filler, parts(abstract)))
    if isinstance(value, Choice):
        return by_option(value, lambda option: pack(abstract, option))
    match abstract:
        case Struct(items=items):
            pairs = zip(items, members(abstract, value), strict=True)
            return [part for item, own in pairs for part in flatten_value(item, own)]
        case OneOf(options=options):
            own = lattice.abstract_of(value, Boundary.here())
            matches = (i for g in (False, True) for i, o in enumerate(options) if lattice.joinable(o, own, growing=g))
            tag = next(matches)
            flat = (flatten_value(option, value if i == tag else UNSET) for i, option in enumerate(options))
            return [tag, *chain.from_iterable(flat)]
        case AnyList(item=item, length=length):
            dynamic = as_dynamic_list(value, item)
            return [*flatten_value(length, dynamic.length), *dynamic.sequences]
    return [value]


def members(abstract: Struct, value: Any) -> Sequence[Any]:
    contents = getattr(value, "attributes", value)
    return [contents.get(key, ABSENT) for key in abstract.keys] if isinstance(contents, dict) else contents


def by_option(choice: Choice, convert: Callable[[Any], Sequence[ir.Value]]) -> list[ir.Value]:
    """Applies `convert` to whichever option is selected at run time."""
    return list(choice.dispatch(select, convert))


def _filler(part: Part) -> Any:
    """A dummy for a part that is never read. It has the declared shape, since ONNX Runtime plans memory from that."""
    if isinstance(part, AnyList):
        kind = onnx_type(part)
        return current().builder.typed(kind, "SequenceEmpty", dtype=kind.dtype)
    if isinstance(part, AnyNumber):
        return part.kind(0)
    return torch.zeros(
        [torch.sym_max(n.value, 0) if isinstance(n, Invariant) else 0 for n in part.shape], dtype=part.dtype
    )


def as_dynamic_list(items: list[Any], item: AbstractValue) -> DynamicList:
    """Stores a list's items in ONNX sequences. `item` must cover all of them."""
    build = current().builder
    if dynamic := dynamic_list_of(items):
        current().mutations.check(dynamic)
        if dynamic.stack is not None and (tape := current().tape):
            tape.check_read(tape.content(dynamic.stack))
        kept = dynamic.sequences if _same_layout(dynamic.item, item) else _repacked(dynamic, item)
        return new_dynamic_list(item, dynamic.length, kept)
    sequences = [AnyList(part, _TAG) for part in parts(item)]
    if not items:
        return new_dynamic_list(item, 0, list(map(_filler, sequences)))
    rows = zip(*(pack(item, value) for value in items), strict=True)
    made = [build.typed(onnx_type(c), "SequenceConstruct", *row) for c, row in zip(sequences, rows, strict=True)]
    return new_dynamic_list(item, len(items), made)


def _repacked(dynamic: DynamicList, item: AbstractValue) -> list[ir.Value]:
    """The list's sequences for an `item` with other parts, such as another key or a second rank."""
    build, body = current().builder, Subgraph()
    sequences = [AnyList(part, _TAG) for part in parts(item)]
    with body.entered():
        index, going, *carried = inputs = [*map(placeholder, (_TAG, AnyNumber(bool))), *map(placeholder, sequences)]
        values = pack(item, unpack(dynamic.item, [op.SequenceAt(old, index) for old in dynamic.sequences]))
        rows = zip(sequences, carried, values, strict=True)
        graph = build.subgraph(inputs, [going, *(build.typed(onnx_type(c), "SequenceInsert", *r) for c, *r in rows)])
    starts = [as_value(dynamic.length), True, *map(_filler, sequences)]
    return list(map(from_value, sequences, build.node("Loop", starts, {"body": graph}, len(sequences))))


def _same_layout(a: AbstractValue, b: AbstractValue) -> bool:
    first, second = list(lattice.walk(a)), list(lattice.walk(b))
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        type(x) is type(y)
        and getattr(x, "keys", ()) == getattr(y, "keys", ())
        and (isinstance(x, OneOf) or lattice.joinable(x, y))
        for x, y in pairs
    )


def new_dynamic_list(item: AbstractValue, length: Any, sequences: list[ir.Value]) -> DynamicList:
    dynamic = DynamicList(item, length, sequences)
    current().mutations.link(dynamic, (s for part in lattice.walk(item) for s in getattr(part, "sources", ())))
    return dynamic


def from_value(part: Part, value: ir.Value) -> Any:
    """The inverse of `as_value`."""
    tracer = current()
    value.type = onnx_type(part)
    if isinstance(part, AnyNumber):
        return _number(part, value)
    if isinstance(part, AnyList):
        return value
    shape = [size.value if isinstance(size, Invariant) else _number(size) for size in part.shape]
    tensor = torch.view_as_complex(wrap(value, [*shape, 2])).clone() if part.dtype.is_complex else wrap(value, shape)
    tracer.mutations.link(binding_of(tensor), part.sources)
    binding_of(tensor).any_layout = part.any_layout
    return tensor


def _number(abstract: AbstractValue, value: ir.Value | None = None) -> Any:
    """A new symbol. Without `value`, it is a size, read from the first tensor that is wrapped with it."""
    assert isinstance(abstract, AnyNumber)
    shape_env = current().shape_env
    known = {"natural": abstract.natural, "likely": abstract.likely}
    number = shape_env.computed_number(int, **known) if value is None else number_of(value, abstract.kind, **known)
    if abstract.may_be_one:
        shape_env.may_be_one.add(expression(number))
    return number


def unpack(abstract: AbstractValue, values: Sequence[ir.Value]) -> Any:
    return unflatten_value(abstract, map(from_value, parts(abstract), values))


def unflatten_value(abstract: AbstractValue, items: Iterator[Any]) -> Any:
    """The inverse of `flatten_value`."""
    mutations = current().mutations
    match abstract:
        case Invariant():
            return abstract.value
        case OneOf(options=options):
            return Choice(next(items), [unflatten_value(option, items) for option in options])
        case AnyList(item=item):
            length = unflatten_value(abstract.length, items)
            contents: Any = [new_dynamic_list(item, length, [next(items) for _ in parts(item)])]
        case Struct(kind=kind):
            contents = [unflatten_value(item, items) for item in abstract.items]
            if isinstance(kind, tuple):
                return type(abstract.example)(*contents) if kind else tuple(contents)
            contents = contents if kind is list else dict(zip(abstract.keys, contents, strict=True))
        case _:
            return next(items)
    mutations.link(mutations.container(contents), abstract.sources)
    if isinstance(abstract, Struct) and isinstance(abstract.kind, str):
        return replace(abstract.example, attributes=contents)
    return contents


# The locations that a body mutates are carried through its node as extra results.


def value_at(location: Location) -> Any:
    if isinstance(location, Binding):
        return location.tensor
    return location.contents if isinstance(location, Container) else location.save()


def abstract_all(values: Sequence[Any], locations: Sequence[Location], boundary: Boundary) -> list[AbstractValue]:
    """The abstract values of a body's results, followed by those of the locations that it mutates."""
    return [lattice.abstract_of(value, boundary) for value in values] + [
        (lattice.abstract_of if isinstance(at, Attribute) else lattice.abstract_contents)(value_at(at), boundary)
        for at in locations
    ]


def flatten_all(abstracts: Sequence[AbstractValue], values: Sequence[Any], locations: Sequence[Location]) -> list[Any]:
    pairs = zip(abstracts, [*values, *map(value_at, locations)], strict=True)
    return [item for abstract, value in pairs for item in flatten_value(abstract, value)]


def store_at(location: Location, value: Any) -> None:
    current().mutations.replace(location)
    if isinstance(location, Binding):
        location.content = binding_of(value).content
    elif isinstance(location, Container) and type(value) is not type(location.contents):
        raise UnsupportedError("the order of a dict's keys depends on a branch or loop")
    else:
        location.restore(value)
