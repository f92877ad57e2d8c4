"""Moves requests from the queues to workers, and results back. It does no I/O, so it works with any `Worker`."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from engine.backends.base import DEFAULT_RUNTIME
from engine.errors import Code, GraphferryError
from engine.scheduler.batching import FAST_SECONDS, MAX_BATCH_ROWS, groups_of, join_inputs, split_outcome
from engine.scheduler.model_cache import ModelCache
from engine.scheduler.placement import Placement, is_loaded_once, max_batch_seconds
from engine.scheduler.queue import SHORT_QUEUE, Bundle, FairQueue, ModelQueue, Run
from engine.scheduler.recovery import Quarantine, Recovery
from engine.scheduler.sequences import Sequences
from engine.scheduler.stats import DeviceState, ModelStats, PoolStats, Usage
from engine.scheduler.types import InferResult, Outcome, PendingRequest, SequenceKey, SequenceRequest, Servable
from engine.scheduler.workers import Dispatch, RunResult, Worker, WorkerState
from engine.settings import EngineSettings

_SHORT_TICK, _LONG_TICK = 0.02, 0.1
_LONE_STREAK = 8
"""After this many requests in a row that were alone, the next is sent without waiting for the event loop's turn."""


class Scheduler:
    """`call_soon` calls a function once the requests that arrived together have all been submitted.

    `spawn` starts a worker for a runtime, or gives None if there is nowhere to start one yet.
    """

    def __init__(
        self,
        settings: EngineSettings,
        cores: int,
        call_soon: Callable[[Callable[[], None]], object],
        spawn: Callable[[str], Worker | None],
    ) -> None:
        self._settings, self._call_soon = settings, call_soon
        self._states: dict[Worker, WorkerState] = {}
        self._queues, self._cache, self._quarantine = FairQueue(settings), ModelCache(settings), Quarantine(settings)
        self._placement = Placement(
            self._states.values(),
            self._cache,
            cores,
            lambda runtime: self._register(worker) if (worker := spawn(runtime)) else None,
        )
        self._recovery = Recovery(
            settings, self._queues, self._cache, self._quarantine, lambda: call_soon(self._schedule)
        )
        self._sequences = Sequences(settings, self._queues, self._enqueue, call_soon)
        self._usage: dict[str, Usage] = {}
        self._batches: Counter[int] = Counter()
        self._retired: set[str] = set()
        """The keys of builds that were unloaded for good, but may still have requests."""
        self._schedule_is_due = False
        self._lone_streak = 0
        self.workers = 0
        """How many workers of the default runtime are up."""

    @property
    def backlog(self) -> int:
        return self._queues.count

    def submit(self, request: PendingRequest) -> None:
        if type(request) is SequenceRequest:
            self._sequences.submit(request)
        else:
            self._enqueue(request)

    def _enqueue(self, request: PendingRequest) -> None:
        if self._quarantine.held and (refusal := self._quarantine.refusal(request.model.key, request.arrived)):
            raise refusal
        if self._queues.count >= SHORT_QUEUE:
            self._queues.check_wait(request, self.workers)
        while not self._queues.add(request):
            waiting = self._queues.count
            if self._schedule_is_due:
                self._schedule()
            if self._queues.count >= waiting and not self._queues.displace(request):
                raise self._queues.full_error()
        if self._lone_streak >= _LONE_STREAK:
            self._schedule()
        elif not self._schedule_is_due:
            self._schedule_is_due = True
            self._call_soon(self._schedule)

    def cancel(self, request: PendingRequest) -> None:
        """If it is already running, the next tick stops it."""
        was_awaited, request.done = request.done, None
        self._queues.remove(request)
        if was_awaited and type(request) is SequenceRequest:
            self._sequences.cancel(request)

    def lose_sequence(self, key: SequenceKey) -> None:
        self._sequences.lose(key)

    def unload(self, model: Servable, *, for_good: bool) -> None:
        """Frees the model's memory. Its pending requests are still answered."""
        self._quarantine.release(model.key)
        self._cache.unload_model(model.key)
        if for_good:
            self._retired.add(model.key)
        else:
            self._queues.by_key.setdefault(model.key, ModelQueue()).stats.unloaded = True

    def revoke(self, model: Servable, error: GraphferryError | None = None) -> None:
        """Fails the requests of a model that was deleted or must not answer, including those on its earlier builds.

        A run that ends within a short grace period is still answered.
        """
        error = error or GraphferryError(Code.MODEL_NOT_FOUND, "The model was deleted during the request.")
        self._sequences.lose_model(model)
        for key in [key for key in self._queues.by_key if model.is_same_model(key)]:
            self._quarantine.release(key)
            self._cache.unload_model(key)
            queue = self._queues.by_key.pop(key)
            queue.revocation, queue.revoked_at = error, time.monotonic()
            self._queues.fail_all(error, only=queue)

    def _forget_retired(self) -> None:
        for key in list(self._retired):
            if not (queue := self._queues.by_key.get(key)) or not (queue.requests or queue.running):
                self._retired.remove(key)
                self._queues.by_key.pop(key, None)
                self._cache.unload_model(key)

    def stats(self, model: Servable) -> ModelStats:
        return (self._queues.by_key.get(model.key) or ModelQueue()).stats

    def snapshot(self) -> PoolStats:
        devices = {}
        for device_id, usage in self._usage.items():
            states = [state for state in self._states.values() if state.spec.device_id == device_id]
            busy, memory = sum(any(state.slots) for state in states), self._cache.devices[device_id]
            loaded = len(memory.instances)
            devices[device_id] = DeviceState(len(states), busy, loaded, memory.used, memory.budget, usage)
        queues, quarantined = self._queues, len(self._quarantine.held)
        return PoolStats(queues.count, queues.bytes, quarantined, dict(self._batches), devices, self._sequences.stats())

    def should_batch_in_frontend(self, request: PendingRequest) -> bool:
        """Whether requests like this one are so fast that a frontend should batch them before it sends them."""
        queue = self._queues.by_key.get(request.model.key)
        if not queue or not queue.policy(request).batching_pays:
            return False
        return (queue.expected_seconds(request) or 0) / request.rows < FAST_SECONDS

    def add_worker(self, worker: Worker) -> None:
        """For a worker of the default runtime, once it is up."""
        self._register(worker)
        self.workers += 1
        self._schedule()

    def remove_worker(self, worker: Worker, error: GraphferryError) -> None:
        state, spec = self._states.pop(worker), worker.spec
        is_permanent = spec.runtime == DEFAULT_RUNTIME
        self.workers -= is_permanent
        state.usage.restarts += is_permanent or any(state.slots)
        for instance in list(state.instances.values()):
            self._cache.forget(instance)
        if spec.host and all(other.spec.device_id != spec.device_id for other in self._states.values()):
            del self._usage[spec.device_id], self._cache.devices[spec.device_id]  # nodes keep coming and going
        self._recovery.on_worker_exit(state, error)
        self._sequences.lose_worker(state, error)
        self._schedule()

    def on_result(self, worker: Worker, slot: int, result: RunResult) -> None:
        dispatch = self._states[worker].slots[slot]
        if dispatch is None or not dispatch.runs:  # its request has already failed for taking too long
            return
        queue, run, now = dispatch.queue, dispatch.runs.popleft(), time.monotonic()
        if result.out_of_memory and self._recovery.retry_after_oom(dispatch, run, is_loaded=result.loaded):
            outcomes: Sequence[Outcome] | None = ()
        else:
            if type(run[0]) is SequenceRequest:
                holder = dispatch.instance.state
                outcomes = self._sequences.accept(run, holder, result.outcome, dispatch.sent, now - dispatch.sent)
            else:
                outcomes = split_outcome(run, result.outcome, dispatch.sent, now - dispatch.sent)
            if outcomes is None:
                self._queues.requeue(queue, run)
        # If more requests are queued, the worker gets them before these callers get their answers.
        if outcomes and not self._queues.count:
            _deliver(queue, run, outcomes)
            undelivered: Sequence[Outcome] = ()
        else:
            undelivered = outcomes or ()
        queue.running -= len(run)
        if outcomes:
            self._record(dispatch, run, result)
        self._release(slot, dispatch, result, now)
        if self._queues.count:
            self._schedule()
        _deliver(queue, run, undelivered)

    def _record(self, dispatch: Dispatch, run: Run, result: RunResult) -> None:
        if not isinstance(result.outcome, InferResult) or run[0].inputs is None:
            return
        queue, instance = dispatch.queue, dispatch.instance
        spec, usage = instance.state.spec, instance.state.usage
        seconds = result.seconds / instance.threads if spec.device == "cpu" else result.seconds
        usage.seconds += seconds
        for group in (groups := groups_of(run) if type(run) is Bundle else [run]):
            queue.stats.record_run(group, dispatch.sent, seconds / len(groups))
            count = len(group) + group[0].count - 1
            usage.runs += 1
            self._batches[min(count, MAX_BATCH_ROWS)] += 1
        self._quarantine.succeeded(instance.model.key)
        if instance.is_cold:  # a first run is much slower than the rest
            return
        if type(run) is Bundle:
            queue.record_bundle(run, result.seconds)
        else:
            comparable = instance.threads == self._placement.threads_under_load(spec, instance.model)
            queue.policy(run[0]).record(run, result.seconds, batched=count > 1, comparable=comparable)

    def _release(self, slot: int, dispatch: Dispatch, result: RunResult, now: float) -> None:
        instance = dispatch.instance
        if instance.is_cold:
            instance.is_cold, instance.unload_pending = False, instance.unload_pending or not result.loaded
            self._cache.record_size(instance, result.load_bytes)
        if not dispatch.runs:
            instance.state.slots[slot] = None
            instance.in_flight -= 1
            dispatch.charge(now)
            self._cache.touch(instance, now)
            if instance.unload_pending:
                self._cache.unload(instance)

    def fail_waiting(self, error: GraphferryError) -> None:
        self._queues.fail_all(error)

    def until_next_tick(self) -> float:
        """A tick evicts a model's data from a core's caches, so it is rare unless a request may overtake or expire."""
        running = (each.queue for state in self._states.values() for each in state.slots if each)
        others_wait = any(len(queue.requests) < self._queues.count for queue in running)
        return _SHORT_TICK if others_wait or self._queues.next_expiry < time.monotonic() + _LONG_TICK else _LONG_TICK

    def tick(self) -> None:
        """Enforces every timeout, and stops abandoned runs."""
        now = time.monotonic()
        self._quarantine.expire(now)
        self._forget_retired()
        self._sequences.expire(now)
        for state in list(self._states.values()):
            self._recovery.stop_abandoned(state, now)
            self._recovery.stop_if_overdue(state, now)
            if state.released:
                state.send_released(state.free_slot())
            if state.spec.backend.one_model_per_process and not any(state.slots) and not state.sequences:
                for instance in list(state.instances.values()):
                    if now - instance.last_used > self._settings.torch_idle:
                        self._cache.unload(instance)
        self._schedule()

    def _register(self, worker: Worker) -> WorkerState:
        spec = worker.spec
        usage = self._usage.setdefault(spec.device_id, Usage())
        state = self._states[worker] = WorkerState(worker, spec, [None] * spec.slots, usage)
        self._cache.update_budget(state)
        return state

    def _schedule(self) -> None:
        self._schedule_is_due = False
        while self._queues.count:
            now = time.monotonic()
            self._queues.expire(now)
            for queue in self._queues.least_served_first():
                if (model := queue.requests[0].model).repeatable != queue.repeatable:
                    queue.repeatable = model.repeatable
                    self._cache.unload_model(model.key)
                if choice := self._placement.choose(queue, self._queues.count, now):
                    self._send(queue, *choice, now)
                    break
            else:
                return

    def _send(self, queue: ModelQueue, state: WorkerState, threads: int, now: float) -> None:
        model, slot, spec = queue.requests[0].model, state.free_slot(), state.spec
        workers = self.workers if spec.runtime == DEFAULT_RUNTIME and not is_loaded_once(spec, model) else 1
        queue.is_on_cpu = spec.device == "cpu"
        runs = self._queues.take(queue, workers, max_batch_seconds(spec, model, threads), pipelined=spec.needs_transfer)
        try:
            instance = state.instances.get((model.key, threads)) or self._cache.load(state, slot, model, threads)
        except GraphferryError as error:
            if spec.backend.one_model_per_process:
                state.kill()
            for request in (request for run in runs for request in run):
                queue.fail(request, error)
            return
        count, first = sum(map(len, runs)), runs[0][0]
        if state.released:
            state.send_released(slot)
        if type(first) is SequenceRequest:
            state.worker.run(slot, instance.id, [*map(self._sequences.arguments, runs)])
        else:
            state.worker.run(slot, instance.id, [(join_inputs(run), run[0].outputs) for run in runs])
        expected = sum(map(queue.run_seconds, runs))
        if spec.needs_transfer:
            ahead = sum(each.expected for each in state.slots if each and each.instance is instance)
            queue.delay = 0 if instance.is_cold else queue.delay + now - first.arrived + ahead
        state.slots[slot] = Dispatch(queue, instance, deque(runs), now, expected)
        instance.in_flight += 1
        queue.stats.unloaded = False
        queue.running += count
        queue.in_flight_cost += expected
        self._lone_streak = self._lone_streak + 1 if queue.running == 1 and not self._queues.count else 0


def _deliver(queue: ModelQueue, run: Run, outcomes: Sequence[Outcome]) -> None:
    for request, outcome in zip(run, outcomes, strict=False):
        if isinstance(outcome, GraphferryError):
            queue.fail(request, outcome)
        else:
            request.finish(outcome)
