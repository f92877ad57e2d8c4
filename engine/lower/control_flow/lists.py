"""TorchScript's list operators, for lists whose length or index is known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.graph.builder import dtype_of
from engine.importer.interpreter.builtins import BUILTINS, ModelRaisedError
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.branches import for_each_option
from engine.lower.control_flow.items import read_earlier, remember_item, remember_slice
from engine.lower.control_flow.lattice import (
    NOTHING,
    AbstractValue,
    AnyNumber,
    AnyTensor,
    Boundary,
    Invariant,
    abstract_of,
    generalise,
    join,
    join_item,
)
from engine.lower.control_flow.loops import for_each
from engine.lower.control_flow.packing import as_dynamic_list, as_value, from_value, new_dynamic_list, pack, unpack
from engine.lower.control_flow.taping import append_to_stack, stack_of
from engine.lower.control_flow.values import Choice, DynamicList, dynamic_list_of, narrowed
from engine.lower.rules.helpers import (
    NUMBER_DTYPES,
    Function,
    as_tensor,
    is_static,
    is_taped,
    known,
    number_kind,
    op,
    require,
    static,
    wrap,
)
from engine.lower.rules.views import bounds, take
from engine.lower.tracing.tracer import current

_MAX_CHOICES = 16
"""Up to this length, a run-time index gives a `Choice` among the items, which preserves their sizes."""
LIST_OPERATORS: dict[str, Callable[..., Any]] = {}
INDEXED = {"prim::TupleIndex"} | {
    f"aten::{name}" for name in ("__getitem__", "_set_item", "insert", "pop", "Delete", "slice", "mul")
}
"""The operators that are needed for a static list too, if a numeric argument is symbolic."""
JOINING = frozenset(("aten::add", "aten::add_", "aten::extend", "aten::mul"))
"""The operators whose second argument may be a dynamic list too."""


def _operator(*kinds: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LIST_OPERATORS.update(dict.fromkeys(kinds, function))
        return function

    return register


def _abstract_item(items: Sequence[Any], *new: Any) -> AbstractValue:
    boundary = Boundary.here()
    item: AbstractValue = dynamic.item if (dynamic := dynamic_list_of(items)) else NOTHING
    for value in (*(() if dynamic else items), *new):
        item = join_item(item, generalise(abstract_of(value, boundary), boundary))
    return item


def _as_dynamic(items: Sequence[Any], *new: Any) -> DynamicList:
    """The list as a `DynamicList` whose item type also covers the `new` items."""
    return as_dynamic_list(list(items), _abstract_item(items, *new))


@contextmanager
def _using_stack(items: Sequence[Any], *new: Any) -> Iterator[Tensor | None]:
    """Yields the list's stack, or None. With a stack, recording pauses and the caller must record the gradient."""
    tracer, stack = current(), None
    if tape := tracer.tape:
        tape.refresh(new)
        stack = stack_of(items, _abstract_item(items, *new))
    with tracer.taping(tracer.tape if stack is None else None):
        yield stack


def _pass_gradient(tensor: Tensor, source: Tensor) -> None:
    if tape := current().tape:
        tape.pass_gradient(tensor, source)


def _store(
    items: list[Any], dynamic: DynamicList, length: Any, op_type: str, *arguments: Sequence[ir.Value | None]
) -> None:
    current().mutations.write(current().mutations.container(items))
    items[:] = [_changed(dynamic, length, op_type, *arguments)]


def _changed(dynamic: DynamicList, length: Any, op_type: str, *arguments: Sequence[ir.Value | None]) -> DynamicList:
    """The list with each of its ONNX sequences replaced by `op_type(sequence, *arguments)`."""
    rows = zip(dynamic.sequences, *arguments, strict=False)
    sequences = [current().builder.typed(sequence.type, op_type, sequence, *rest) for sequence, *rest in rows]
    return new_dynamic_list(dynamic.item, length, sequences)


def _replaced(dynamic: DynamicList, position: Any, item: Any) -> DynamicList:
    values, count = pack(dynamic.item, item), dynamic.length
    longer = _changed(dynamic, count + 1, "SequenceInsert", values, _per_sequence(dynamic, position))
    return _changed(longer, count, "SequenceErase", _per_sequence(dynamic, position + 1))


def write_back(items: list[Any], position: Any, item: Any) -> None:
    """Stores an item that was written to. Each position still has the object that it had."""
    boundary = Boundary.here()
    covering = join(items[0].item, generalise(abstract_of(item, boundary), boundary), growing=True)
    dynamic = _replaced(as_dynamic_list(items, covering), position, item)
    current().mutations.replace(current().mutations.container(items))
    items[:] = [dynamic]


@_operator("aten::len")
def length(items: Sequence[Any]) -> Any:
    return dynamic.length if (dynamic := dynamic_list_of(items)) else len(items)


def _position(items: Sequence[Any], index: Any) -> Any:
    count = length(items)
    if known(count == 0):
        raise ModelRaisedError(current().locate("list index out of range"))
    current().checks.assert_number((index >= -count) & (index < count), current().locate("list index out of range"))
    return index if known(index >= 0) else index + count if known(index < 0) else index % count


