"""Abstract values: what is known about a value on every path through a program.

Joining the abstract values from both branches of an `If`, or from every iteration of a `Loop`, shows which parts of the
value the node must carry, and what is still known about them afterwards.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor

from engine.importer.interpreter.builtins import SYMBOLIC, UNSET, PartialText
from engine.importer.interpreter.interpreter import Instance, UnsupportedError
from engine.lower.control_flow.values import ABSENT, Choice, SymbolicKey, Unknown, dynamic_list_of, narrowed
from engine.lower.rules.helpers import likely
from engine.lower.symbolic.sizes import maybe_static
from engine.lower.tracing.aliasing import TensorData, binding_of
from engine.lower.tracing.side_effects import tick
from engine.lower.tracing.tracer import current
from engine.torch_private import expression

AbstractValue: TypeAlias = "Invariant | AnyNumber | AnyTensor | Struct | AnyList | OneOf"
Sources = frozenset[Hashable]
"""Everything that a value may alias."""
_LIKELY_SIZE = 8


@dataclass(frozen=True)
class Invariant:
    """A value that is identical on every path, so the node need not carry it."""

    identity: Hashable
    value: Any = field(compare=False)
    relaxed: AbstractValue | None = field(default=None, compare=False)
    """The abstract value to use instead if it turns out to differ between paths."""


@dataclass(frozen=True)
class AnyNumber:
    kind: type
    natural: bool = False  # never negative
    may_be_one: bool = False  # as a size, it may broadcast
    likely: Any = field(default=None, compare=False)  # a typical value, which answers PyTorch's questions about shapes


@dataclass(frozen=True)
class AnyTensor:
    dtype: torch.dtype
    shape: tuple[AbstractValue, ...]
    sources: Sources = field(default=frozenset(), compare=False)
    any_layout: bool = False


@dataclass(frozen=True)
class Struct:
    """A tuple, list, dict or object with a fixed number of items."""

    kind: Any
    """`list`, `dict`, a named tuple's field names (empty for a plain tuple), or an object's class name."""
    keys: tuple[Any, ...]
    items: tuple[AbstractValue, ...]
    example: Any = field(default=None, compare=False)
    """One such value, from which a named tuple or object is rebuilt."""
    sources: Sources = field(default=frozenset(), compare=False)
    shared: bool = False
    """For the items of a list: whether two positions may hold the same object."""


@dataclass(frozen=True)
class AnyList:
    """A list of varying length. `item` covers all its items."""

    item: AbstractValue
    length: AbstractValue
    sources: Sources = field(default=frozenset(), compare=False)


@dataclass(frozen=True)
class OneOf:
    options: tuple[AbstractValue, ...]


NOTHING = Invariant(id(UNSET), UNSET)
_ABSENT = Invariant(id(ABSENT), ABSENT)


@dataclass(frozen=True)
class Boundary:
    """The start of a body. Values and symbols created before it are still valid after the body."""

    time: int
    symbols: frozenset[Any]

    @classmethod
    def here(cls) -> Boundary:
        return cls(tick(), frozenset(current().shape_env.var_to_range))


def kind_of(number: Any) -> type:
    if isinstance(number, bool | torch.SymBool):
        return bool
    return int if isinstance(number, int | torch.SymInt) else float


def abstract_of(value: Any, boundary: Boundary) -> AbstractValue:
    value = maybe_static(narrowed(value))
    mutations = current().mutations
    if isinstance(value, (int, float, *SYMBOLIC)):
        return _abstract_number(value, boundary)
    if isinstance(value, Choice):
        return reduce(join, (abstract_of(option, boundary) for _, option in value.possible()))
    if isinstance(value, tuple):
        return abstract_contents(value, boundary)
    if isinstance(value, Tensor | list | dict) or (isinstance(value, Instance) and value.native is None):
        contents: Any = value.attributes if isinstance(value, Instance) else value
        location = binding_of(value) if isinstance(value, Tensor) else mutations.container(contents)
        abstract = abstract_contents(value, boundary)
        return Invariant(id(location), value, abstract) if location.created_at < boundary.time else abstract
    if isinstance(value, PartialText):  # its numbers may not exist after the body
        return Invariant((PartialText, value), PartialText(value))
    return Invariant(value if isinstance(value, str | torch.device) else id(value), value)


def _abstract_number(number: Any, boundary: Boundary, *, is_size: bool = False) -> AbstractValue:
    kind, term = kind_of(number), expression(number)
    shape_env = current().shape_env
    likely_value = likely(number) if isinstance(number, SYMBOLIC) else number
    natural = kind is int and (is_size or shape_env.decided(term >= 0) is True)
    one = kind is int and (term == 1 or term in shape_env.may_be_one)
    abstract = AnyNumber(kind, natural, one, _LIKELY_SIZE if is_size and likely_value is None else likely_value)
    identity = kind, term if isinstance(number, SYMBOLIC) else repr(number)
    is_outer = term.free_symbols <= boundary.symbols and all(n.is_positive or n.is_Number for n in divisors(term))
    return Invariant(identity, number, abstract) if is_outer else abstract


def divisors(term: Any) -> list[Any]:
    """What `term` divides by. A branch may be all that keeps one of them from being zero."""
    parts = sympy.preorder_traversal(term) if term.args else ()
    return [part.args[-1] for part in parts if type(part).__name__.endswith(("Mod", "FloorDiv", "CleanDiv"))]


def abstract_contents(value: Any, boundary: Boundary) -> AbstractValue:
    """The abstract value of the contents of a tensor, container or object, ignoring its identity."""
    mutations = current().mutations
    if isinstance(value, Tensor):
        shape = tuple(_abstract_number(maybe_static(size), boundary, is_size=True) for size in value.shape)
        binding = binding_of(value)
        any_layout = binding.root.any_layout or (binding.layout is not None and not binding.layout.is_contiguous())
        return AnyTensor(value.dtype, shape, mutations.sources(binding.root), any_layout)
    if isinstance(value, tuple):
        return Struct(getattr(value, "_fields", ()), (), tuple(abstract_of(item, boundary) for item in value), value)
    contents = value.attributes if isinstance(value, Instance) else value
    sources = mutations.sources(mutations.container(contents))
    if dynamic := dynamic_list_of(contents):
        length = _abstract_number(maybe_static(dynamic.length), boundary, is_size=True)
        return AnyList(generalise(dynamic.item, boundary), length, sources)
    if isinstance(contents, list):
        return Struct(list, (), tuple(abstract_of(item, boundary) for item in contents), None, sources)
    terms = (term for key in contents if isinstance(key, SymbolicKey) for term in key.terms)
    if not all(term.free_symbols <= boundary.symbols for term in terms):
        raise UnsupportedError("it gives a dict a key that is computed inside it from a request's values")
    kind = value.class_name if isinstance(value, Instance) else dict
    items = tuple(abstract_of(item, boundary) for item in contents.values())
    return Struct(kind, tuple(contents), items, value, sources)


def check_carriable(tensor: Tensor) -> None:
    content = binding_of(tensor).content
    if type(content) is not TensorData or content.present is not None:
        raise UnsupportedError("a quantised or nested tensor cannot come out of a branch or loop on data")


def relaxed(abstract: AbstractValue) -> AbstractValue:
    return abstract.relaxed if isinstance(abstract, Invariant) and abstract.relaxed else abstract


def generalise(abstract: AbstractValue, boundary: Boundary | None) -> AbstractValue:
    """Widens `abstract` to describe a list's items: every part is carried, except sizes from before `boundary`.

    Without a boundary, only constant sizes stay invariant.
    """
    match abstract := relaxed(abstract):
        case AnyTensor(shape=shape):
            symbols = boundary.symbols if boundary else frozenset()
            kept = [isinstance(n, Invariant) and expression(n.value).free_symbols <= symbols for n in shape]
            return replace(abstract, shape=tuple(n if k else relaxed(n) for n, k in zip(shape, kept, strict=True)))
        case Struct(items=items):
            return replace(abstract, items=tuple(generalise(item, boundary) for item in items))
        case OneOf(options=options):
            return OneOf(tuple(generalise(option, boundary) for option in options))
        case AnyList():
            return AnyList(generalise(abstract.item, boundary), relaxed(abstract.length), abstract.sources)
    return abstract


def is_mutable(abstract: AbstractValue) -> bool:
    return isinstance(abstract, Struct) and not isinstance(abstract.kind, tuple)


def join_item(items: AbstractValue, new: AbstractValue) -> AbstractValue:
    """Covers a list's items after `new` is added at a position of its own."""
    joined, old, new = join(items, new, growing=True), relaxed(items), relaxed(new)
    if isinstance(old, Struct) and isinstance(new, Struct) and not old.sources.isdisjoint(new.sources):
        joined = relaxed(joined)
        return replace(joined, shared=True) if isinstance(joined, Struct) else joined
    return joined


