"""Handles runs that ran out of memory, took too long, were abandoned by their callers, or lost their worker."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from engine.errors import Code, GraphferryError
from engine.scheduler.model_cache import ModelCache
from engine.scheduler.queue import Bundle, FairQueue, ModelQueue, Run
from engine.scheduler.types import InferResult, Outcome, PendingRequest, check_size
from engine.scheduler.workers import Dispatch, WorkerState
from engine.settings import EngineSettings

log = logging.getLogger("graphferry")
_GRACE_SECONDS = 1
"""How long a run may go on when stopping it would delay or fail a caller who is still waiting."""


class _Strike(NamedTuple):
    time: float
    is_certain: bool
    """False if the worker was killed from outside, which may have had nothing to do with the model."""


class Quarantine:
    """Refuses requests for a model that keeps crashing its workers, since each restart delays every other model."""

    def __init__(self, settings: EngineSettings) -> None:
        self._limit, self._seconds = settings.quarantine_after, settings.quarantine_seconds
        self._strikes: dict[str, list[_Strike]] = {}
        self.held: dict[str, tuple[float, str]] = {}
        """By the model's key: when its quarantine ends, and the last error."""

    def strike(self, key: str, error: GraphferryError, now: float) -> None:
        earlier = [strike for strike in self._strikes.pop(key, []) if now - strike.time < self._seconds]
        strikes = [*earlier, _Strike(now, error.code != Code.WORKER_CRASHED)]
        if len(strikes) < self._limit:
            self._strikes[key] = strikes
        else:
            self.held[key] = now + self._seconds, error.detail
            log.warning("A model is quarantined for %d s: %s. %r", self._seconds, key, error.detail)

    def succeeded(self, key: str) -> None:
        """A successful run clears the strikes that may not have been the model's fault."""
        if key in self._strikes:
            self._strikes[key] = [strike for strike in self._strikes[key] if strike.is_certain]

    def refusal(self, key: str, now: float) -> GraphferryError | None:
        if key not in self.held:
            return None
        until, reason = self.held[key]
        detail = (
            f"The model is set aside for {math.ceil(until - now)} s more, since it ended {self._limit} worker(s). "
            f"The last time: {reason} Mend the model or its inputs, or see --quarantine-after and --quarantine-seconds."
        )
        return GraphferryError(Code.MODEL_QUARANTINED, detail)

    def expire(self, now: float) -> None:
        for key in [key for key, (until, _) in self.held.items() if until <= now]:
            del self.held[key]

    def release(self, key: str) -> None:
        self.held.pop(key, None)
        self._strikes.pop(key, None)


