"""Tracks what a branch or loop body mutates outside itself, and which values may alias each other afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine.importer.interpreter.interpreter import Instance, UnsupportedError

tick = itertools.count(1).__next__
"""A logical clock that orders the creation of values. Values loaded from the model file have time 0."""


class Location(Protocol):
    """Something that a program can mutate: a tensor's `Binding`, a `Container` or an `Attribute`."""

    created_at: int

    def __hash__(self) -> int: ...

    def save(self) -> Any: ...

    def restore(self, saved: Any) -> None: ...


@dataclass(eq=False)
class Container:
    contents: list[Any] | dict[Any, Any]
    created_at: int

    def save(self) -> Any:
        return self.contents.copy()

    def restore(self, saved: Any) -> None:
        if isinstance(self.contents, list):
            self.contents[:] = saved
        else:
            self.contents.clear()
            self.contents.update(saved)


@dataclass(eq=False)
class Attribute:
    instance: Instance
    name: str
    created_at: int

    def save(self) -> Any:
        return self.instance.attributes[self.name]

    def restore(self, saved: Any) -> None:
        self.instance.attributes[self.name] = saved


@dataclass(eq=False)
class Slot:
    """Where in the dynamic list `items` something was read. It holds until the list's positions change."""

    holder: Hashable
    """The token of an item, or of a slice."""
    items: list[Any]
    first: Any
    """The lowest position that it may come from."""
    item: Any = None
    """The item, if it comes from exactly that position."""
    created_at: int = field(default_factory=tick)


@dataclass(eq=False)
class Frame:
    """The mutations that one body makes. They are in effect only while the frame is entered."""

    invalidated: set[Hashable]
    started: int = field(default_factory=tick)
    swapped: dict[Location, Any] = field(default_factory=dict)
    """For each changed location, the value not in effect: the outer one while entered, otherwise the body's."""
    written: dict[Location, None] = field(default_factory=dict)
    """The locations in `swapped` that the program wrote to. The rest are views that were recomputed."""
    slots: list[Slot] = field(default_factory=list)


class MutationTracker:
    """Records mutations per body, and invalidates the values that a write may or may not have reached.

    The result of a branch or loop may alias any of several earlier values. ONNX has no pointers, so a write to the
    result cannot be passed on to them. They are invalidated instead, and reading one is refused.
    """

    def __init__(self) -> None:
        self._frames = [Frame(set(), started=1)]
        self._containers: dict[int, Container] = {}
        self._attributes: dict[tuple[Instance, str], Attribute] = {}
        self._sources: dict[Hashable, frozenset[Hashable]] = {}

    @property
    def frame(self) -> Frame:
        """The innermost frame. The outermost covers the whole call, so its writes are the model's state changes."""
        return self._frames[-1]

    def new_frame(self) -> Frame:
        return Frame(set(self.frame.invalidated))

    @contextmanager
    def entered(self, frame: Frame) -> Iterator[None]:
        _swap(frame)
        self._frames.append(frame)
        try:
            yield
        finally:
            self._frames.pop()
            _swap(frame)

    def is_outer(self, location: Location) -> bool:
        """Whether `location` was created before the current body began."""
        return location.created_at < self.frame.started

    def register(self, value: Any, created_at: int | None = None) -> None:
        """Records the creation time of the lists, dicts and objects in `value` that do not have one yet."""
        if isinstance(value, Instance):
            self.container(value.attributes, 0 if value.native is not None else created_at)
        elif isinstance(value, list | dict | tuple) and id(value) not in self._containers:
            if not isinstance(value, tuple):
                self.container(value, created_at)
            for item in value.values() if isinstance(value, dict) else value:
                self.register(item, created_at)

    def container(self, contents: list[Any] | dict[Any, Any], created_at: int | None = None) -> Container:
        if id(contents) not in self._containers:
            self._containers[id(contents)] = Container(contents, tick() if created_at is None else created_at)
        return self._containers[id(contents)]

    def attribute(self, instance: Instance, name: str) -> Attribute:
        created_at = self.container(instance.attributes).created_at
        return self._attributes.setdefault((instance, name), Attribute(instance, name, created_at))

    def add_slot(self, slot: Slot) -> None:
        self.link(slot, self.sources(self.container(slot.items)))
        self.frame.slots.append(slot)

    def slots(self) -> Iterator[Slot]:
        """The slots of this body and the enclosing ones that still hold."""
        invalidated = self.frame.invalidated
        return (s for frame in self._frames for s in frame.slots if invalidated.isdisjoint((s, s.holder)))

    def save_outer(self, location: Location) -> None:
        """Saves the outer value of `location`. Call it before any change, including recomputing a view."""
        if self.is_outer(location) and location not in self.frame.swapped:
            self.frame.swapped[location] = location.save()

    def replace(self, location: Location) -> None:
        """Call it before storing the result of a branch or loop in `location`. Aliases stay valid."""
        self.save_outer(location)
        if self.is_outer(location):
            self.frame.written[location] = None

    def write(self, location: Location) -> None:
        """Call it before the program itself writes to `location`. Possible aliases are invalidated."""
        self.replace(location)
        self.invalidate_aliases(location)

    def invalidate_aliases(self, token: Hashable) -> None:
        if self._sources:
            own = self.sources(token)
            aliases = own | {other for other, sources in self._sources.items() if not sources.isdisjoint(own)}
            self.frame.invalidated |= aliases - {token}

    def sources(self, token: Hashable) -> frozenset[Hashable]:
        """Everything that `token` may alias, including itself."""
        return self._sources.get(token, frozenset()) | {token}

    def link(self, token: Hashable, sources: Iterable[Hashable]) -> None:
        self._sources[token] = frozenset(sources)

    def check(self, token: Hashable) -> None:
        if token in self.frame.invalidated:
            raise UnsupportedError(
                "it reads a value that may have been changed in place under another name, depending on a branch or "
                "loop (use the form of that operator that is not in place)"
            )


def _swap(frame: Frame) -> None:
    for location, saved in frame.swapped.items():
        frame.swapped[location] = location.save()
        location.restore(saved)
