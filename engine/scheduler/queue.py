"""Fair queuing: one queue for each model, served so that each model gets an equal share of the workers' time."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import islice
from statistics import fmean

from engine.errors import Code, GraphferryError
from engine.scheduler.batching import FAST_SECONDS, MAX_BATCH_BYTES, MAX_BATCH_ROWS, BatchPolicy, RaggedPolicy
from engine.scheduler.stats import ModelStats
from engine.scheduler.types import PendingRequest
from engine.settings import EngineSettings

_MAX_LAYOUTS = 512
_MAX_DISPATCH_RUNS, _MAX_DISPATCH_SECONDS = 16, 0.032
"""Unbatched requests still go to a worker in one dispatch, up to this many and this much work."""
SHORT_QUEUE = 128
"""This many client requests may wait however slow their model is: clients that take turns are not an overload."""
_BURST_SECONDS, _BURST_FACTOR = 2, 6
"""Until its first request has waited this long, a queue may hold this many times --max-queue-seconds."""

Run = list[PendingRequest]
"""The requests that one call of a model serves: a single one, or a batch."""


class Bundle(Run):
    """Fast requests that cannot all be concatenated, as one message. A message each would cost more than their runs.

    It is a ragged batch whose groups the worker runs in turn, so its time says nothing about any one layout.
    """


def deadline_passed() -> GraphferryError:
    detail = (
        "The request's deadline passed while it waited for a worker. Retry, or raise its timeout or --queue-timeout."
    )
    return GraphferryError(Code.TIMEOUT, detail)


def _may_join(first: PendingRequest, other: PendingRequest) -> bool:
    """For a ragged batch. Two requests of one queue differ in their model if batching was turned off between them."""
    return other.ragged and other.outputs == first.outputs and other.model == first.model


class ModelQueue:
    """One model's waiting requests, and what is known of its speed."""

    def __init__(self) -> None:
        self.requests: deque[PendingRequest] = deque()
        self.running = 0
        self.virtual_time = 0.0
        """Seconds of the workers' time that it has been charged."""
        self.in_flight_cost = 0.0
        """The expected seconds of its running requests. An estimate can be far out, so this is kept apart."""
        self.delay = 0.0
        """Seconds that its requests have waited for GPU or remote workers since the model was last loaded."""
        self.repeatable = False
        """The value of `Servable.repeatable` that its instances were loaded with."""
        self.is_on_cpu = False
        """Whether its last dispatch went to a CPU worker. Only those run ragged batches."""
        self.revocation: GraphferryError | None = None
        """The error for its remaining requests, once the model must not run any more."""
        self.revoked_at = math.inf
        self.stats = ModelStats()
        self._policies: dict[Hashable, BatchPolicy] = {}
        self._ragged_policy = RaggedPolicy()

    def policy(self, request: PendingRequest) -> BatchPolicy:
        if request.model.has_stages and self.is_on_cpu:
            return self._ragged_policy
        if (policy := self._policies.get(request.layout)) is None:
            if len(self._policies) >= _MAX_LAYOUTS:
                del self._policies[next(iter(self._policies))]
            policy = self._policies[request.layout] = BatchPolicy()
        return policy

    def expected_seconds(self, request: PendingRequest) -> float | None:
        """On one core. None if no request of its policy has been timed."""
        return self.policy(request).expected_seconds(request)

    def run_seconds(self, run: Run) -> float:
        """The expected time on one core, or 0 if that is unknown."""
        if type(run) is Bundle:
            return sum(self.expected_seconds(request) or 0 for request in run)
        policy = self.policy(run[0])
        return (policy.unit_seconds or 0) * sum(map(policy.work, run))

    def record_bundle(self, bundle: Run, seconds: float) -> None:
        """If its requests were not fast after all, as when their values set their cost, each layout is timed anew."""
        if seconds > FAST_SECONDS * len(bundle):
            for request in bundle:
                self._policies.pop(request.layout, None)

    def fail(self, request: PendingRequest, error: GraphferryError) -> None:
        if request.count == 1:  # a frontend's batch is counted when its requests are sent again, one by one
            self.stats.failed.add(1, time.monotonic() - request.arrived)
        request.finish(error)

    def take(self, workers: int, batch_seconds: float, *, pipelined: bool) -> list[Run]:
        """Takes the runs for one dispatch from what is queued already. It never waits for a batch to fill.

        A `pipelined` worker gets slow runs one at a time, so that its other slot can copy the next meanwhile.
        """
        first, fair_share = self.requests[0], math.ceil((len(self.requests) + self.running) / workers)
        if len(self.requests) > 1 and self._may_bundle(first):
            ahead = islice(self.requests, MAX_BATCH_ROWS)
            if first.unbatched or any(each.layout != first.layout for each in ahead):
                return [self._take_bundle(fair_share)]
        return self._take_alike(fair_share, batch_seconds, pipelined=pipelined)

    def _may_bundle(self, request: PendingRequest) -> bool:
        model = request.model
        is_eligible = request.ragged and self.is_on_cpu and not (model.has_stages or model.unbounded or request.suspect)
        return is_eligible and (self.expected_seconds(request) or math.inf) < FAST_SECONDS

    def _take_bundle(self, fair_share: int) -> Run:
        """It takes more than its fair share while the whole stays fast, since waking another worker costs more."""
        first, skipped = self.requests.popleft(), Run()
        bundle, seconds, size = Bundle([first]), self.expected_seconds(first) or 0, first.size
        while self.requests and len(bundle) + len(skipped) < MAX_BATCH_ROWS:
            if seconds >= (_MAX_DISPATCH_SECONDS if len(bundle) < fair_share else FAST_SECONDS):
                break
            each = self.requests.popleft()
            if _may_join(first, each) and self._may_bundle(each) and size + each.size <= MAX_BATCH_BYTES:
                bundle.append(each)
                seconds += self.expected_seconds(each) or 0
                size += each.size
            else:
                skipped.append(each)
        self.requests.extendleft(reversed(skipped))
        return bundle if len(bundle) > 1 else [first]

    def _take_alike(self, fair_share: int, batch_seconds: float, *, pipelined: bool) -> list[Run]:
        """Takes the first request and others that share its policy, as one batch or as a run each."""
        first = self.requests.popleft()
        policy = self.policy(first)
        if not self.requests or first.suspect or policy.unit_seconds is None:
            return [[first]]
        seconds, work = max(policy.expected_seconds(first) or 0, 1e-12), policy.work(first)
        is_fast = seconds < FAST_SECONDS
        if (first.ragged if policy.ragged else not first.unbatched) and policy.should_batch():
            max_count = MAX_BATCH_ROWS if is_fast and not policy.ragged else min(fair_share, MAX_BATCH_ROWS)
            max_work = min(policy.max_work, batch_seconds / max(policy.unit_seconds, 1e-12))
            return [self._gather(first, policy, max_count, max_work, to_batch=True)]
        max_work = work * _MAX_DISPATCH_SECONDS / seconds
        if first.model.unbounded or (pipelined and not is_fast) or max_work < work + 1:
            return [[first]]
        group = self._gather(first, policy, min(_MAX_DISPATCH_RUNS, fair_share), max_work, to_batch=False)
        return [[request] for request in group]

    def _gather(
        self, first: PendingRequest, policy: BatchPolicy, max_count: int, max_work: float, *, to_batch: bool
    ) -> Run:
        taken = [first]
        skipped: list[PendingRequest] = []
        requests, layout, work, size = self.requests, first.layout, policy.work(first), first.size
        while requests and len(taken) < max_count and len(skipped) < MAX_BATCH_ROWS:
            each = requests.popleft()
            if each.holder is not first.holder:
                is_alike = False
            elif policy.ragged:
                is_alike = _may_join(first, each)
            elif to_batch:
                is_alike = each.layout == layout and not each.unbatched
            else:
                is_alike = each.layout == layout and not each.suspect and each.model == first.model
            if is_alike and work + (more := policy.work(each)) <= max_work and size + each.size <= MAX_BATCH_BYTES:
                taken.append(each)
                work += more
                size += each.size
            else:
                skipped.append(each)
        requests.extendleft(reversed(skipped))
        return taken


