"""Dynamic batching: joining requests, splitting the result, and measuring whether that is faster."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from statistics import median
from typing import Any

import numpy as np

from engine.scheduler.types import InferResult, Outcome, PendingRequest

MAX_BATCH_ROWS = 256
MAX_BATCH_BYTES = 16 << 20
FAST_SECONDS = 0.001
"""A run shorter than this costs about as much as the round trip to its worker."""
_ROUND_TRIP_SECONDS = 0.00005
_DECAY = 0.9
"""The weight that an estimate keeps with each new run."""
_MIN_PAIRS, _MAX_PAIRS = 9, 31
_WINNING_RATIO = 0.97
_EXPLORE_COST = 0.004
"""The fraction of time that may be lost to retrying the slower choice. A close result is retried often, because the
load changes, and the first batches are slowed by allocating memory."""
_MIN_EXPLORE_INTERVAL, _MAX_EXPLORE_INTERVAL = 8, 1024


def groups_of(requests: Sequence[PendingRequest]) -> list[Sequence[PendingRequest]]:
    """The requests that are concatenated along axis 0. A batch with more than one such group is ragged."""
    if not requests[0].model.ragged:
        return [requests]
    groups: dict[Hashable, list[PendingRequest]] = {}
    for request in requests:
        groups.setdefault(request.layout if request.splittable else request, []).append(request)
    return [*groups.values()]


def join_inputs(requests: Sequence[PendingRequest]) -> Any:
    """Concatenates the inputs. In a ragged batch each input is a list, with a tensor for each group."""
    if len(requests) == 1:
        return requests[0].inputs
    if len(groups := groups_of(requests)) > 1:
        parts = list(map(join_inputs, groups))
        return {name: [part[name] for part in parts] for name in parts[0]}
    inputs: list[Any] = [request.inputs for request in requests]
    return {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]}


def split_outcome(
    requests: Sequence[PendingRequest], outcome: Outcome, sent: float, ran: float
) -> Sequence[Outcome] | None:
    """Gives each request its own rows, or None if the batch failed or has the wrong number of rows.

    After None, each request must run again unbatched, since only one of them may be at fault.
    """
    if not isinstance(outcome, InferResult):
        return (outcome,) if len(requests) == 1 else None
    device = outcome.device
    if len(requests) == 1:
        return (InferResult(outcome.outputs, device, sent - requests[0].arrived, ran),)
    outputs: Any = outcome.outputs.items()
    if len(groups := groups_of(requests)) > 1:
        if any(not isinstance(value, list) or len(value) != len(groups) for _, value in outputs):
            return None
        found: dict[PendingRequest, Outcome] = {}
        for at, group in enumerate(groups):
            part = InferResult({name: value[at] for name, value in outputs}, device)
            found.update(zip(group, split_outcome(group, part, sent, ran) or (), strict=False))
        return [found[request] for request in requests] if len(found) == len(requests) else None
    rows = (sum([request.rows for request in requests]),)
    if any(not isinstance(value, np.ndarray) or value.shape[:1] != rows for _, value in outputs):
        return None
    results, start = [], 0
    for request in requests:
        end, own = start + request.rows, {}
        for name, value in outputs:
            own[name] = value[start:end]
        results.append(InferResult(own, device, sent - request.arrived, ran))
        start = end
    return results


class BatchPolicy:
    """Estimates a model's latency on requests of one layout, and decides whether to batch them. Work is in rows."""

    ragged = False
    max_work = MAX_BATCH_ROWS
    """It is lowered when a batch runs out of memory."""

    def __init__(self) -> None:
        self.unit_seconds: float | None = None
        """The time for one unit of work."""
        self.batching_pays = False
        self._latest: tuple[bool, float] | None = None
        """Whether the latest run was batched, and its cost."""
        self._ratios: deque[float] = deque(maxlen=_MAX_PAIRS)
        """Batched over unbatched cost. Only consecutive runs are compared, as a machine's speed drifts."""
        self._choices, self._explore_interval = 0, _MIN_EXPLORE_INTERVAL

    def work(self, request: PendingRequest) -> int:
        return request.rows

    def expected_seconds(self, request: PendingRequest) -> float | None:
        """For the request alone, on one core. None if no run has been timed."""
        return None if self.unit_seconds is None else self.unit_seconds * self.work(request)

    def record(self, run: Sequence[PendingRequest], seconds: float, *, batched: bool, comparable: bool) -> None:
        """A run is `comparable` if it had the number of threads that the model gets under load."""
        work = sum(map(self.work, run))
        self.unit_seconds = max(seconds / work, _DECAY * (self.unit_seconds or 0))
        if comparable:
            self._compare((seconds + _ROUND_TRIP_SECONDS) / work, batched=batched)

    def _compare(self, cost: float, *, batched: bool) -> None:
        before, self._latest = self._latest, (batched, cost)
        if before and before[0] != batched:
            self._ratios.append(cost / before[1] if batched else before[1] / cost)
            self.batching_pays = 2 * sum(ratio < _WINNING_RATIO for ratio in self._ratios) > len(self._ratios)
            ratio = median(self._ratios)
            loss = (1 / ratio if self.batching_pays else ratio) - 1
            self._explore_interval = min(max(round(loss / _EXPLORE_COST), _MIN_EXPLORE_INTERVAL), _MAX_EXPLORE_INTERVAL)

    def should_batch(self) -> bool:
        """Alternates until there are enough pairs. Then it picks the faster choice, except once in each interval."""
        if len(self._ratios) < _MIN_PAIRS:
            return self._latest is not None and not self._latest[0]
        self._choices = (self._choices + 1) % self._explore_interval
        return self.batching_pays == bool(self._choices)


