"""Decides which calls replay a recorded graph, for both runtimes.

A recording holds one set of shapes, and whatever the host worked out while it was made. So rows are padded to a few
sizes, and a recording is trusted with an input only once it has matched a plain call with other values in that input.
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
_LARGEST_BYTES = 16 << 20
_SIGHTINGS = 3
"""Of a shape, before it is recorded."""
_PUT_OFF_CALLS = 100
"""After "not now", since each try may load the model again."""
_CAPACITY, _REMEMBERED, _MOST_FAILURES = 8, 1024, 3
_STALE_CALLS = 1000
"""A recording gives way only after this many calls without it, so that many shapes in turn do not record for ever."""
_REDUCED_ROUNDING = 1e-2

Feed = Mapping[str, Array]
Call = Callable[[Mapping[str, Any]], dict[str, Any]]
Record = Callable[[Feed, Feed], Call | None]
"""Makes a replay from inputs and their results. None means not now; an error, not for these shapes."""


@dataclass
class _Recording:
    replay: Call
    unproven: dict[str, bytes]
    """The inputs that have had only the value that they were recorded with."""
    last_used: int


class Replays:
    """For one caller at a time. With `pads`, rows are independent. With `reduced`, kernels round to 10 bits."""

    def __init__(self, plain: Call, record: Record, *, pads: bool, reduced: bool = False) -> None:
        self._plain, self._record, self._pads, self._reduced = plain, record, pads, reduced
        self._recordings: dict[Hashable, _Recording] = {}
        self._sightings: Counter[Hashable] = Counter()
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
            self._recordings.clear()  # the pool tries again, and then has their memory
            self._sightings.clear()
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
        if key in self._refused or len(self._refused) >= _MOST_FAILURES:
            return False
        if len(self._sightings) >= _REMEMBERED:
            self._sightings.clear()
        self._sightings[key] += 1
        if self._sightings[key] < _SIGHTINGS:
            return False
        if len(self._recordings) >= _CAPACITY:
            oldest = min(self._recordings, key=lambda each: self._recordings[each].last_used)
            if self._calls - self._recordings[oldest].last_used < _STALE_CALLS:
                return False
            del self._recordings[oldest]
        del self._sightings[key]
        return True

    def _run_recorded(self, key: Hashable, feed: Feed) -> dict[str, Any]:
        if (recording := self._recordings.get(key)) is None:
            return self._make(key, feed)
        recording.last_used = self._calls
        if changed := [name for name, before in recording.unproven.items() if feed[name].tobytes() != before]:
            expected = self._plain(feed)
            if self._matches(key, recording.replay, feed, expected):
                recording.unproven = {name: data for name, data in recording.unproven.items() if name not in changed}
            return expected
        try:
            results = recording.replay(feed)
        except DeviceLostError:
            raise
        except GraphferryError:
            return self._plain(feed)  # the input is at fault, and this says how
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
            self._sightings[key] = -_PUT_OFF_CALLS
        elif self._matches(key, replay, feed, expected):
            unproven = {name: array.tobytes() for name, array in feed.items()}
            self._recordings[key] = _Recording(replay, unproven, self._calls)
        return expected

    def _matches(self, key: Hashable, replay: Call, feed: Feed, expected: Feed) -> bool:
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
    """Whether it is an array that is just its bytes, of a dtype that both runtimes take from NumPy, and not empty."""
    return (
        isinstance(value, np.ndarray) and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf" and value.size > 0
    )


def _is_recordable(tensors: Mapping[str, Any]) -> bool:
    return all(map(is_numeric, tensors.values())) and sum(array.nbytes for array in tensors.values()) <= _LARGEST_BYTES


def _rows(feed: Feed) -> int | None:
    """None unless all inputs have the same number: one of them may be broadcast."""
    firsts = {array.shape[:1] for array in feed.values()}
    return next(iter(firsts.pop()), None) if len(firsts) == 1 else None
