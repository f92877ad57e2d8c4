"""Saves and restores a loaded model's attributes, so that nothing leaks from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.torch_private import tree_leaves, tree_map, untraced, write_count

_MAX_COPIED_ELEMENTS = 1 << 16


class Record:
    """A copy of an object of a scripted class. PyTorch sets its attributes, and reads them when it is passed back."""

    qualified_name = ""

    def getattr(self, name: str) -> Any:
        return vars(self)[name]

    def setattr(self, name: str, value: Any) -> None:
        vars(self)[name] = value


@dataclass(frozen=True)
class _Attribute:
    owner: Any
    name: str
    saved: Any


@dataclass(frozen=True)
class _RecordProxy:
    """Reads and writes, through its owner, an object that PyTorch returns only as a copy."""

    owner: Any
    name: str

    def getattr(self, name: str) -> Any:
        return self.owner.getattr(self.name).getattr(name)

    def setattr(self, name: str, value: Any) -> None:
        record = self.owner.getattr(self.name)
        record.setattr(name, value)
        self.owner.setattr(self.name, record)


class Attributes:
    """The attributes that the model's code reads or assigns, by path.

    `names_of(value)` gives the attribute names that the code uses on an object, or None for any other kind of value.
    `untracked_writes` means that the code writes through `.data`, which does not raise a tensor's version counter.
    """

    def __init__(
        self,
        module: Any,
        names_of: Callable[[Any], Collection[str] | None],
        assigned: Collection[str],
        reload: Callable[[], Any],
        *,
        untracked_writes: bool,
    ) -> None:
        self._names_of, self._reload = names_of, reload
        self._all = dict(self._walk(module, ""))
        self._replaceable = {
            path
            for path, entry in self._all.items()
            if entry.name in assigned or isinstance(entry.saved, list | dict | tuple)
        }
        # Batch norm's kernel does not raise the counter either, so buffers are copied. Weights are too large to copy.
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._counts: dict[tuple[str, int], tuple[Tensor, int]] = {}
        for path, entry in self._all.items():
            for index, tensor in enumerate(_tensors(entry.saved)):
                if untracked_writes or (not tensor.requires_grad and tensor.numel() <= _MAX_COPIED_ELEMENTS):
                    self._copies.append((tensor, tensor.detach().clone()))
                else:
                    self._counts[path, index] = tensor, write_count(tensor)

    def _walk(self, owner: Any, prefix: str, names: Collection[str] | None = None) -> Iterator[tuple[str, _Attribute]]:
        for name in (self._names_of(owner) or ()) if names is None else names:
            value = owner.getattr(name)
            if (inner := self._names_of(value)) is None:
                yield prefix + name, _Attribute(owner, name, value)
            else:
                yield from self._walk(
                    _RecordProxy(owner, name) if isinstance(value, Record) else value, f"{prefix}{name}.", inner
                )

    def __contains__(self, path: str) -> bool:
        return path in self._all

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for entry in self._all.values() for tensor in _tensors(entry.saved)]

    def read(self, path: str) -> Any:
        entry = self._all[path]
        return cloned(entry.owner.getattr(entry.name))

    def changed(self) -> list[str]:
        """The paths that no longer hold what was saved."""
        written = {id(tensor) for tensor, copy in self._copies if not _same_data(tensor, copy)}
        written |= {id(tensor) for tensor, count in self._counts.values() if write_count(tensor) != count}
        return [
            path
            for path, entry in self._all.items()
            if any(id(tensor) in written for tensor in _tensors(entry.saved))
            or not _identical(entry.saved, entry.owner.getattr(entry.name))
        ]

    @contextmanager
    def holding(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Sets the attributes in `state` for the duration of the context, then restores all to their saved values."""
        try:
            for path, value in state.items():
                entry = self._all[path]
                if path not in self._replaceable and isinstance(value, Tensor) and value.shape == entry.saved.shape:
                    entry.saved.detach().copy_(value)  # another attribute may be the same tensor
                else:
                    entry.owner.setattr(entry.name, cloned(value))
            yield
        finally:
            with torch.no_grad(), untraced():
                self._restore(self._replaceable | state.keys())

    def _restore(self, paths: Collection[str]) -> None:
        for tensor, _ in (*self._copies, *self._counts.values()):
            if tensor.grad_fn:  # a call under autograd wrote to it
                tensor.detach_()
        for tensor, copy in self._copies:
            if tensor.shape == copy.shape and all(tensor.stride()):
                tensor.copy_(copy)
            else:
                tensor.data = copy.clone()
        if written := [key for key, (tensor, count) in self._counts.items() if write_count(tensor) != count]:
            fresh = dict(self._walk(self._reload(), ""))
            for path, index in written:
                tensor, copy = self._counts.pop((path, index))[0], _tensors(fresh[path].saved)[index]
                tensor.data = copy.detach().clone()
                self._copies.append((tensor, copy.detach()))
        for entry in map(self._all.__getitem__, paths):
            entry.owner.setattr(entry.name, entry.saved)


def _tensors(value: Any) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return [leaf for leaf in leaves if leaf.layout == torch.strided and not leaf.is_quantized]


def cloned(value: Any) -> Any:
    return tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, value)


def _same_data(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _identical(a: Any, b: Any) -> bool:
    first, second = tree_leaves(a), tree_leaves(b)
    return len(first) == len(second) and all(
        x is y
        if isinstance(x, Tensor) or isinstance(y, Tensor)
        else isinstance(x, torch.ScriptObject | Record) or x == y
        for x, y in zip(first, second, strict=True)
    )