def _per_sequence(dynamic: DynamicList, position: Any) -> list[ir.Value]:
    return [current().sizes.scalar(position)] * len(dynamic.sequences)


@_operator("aten::__getitem__", "prim::TupleIndex")
def item_at(items: Sequence[Any], index: Any) -> Any:
    position = _position(items, index)
    if not dynamic_list_of(items) and is_static(position):
        return items[int(position)]
    if not dynamic_list_of(items) and len(items) <= _MAX_CHOICES:
        return Choice(position, list(items))
    if (earlier := read_earlier(items, position)) is not None:
        return earlier
    is_recorded = is_taped()
    with _using_stack(items) as stack:
        dynamic = _as_dynamic(items)
        # A negative constant shows that a loop needs only the last items. A gradient reads the finished list instead.
        at = index if is_static(index) and index < 0 and not is_recorded else position
        item = unpack(dynamic.item, list(map(op.SequenceAt, dynamic.sequences, _per_sequence(dynamic, at))))
    if stack is not None:
        _pass_gradient(item, take(stack, 0, as_tensor(position, torch.int64)))
    remember_item(items, position, item)
    return item


@_operator("aten::append")
def append(items: list[Any], item: Any) -> list[Any]:
    if not dynamic_list_of(items):
        current().mutations.write(current().mutations.container(items))
        items.append(item)
        return items
    with _using_stack(items, item) as stack:
        dynamic = _as_dynamic(items, item)
        _store(items, dynamic, dynamic.length + 1, "SequenceInsert", pack(dynamic.item, item))
    if stack is not None:
        items[0].stack = append_to_stack(stack, item)
    return items


@_operator("aten::insert")
def insert(items: list[Any], index: Any, item: Any) -> None:
    dynamic = _as_dynamic(items, item)
    position = _per_sequence(dynamic, bounds(dynamic.length, index, None)[0])
    _store(items, dynamic, dynamic.length + 1, "SequenceInsert", pack(dynamic.item, item), position)


@_operator("aten::Delete")
def delete(items: list[Any], index: Any) -> None:
    position, dynamic = _position(items, index), _as_dynamic(items)
    _store(items, dynamic, torch.sym_max(dynamic.length - 1, 0), "SequenceErase", _per_sequence(dynamic, position))


@_operator("aten::pop")
def pop(items: list[Any], index: Any = -1) -> Any:
    item = item_at(items, index)
    delete(items, index)
    return item


@_operator("aten::_set_item")
def set_item(items: list[Any], index: Any, item: Any) -> list[Any]:
    position, count = _position(items, index), length(items)
    if not dynamic_list_of(items) and len(items) <= _MAX_CHOICES:

        def store(at: int) -> list[Any]:
            current().mutations.write(current().mutations.container(items))
            items[at] = narrowed(item)
            return []

        for_each_option(Choice(position, list(range(count))), store)
        return items
    dynamic = _replaced(_as_dynamic(items, item), position, item)
    current().mutations.write(current().mutations.container(items))
    items[:] = [dynamic]
    return items


def _gathered(
    items: list[Any], count: Any, position: Callable[[Any], Any], change: Callable[[Any], Any] = lambda item: item
) -> list[Any]:
    result: list[Any] = []
    current().mutations.register(result)
    for_each(count, lambda index: append(result, change(item_at(items, position(index)))))
    return result


@_operator("aten::extend", "aten::add_")
def extend(items: list[Any], more: list[Any]) -> list[Any]:
    if dynamic_list_of(more):
        more = list(more)
        current().mutations.register(more)
        for_each(length(more), lambda index: append(items, item_at(more, index)))
    else:
        for item in more:
            append(items, item)
    return items


@_operator("aten::add")
def add(first: list[Any], second: list[Any]) -> list[Any]:
    result = list(first)
    current().mutations.register(result)
    return extend(result, second)


