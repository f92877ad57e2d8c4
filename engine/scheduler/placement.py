"""Chooses the worker that runs a model's next request, and the number of threads."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from engine.backends.base import BACKENDS, DEFAULT_RUNTIME
from engine.scheduler.batching import FAST_SECONDS
from engine.scheduler.model_cache import ModelCache
from engine.scheduler.queue import ModelQueue
from engine.scheduler.types import PendingRequest, SequenceRequest, Servable
from engine.scheduler.workers import Dispatch, WorkerSpec, WorkerState

MAX_THREADS = 8
"""For a run that has the machine to itself."""
_SLOW_BYTES = 1 << 20
"""A model this large is assumed to be slow until it has been timed."""
_HUGE_BYTES = 1 << 30
"""A model this large is loaded once, with every core, and not on each CPU worker."""
_BATCH_SECONDS = 0.15
_BATCH_SECONDS_PER_BYTE = 1 / 2**30
"""On the CPU a large model mostly spends its time reading weights, which a batch does once. So its batches may take
longer."""
_OVERTAKE_FACTOR = 4
"""A request may share a worker with a run that takes this many times as long."""
_MAX_PIPELINED_SECONDS = 0.5
"""Pipelining behind a longer run gains little, and another worker may be free sooner."""
_ROOM_SECONDS = 1
"""How long a model that needs its own worker waits for running ones to free memory."""
_LOAD_SECONDS, _LOAD_BYTES_PER_SECOND = 0.05, 500e6
"""An estimate of the time to copy a model to a GPU or to another machine."""

Choice = tuple[WorkerState, int]
"""A worker and a number of threads."""


def is_loaded_once(spec: WorkerSpec, model: Servable) -> bool:
    return model.size >= _HUGE_BYTES and not spec.needs_transfer and not spec.backend.one_model_per_process


def max_batch_seconds(spec: WorkerSpec, model: Servable, threads: int) -> float:
    """The longest that a batch should take. On the CPU, it is summed over the threads."""
    if spec.device != "cpu":
        return _BATCH_SECONDS
    return max(_BATCH_SECONDS * threads, _BATCH_SECONDS_PER_BYTE * model.size)


class Placement:
    """`spawn` starts a worker for a runtime, or gives None if it cannot yet."""

    def __init__(
        self, states: Collection[WorkerState], cache: ModelCache, cores: int, spawn: Callable[[str], WorkerState | None]
    ) -> None:
        self._states, self._cache, self._cores, self._spawn = states, cache, cores, spawn

    def choose(self, queue: ModelQueue, waiting: int, now: float) -> Choice | None:
        """Places the queue's first request, or gives None if it must wait. `waiting` counts all queues' requests."""
        request = queue.requests[0]
        runtime = BACKENDS[request.model.runtime].hosted_by or request.model.runtime
        states = [state for state in self._states if state.spec.runtime == runtime and not state.killed]
        if BACKENDS[runtime].one_model_per_process:
            choice = self._dedicated_worker(request, states, now)
        else:
            if not states and runtime != DEFAULT_RUNTIME and (started := self._spawn(runtime)):
                states = [started]
            if request.model.state and not (states := self._for_sequences(queue, states, now)):
                return None
            choice, request = self._shared_worker(queue, states, waiting, now), queue.requests[0]
        # While other models are waiting, second slots are left for them.
        return choice or (_pipelined(request, states) if waiting == len(queue.requests) else None)

    def _for_sequences(self, queue: ModelQueue, states: list[WorkerState], now: float) -> list[WorkerState]:
        """Moves the first request that does not wait for a busy worker to the front. Returns the workers for it."""
        requests = queue.requests
        free = [state for state in states if not any(state.slots)]
        free += _overtakable(requests[0], states, queue.expected_seconds(requests[0]), now)
        runnable = {None, *free}
        if free and (request := next((each for each in requests if each.holder in runnable), None)):
            requests.remove(request)
            requests.appendleft(request)
        request = requests[0]
        if request.holder:
            return [state for state in states if state is request.holder]
        if not isinstance(request, SequenceRequest):
            return states
        # A sequence cannot move later, so it starts on a worker that has the fewest, even if that takes a copy.
        model = request.model
        holders = {copy.state for copy in self._cache.instances(model.key)}
        roomy = (s for s in free if self._cache.room(s.spec, model) >= 0 and not is_loaded_once(s.spec, model))
        fit = [*dict.fromkeys((*(state for state in free if state in holders), *roomy))]
        fewest = min((state.sequences for state in fit), default=0)
        return [state for state in fit if state.sequences == fewest] or states

    def _shared_worker(self, queue: ModelQueue, states: list[WorkerState], waiting: int, now: float) -> Choice | None:
        request = queue.requests[0]
        model, expected = request.model, queue.expected_seconds(request)
        free = [state for state in states if not any(state.slots)] or _overtakable(request, states, expected, now)
        if not free:
            return None
        is_slow = model.size >= _SLOW_BYTES if expected is None else expected >= FAST_SECONDS
        for state in free:
            if (model.key, threads := self._threads(state.spec, model, is_slow and waiting == 1)) in state.instances:
                return state, threads
        copies = [copy for copy in self._cache.instances(model.key) if copy.state in states]
        # A worker that has the model with other threads comes first, so that a lone client's model stays on one.
        holders = {copy.state for copy in copies}
        best = max(free, key=lambda state: (state in holders, self._cache.room(state.spec, model), -_memory_of(state)))
        if copies and not self._is_worth_a_copy(best.spec, queue, now):
            free += _overtakable(request, states, expected, now)
            return next(((state, copy.threads) for state in free for copy in copies if copy.state is state), None)
        return best, self._threads(best.spec, model, is_slow and waiting == 1)

    def _threads(self, spec: WorkerSpec, model: Servable, could_use_more: bool) -> int:
        """A repeatable model never gets more: threads change rounding, and only one thread uses Winograd kernels."""
        usual, more = self.threads_under_load(spec, model), min(self._cores, MAX_THREADS)
        may_use_more = could_use_more and not spec.needs_transfer and not model.repeatable
        return max(usual, more) if may_use_more and self._idle_cores() >= more else usual

    def threads_under_load(self, spec: WorkerSpec, model: Servable) -> int:
        return self._cores if is_loaded_once(spec, model) else spec.threads

    def _is_worth_a_copy(self, spec: WorkerSpec, queue: ModelQueue, now: float) -> bool:
        """Another copy only adds speed, so it never evicts a different model."""
        request = queue.requests[0]
        size = request.model.size
        if self._cache.room(spec, request.model) < 0:
            return False
        if not spec.needs_transfer:
            return size < _HUGE_BYTES
        # Copying once requests have waited as long as a copy takes loses at most twice the optimum (ski rental).
        return queue.delay + now - request.arrived >= _LOAD_SECONDS + size / _LOAD_BYTES_PER_SECOND

    def _dedicated_worker(self, request: PendingRequest, states: list[WorkerState], now: float) -> Choice | None:
        """Starts the model's worker if there is room. One may exceed the budget, so that no large model starves."""
        model = request.model
        own = next((state for state in states if (model.key, state.spec.threads) in state.instances), None)
        if own is None:
            to_fit = model if now - request.arrived < _ROOM_SECONDS else None
            if any(any(state.slots) for state in states) and not self._cache.could_hold(to_fit, self._states):
                return None
            if len(states) >= max(1, self._cache.max_dedicated_workers(self._states)):
                idle = [each for state in states for each in state.instances.values() if not each.in_flight]
                if not idle:
                    return None
                self._cache.unload(min(idle, key=lambda each: (each.state.dies_with_sequences, each.last_used)))
            own = self._spawn(model.runtime)
        return None if own is None or any(own.slots) else (own, own.spec.threads)

    def _idle_cores(self) -> int:
        return self._cores - sum(each.instance.threads for state in self._states for each in state.slots if each)


