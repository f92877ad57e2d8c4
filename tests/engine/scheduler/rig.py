"""A scheduler with workers that only record what they are told, and a clock that the test moves."""

import asyncio
from collections import deque
from contextlib import suppress

import numpy as np

from engine.devices import WorkerSpec
from engine.errors import Code, GraphferryError, OutOfMemoryError
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.types import InferResult, PendingRequest, Servable
from engine.scheduler.workers import RunResult
from engine.settings import EngineSettings

MB = 1 << 20
KILLED, CRASHED = (GraphferryError(code, "gone") for code in (Code.WORKER_CRASHED, Code.MODEL_FAILED))


def model(key="model", size=0, batchable=False, runtime="onnxruntime"):
    return Servable(key, runtime, {}, size, batchable)


PLAIN, MERGEABLE = model(), model("mergeable", batchable=True)


class Recorder:
    def __init__(self, runtime="onnxruntime", device="cpu", free_memory=None, host=""):
        self.share, self.killed, self.up_since = WorkerSpec(device, 1, runtime, host), False, 0
        self.free_memory = free_memory
        self.sessions, self.lanes, self.cancelled = {}, (deque(), deque()), []

    def load(self, lane, session, model, threads):
        self.sessions[session] = model.key, threads

    def run(self, lane, session, runs):
        self.lanes[lane].extend((self.sessions[session], inputs["x"]) for inputs, _ in runs)

    def cancel(self, lane, later_runs):
        self.cancelled.append(self.running(lane)[-1 - later_runs])

    def unload(self, lane, session):
        del self.sessions[session]

    def kill(self):
        self.killed = True

    def running(self, lane=0):
        """The first column of each run."""
        return [x[:, 0].tolist() for _, x in self.lanes[lane]]


class Rig:
    """Its models negate their input, and refuse zero."""

    def __init__(self, workers=2, **config):
        self.now, self.due, self.outcomes = 0.0, [], {}
        self.workers = [Recorder() for _ in range(workers)] if isinstance(workers, int) else workers
        self.scheduler = Scheduler(
            EngineSettings(**config), len(self.workers), self.due.append, self.later, self.recruit
        )
        for worker in self.workers:
            self.scheduler.joined(worker)

    def later(self, seconds, call):
        """Only a test that has an event loop gets timers."""
        with suppress(RuntimeError):
            asyncio.get_running_loop().call_later(seconds, call)

    def recruit(self):
        self.workers.append(Recorder("torch"))
        return self.workers[-1]

    def submit(self, *numbers, model=PLAIN, shape=(1, 1), timeout=None):
        jobs = [
            PendingRequest(
                model, {"x": np.full(shape, n)}, None, lambda outcome, n=n: self.outcomes.update({n: outcome}), timeout
            )
            for n in numbers
        ]
        try:
            for job in jobs:
                self.scheduler.submit(job)
        finally:
            while self.due:
                self.due.pop()()
        return jobs

    def finish(self, worker, lane=0, seconds=lambda rows: 0.5, grown=0, fits=lambda worker, rows: True):
        _, x = worker.lanes[lane].popleft()
        self.now += seconds(len(x))
        if not fits(worker, len(x)):
            self.scheduler.finished(worker, lane, RunResult(OutOfMemoryError("full"), short_of_memory=True))
            return -len(x)
        outcome = InferResult({"y": -x}, "cpu") if x.all() else GraphferryError(Code.MODEL_FAILED, "zero")
        self.scheduler.finished(worker, lane, RunResult(outcome, seconds(len(x)), grown))
        return len(x)

    def drain(self, **how):
        """The rows of each run, negated where it ran out of memory."""
        rows = []
        while busy := [(worker, lane) for worker in self.workers for lane in (0, 1) if worker.lanes[lane]]:
            rows += [self.finish(*each, **how) for each in busy]
            while self.due:
                self.due.pop()()
        return rows

    def teach(self, model, seconds):
        for _ in range(8):
            self.submit(*range(100, 108), model=model)
            self.drain(seconds=seconds)
        self.outcomes.clear()

    def held(self):
        return sorted(key for worker in self.workers if not worker.killed for key, _ in worker.sessions.values())

    def codes(self):
        return {n: outcome.code for n, outcome in self.outcomes.items() if isinstance(outcome, GraphferryError)}


def quick(rows):
    return 0.00002