def as_any_list(abstract: Struct | AnyList) -> AnyList:
    if isinstance(abstract, AnyList):
        return abstract
    boundary = Boundary.here()
    item = reduce(join_item, [NOTHING, *abstract.items])
    return AnyList(
        generalise(item, boundary), _abstract_number(len(abstract.items), boundary, is_size=True), abstract.sources
    )


def _is_list(abstract: AbstractValue) -> bool:
    return isinstance(abstract, AnyList) or (isinstance(abstract, Struct) and abstract.kind is list)


def joinable(a: AbstractValue, b: AbstractValue, *, growing: bool = False) -> bool:
    """Whether one abstract value can cover both without a `OneOf`.

    Lists of numbers are usually shapes, so those of different lengths are joined only if `growing`.
    """
    match relaxed(a), relaxed(b):
        case Invariant() as x, Invariant() as y:
            return x == y
        case AnyNumber(kind=x), AnyNumber(kind=y):
            return x is y
        case AnyTensor() as x, AnyTensor() as y:
            return x.dtype == y.dtype and len(x.shape) == len(y.shape)
        case Struct() as x, Struct() as y if (x.kind, x.keys, len(x.items)) == (y.kind, y.keys, len(y.items)):
            return True
        case Struct() as x, Struct() as y if x.kind is y.kind is dict:
            return _all_keys(x.keys, y.keys) is not None
        case Struct() as x, Struct() as y if all(isinstance(relaxed(item), AnyNumber) for item in (*x.items, *y.items)):
            return growing and x.kind is y.kind is list
        case x, y:
            return _is_list(x) and _is_list(y)
    raise AssertionError


