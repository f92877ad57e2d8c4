"""TorchScript's list operators, for lists whose length or index only the running graph knows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.graph.builder import dtype_of
from engine.importer.interpreter.builtins import BUILTINS, ModelRaisedError
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.bodies import select
from engine.lower.control_flow.branches import for_each_option
from engine.lower.control_flow.lattice import (
    NOTHING,
    Dense,
    Edge,
    Form,
    Number,
    Same,
    beyond,
    contents_form,
    form_of,
    join,
    opened,
)
from engine.lower.control_flow.loops import for_each
from engine.lower.control_flow.packing import as_many, as_value, from_value, new_many, pack, unpack
from engine.lower.control_flow.stacks import stack_of, with_item
from engine.lower.control_flow.values import Choice, Many, many_of, narrowed
from engine.lower.rules.helpers import (
    NUMBER_DTYPES,
    Function,
    as_tensor,
    is_static,
    is_taped,
    known,
    likely,
    number_kind,
    op,
    require,
    static,
    wrap,
)
from engine.lower.rules.script_scalars import as_read
from engine.lower.rules.views import bounds, take
from engine.lower.tracing.tracer import current

_FEW = 16
"""Up to this many items, an unknown index gives a choice among the items themselves, which keeps their sizes."""
LIST_OPERATORS: dict[str, Callable[..., Any]] = {}
INDEXED = frozenset(
    (
        "prim::TupleIndex",
        *(f"aten::{name}" for name in ("__getitem__", "_set_item", "insert", "pop", "Delete", "slice", "mul")),
    )
)
"""These are needed for an ordinary list too, where a number is symbolic."""
JOINING = frozenset(("aten::add", "aten::add_", "aten::extend", "aten::mul"))
"""These take a list of varying length as their second argument too."""


def _operator(*kinds: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LIST_OPERATORS.update(dict.fromkeys(kinds, function))
        return function

    return register


def _item_form(items: Sequence[Any], *new: Any) -> Form:
    edge = Edge.here()
    item: Form = many.item if (many := many_of(items)) else NOTHING
    for value in (*(() if many else items), *new):
        item = join(item, beyond(form_of(value, edge), edge), growing=True)
    return item


def _many(items: Sequence[Any], *new: Any) -> Many:
    """In a form that takes the `new` items too."""
    return as_many(list(items), _item_form(items, *new))


@contextmanager
def _by_its_stack(items: Sequence[Any], *new: Any) -> Iterator[Tensor | None]:
    """The list's stack, if it has one. The tape is then off, and the caller tells it what has become of the stack."""
    tracer, stack = current(), None
    if tape := tracer.tape:
        tape.renew(new)
        stack = stack_of(items, _item_form(items, *new))
    with tracer.taping(tracer.tape if stack is None else None):
        yield stack


def _equate(tensor: Tensor, source: Tensor) -> None:
    if tape := current().tape:
        tape.equate(tensor, source)


def _store(items: list[Any], many: Many, length: Any, op_type: str, *arguments: Sequence[ir.Value | None]) -> None:
    """Replaces each column by `op_type(column, *arguments)`."""
    build = current().builder
    columns = [build.typed(c.type, op_type, c, *rest) for c, *rest in zip(many.columns, *arguments, strict=False)]
    current().memory.write(current().memory.container(items))
    items[:] = [new_many(many.item, length, columns)]


@_operator("aten::len")
def length(items: Sequence[Any]) -> Any:
    return many.length if (many := many_of(items)) else len(items)


def _position(items: Sequence[Any], index: Any) -> Any:
    count = length(items)
    if known(count == 0):
        raise ModelRaisedError(current().locate("list index out of range"))
    current().checks.assert_number((index >= -count) & (index < count), current().locate("list index out of range"))
    return index if known(index >= 0) else index + count if known(index < 0) else index % count


def _everywhere(many: Many, position: Any) -> list[ir.Value]:
    return [current().sizes.scalar(position)] * len(many.columns)


@_operator("aten::__getitem__", "prim::TupleIndex")
def item_at(items: Sequence[Any], index: Any) -> Any:
    position = _position(items, index)
    if not many_of(items) and is_static(position):
        return items[int(position)]
    if not many_of(items) and len(items) <= _FEW:
        return Choice(position, list(items))
    with _by_its_stack(items) as stack:
        many = _many(items)
        item = unpack(many.item, list(map(op.SequenceAt, many.columns, _everywhere(many, position))))
    if stack is not None:
        _equate(item, take(stack, 0, as_tensor(position, torch.int64)))
    return item


@_operator("aten::append")
def append(items: list[Any], item: Any) -> list[Any]:
    if not many_of(items):
        current().memory.write(current().memory.container(items))
        items.append(item)
        return items
    with _by_its_stack(items, item) as stack:
        many = _many(items, item)
        _store(items, many, many.length + 1, "SequenceInsert", pack(many.item, item))
    if stack is not None:
        items[0].stack = with_item(stack, item)
    return items


