"""Decides when to capture a CUDA graph and which calls replay it, for any backend.

A recording fixes one set of shapes, and any value that the host computed during capture. So rows are padded to a few
sizes, and a recording is trusted with an input only after matching a plain call with other values in that input.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.errors import DeviceLostError, GraphferryError, OutOfMemoryError
from engine.tensors.compare import agree
from engine.tensors.dtypes import Array

log = logging.getLogger("graphferry")
BUCKETS = (1, 2, 4, 8, 16)
"""With more rows the kernels take longer than their launches, and padding would cost more than a replay saves."""
_MAX_BYTES = 16 << 20
_MIN_SEEN = 3
"""How often a shape must be seen before it is recorded."""
_POSTPONE_CALLS = 100
"""How many calls to wait after a recording was postponed, since each attempt may load the model again."""
_CAPACITY, _MAX_SEEN, _MAX_FAILURES = 8, 1024, 3
_STALE_CALLS = 1000
"""A recording is evicted only after this many calls without it, so that cycling shapes do not record for ever."""
_REDUCED_ROUNDING = 1e-2

Feed = Mapping[str, Array]
ModelCall = Callable[[Mapping[str, Any]], dict[str, Any]]
Recorder = Callable[[Feed, Feed], ModelCall | None]
"""Records a graph from inputs and their results. It returns None to postpone, and raises to refuse these shapes."""


@dataclass
class _Recording:
    replay: ModelCall
    unverified: dict[str, bytes]
    """The inputs that have had only the value that they were recorded with."""
    last_used: int


class GraphCache:
    """Not thread-safe. `pads` allows padding rows. `reduced` says that kernels round to 10 bits, as TF32 does."""

    def __init__(self, plain: ModelCall, record: Recorder, *, pads: bool, reduced: bool = False) -> None:
        self._plain, self._record, self._pads, self._reduced = plain, record, pads, reduced
        self._recordings: dict[Hashable, _Recording] = {}
        self._seen: Counter[Hashable] = Counter()
        self._refused: set[Hashable] = set()
        self._calls = 0
        self.replayed = 0
        """How many answers came from a replay."""

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self._calls += 1
        try:
            if not _is_recordable(inputs):
                return self._plain(inputs)
            rows = _rows(inputs) if self._pads else None
            if rows is None:
                return self._run_shaped(inputs)
            if rows > BUCKETS[-1]:
                return self._plain(inputs)
            return self._run_shaped(inputs, rows, next(size for size in BUCKETS if size >= rows))
        except OutOfMemoryError:
            self._recordings.clear()  # frees their memory for the scheduler's retry
            self._seen.clear()
            raise

    def _run_shaped(self, inputs: Feed, rows: int = 0, bucket: int = 0) -> dict[str, Any]:
        key = frozenset(
            (name, array.dtype, (bucket, *array.shape[1:]) if bucket else array.shape) for name, array in inputs.items()
        )
        if key not in self._recordings and not self._is_due(key):
            return self._plain(inputs)
        if rows == bucket:
            return self._run_recorded(key, inputs)
        # Copies of the last row are valid wherever that row is. Zeros might not be.
        padded = {name: array[np.minimum(np.arange(bucket), rows - 1)] for name, array in inputs.items()}
        return {name: array[:rows] for name, array in self._run_recorded(key, padded).items()}

    def _is_due(self, key: Hashable) -> bool:
        if key in self._refused or len(self._refused) >= _MAX_FAILURES:
            return False
        if len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        self._seen[key] += 1
        if self._seen[key] < _MIN_SEEN:
            return False
        if len(self._recordings) >= _CAPACITY:
            oldest = min(self._recordings, key=lambda each: self._recordings[each].last_used)
            if self._calls - self._recordings[oldest].last_used < _STALE_CALLS:
                return False
            del self._recordings[oldest]
        del self._seen[key]
        return True

    def _run_recorded(self, key: Hashable, feed: Feed) -> dict[str, Any]:
        if (recording := self._recordings.get(key)) is None:
            return self._make(key, feed)
        recording.last_used = self._calls
        if changed := [name for name, before in recording.unverified.items() if feed[name].tobytes() != before]:
            expected = self._plain(feed)
            if self._matches(key, recording.replay, feed, expected):
                recording.unverified = {
                    name: data for name, data in recording.unverified.items() if name not in changed
                }
            return expected
        try:
            results = recording.replay(feed)
        except DeviceLostError:
            raise
        except GraphferryError:
            return self._plain(feed)  # the input is at fault, and the plain call's error says how
        self.replayed += 1
        return results

    def _make(self, key: Hashable, feed: Feed) -> dict[str, Any]:
        expected = self._plain(feed)
        if not _is_recordable(expected):
            self._refuse(key, "its results are large, empty or not plain tensors")
            return expected
        try:
            replay = self._record(feed, expected)
        except DeviceLostError:
            raise
        except GraphferryError as error:
            self._refuse(key, error.detail)
            return expected
        if replay is None:
            self._seen[key] = -_POSTPONE_CALLS
        elif self._matches(key, replay, feed, expected):
            unverified = {name: array.tobytes() for name, array in feed.items()}
            self._recordings[key] = _Recording(replay, unverified, self._calls)
        return expected

    def _matches(self, key: Hashable, replay: ModelCall, feed: Feed, expected: Feed) -> bool:
        try:
            if same_results(replay(feed), expected, reduced=self._reduced):
                return True
            self._refuse(key, "a replay did not match a plain call")
        except DeviceLostError:
            raise
        except GraphferryError as error:
            self._refuse(key, error.detail)
        return False

    def _refuse(self, key: Hashable, reason: str) -> None:
        log.info("A model runs without a CUDA graph at one of its shapes: %r", reason)
        self._recordings.pop(key, None)
        self._refused.add(key)


def same_results(got: Mapping[str, Any], expected: Mapping[str, Any], *, reduced: bool) -> bool:
    def slack(array: Any) -> float:
        if not reduced or not isinstance(array, np.ndarray) or array.dtype.kind != "f":
            return 0
        return _REDUCED_ROUNDING * float(np.abs(array[np.isfinite(array)]).max(initial=0))

    return got.keys() == expected.keys() and all(agree(got[name], x, slack(x)) for name, x in expected.items())


def is_numeric(value: object) -> bool:
    """Whether it is a non-empty array of a plain numeric dtype, which every backend takes from NumPy."""
    return (
        isinstance(value, np.ndarray) and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf" and value.size > 0
    )


def _is_recordable(tensors: Mapping[str, Any]) -> bool:
    return all(map(is_numeric, tensors.values())) and sum(array.nbytes for array in tensors.values()) <= _MAX_BYTES


def _rows(feed: Feed) -> int | None:
    """None unless all inputs have the same number of rows, since one of them may be broadcast."""
    firsts = {array.shape[:1] for array in feed.values()}
    return next(iter(firsts.pop()), None) if len(firsts) == 1 else None
