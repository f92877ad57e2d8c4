"""What is the same about a value on every path through a program.

Joining the forms from both sides of a branch, or from every round of a loop, tells which parts of the value must
travel through the `If` or `Loop` node, and what is still known about them afterwards.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor

from engine.importer.interpreter.builtins import SYMBOLIC, UNSET
from engine.importer.interpreter.interpreter import Instance, UnsupportedError
from engine.lower.control_flow.values import ABSENT, Choice, Unknown, many_of, narrowed
from engine.lower.rules.helpers import likely
from engine.lower.symbolic.sizes import settle
from engine.lower.tracing.aliasing import Content, binding_of
from engine.lower.tracing.side_effects import now
from engine.lower.tracing.tracer import current
from engine.torch_private import expression

Form: TypeAlias = "Same | Number | Dense | Group | Repeated | OneOf"
Sources = frozenset[Hashable]
"""What a value may share memory with."""
_USUAL_SIZE = 8


@dataclass(frozen=True)
class Same:
    """The very same value on every path, which therefore does not travel."""

    identity: Hashable
    value: Any = field(compare=False)
    opened: Form | None = field(default=None, compare=False)
    """Its form, should it turn out to differ."""


@dataclass(frozen=True)
class Number:
    kind: type
    natural: bool = False
    may_be_one: bool = False
    likely: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class Dense:
    dtype: torch.dtype
    shape: tuple[Form, ...]
    sources: Sources = field(default=frozenset(), compare=False)
    any_layout: bool = False


@dataclass(frozen=True)
class Group:
    kind: Any
    """`list`, `dict`, a named tuple's fields (none for a plain one), or an object's class name."""
    keys: tuple[Any, ...]
    items: tuple[Form, ...]
    model: Any = field(default=None, compare=False)
    sources: Sources = field(default=frozenset(), compare=False)


@dataclass(frozen=True)
class Repeated:
    item: Form
    length: Form
    sources: Sources = field(default=frozenset(), compare=False)


@dataclass(frozen=True)
class OneOf:
    options: tuple[Form, ...]


NOTHING = Same(id(UNSET), UNSET)
_ABSENT = Same(id(ABSENT), ABSENT)


@dataclass(frozen=True)
class Edge:
    """Where a body starts: values and symbols from before it can be used after it as they are."""

    time: int
    symbols: frozenset[Any]

    @classmethod
    def here(cls) -> Edge:
        return cls(now(), frozenset(current().shape_env.var_to_range))


def kind_of(number: Any) -> type:
    return (
        bool if isinstance(number, bool | torch.SymBool) else int if isinstance(number, int | torch.SymInt) else float
    )


def form_of(value: Any, edge: Edge) -> Form:
    value = settle(narrowed(value))
    memory = current().memory
    if isinstance(value, (int, float, *SYMBOLIC)):
        return _number_form(value, edge)
    if isinstance(value, Choice):
        return reduce(join, (form_of(option, edge) for _, option in value.possible()))
    if isinstance(value, tuple):
        return contents_form(value, edge)
    if isinstance(value, Tensor | list | dict):
        place = binding_of(value) if isinstance(value, Tensor) else memory.container(value)
        form = contents_form(value, edge)
        return Same(id(place), value, form) if place.born < edge.time else form
    if isinstance(value, Instance) and memory.container(value.attributes).born > edge.time:
        return contents_form(value, edge)
    return Same(value if isinstance(value, str | torch.device) else id(value), value)


def _number_form(number: Any, edge: Edge, *, is_size: bool = False) -> Form:
    kind, term = kind_of(number), expression(number)
    facts = current().shape_env
    usual = likely(number) if isinstance(number, SYMBOLIC) else number
    natural = kind is int and (is_size or facts.decided(term >= 0) is True)
    one = kind is int and (term == 1 or term in facts.may_be_one)
    form = Number(kind, natural, one, _USUAL_SIZE if is_size and usual is None else usual)
    identity = kind, term if isinstance(number, SYMBOLIC) else repr(number)
    return Same(identity, number, form) if term.free_symbols <= edge.symbols else form


def contents_form(value: Any, edge: Edge) -> Form:
    """The form of what a tensor, container or object holds."""
    memory = current().memory
    if isinstance(value, Tensor):
        shape = tuple(_number_form(settle(size), edge, is_size=True) for size in value.shape)
        binding = binding_of(value)
        any_layout = binding.root.any_layout or (binding.layout is not None and not binding.layout.is_contiguous())
        return Dense(value.dtype, shape, memory.sources(binding.root), any_layout)
    if isinstance(value, tuple):
        return Group(getattr(value, "_fields", ()), (), tuple(form_of(item, edge) for item in value), value)
    held = value.attributes if isinstance(value, Instance) else value
    sources = memory.sources(memory.container(held))
    if many := many_of(held):
        return Repeated(beyond(many.item, edge), _number_form(settle(many.length), edge, is_size=True), sources)
    if isinstance(held, list):
        return Group(list, (), tuple(form_of(item, edge) for item in held), None, sources)
    kind = value.class_name if isinstance(value, Instance) else dict
    return Group(kind, tuple(held), tuple(form_of(item, edge) for item in held.values()), value, sources)


def check_travels(tensor: Tensor) -> None:
    content = binding_of(tensor).content
    if type(content) is not Content or content.present is not None:
        raise UnsupportedError("a quantised or nested tensor cannot come out of a branch or loop on data")


def opened(form: Form) -> Form:
    return form.opened if isinstance(form, Same) and form.opened else form


def beyond(form: Form, edge: Edge | None) -> Form:
    """The form of a list's items: all parts travel, and only sizes from before `edge` (without one, numbers) stay."""
    match form := opened(form):
        case Dense(shape=shape):
            symbols = edge.symbols if edge else frozenset()
            kept = (
                n if isinstance(n, Same) and expression(n.value).free_symbols <= symbols else opened(n) for n in shape
            )
            return replace(form, shape=tuple(kept))
        case Group(items=items):
            return replace(form, items=tuple(beyond(item, edge) for item in items))
        case OneOf(options=options):
            return OneOf(tuple(beyond(option, edge) for option in options))
        case Repeated():
            return Repeated(beyond(form.item, edge), opened(form.length), form.sources)
    return form


