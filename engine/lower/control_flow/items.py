"""Writes to the dicts, lists and objects that are items of a list of varying length, as in `rows[i]["key"] = x`.

ONNX sequences hold values, so reading such an item makes a copy. The copy remembers its position, and is stored there
again after each write. That is right only if no other position holds the same object.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from engine.importer.interpreter.interpreter import Instance
from engine.lower.control_flow.lattice import is_mutable
from engine.lower.control_flow.values import dynamic_list_of
from engine.lower.symbolic.sizes import known
from engine.lower.tracing.side_effects import Container, Slot
from engine.lower.tracing.tracer import current


def container_of(value: Any) -> Container:
    return current().mutations.container(value.attributes if isinstance(value, Instance) else value)


def _has_distinct_items(items: Any) -> bool:
    dynamic = dynamic_list_of(items)
    return dynamic is not None and is_mutable(dynamic.item) and not getattr(dynamic.item, "shared", True)


def read_earlier(items: Any, position: Any) -> Any:
    """The copy of this item that is already in use, or None. All its names must see a write."""
    slots = (slot for slot in current().mutations.slots() if slot.items is items and slot.item is not None)
    return next((slot.item for slot in slots if known(slot.first == position)), None)


def remember_item(items: Any, position: Any, item: Any) -> None:
    mutations = current().mutations
    if dynamic_list_of(items) and isinstance(item, dict | list | Instance):
        for slot in [slot for slot in mutations.slots() if slot.holder is items[0]]:
            mutations.add_slot(Slot(container_of(item), slot.items, slot.first))
        if _has_distinct_items(items):
            mutations.add_slot(Slot(container_of(item), items, position, item))


def remember_slice(items: Any, start: Any, part: list[Any]) -> None:
    """`part` is `items[start:]`, or some of that."""
    if _has_distinct_items(items) and dynamic_list_of(part) and start is not None and known(start >= 0):
        current().mutations.add_slot(Slot(part[0], items, start))


def _is_elsewhere(other: Slot, written: Slot) -> bool:
    return known(other.first > written.first) or (other.item is not None and known(other.first < written.first))


@contextmanager
def writing(item: Any, store: Callable[[list[Any], Any, Any], object]) -> Iterator[None]:
    """If `item` was read from a list, calls `store(list, position, item)` after the write."""
    mutations = current().mutations
    own = next((slot for slot in mutations.slots() if slot.item is item), None)
    before = dynamic_list_of(own.items) if own else None
    if own is None or before is None or before in mutations.frame.invalidated:
        yield
        return
    unchanged: set[Hashable] = {s.holder for s in mutations.slots() if s.items is own.items and _is_elsewhere(s, own)}
    yield
    mutations.frame.invalidated -= {*unchanged, before}
    store(own.items, own.first, item)
    mutations.frame.invalidated.add(before)  # a copy of the list may still hold it