def _memory_of(state: WorkerState) -> int:
    return sum(instance.memory for instance in state.instances.values())


def _pipelined(request: PendingRequest, states: Iterable[WorkerState]) -> Choice | None:
    """A GPU or remote worker gets its next run while it computes, so that it is not idle while data is copied."""
    if request.suspect or request.model.unbounded:
        return None
    ahead = [
        each
        for state in states
        if state.spec.needs_transfer and None in state.slots
        for each in state.slots
        if each and each.instance.model.key == request.model.key and 0 < each.expected < _MAX_PIPELINED_SECONDS
        if not (each.instance.is_cold or each.instance.unload_pending or each.is_suspect)
    ]
    first = min(ahead, key=lambda each: each.sent + each.expected, default=None)
    return (first.instance.state, first.instance.threads) if first else None


def _overtakable(
    request: PendingRequest, states: Iterable[WorkerState], expected: float | None, now: float
) -> list[WorkerState]:
    """The workers with a free slot beside a much slower model, whose end this request need not wait for."""
    if request.suspect:
        return []
    key, threshold = request.model.key, _OVERTAKE_FACTOR * max(expected or 0, FAST_SECONDS)
    return [
        state
        for state in states
        if None in state.slots and all(_is_slower(each, key, threshold, now) for each in state.slots if each)
    ]


def _is_slower(dispatch: Dispatch, key: str, threshold: float, now: float) -> bool:
    seconds = max(dispatch.expected, now - dispatch.sent)
    return dispatch.instance.model.key != key and seconds > threshold and not dispatch.is_suspect