@_operator("aten::insert")
def insert(items: list[Any], index: Any, item: Any) -> None:
    many = _many(items, item)
    position = _everywhere(many, bounds(many.length, index, None)[0])
    _store(items, many, many.length + 1, "SequenceInsert", pack(many.item, item), position)


@_operator("aten::Delete")
def delete(items: list[Any], index: Any) -> None:
    position, many = _position(items, index), _many(items)
    _store(items, many, torch.sym_max(many.length - 1, 0), "SequenceErase", _everywhere(many, position))


@_operator("aten::pop")
def pop(items: list[Any], index: Any = -1) -> Any:
    item = item_at(items, index)
    delete(items, index)
    return item


@_operator("aten::_set_item")
def set_item(items: list[Any], index: Any, item: Any) -> list[Any]:
    position, count = _position(items, index), length(items)
    if not many_of(items) and len(items) <= _FEW:

        def store(at: int) -> list[Any]:
            current().memory.write(current().memory.container(items))
            items[at] = narrowed(item)
            return []

        for_each_option(Choice(position, list(range(count))), store)
        return items
    many = _many(items, item)
    _store(items, many, count + 1, "SequenceInsert", pack(many.item, item), _everywhere(many, position))
    _store(items, items[0], count, "SequenceErase", _everywhere(many, position + 1))
    return items


def _picked(
    items: list[Any], count: Any, position: Callable[[Any], Any], change: Callable[[Any], Any] = lambda item: item
) -> list[Any]:
    result: list[Any] = []
    current().memory.stamp(result)
    for_each(count, lambda index: append(result, change(item_at(items, position(index)))))
    return result


@_operator("aten::extend", "aten::add_")
def extend(items: list[Any], more: list[Any]) -> list[Any]:
    if many_of(more):
        more = list(more)
        current().memory.stamp(more)
        for_each(length(more), lambda index: append(items, item_at(more, index)))
    else:
        for item in more:
            append(items, item)
    return items


@_operator("aten::add")
def add(first: list[Any], second: list[Any]) -> list[Any]:
    result = list(first)
    current().memory.stamp(result)
    return extend(result, second)


