"""Searches for inputs that a model runs on. Each step changes the guess so that the model gets further than before."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from engine.importer.interface.inference.sizes import AmbiguousError, Guess, SizeSolver, TensorGuess, changed
from engine.importer.interface.inference.trial import Outcome, Sources, Trial, mark
from engine.importer.interface.interface import InputValues, Interface

_SHAPES = {2: (2, 16), 3: (2, 16, 16), 4: (2, 3, 64, 64), 1: (2,), 5: (2, 3, 16, 32, 32)}
"""The first guess at each rank, in the order in which ranks are tried."""
_LIST_LENGTH = 2
_MAX_TRIALS = 2000
_MAX_SECONDS = 30
"""Of CPU time."""
_MAX_ELEMENTS = 1 << 23
_MAX_INPUTS = 16


class _ExhaustedError(Exception):
    """The search has used its trials or its time."""


def infer_inputs(interface: Interface, given: InputValues, unknown: Mapping[int, torch.dtype | None]) -> dict[int, Any]:
    """Returns a value for each unknown input, or nothing if the model's layers do not determine them all.

    `unknown` has their positions, each with its dtype if that is declared. `given` has the other inputs' values.
    """
    search = _Search(interface, given, unknown)
    with suppress(_ExhaustedError, AmbiguousError):
        if len(unknown) <= _MAX_INPUTS:
            search.run()
    return search.values(search.best) if search.best else {}


class _Search:
    def __init__(self, interface: Interface, given: InputValues, unknown: Mapping[int, torch.dtype | None]) -> None:
        self._interface, self._given, self._unknown = interface, given, unknown
        self._positions = list(unknown)
        self._lists = frozenset(i for i, at in enumerate(unknown) if interface.inputs[at].kind == "sequence")
        self._deadline = time.thread_time() + _MAX_SECONDS
        self._outcomes: dict[tuple[Guess, Sources], Outcome] = {}
        self._expanded: set[tuple[Guess, Sources]] = set()
        self._strict: Sources = frozenset()
        self._sizes = SizeSolver(self._outcome)
        self.best: Guess | None = None

    def run(self) -> None:
        """Tries each rank with `Trial`'s strict rules, and then each without them."""
        every: Sources = frozenset(range(len(self._positions)))
        for strict, shape in itertools.product((every, frozenset()), _SHAPES.values()):
            self._strict = strict
            first = tuple(TensorGuess(dtype or torch.float32, shape) for dtype in self._unknown.values())
            if found := self._solve(first, None):
                self.best = found
                while better := self._improved(self.best):
                    self.best = better
                self.best = self._with_mask_dtypes(self.best)
                return

    def values(self, guess: Guess) -> dict[int, Any]:
        values = ([each.value()] * _LIST_LENGTH if i in self._lists else each.value() for i, each in enumerate(guess))
        return dict(zip(self._positions, values, strict=True))

    def _outcome(self, guess: Guess) -> Outcome:
        if (key := (guess, self._strict)) not in self._outcomes:
            if len(self._outcomes) >= _MAX_TRIALS or time.thread_time() > self._deadline:
                raise _ExhaustedError
            self._outcomes[key] = self._try(guess) if sum(t.numel for t in guess) <= _MAX_ELEMENTS else Outcome()
        return self._outcomes[key]

    def _try(self, guess: Guess) -> Outcome:
        interface, values = self._interface, self.values(guess)
        for index, value in enumerate(values.values()):
            mark(value, frozenset([index]))
        inputs = [values.get(i, datum) for i, datum in enumerate(self._given)]
        trial = Trial(interface.script, interface.limits, self._strict, self._lists, self._deadline)
        outcome = trial.attempt(interface.arguments(inputs))
        if outcome.is_unsupported and not interface.script.has_loops:
            outcome.returned = interface.failure(inputs) is None
        return outcome

    def _solve(self, guess: Guess, reranked_at: tuple[int, int] | None) -> Guess | None:
        """Searches depth first. After a change of rank, the model must get further before there is another."""
        if (key := (guess, self._strict)) in self._expanded:
            return None
        self._expanded.add(key)
        outcome = self._outcome(guess)
        if outcome.returned:
            return guess if outcome.anchored >= set(range(len(guess))) else None
        suspects = outcome.inputs or range(len(guess))
        for other in itertools.chain(
            self._sizes.repairs(guess), self._retyped(guess, suspects), self._sizes.others(guess)
        ):
            if self._outcome(other).beats(outcome) and (found := self._solve(other, reranked_at)):
                return found
        if len(guess) > 1 and (reranked_at is None or outcome.progress > reranked_at):
            for index, rank in itertools.product(reversed(suspects), _SHAPES):
                other = _at_rank(guess, {index: rank})
                if rank != len(guess[index].shape) and (found := self._solve(other, outcome.progress)):
                    return found
        return None

    def _retyped(self, guess: Guess, suspects: Sequence[int]) -> Iterator[Guess]:
        """Tries ids, masks, the dtype of the failed operator's weights, and offsets, which must start at zero."""
        free = [index for index in suspects if self._is_untyped(index)]
        dtypes = dict.fromkeys([torch.int64, *self._outcome(guess).float_dtypes, torch.bool])
        for dtype, group in itertools.product(dtypes, [*([index] for index in free), free]):
            yield changed(guess, group, dtype=dtype)
        yield from (changed(changed(guess, free, dtype=torch.int64), [index], is_zero=True) for index in free)

    def _improved(self, guess: Guess) -> Guess | None:
        """A guess with fewer signs of fitting by chance, or of lacking its batch axis."""
        outcome = self._outcome(guess)
        options: list[Iterable[Guess]] = [self._sizes.repairs(guess)]
        options += [[changed(guess, [i], dtype=dtype) for i, dtype in outcome.casts.items() if self._is_untyped(i)]]
        if outcome.unbatched or self._doubts(guess)[0]:
            groups = [range(len(guess)), *([index] for index in range(len(guess)))]
            options += [(_at_rank(guess, {i: len(guess[i].shape) + 1 for i in group}) for group in groups)]
        options += [[changed(guess, [i], shape=e.shape[:-1]) for i, e in enumerate(guess) if e.shape[1:] == (1,)]]
        solved = (self._solve(other, outcome.progress) for other in itertools.chain(*options))
        return next((other for other in solved if other and self._doubts(other) < self._doubts(guess)), None)

    def _doubts(self, guess: Guess) -> tuple[int, ...]:
        """Counts the signs that a guess which runs is not the intended one, the strongest first."""
        outcome = self._outcome(guess)
        batched = (each for i, each in enumerate(guess) if i not in self._lists)
        without_batch = sum(each.shape[0] > _SHAPES[2][0] for each in batched)
        ones = sum(each.shape.count(1) for each in guess)
        return without_batch, len(outcome.mixed_rows), outcome.unbatched, len(outcome.casts), ones

    def _is_untyped(self, index: int) -> bool:
        return self._unknown[self._positions[index]] is None

    def _with_mask_dtypes(self, guess: Guess) -> Guess:
        """Many models take a mask of any dtype. Tokenisers make int64 ones, and PyTorch's padding masks are bool."""
        has_ids = any(each.dtype == torch.int64 for each in guess)
        for index, position in enumerate(self._positions):
            name = self._interface.inputs[position].name.lower()
            if "mask" in name and (has_ids or "pad" in name) and self._is_untyped(index):
                dtypes = (torch.bool,) if "pad" in name else (torch.int64, torch.bool)
                others = (changed(guess, [index], dtype=dtype) for dtype in dtypes)
                guess = next((other for other in others if self._outcome(other).returned), guess)
        return guess


def _at_rank(guess: Guess, ranks: Mapping[int, int]) -> Guess:
    return tuple(replace(each, shape=_SHAPES.get(ranks.get(i, 0), each.shape)) for i, each in enumerate(guess))