def _all_keys(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The keys of two dicts, in an order consistent with both. None if there is no such order."""
    order: TopologicalSorter[Any] = TopologicalSorter({key: [] for key in (*a, *b)})
    for earlier, later in (*pairwise(a), *pairwise(b)):
        order.add(later, earlier)
    try:
        return tuple(order.static_order())
    except CycleError:
        return None


def join(a: AbstractValue, b: AbstractValue, *, growing: bool = False) -> AbstractValue:
    if NOTHING in (a, b):
        return b if a == NOTHING else a
    if unknown := next((x for x in (a, b) if isinstance(x, Invariant) and isinstance(x.value, Unknown)), None):
        return unknown
    options = list(a.options if isinstance(a, OneOf) else [a])
    for new in b.options if isinstance(b, OneOf) else [b]:
        position = next((i for i, old in enumerate(options) if joinable(old, new, growing=growing)), None)
        if position is None:
            options.append(new)
        else:
            options[position] = _merged(options[position], new, growing)
    return OneOf(tuple(options)) if len(options) > 1 else options[0]


def _merged(a: AbstractValue, b: AbstractValue, growing: bool) -> AbstractValue:
    if isinstance(a, Invariant) and a == b:
        return replace(a, relaxed=join(a.relaxed, relaxed(b), growing=growing)) if a.relaxed else a
    match relaxed(a), relaxed(b):
        case AnyNumber() as x, AnyNumber() as y:
            return AnyNumber(
                x.kind, x.natural and y.natural, x.may_be_one or y.may_be_one, _likelier(x.likely, y.likely)
            )
        case AnyTensor() as x, AnyTensor() as y:
            return AnyTensor(
                x.dtype, tuple(map(join, x.shape, y.shape)), x.sources | y.sources, x.any_layout or y.any_layout
            )
        case Struct() as x, Struct() as y if x.keys != y.keys:
            keys = _all_keys(x.keys, y.keys) or ()
            first, second = (dict(zip(group.keys, group.items, strict=True)) for group in (x, y))
            values = (join(first.get(key, _ABSENT), second.get(key, _ABSENT), growing=growing) for key in keys)
            return replace(
                x, keys=keys, items=tuple(values), sources=x.sources | y.sources, shared=x.shared or y.shared
            )
        case Struct() as x, Struct() as y if len(x.items) == len(y.items):
            items = (join(p, q, growing=growing) for p, q in zip(x.items, y.items, strict=True))
            return replace(x, items=tuple(items), sources=x.sources | y.sources, shared=x.shared or y.shared)
        case (Struct() | AnyList()) as x, (Struct() | AnyList()) as y:
            p, q = as_any_list(x), as_any_list(y)
            return AnyList(join(p.item, q.item, growing=True), join(p.length, q.length), p.sources | q.sources)
    raise AssertionError


def _likelier(a: Any, b: Any) -> Any:
    """Picks a likely size. 0 or 1 is usually just an initial value, so a larger one is preferred."""
    return b if a is None or (a in (0, 1) and b is not None and b > a) else a


def walk(abstract: AbstractValue) -> Iterator[AbstractValue]:
    """Yields `abstract` and all its nested parts."""
    yield abstract
    match abstract:
        case Struct(items=parts) | OneOf(options=parts):
            for part in parts:
                yield from walk(part)
        case AnyList(item=item):
            yield from walk(item)
