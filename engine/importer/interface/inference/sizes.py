"""Finds the input sizes that remove a mismatch, by trying the model at others."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interface.inference.layers import is_layer
from engine.importer.interface.inference.trial import Mismatch, Outcome

_IMAGE_SIZES = (224, 256, 128, 64, 32, 28, 84, 96, 112, 48, 512, 299, 384, 160, 320, 640)
"""Strides let a range of sizes fit a layer. The first of these in that range is taken."""
_LARGER_SIZES, _SIGNAL_LENGTHS = (64, 224, 256, 512, 1024), (16000, 65536)
_NEEDS_LENGTH = re.compile(r"conv|pool|stft|pad|unfold|norm")
"""Only a failure of these is answered with a signal's length, at which attention would take too much memory."""
_MANY_CHANNELS, _SMALL_SIZE = 32, 8
_MAX_SIZE = 1 << 20
_MAX_RESHAPES = 2


class AmbiguousError(Exception):
    """A layer fixes only the total of several inputs' sizes, as after they are concatenated."""


@dataclass(frozen=True)
class TensorGuess:
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_zero: bool = False
    """Whether integers are 0, rather than 1, which suits ids, masks and lengths alike."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def value(self) -> Tensor:
        if self.dtype.is_floating_point:
            return torch.rand(self.shape, generator=torch.Generator().manual_seed(0)).to(self.dtype)
        return torch.full(self.shape, int(not self.is_zero), dtype=self.dtype)


Guess = tuple[TensorGuess, ...]
Axes = tuple[tuple[int, int], ...]
"""Axes that change together, each as an index into a guess and an axis of that tensor."""


def changed(guess: Guess, indices: Collection[int], **fields: Any) -> Guess:
    return tuple(replace(each, **fields) if index in indices else each for index, each in enumerate(guess))


def _resized(guess: Guess, axes: Axes, size: int) -> Guess:
    return tuple(
        replace(each, shape=tuple(size if (index, axis) in axes else n for axis, n in enumerate(each.shape)))
        for index, each in enumerate(guess)
    )


def _size(guess: Guess, axes: Axes) -> int:
    return max(guess[index].shape[axis] for index, axis in axes)


class SizeSolver:
    def __init__(self, outcome: Callable[[Guess], Outcome]) -> None:
        self._outcome = outcome

    def repairs(self, guess: Guess) -> Iterator[Guess]:
        """Guesses in which a reshape no longer mixes rows, or the sizes that stopped the model are equal."""
        outcome = self._outcome(guess)
        if outcome.mismatch and outcome.mismatch.wanted >= _MANY_CHANNELS and "conv" in outcome.operator:
            # Features and latent codes are far smaller than images, and a decoder multiplies their size.
            spatial = tuple((i, axis) for i in outcome.inputs for axis in range(2, len(guess[i].shape)))
            smaller = _resized(guess, spatial, _SMALL_SIZE)
            guess = smaller if self._outcome(smaller).mismatch == outcome.mismatch else guess
        for mismatch in filter(None, dict.fromkeys([*outcome.mixed_rows[:_MAX_RESHAPES], outcome.mismatch])):
            for axes in sorted(self._deciding_axes(guess, mismatch), key=partial(_is_batch, guess)):
                if size := self._solve(guess, axes, mismatch):
                    yield _resized(guess, axes, size)

    def others(self, guess: Guess) -> Iterator[Guess]:
        """For a failure that no comparison explains: larger images or signals, one row, or another operand's size."""
        outcome = self._outcome(guess)
        if outcome.mismatch and any(self._deciding_axes(guess, outcome.mismatch)):
            return
        free = [axes for axes, _ in self._free_axes(guess)]
        inner = [axes for axes in free if not _is_batch(guess, axes)]
        together = [tuple(itertools.chain(*inner)), tuple(itertools.chain(*inner[-2:]))]
        sizes = _LARGER_SIZES + (_SIGNAL_LENGTHS if _NEEDS_LENGTH.search(outcome.operator) else ())
        for size, axes in itertools.product(sizes, filter(None, together)):
            if size >= _size(guess, axes):
                yield _resized(guess, axes, size)
        yield _resized(guess, tuple((index, 0) for index in range(len(guess))), 1)
        yield from (_resized(guess, axes, size) for size in outcome.numbers for axes in reversed(free))

    def _free_axes(self, guess: Guess, site: object = None) -> Iterator[tuple[Axes, Outcome]]:
        """The axes that can be doubled, alone or else in several inputs, and still reach the failure or `site`."""
        for index, each in enumerate(guess):
            for axis, size in enumerate(each.shape):
                alike = tuple((i, axis) for i, other in enumerate(guess) if other.shape[axis : axis + 1] == (size,))
                for axes in (((index, axis),), *([alike] if alike[0][0] == index else ())):
                    doubled = self._outcome(_resized(guess, axes, 2 * size))
                    if not self._outcome(guess).beats(doubled) or doubled.at(site):
                        yield axes, doubled
                        break

    def _deciding_axes(self, guess: Guess, mismatch: Mismatch) -> Iterator[Axes]:
        """The axes to solve for: those that change the size that is wanted, and then those that change the other."""

        def changes(side: str, other: Outcome) -> bool:
            found = other.at(mismatch.site)
            return getattr(found, side) != getattr(mismatch, side) if found else other.beats(self._outcome(guess))

        for side in ("wanted", "size"):
            deciding = [axes for axes, doubled in self._free_axes(guess, mismatch.site) if changes(side, doubled)]
            inner = [axes for axes in deciding if not _is_batch(guess, axes)]
            if len(inner) < 2:
                yield from deciding
                continue
            together = tuple(itertools.chain(*inner))
            is_square = len({frozenset(index for index, _ in axes) for axes in inner}) == 1
            are_images = all(len(guess[index].shape) == 4 for index, _ in together)
            if is_square or (are_images and mismatch.wanted == 3 * len(together)):
                yield together
            elif is_layer(self._outcome(guess).operator):
                raise AmbiguousError

    def _solve(self, guess: Guess, axes: Axes, mismatch: Mismatch) -> int | None:
        """Bisects, since a size grows with the axes that it comes from. An earlier failure counts as too small."""
        start, before = _size(guess, axes), self._outcome(guess)

        def gap(size: int) -> int | None:
            outcome = self._outcome(_resized(guess, axes, size))
            found = outcome.at(mismatch.site)
            return found.size - found.wanted if found else 0 if outcome.beats(before) else None

        other = {mismatch.size: mismatch.wanted, mismatch.wanted: mismatch.size}.get(start)
        if other and len(axes) == 1 and gap(other) == 0:  # the axis reaches the layer as it is
            return other
        first, doubled = gap(start), gap(2 * start)
        sign = -1 if first is not None and doubled is not None and doubled < first else 1
        low, high = 0, start
        while (difference := gap(high)) is not None and sign * difference < 0 and high < _MAX_SIZE:
            low, high = high, 2 * high
        while high - low > 1:
            difference = gap(middle := (low + high) // 2)
            low, high = (middle, high) if difference is None or sign * difference < 0 else (low, middle)
        is_grey = any(1 in guess[index].shape for index, _ in axes)
        usual = (n for n in ((28,) * is_grey + _IMAGE_SIZES) if high <= n < 1.5 * high)
        return next((size for size in (*usual, high) if gap(size) == 0), None)


def _is_batch(guess: Guess, axes: Axes) -> bool:
    return all(axis == 0 for _, axis in axes) and any(len(guess[index].shape) > 1 for index, _ in axes)
