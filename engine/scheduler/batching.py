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
    """Estimates a model's latency on requests of one layout, and decides whether to batch them.

    It measures work in rows. A `ragged` policy covers all layouts, and measures work in bytes of input instead.
    """

    def __init__(self, *, ragged: bool = False) -> None:
        self.ragged = ragged
        self.unit_seconds: float | None = None
        """The time for one unit of work, as a slowly decaying maximum."""
        self.max_work = MAX_BATCH_BYTES if ragged else MAX_BATCH_ROWS
        """It is lowered when a batch runs out of memory."""
        self.batching_pays = False
        self._latest: tuple[bool, float] | None = None
        """Whether the latest run was batched, and its time per unit of work."""
        self._ratios: deque[float] = deque(maxlen=_MAX_PAIRS)
        """Batched over unbatched time per unit. Only consecutive runs are compared, as a machine's speed drifts."""
        self._choices, self._explore_interval = 0, _MIN_EXPLORE_INTERVAL

    def work(self, request: PendingRequest) -> int:
        return max(request.size, 1) if self.ragged else request.rows

    def record(self, seconds: float, work: int, *, batched: bool, comparable: bool) -> None:
        """A run is `comparable` if it had the number of threads that the model gets under load."""
        self.unit_seconds = max(seconds / work, 0.9 * (self.unit_seconds or 0))
        if not comparable:
            return
        cost = (seconds + _ROUND_TRIP_SECONDS) / work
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