class Recovery:
    """`wake` makes the scheduler look at the queues soon."""

    def __init__(
        self,
        settings: EngineSettings,
        queues: FairQueue,
        cache: ModelCache,
        quarantine: Quarantine,
        wake: Callable[[], object],
    ) -> None:
        self._settings, self._queues, self._cache = settings, queues, cache
        self._quarantine, self._wake = quarantine, wake

    def retry_after_oom(self, dispatch: Dispatch, run: Run, *, is_loaded: bool) -> bool:
        """Retries first with the other models evicted, then with fewer rows. False if nothing is left to try."""
        queue, state, rows = dispatch.queue, dispatch.instance.state, sum(request.rows for request in run)
        state.usage.out_of_memory += 1
        log.warning("%s ran out of memory, on %d row(s).", state.spec.device_id, rows)
        # On the CPU it was the worker's own limit that was hit, which other models should not pay for.
        may_evict = state.spec.device != "cpu" and not run[0].has_evicted
        if may_evict and self._cache.evict_others(dispatch.instance):
            run[0].has_evicted = True
            self._queues.requeue(queue, run, unbatched=False)
        elif not is_loaded:
            return False
        elif type(run) is Bundle:
            self._queues.requeue(queue, run)
        elif len(run) > 1:
            policy = queue.policy(run[0])
            policy.max_work = sum(map(policy.work, run)) // 2
            self._queues.requeue(queue, run, unbatched=False)
        elif run[0].splittable and rows > 1:
            self._split(queue, run[0])
        else:
            return False
        return True

    def _split(self, queue: ModelQueue, parent: PendingRequest) -> None:
        """Runs each half of the rows in turn, so that a row that never fits fails early. A half may be split again."""
        inputs: Any = parent.inputs
        middle = parent.rows // 2

        def run(rows: slice, then: Callable[[InferResult], None]) -> None:
            def done(outcome: Outcome) -> None:
                if isinstance(outcome, GraphferryError):
                    parent.finish(outcome)
                elif parent.done:
                    then(outcome)

            part = PendingRequest(parent.model, {name: x[rows] for name, x in inputs.items()}, parent.outputs, done)
            part.parent = parent
            self._queues.requeue(queue, [part])
            self._wake()

        def join(first: InferResult, second: InferResult) -> None:
            parts: Any = first.outputs, second.outputs
            try:
                outputs: Any = {name: np.concatenate([part[name] for part in parts]) for name in first.outputs}
                check_size(outputs, self._settings.max_output_mb)
            except GraphferryError as error:
                parent.finish(error)
            else:
                parent.finish(InferResult(outputs, second.device, first.waited + second.waited, first.ran + second.ran))

        run(slice(middle), lambda first: run(slice(middle, None), lambda second: join(first, second)))

    def stop_abandoned(self, state: WorkerState, now: float) -> None:
        """Stops runs that nobody waits for, and late batches that lost a caller. Their other requests run again."""
        for slot, dispatch in enumerate(state.slots):
            if dispatch is None or state.killed:
                continue
            queue, is_late = dispatch.queue, now - dispatch.sent > dispatch.expected + _GRACE_SECONDS
            for later_runs, run in enumerate(reversed(dispatch.runs)):
                if queue.revocation and now - queue.revoked_at > _GRACE_SECONDS:
                    for request in [request for request in run if request.done]:
                        queue.fail(request, queue.revocation)
                awaited = sum(request.is_awaited for request in run)
                if awaited < len(run) and (is_late or not awaited) and later_runs not in dispatch.cancelled:
                    dispatch.cancelled += (later_runs,)
                    state.worker.cancel(slot, later_runs)

    def stop_if_overdue(self, state: WorkerState, now: float) -> None:
        """Enforces --run-timeout by killing the worker."""
        oldest = min(filter(None, state.slots), key=lambda dispatch: dispatch.sent, default=None)
        if not oldest or state.killed or now - max(oldest.sent, state.worker.up_since) <= self._settings.run_timeout:
            return
        state.kill()
        if sum(map(len, oldest.runs)) == 1:
            detail = (
                f"The model ran for more than {self._settings.run_timeout} s and was stopped. "
                "Send a smaller input, or raise --run-timeout."
            )
            oldest.queue.running -= 1
            self._blame(oldest.queue, oldest.runs.pop()[0], GraphferryError(Code.LIMIT_EXCEEDED, detail), has_run=True)

    def on_worker_exit(self, state: WorkerState, error: GraphferryError) -> None:
        """Requeues the worker's requests, or fails the one that caused its exit.

        A request fails only if it was alone on the worker, and after a kill from outside only on its second try.
        No request is suspected if the machine has gone, or if the worker exited to stop an abandoned run.
        """
        now, dispatches = time.monotonic(), list(filter(None, state.slots))
        for dispatch in dispatches:
            dispatch.charge(now)
        lost = [(dispatch.queue, request) for dispatch in dispatches for run in dispatch.runs for request in run]
        was_stopping = error.code == Code.WORKER_CRASHED and any(dispatch.cancelled for dispatch in dispatches)
        for queue, request in reversed(lost):
            queue.running -= 1
            if error.code == Code.DEVICE_UNAVAILABLE:
                self._queues.requeue(queue, [request], unbatched=False)
            elif was_stopping:  # the second time, it gets a worker to itself, or it might never finish
                request.suspect, request.was_restarted = request.suspect or request.was_restarted, True
                self._queues.requeue(queue, [request])
            elif len(lost) == 1 and (error.code != Code.WORKER_CRASHED or request.suspect):
                self._blame(queue, request, error, has_run=state.worker.up_since <= now)
            else:
                request.suspect = True
                self._queues.requeue(queue, [request])

    def _blame(self, queue: ModelQueue, request: PendingRequest, error: GraphferryError, *, has_run: bool) -> None:
        now = time.monotonic()
        is_to_blame = has_run and (request.is_awaited or error.code == Code.MODEL_FAILED)
        if is_to_blame and request.count == 1:  # a frontend's batch is judged when its requests come again one by one
            self._quarantine.strike(request.model.key, error, now)
        queue.fail(request, error)
        if refusal := self._quarantine.refusal(request.model.key, now):
            self._queues.fail_all(refusal, only=queue)