class RaggedPolicy(BatchPolicy):
    """Covers all layouts of a model with stages. Work is in bytes of input.

    The time per byte depends on the length: a short request mostly reads weights, and attention grows faster than its
    input. So `unit_seconds` is a mean over recent bytes, and a run's cost is relative to lone runs of the same sizes.
    """

    ragged, max_work = True, MAX_BATCH_BYTES

    def __init__(self) -> None:
        super().__init__()
        self._recent_work = 0.0
        self._lone: dict[int, float] = {}
        """The time per byte of unbatched runs, by size class."""

    def work(self, request: PendingRequest) -> int:
        return max(request.size, 1)

    def expected_seconds(self, request: PendingRequest) -> float | None:
        unit_seconds = self._lone.get(_size_class(request), self.unit_seconds)
        return None if unit_seconds is None else unit_seconds * self.work(request)

    def record(self, run: Sequence[PendingRequest], seconds: float, *, batched: bool, comparable: bool) -> None:
        work, earlier = sum(map(self.work, run)), _DECAY * self._recent_work
        self._recent_work = earlier + work
        self.unit_seconds = (earlier * (self.unit_seconds or 0) + seconds) / self._recent_work
        if not comparable:
            return
        seconds += _ROUND_TRIP_SECONDS
        classes, lone = [*map(_size_class, run)], self._lone
        if not batched:
            error = seconds / work / lone.setdefault(classes[0], seconds / work)
            for size_class in lone:  # most of an error comes from the machine's speed, which all classes share
                lone[size_class] *= error ** (0.3 if size_class == classes[0] else 0.2)
        if lone.keys() >= {*classes}:
            in_turn = sum(lone[size_class] * self.work(each) for size_class, each in zip(classes, run, strict=True))
            self._compare(seconds / in_turn, batched=batched)
        else:
            self._latest = None  # while there are too few pairs, the next run is unbatched


def _size_class(request: PendingRequest) -> int:
    """Equal for sizes between the same two powers of two. A frontend's batch counts as the requests in it."""
    return (request.size // request.count).bit_length()