@_operator("aten::slice")
def part(items: list[Any], start: Any, stop: Any, step: Any) -> list[Any]:
    count, step = length(items), static(step)
    if step < 0:  # counted from the end, it is a slice with a positive step
        first, last = bounds(count, *(None if end is None else -1 - end for end in (start, stop)))
        return _gathered(items, (last - first - step - 1) // -step, lambda index: count - 1 - first + index * step)
    first, last = bounds(count, start, stop)
    result = _gathered(items, (last - first + step - 1) // step, lambda index: first + index * step)
    remember_slice(items, start, result)
    return result


@_operator("aten::reverse")
def reverse(items: list[Any]) -> None:
    backwards = part(items, None, None, -1)
    current().mutations.write(current().mutations.container(items))
    items[:] = backwards


@_operator("aten::mul")
def times(items: Any, count: Any) -> list[Any]:
    items, count = (items, count) if isinstance(items, list) else (count, items)
    result: list[Any] = []
    current().mutations.register(result)
    for_each(count, lambda _: extend(result, items))
    return result


def _joined(items: list[Any], dim: int, *, new_axis: bool) -> Tensor:
    with _using_stack(items) as stack:
        result = _concatenated(_as_dynamic(items), dim, new_axis=new_axis)
    if stack is not None:
        dim %= result.ndim
        _pass_gradient(result, stack.movedim(0, dim) if new_axis else stack.movedim(0, dim).flatten(dim, dim + 1))
    return result


def _concatenated(dynamic: DynamicList, dim: int, *, new_axis: bool) -> Tensor:
    if not isinstance(dynamic.item, AnyTensor):
        raise UnsupportedError("the tensors of a list of varying length differ in dtype or rank")
    current().checks.assert_number(dynamic.length > 0, current().locate("expected a non-empty list of tensors"))
    shape = list(dynamic.item.shape)
    dim = static(dim) % (len(shape) + new_axis)
    if new_axis:
        shape.insert(dim, abstract_of(dynamic.length, Boundary.here()))
    elif isinstance(size := shape[dim], Invariant):
        shape[dim] = abstract_of(size.value * dynamic.length, Boundary.here())
    value = op.ConcatFromSequence(dynamic.sequences[0], axis=dim, new_axis=new_axis)
    return from_value(AnyTensor(dynamic.item.dtype, tuple(shape)), value)  # type: ignore[no-any-return]


_operator("aten::stack")(partial(_joined, new_axis=True))
_operator("aten::cat", "aten::concat", "aten::concatenate")(partial(_joined, new_axis=False))
_operator("aten::vstack")(lambda items: _joined(mapped(items, torch.atleast_2d), 0, new_axis=False))


def mapped(items: list[Any], function: Callable[[Any], Any]) -> list[Any]:
    return _gathered(items, length(items), lambda index: index, function)


@_operator("aten::pad_sequence")
def pad_sequence(items: list[Any], batch_first: bool, value: float, side: str = "right") -> Tensor:
    longest = current().shape_env.computed_number(int, natural=True)
    current().sizes.bind(longest, as_value(vector(mapped(items, lambda item: item.shape[0])).max()))

    def padded(item: Tensor) -> Tensor:
        filler = item.new_full([torch.sym_max(longest - item.shape[0], 0), *item.shape[1:]], value)
        pair = (item, filler) if side == "right" else (filler, item)
        return wrap(op.Concat(*pair, axis=0), [longest, *item.shape[1:]])

    return _joined(mapped(items, padded), 0 if batch_first else 1, new_axis=True)


def vector(numbers: list[Any]) -> Tensor:
    """A list of numbers as a 1-d tensor: int64, float64 or bool."""
    dynamic = _as_dynamic(numbers)
    if not isinstance(dynamic.item, AnyNumber):
        raise UnsupportedError("a nested list of varying length")
    # ConcatFromSequence refuses an empty sequence, so an item is appended and then sliced off.
    padded = [dynamic]
    append(padded, dynamic.item.kind(0))
    value = op.Slice(op.ConcatFromSequence(padded[0].sequences[0], axis=0, new_axis=1), [0], [-1])
    shape = (abstract_of(dynamic.length, Boundary.here()),)
    return from_value(AnyTensor(NUMBER_DTYPES[dynamic.item.kind], shape), value)  # type: ignore[no-any-return]


@_operator("aten::tensor", "aten::as_tensor")
def tensor(numbers: list[Any], dtype: int | None = None, *_: Any) -> Tensor:
    values = vector(numbers)
    return BUILTINS["aten::tensor"](values.float() if dtype is None and values.is_floating_point() else values, dtype)  # type: ignore[no-any-return]


for _kind in ("aten::sum", "prim::min", "prim::max", "aten::any", "aten::all"):
    _operator(_kind)(lambda numbers, kind=_kind: getattr(vector(numbers), kind.partition("::")[2])().item())
_operator("aten::__contains__")(lambda numbers, number: (vector(numbers) == number).any().item())
_operator("aten::Bool")(lambda items: length(items) > 0)
for _kind in ("aten::list", "aten::copy"):
    _operator(_kind)(BUILTINS[_kind])


def as_static_list(items: list[Any], count: int | None = None) -> list[Any]:
    """Converts to an ordinary list, for operators with no dynamic version. This fixes the list's length."""
    if count is not None:
        require(length(items) == count, current().locate(f"{count} items are unpacked from a list"))
    return [item_at(items, index) for index in range(static(length(items)) if count is None else count)]


def sequence_from(op_type: str, tensor: ir.Value, *rest: ir.Value, **attributes: int) -> ir.Value:
    kind = ir.SequenceType(ir.TensorType(dtype_of(tensor)))
    return current().builder.typed(kind, op_type, tensor, *rest, **attributes)


def numbers_of(x: Tensor) -> list[Any]:
    """`tolist` of a vector with a dynamic length."""
    kind = number_kind(x.dtype)
    sequence = sequence_from("SplitToSequence", as_value(x.detach().to(NUMBER_DTYPES[kind])), axis=0, keepdims=0)
    return [new_dynamic_list(AnyNumber(kind), x.shape[0], [sequence])]