def as_repeated(form: Group | Repeated) -> Repeated:
    if isinstance(form, Repeated):
        return form
    edge = Edge.here()
    item = reduce(partial(join, growing=True), [NOTHING, *form.items])
    return Repeated(beyond(item, edge), _number_form(len(form.items), edge, is_size=True), form.sources)


def _is_list(form: Form) -> bool:
    return isinstance(form, Repeated) or (isinstance(form, Group) and form.kind is list)


def fits(a: Form, b: Form, *, growing: bool = False) -> bool:
    """Whether one form can cover both. Lists of numbers, which are mostly shapes, stay apart unless `growing`."""
    match opened(a), opened(b):
        case Same() as x, Same() as y:
            return x == y
        case Number(kind=x), Number(kind=y):
            return x is y
        case Dense() as x, Dense() as y:
            return x.dtype == y.dtype and len(x.shape) == len(y.shape)
        case Group() as x, Group() as y if (x.kind, x.keys, len(x.items)) == (y.kind, y.keys, len(y.items)):
            return True
        case Group() as x, Group() as y if x.kind is y.kind is dict:
            return _all_keys(x.keys, y.keys) is not None
        case Group() as x, Group() as y if all(isinstance(opened(item), Number) for item in (*x.items, *y.items)):
            return growing and x.kind is y.kind is list
        case x, y:
            return _is_list(x) and _is_list(y)
    raise AssertionError


def _all_keys(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """In an order that keeps both dicts' own, if there is one."""
    order: TopologicalSorter[Any] = TopologicalSorter({key: [] for key in (*a, *b)})
    for earlier, later in (*pairwise(a), *pairwise(b)):
        order.add(later, earlier)
    try:
        return tuple(order.static_order())
    except CycleError:
        return None


def join(a: Form, b: Form, *, growing: bool = False) -> Form:
    if NOTHING in (a, b):
        return b if a == NOTHING else a
    if unknown := next((form for form in (a, b) if isinstance(form, Same) and isinstance(form.value, Unknown)), None):
        return unknown
    options = list(a.options if isinstance(a, OneOf) else [a])
    for new in b.options if isinstance(b, OneOf) else [b]:
        position = next((i for i, old in enumerate(options) if fits(old, new, growing=growing)), None)
        if position is None:
            options.append(new)
        else:
            options[position] = _merged(options[position], new, growing)
    return OneOf(tuple(options)) if len(options) > 1 else options[0]


def _merged(a: Form, b: Form, growing: bool) -> Form:
    if isinstance(a, Same) and a == b:
        return replace(a, opened=join(a.opened, opened(b), growing=growing)) if a.opened else a
    match opened(a), opened(b):
        case Number() as x, Number() as y:
            return Number(x.kind, x.natural and y.natural, x.may_be_one or y.may_be_one, _usual(x.likely, y.likely))
        case Dense() as x, Dense() as y:
            return Dense(
                x.dtype, tuple(map(join, x.shape, y.shape)), x.sources | y.sources, x.any_layout or y.any_layout
            )
        case Group() as x, Group() as y if x.keys != y.keys:
            keys = _all_keys(x.keys, y.keys) or ()
            first, second = (dict(zip(group.keys, group.items, strict=True)) for group in (x, y))
            values = (join(first.get(key, _ABSENT), second.get(key, _ABSENT), growing=growing) for key in keys)
            return replace(x, keys=keys, items=tuple(values), sources=x.sources | y.sources)
        case Group() as x, Group() as y if len(x.items) == len(y.items):
            items = (join(p, q, growing=growing) for p, q in zip(x.items, y.items, strict=True))
            return replace(x, items=tuple(items), sources=x.sources | y.sources)
        case (Group() | Repeated()) as x, (Group() | Repeated()) as y:
            p, q = as_repeated(x), as_repeated(y)
            return Repeated(join(p.item, q.item, growing=True), join(p.length, q.length), p.sources | q.sources)
    raise AssertionError


def _usual(a: Any, b: Any) -> Any:
    """A size of 0 or 1 is mostly where a value starts, and says little about how it is used."""
    return b if a is None or (a in (0, 1) and b is not None and b > a) else a


def walk(form: Form) -> Iterator[Form]:
    """`form`, and the forms of all its parts."""
    yield form
    match form:
        case Group(items=parts) | OneOf(options=parts):
            for part in parts:
                yield from walk(part)
        case Repeated(item=item):
            yield from walk(item)
