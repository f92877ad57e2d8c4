"""Generates synthetic inputs for an upload, and variations of an input that it accepts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from engine.tensors.dtypes import DTYPES, Array
from engine.tensors.ports import TensorSpec

Feed = dict[str, Any]
Sizes = dict[str, int]
_MAX_ELEMENTS = 1 << 26
_ATTEMPTS = ((2, 0, False), (1, 0, True), (4, 4, True), (1, 1, True), (1, 64, False), (1, 224, True))
"""Each is (size of a free first axis, size of the other free axes or 0 for the default, positive values only)."""
_SEQUENCE_SIZE, _IMAGE_SIZE = 6, 32
_TAIL = -20


def is_float(array: object) -> bool:
    return isinstance(array, np.ndarray) and "float" in array.dtype.name


def _axes(port: TensorSpec) -> list[int | str]:
    shape = (None, None) if port.shape is None else port.shape
    return [f"{port.name}_{at}" if axis is None else axis for at, axis in enumerate(shape)]


class Feeds:
    """The inputs named in `sizing` control sizes or trip counts, so they never get extreme values."""

    def __init__(self, ports: Sequence[TensorSpec], sizing: Collection[str]) -> None:
        self._ports, self._sizing = ports, sizing
        self._random = np.random.default_rng(0)

    def synthetic(self) -> Iterator[Feed]:
        """Yields several candidates, since a model may need particular sizes or signs."""
        for rows, others, positive in _ATTEMPTS:
            sizes: Sizes = {}
            for port in self._ports:
                usual = _IMAGE_SIZE if len(port.shape or ()) > 3 else _SEQUENCE_SIZE
                free = {axis: at for at, axis in enumerate(_axes(port)) if isinstance(axis, str)}
                sizes = {axis: (others or usual) if at else rows for axis, at in free.items()} | sizes
            shapes = self._shapes(sizes)
            if sum(map(math.prod, shapes.values())) <= _MAX_ELEMENTS:
                yield {port.name: self._datum(port, shapes[port.name], positive) for port in self._ports}

    def _shapes(self, sizes: Mapping[str, int]) -> dict[str, list[int]]:
        return {
            port.name: [axis if isinstance(axis, int) else sizes.get(axis, 1) for axis in _axes(port)]
            for port in self._ports
        }

    def _datum(self, port: TensorSpec, shape: Sequence[int], positive: bool) -> Any:
        if port.kind == "map":
            return {"1" if port.key == "string" else 1: self.tensor(port.dtype, (), positive)}
        tensor = self.tensor(port.dtype, shape, positive)
        return [tensor, self.tensor(port.dtype, shape, positive)] if port.kind == "sequence" else tensor

    def tensor(self, dtype: str, shape: Sequence[int], positive: bool) -> Array:
        drawn: Array
        if "float" in dtype:
            drawn = self._random.uniform(0.5, 1.5, shape) if positive else self._random.standard_normal(shape)
        else:  # 0 and 1 are valid as an index and as a mask
            drawn = self._random.integers(int(positive), 2, shape)
        return np.asarray(drawn).astype(str if dtype == "string" else DTYPES[dtype]).astype(DTYPES[dtype])

    def sizes(self, feed: Feed) -> Sizes:
        """The size of each free axis in `feed`."""
        return {
            axis: size
            for port in self._ports
            if port.shape is not None and isinstance(feed.get(port.name), np.ndarray)
            for axis, size in zip(_axes(port), feed[port.name].shape, strict=True)
            if isinstance(axis, str)
        }

    def resized(self, feed: Feed, changes: Mapping[str, int]) -> Feed:
        """Resizes by repeating or truncating each tensor's own values, so that indices and masks stay valid."""
        resized = dict(feed)
        for port in self._ports:
            for at, axis in enumerate(_axes(port) if port.shape is not None else ()):
                if isinstance(array := resized.get(port.name), np.ndarray) and axis in changes and array.size:
                    resized[port.name] = array.take(np.arange(changes[str(axis)]) % array.shape[at], at)
        return resized

    def extremes(self, feed: Feed) -> Iterator[tuple[str, Feed]]:
        """Yields the name and the inputs of each probe of extreme values that applies."""
        free = {
            name: a for name, a in feed.items() if name not in self._sizing and isinstance(a, np.ndarray) and a.size
        }
        floats = {name: array for name, array in free.items() if is_float(array) and array.itemsize > 1}
        if floats:
            tails = {name: _TAIL + self._random.standard_normal(array.shape) for name, array in floats.items()}
            yield "values far below zero", feed | {n: np.asarray(a).astype(floats[n].dtype) for n, a in tails.items()}
            name = max(floats, key=lambda name: floats[name].size)
            with_nan = floats[name].copy()
            with_nan.flat[[min(1, with_nan.size - 1), with_nan.size // 3]] = np.nan
            yield "a NaN", feed | {name: with_nan}
        if wide := {name: array for name, array in free.items() if array.dtype.name in ("int64", "uint64")}:
            for label, low in (("integers past 2^31", 2**31), ("integers past 2^53", 2**54)):
                yield label, feed | {name: self._large(array, low) for name, array in wide.items()}

    def _large(self, like: Array, low: int) -> Array:
        signs = self._random.choice([1, -1] if like.dtype.kind == "i" else [1], like.shape)
        return np.asarray(self._random.integers(low, 2 * low, like.shape) * signs).astype(like.dtype)

    def flat(self, feed: Feed) -> Feed:
        """Sets all floats to one value, so that the rounding errors of a long sum add up."""
        return feed | {n: np.full_like(a, 0.1) for n, a in feed.items() if n not in self._sizing and is_float(a)}
