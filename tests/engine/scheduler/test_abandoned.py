"""Runs that nobody waits for. test_back_ends.py has the same against servers."""

import asyncio
import socket

import numpy as np
import pytest

from engine.errors import Code, GraphferryError, OutOfMemoryError
from engine.pool.remote import Relay, RemotePool
from engine.scheduler.types import PendingRequest
from engine.scheduler.workers import RunResult
from tests.engine.scheduler.rig import KILLED, MERGEABLE, PLAIN, Recorder, Rig, model, quick

STOPPED = RunResult(GraphferryError(Code.MODEL_FAILED, "stopped"))


def answer(pool, worker, report):
    worker.lanes[0].popleft()
    pool.scheduler.finished(worker, 0, report)


def test_only_the_abandoned_run_of_a_trip_is_stopped(rig):
    pool = rig(1)
    pool.teach(PLAIN, quick)
    pool.scheduler.cancel(pool.submit(1, 2, 3, 4)[1])
    for _ in range(2):
        pool.scheduler.tick()
    assert pool.workers[0].cancelled == [[2]]


def test_a_merged_run_is_stopped_only_once_it_is_late_and_the_other_callers_are_answered(rig):
    pool = rig(1)
    (worker,) = pool.workers
    pool.teach(MERGEABLE, quick)
    pool.scheduler.cancel(pool.submit(1, 2, 3, model=MERGEABLE)[1])
    for pause, cancelled in ((0.1, []), (2, [[1, 2, 3]])):
        pool.now += pause
        pool.scheduler.tick()
        assert worker.cancelled == cancelled
    answer(pool, worker, STOPPED)
    assert (pool.drain(), pool.codes(), list(pool.outcomes)) == ([1, 1], {}, [1, 3])


def test_workers_that_end_to_stop_a_run_fail_nobody_and_the_run_beside_it_is_soon_left_alone(rig):
    pool, endless = rig(1, quarantine_after=1), model("endless")
    pool.submit(1)
    for number in (2, 3):
        pool.now += 1
        pool.scheduler.cancel(*pool.submit(number, model=endless))
        pool.scheduler.tick()
        worker = pool.workers.pop()
        assert worker.cancelled == [[number]]
        pool.scheduler.left(worker, KILLED)
        pool.workers.append(Recorder())
        pool.scheduler.joined(pool.workers[0])
    pool.now += 1
    pool.submit(4, model=endless)
    assert (pool.workers[0].running(0), pool.workers[0].running(1)) == ([[1]], [])
    pool.drain()
    assert (pool.codes(), list(pool.outcomes)) == ({}, [1, 4])


def test_a_half_of_an_abandoned_request_is_stopped(rig):
    pool = rig(1)
    (worker,), (whole,) = pool.workers, pool.submit(1, model=MERGEABLE, shape=(4, 1))
    answer(pool, worker, RunResult(OutOfMemoryError("full"), short_of_memory=True))
    pool.scheduler.cancel(whole)
    pool.scheduler.tick()
    assert worker.cancelled == [[1, 1]]


def test_a_deleted_model_s_requests_fail_unless_they_are_about_to_end(rig):
    pool = rig()
    pool.submit(1, 2, 3)
    pool.scheduler.revoke(PLAIN)
    pool.finish(pool.workers[0], seconds=quick)
    pool.now += 2
    pool.scheduler.tick()
    assert (list(pool.outcomes), pool.codes()) == ([3, 1, 2], dict.fromkeys((2, 3), Code.MODEL_NOT_FOUND))
    assert pool.workers[1].cancelled == [[2]]
    answer(pool, pool.workers[1], STOPPED)
    assert pool.held() == []


@pytest.mark.parametrize("staying", [[], [3]])
def test_requests_that_a_further_front_has_merged_can_be_abandoned(staying, monkeypatch):
    monkeypatch.setattr("engine.pool.remote._GRACE_SECONDS", 0)
    pool, answered = Rig(1), []
    (worker,) = pool.workers
    pool.teach(MERGEABLE, quick)

    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.001)
                pool.scheduler.tick()

    async def scenario():
        ours, theirs = socket.socketpair()
        front = RemotePool(ours, lambda: None)
        Relay(theirs, pool.scheduler, lambda: None)
        first, *jobs = (PendingRequest(MERGEABLE, {"x": np.full((1, 1), n)}, None, lambda _, n=n: answered.append(n)) for n in (1, 2, 3))  # fmt: skip
        front.submit(first)
        await until(worker.running)
        pool.finish(worker, seconds=quick)
        await until(lambda: answered)
        for job in jobs:
            front.submit(job)
        await until(worker.running)
        for job in jobs[: len(jobs) - len(staying)]:
            front.cancel(job)
        await until(lambda: worker.cancelled == [[2, 3]])
        answer(pool, worker, STOPPED)
        await until(lambda: pool.drain(seconds=quick) == [] and answered == [1, *staying])

    asyncio.run(scenario())
