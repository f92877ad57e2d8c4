"""What a branch or a loop's body changes outside itself, and which tensors may share memory after one."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine.importer.interpreter.interpreter import Instance, UnsupportedError

now = itertools.count(1).__next__
"""A clock. What the file itself holds was born at 0."""


class Place(Protocol):
    """Something that a program can change: a tensor's `Binding`, a `Container` or an `Attribute`."""

    born: int

    def __hash__(self) -> int: ...

    def save(self) -> Any: ...

    def restore(self, saved: Any) -> None: ...


@dataclass(eq=False)
class Container:
    held: list[Any] | dict[Any, Any]
    born: int

    def save(self) -> Any:
        return self.held.copy()

    def restore(self, saved: Any) -> None:
        if isinstance(self.held, list):
            self.held[:] = saved
        else:
            self.held.clear()
            self.held.update(saved)


@dataclass(eq=False)
class Attribute:
    instance: Instance
    name: str
    born: int

    def save(self) -> Any:
        return self.instance.attributes[self.name]

    def restore(self, saved: Any) -> None:
        self.instance.attributes[self.name] = saved


@dataclass(eq=False)
class Frame:
    """The changes that one body makes. They are in force only while it is entered."""

    spoilt: set[Hashable]
    started: int = field(default_factory=now)
    other: dict[Place, Any] = field(default_factory=dict)
    """What each changed place holds on the other side of the body's edge."""
    written: dict[Place, None] = field(default_factory=dict)
    """Of those, the ones that the program changed. The rest are views that were computed again."""


class Memory:
    """A value that comes out of a branch or loop may be one of several earlier ones, or share memory with them.

    ONNX has no pointers, so a write to it cannot reach those. They are spoilt instead: reading one is refused.
    """

    def __init__(self) -> None:
        self._frames = [Frame(set(), started=1)]
        self._containers: dict[int, Container] = {}
        self._attributes: dict[tuple[Instance, str], Attribute] = {}
        self._sources: dict[Hashable, frozenset[Hashable]] = {}

    @property
    def frame(self) -> Frame:
        """The innermost. The outermost is the whole call, which changes the model's state."""
        return self._frames[-1]

    def new_frame(self) -> Frame:
        return Frame(set(self.frame.spoilt))

    @contextmanager
    def entered(self, frame: Frame) -> Iterator[None]:
        _swap(frame)
        self._frames.append(frame)
        try:
            yield
        finally:
            self._frames.pop()
            _swap(frame)

    def is_outer(self, place: Place) -> bool:
        return place.born < self.frame.started

    def stamp(self, value: Any, born: int | None = None) -> None:
        """Notes when the lists, dicts and objects in `value` were made, unless that is known."""
        if isinstance(value, Instance):
            self.container(value.attributes, 0 if value.native is not None else born)
        elif isinstance(value, list | dict | tuple) and id(value) not in self._containers:
            if not isinstance(value, tuple):
                self.container(value, born)
            for item in value.values() if isinstance(value, dict) else value:
                self.stamp(item, born)

    def container(self, held: list[Any] | dict[Any, Any], born: int | None = None) -> Container:
        if id(held) not in self._containers:
            self._containers[id(held)] = Container(held, now() if born is None else born)
        return self._containers[id(held)]

    def attribute(self, instance: Instance, name: str) -> Attribute:
        born = self.container(instance.attributes).born
        return self._attributes.setdefault((instance, name), Attribute(instance, name, born))

    def note(self, place: Place) -> None:
        """Call before changing it."""
        if self.is_outer(place) and place not in self.frame.other:
            self.frame.other[place] = place.save()

    def replace(self, place: Place) -> None:
        """Call before giving it what a branch or loop has left in it."""
        self.note(place)
        if self.is_outer(place):
            self.frame.written[place] = None

    def write(self, place: Place) -> None:
        """Call before the program itself changes it."""
        self.replace(place)
        self.spoil_sharers(place)

    def spoil_sharers(self, token: Hashable) -> None:
        if self._sources:
            own = self.sources(token)
            sharers = own | {other for other, sources in self._sources.items() if not sources.isdisjoint(own)}
            self.frame.spoilt |= sharers - {token}

    def sources(self, token: Hashable) -> frozenset[Hashable]:
        """Everything whose memory it may share, itself included."""
        return self._sources.get(token, frozenset()) | {token}

    def link(self, token: Hashable, sources: Iterable[Hashable]) -> None:
        self._sources[token] = frozenset(sources)

    def check(self, token: Hashable) -> None:
        if token in self.frame.spoilt:
            raise UnsupportedError(
                "it reads a value that may have been changed in place under another name, depending on a branch or "
                "loop (use the form of that operator that is not in place)"
            )


def _swap(frame: Frame) -> None:
    for place, saved in frame.other.items():
        frame.other[place] = place.save()
        place.restore(saved)