class FairQueue:
    """All models' queues, and the limits on their total."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._max_bytes = settings, settings.max_queue_mb << 20
        self.by_key: dict[str, ModelQueue] = {}
        self._active: dict[ModelQueue, None] = {}
        self.count = self.bytes = 0
        self._virtual_time = 0.0
        self.next_expiry = math.inf

    def add(self, request: PendingRequest) -> bool:
        """False if there is no room."""
        if self.count and (self.count >= self._settings.max_queue or self.bytes + request.size > self._max_bytes):
            return False
        queue = self.by_key.get(request.model.key) or self.by_key.setdefault(request.model.key, ModelQueue())
        if not queue.requests:
            self._activate(queue)
        queue.requests.append(request)
        self.count += 1
        self.bytes += request.size
        if (limit := request.arrived + self._settings.queue_timeout) < request.deadline:
            request.deadline = limit
        if request.deadline < self.next_expiry:
            self.next_expiry = request.deadline
        return True

    def full_error(self) -> GraphferryError:
        detail = (
            f"The queue is full ({self.count} requests, {self.bytes >> 20} MiB). "
            "Retry shortly, or raise --max-queue and --max-queue-mb."
        )
        return GraphferryError(Code.OVERLOADED, detail)

    def check_wait(self, request: PendingRequest, workers: int) -> None:
        """Raises if the model's queue holds more work than --max-queue-seconds allows."""
        queue = self.by_key.get(request.model.key)
        if not queue or len(queue.requests) < SHORT_QUEUE:
            return
        waiting, per_worker = queue.requests, len(queue.requests) / max(workers, 1)
        is_burst = request.arrived - waiting[0].arrived < _BURST_SECONDS
        limit = self._settings.max_queue_seconds * (_BURST_FACTOR if is_burst else 1)
        if per_worker * max(queue.expected_seconds(waiting[0]) or 0, queue.expected_seconds(request) or 0) <= limit:
            return  # judged by its two ends, since reading all of it would cost a fast model more than a run
        if (count := round(sum(each.share for each in waiting))) < SHORT_QUEUE:
            return
        timed = [seconds for each in waiting if (seconds := queue.run_seconds([each]))]
        if (seconds := per_worker * fmean(timed or [0])) > limit:
            detail = (
                f"This model has {count} requests waiting, which will take about {seconds:.0f} s. "
                "Retry shortly, or raise --max-queue-seconds."
            )
            raise GraphferryError(Code.OVERLOADED, detail)

    def requeue(self, queue: ModelQueue, requests: Sequence[PendingRequest], *, unbatched: bool = True) -> None:
        """Puts requests back at the head of their queue. They get a new deadline, having met the first."""
        for request in reversed(requests):
            if request.done and queue.revocation:
                queue.fail(request, queue.revocation)
            elif request.is_awaited:
                if unbatched:
                    request.unbatched, request.ragged = True, False
                request.deadline = time.monotonic() + self._settings.queue_timeout
                self.next_expiry = min(self.next_expiry, request.deadline)
                self._activate(queue)
                queue.requests.appendleft(request)
                self.count += 1
                self.bytes += request.size

    def remove(self, request: PendingRequest) -> bool:
        """False if it is not waiting."""
        if not (queue := self.by_key.get(request.model.key)) or request not in queue.requests:
            return False
        queue.requests.remove(request)
        self._on_removed(queue, [request])
        return True

    def displace(self, newcomer: PendingRequest) -> bool:
        """Makes room by refusing the last request of the longest queue, so that one model cannot shut out the rest."""
        longest = max(self._active, key=lambda queue: len(queue.requests))
        own = self.by_key.get(newcomer.model.key)
        if len(longest.requests) <= (len(own.requests) if own else 0) + 1:
            return False
        error, request = self.full_error(), longest.requests.pop()
        self._on_removed(longest, [request])
        longest.fail(request, error)
        return True

    def least_served_first(self) -> list[ModelQueue]:
        return sorted(self._active, key=lambda queue: queue.virtual_time + queue.in_flight_cost)

    def take(self, queue: ModelQueue, workers: int, batch_seconds: float, *, pipelined: bool) -> list[Run]:
        self._virtual_time = min(each.virtual_time for each in self._active)
        runs = queue.take(workers, batch_seconds, pipelined=pipelined)
        for run in runs:
            self._on_removed(queue, run)
        return runs

    def expire(self, now: float) -> None:
        if now >= self.next_expiry:
            self.next_expiry = math.inf
            self.fail_all(deadline_passed(), now)

    def fail_all(self, error: GraphferryError, due_by: float = math.inf, only: ModelQueue | None = None) -> None:
        """Fails the waiting requests whose deadline is at or before `due_by`, in every queue or `only` in one."""
        failed: list[tuple[ModelQueue, PendingRequest]] = []
        for queue in [only] if only else list(self._active):
            due = [request for request in queue.requests if request.deadline <= due_by]
            queue.requests = deque(request for request in queue.requests if request.deadline > due_by)
            self.next_expiry = min([self.next_expiry, *(request.deadline for request in queue.requests)])
            self._on_removed(queue, due)
            failed += [(queue, request) for request in due]
        for queue, request in failed:  # last, since a callback may submit again
            queue.fail(request, error)

    def _activate(self, queue: ModelQueue) -> None:
        """A queue that was idle starts level with the least served one. It earns no credit for its idle time."""
        queue.virtual_time = max(queue.virtual_time, self._virtual_time)
        self._active[queue] = None

    def _on_removed(self, queue: ModelQueue, requests: Sequence[PendingRequest]) -> None:
        self.count -= len(requests)
        for request in requests:
            self.bytes -= request.size
        if not queue.requests:
            self._active.pop(queue, None)