@_operator("aten::slice")
def part(items: list[Any], start: Any, stop: Any, step: Any) -> list[Any]:
    count, step = length(items), static(step)
    if step < 0:  # counted from the other end, it is an ordinary slice
        first, last = bounds(count, *(None if end is None else -1 - end for end in (start, stop)))
        return _picked(items, (last - first - step - 1) // -step, lambda index: count - 1 - first + index * step)
    first, last = bounds(count, start, stop)
    return _picked(items, (last - first + step - 1) // step, lambda index: first + index * step)


@_operator("aten::reverse")
def reverse(items: list[Any]) -> None:
    backwards = part(items, None, None, -1)
    current().memory.write(current().memory.container(items))
    items[:] = backwards


@_operator("aten::mul")
def times(items: Any, count: Any) -> list[Any]:
    items, count = (items, count) if isinstance(items, list) else (count, items)
    result: list[Any] = []
    current().memory.stamp(result)
    for_each(count, lambda _: extend(result, items))
    return result


def _joined(items: list[Any], dim: int, *, new_axis: bool) -> Tensor:
    with _by_its_stack(items) as stack:
        result = _concatenated(_many(items), dim, new_axis=new_axis)
    if stack is not None:
        dim %= result.ndim
        _equate(result, stack.movedim(0, dim) if new_axis else stack.movedim(0, dim).flatten(dim, dim + 1))
    return result


def _concatenated(many: Many, dim: int, *, new_axis: bool) -> Tensor:
    if not isinstance(many.item, Dense):
        raise UnsupportedError("the tensors of a list of varying length differ in dtype or rank")
    current().checks.assert_number(many.length > 0, current().locate("expected a non-empty list of tensors"))
    shape = list(many.item.shape)
    dim = static(dim) % (len(shape) + new_axis)
    size = form_of(many.length, Edge.here()) if new_axis else shape.pop(dim)
    if not new_axis:
        size = form_of(size.value * many.length, Edge.here()) if isinstance(size, Same) else opened(size)
    shape.insert(dim, size)
    value = op.ConcatFromSequence(many.columns[0], axis=dim, new_axis=new_axis)
    return from_value(Dense(many.item.dtype, tuple(shape)), value)  # type: ignore[no-any-return]


_operator("aten::stack")(partial(_joined, new_axis=True))
_operator("aten::cat", "aten::concat", "aten::concatenate")(partial(_joined, new_axis=False))


_operator("aten::vstack")(lambda items: _joined(_mapped(items, torch.atleast_2d), 0, new_axis=False))


def _mapped(items: list[Any], function: Callable[[Any], Any]) -> list[Any]:
    return _picked(items, length(items), lambda index: index, function)


@_operator("aten::pad_sequence")
def pad_sequence(items: list[Any], batch_first: bool, value: float, side: str = "right") -> Tensor:
    longest = current().shape_env.computed_number(int, natural=True)
    current().sizes.bind(longest, as_value(vector(_mapped(items, lambda item: item.shape[0])).max()))

    def padded(item: Tensor) -> Tensor:
        filler = item.new_full([torch.sym_max(longest - item.shape[0], 0), *item.shape[1:]], value)
        pair = (item, filler) if side == "right" else (filler, item)
        return wrap(op.Concat(*pair, axis=0), [longest, *item.shape[1:]])

    return _joined(_mapped(items, padded), 0 if batch_first else 1, new_axis=True)


def vector(numbers: list[Any]) -> Tensor:
    """With the dtype of Python's own numbers."""
    many = _many(numbers)
    if not isinstance(many.item, Number):
        raise UnsupportedError("a nested list of varying length")
    # ConcatFromSequence takes no empty sequence.
    padded = [many]
    append(padded, many.item.kind(0))
    value = op.Slice(op.ConcatFromSequence(padded[0].columns[0], axis=0, new_axis=1), [0], [-1])
    return from_value(Dense(NUMBER_DTYPES[many.item.kind], (form_of(many.length, Edge.here()),)), value)  # type: ignore[no-any-return]


@_operator("aten::tensor", "aten::as_tensor")
def tensor(numbers: list[Any], dtype: int | None = None, *_: Any) -> Tensor:
    values = vector(numbers)
    return BUILTINS["aten::tensor"](values.float() if dtype is None and values.is_floating_point() else values, dtype)  # type: ignore[no-any-return]


for _kind, _method in (
    ("aten::sum", "sum"),
    ("prim::min", "min"),
    ("prim::max", "max"),
    ("aten::any", "any"),
    ("aten::all", "all"),
):
    _operator(_kind)(lambda numbers, method=_method: getattr(vector(numbers), method)().item())
_operator("aten::__contains__")(lambda numbers, number: (vector(numbers) == number).any().item())
_operator("aten::Bool")(lambda items: length(items) > 0)
for _kind in ("aten::list", "aten::copy"):
    _operator(_kind)(BUILTINS[_kind])


def spelled_out(items: list[Any], count: int | None = None) -> list[Any]:
    """As an ordinary list, for any other operator. This fixes its length."""
    if count is not None:
        require(length(items) == count, current().locate(f"{count} items are unpacked from a list"))
    return [item_at(items, index) for index in range(static(length(items)) if count is None else count)]


def rows(x: Tensor, dim: int) -> list[Any]:
    """`unbind` along a free axis."""
    stack = x.movedim(dim, 0).clone() if is_taped() and x.is_floating_point() else None
    with current().taping(None):
        pieces = _pieces(x, dim, x.shape[dim], [], _sequence("SplitToSequence", as_value(x), axis=dim, keepdims=0))
    pieces[0].stack = stack
    return pieces


def chunks(x: Tensor, size: Any, dim: int) -> list[Any]:
    """`split` along a free axis. PyTorch makes one piece of an empty one."""
    value, total = as_value(x), as_read(x.shape[dim])
    (column,) = select(
        total == 0,
        lambda: [_sequence("SequenceConstruct", value)],
        lambda: [_sequence("SplitToSequence", value, as_value(size), axis=dim)],
    )
    piece = Number(int, natural=True, may_be_one=True, likely=likely(size))
    return _pieces(x, dim, torch.sym_max(1, (total + size - 1) // size), [piece], column)


def sections(x: Tensor, sizes: list[Any], dim: int) -> list[Any]:
    """`split` by a list of sizes whose length varies."""
    column = _sequence("SplitToSequence", as_value(x), as_value(vector(sizes)), axis=dim)
    return _pieces(
        x, dim, length(sizes), [Number(int, natural=True, may_be_one=True, likely=likely(x.shape[dim]))], column
    )


def _sequence(op_type: str, tensor: ir.Value, *rest: ir.Value, **attributes: int) -> ir.Value:
    kind = ir.SequenceType(ir.TensorType(dtype_of(tensor)))
    return current().builder.typed(kind, op_type, tensor, *rest, **attributes)


def _pieces(x: Tensor, dim: int, count: Any, sizes: list[Form], column: ir.Value) -> list[Any]:
    """`sizes` takes the place of axis `dim` in each piece."""
    whole = contents_form(x, Edge.here())
    assert isinstance(whole, Dense)
    dim %= x.ndim
    return [new_many(replace(whole, shape=(*whole.shape[:dim], *sizes, *whole.shape[dim + 1 :])), count, [column])]


def numbers_of(x: Tensor) -> list[Any]:
    """`tolist` of a vector with a free axis."""
    kind = number_kind(x.dtype)
    (many,) = rows(x.detach().to(NUMBER_DTYPES[kind]), 0)
    return [new_many(Number(kind), many.length, many.columns)]
