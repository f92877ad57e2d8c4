"""A scheduler with workers that only record what they are told, and a clock that the test moves."""

from collections import deque

import numpy as np

from engine.errors import Code, GraphferryError, OutOfMemoryError
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.types import InferResult, PendingRequest, Servable
from engine.scheduler.workers import RunResult, WorkerSpec
from engine.settings import EngineSettings

MB = 1 << 20
KILLED, CRASHED = (GraphferryError(code, "gone") for code in (Code.WORKER_CRASHED, Code.MODEL_FAILED))


def model(key="model", size=0, batchable=False, runtime="onnxruntime"):
    return Servable(key, runtime, {}, size, batchable)


PLAIN, BATCHABLE = model(), model("batchable", batchable=True)


class Recorder:
    def __init__(self, runtime="onnxruntime", device="cpu", free_memory=None, host=""):
        self.spec, self.killed, self.up_since = WorkerSpec(device, 1, runtime, host), False, 0
        self.free_memory = free_memory
        self.sessions, self.slots, self.cancelled = {}, (deque(), deque()), []

    def load(self, slot, session, model, threads):
        self.sessions[session] = model.key, threads

    def run(self, slot, session, runs):
        self.slots[slot].extend((self.sessions[session], inputs["x"]) for inputs, _ in runs)

    def cancel(self, slot, later_runs):
        self.cancelled.append(self.running(slot)[-1 - later_runs])

    def unload(self, slot, session):
        del self.sessions[session]

    def kill(self):
        self.killed = True

    def running(self, slot=0):
        """The first column of each run."""
        return [x[:, 0].tolist() for _, x in self.slots[slot]]


class Rig:
    """Its models negate their input, and refuse zero."""

    def __init__(self, workers=2, **settings):
        self.now, self.due, self.outcomes = 0.0, [], {}
        self.workers = [Recorder() for _ in range(workers)] if isinstance(workers, int) else workers
        self.scheduler = Scheduler(EngineSettings(**settings), len(self.workers), self.due.append, self.spawn)
        for worker in self.workers:
            self.scheduler.add_worker(worker)

    def spawn(self, runtime):
        self.workers.append(Recorder(runtime))
        return self.workers[-1]

    def submit(self, *numbers, model=PLAIN, shape=(1, 1), timeout=None):
        requests = [
            PendingRequest(
                model, {"x": np.full(shape, n)}, None, lambda outcome, n=n: self.outcomes.update({n: outcome}), timeout
            )
            for n in numbers
        ]
        try:
            for request in requests:
                self.scheduler.submit(request)
        finally:
            while self.due:
                self.due.pop()()
        return requests

    def finish(self, worker, slot=0, seconds=lambda rows: 0.5, load_bytes=0, fits=lambda worker, rows: True):
        _, x = worker.slots[slot].popleft()
        self.now += seconds(len(x))
        if not fits(worker, len(x)):
            self.scheduler.on_result(worker, slot, RunResult(OutOfMemoryError("full"), out_of_memory=True))
            return -len(x)
        y = [-part for part in x] if isinstance(x, list) else -x  # a ragged batch is a list
        outcome = InferResult({"y": y}, "cpu") if all(map(np.all, x)) else GraphferryError(Code.MODEL_FAILED, "zero")
        self.scheduler.on_result(worker, slot, RunResult(outcome, seconds(len(x)), load_bytes))
        return len(x)

    def drain(self, **how):
        """The rows of each run, negated where it ran out of memory."""
        rows = []
        while busy := [(worker, slot) for worker in self.workers for slot in (0, 1) if worker.slots[slot]]:
            rows += [self.finish(*each, **how) for each in busy]
            while self.due:
                self.due.pop()()
        return rows

    def warm_up(self, model, seconds):
        for _ in range(8):
            self.submit(*range(100, 108), model=model)
            self.drain(seconds=seconds)
        self.outcomes.clear()

    def held(self):
        return sorted(key for worker in self.workers if not worker.killed for key, _ in worker.sessions.values())

    def codes(self):
        return {n: outcome.code for n, outcome in self.outcomes.items() if isinstance(outcome, GraphferryError)}


def fast(rows):
    return 0.00002
