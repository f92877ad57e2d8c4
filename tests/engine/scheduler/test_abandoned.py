"""Runs that nobody waits for. tests/engine/pool/test_serving.py has the same against servers."""

import asyncio
import socket

import numpy as np
import pytest

from engine.errors import Code, GraphferryError, OutOfMemoryError
from engine.pool.remote import Relay, RemotePool
from engine.scheduler.types import PendingRequest
from engine.scheduler.workers import RunResult
from tests.engine.scheduler.rig import BATCHABLE, KILLED, PLAIN, Recorder, Rig, fast, model

STOPPED = RunResult(GraphferryError(Code.MODEL_FAILED, "stopped"))


def answer(pool, worker, result):
    worker.slots[0].popleft()
    pool.scheduler.on_result(worker, 0, result)


def test_only_the_abandoned_run_of_a_dispatch_is_stopped(rig):
    pool = rig(1)
    pool.warm_up(PLAIN, fast)
    pool.scheduler.cancel(pool.submit(1, 2, 3, 4)[1])
    for _ in range(2):
        pool.scheduler.tick()
    assert pool.workers[0].cancelled == [[2]]


def test_a_batched_run_is_stopped_only_once_it_is_late_and_the_other_callers_are_answered(rig):
    pool = rig(1)
    (worker,) = pool.workers
    pool.warm_up(BATCHABLE, fast)
    pool.scheduler.cancel(pool.submit(1, 2, 3, model=BATCHABLE)[1])
    for pause, cancelled in ((0.001, []), (30, [[1, 2, 3]])):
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
        pool.scheduler.remove_worker(worker, KILLED)
        pool.workers.append(Recorder())
        pool.scheduler.add_worker(pool.workers[0])
    pool.now += 1
    pool.submit(4, model=endless)
    assert (pool.workers[0].running(0), pool.workers[0].running(1)) == ([[1]], [])
    pool.drain()
    assert (pool.codes(), list(pool.outcomes)) == ({}, [1, 4])


def test_a_part_of_an_abandoned_request_is_stopped(rig):
    pool = rig(1)
    (worker,), (whole,) = pool.workers, pool.submit(1, model=BATCHABLE, shape=(4, 1))
    answer(pool, worker, RunResult(OutOfMemoryError("full"), out_of_memory=True))
    pool.scheduler.cancel(whole)
    pool.scheduler.tick()
    assert worker.cancelled == [[1, 1]]


def test_a_deleted_model_s_requests_fail_unless_they_are_about_to_end(rig):
    pool = rig()
    pool.submit(1, 2, 3)
    pool.scheduler.revoke(PLAIN)
    pool.finish(pool.workers[0], seconds=fast)
    pool.now += 30
    pool.scheduler.tick()
    assert (list(pool.outcomes), pool.codes()) == ([3, 1, 2], dict.fromkeys((2, 3), Code.MODEL_NOT_FOUND))
    assert pool.workers[1].cancelled == [[2]]
    answer(pool, pool.workers[1], STOPPED)
    assert pool.held() == []


@pytest.mark.parametrize("staying", [[], [3]])
def test_requests_that_another_frontend_has_batched_can_be_abandoned(staying, monkeypatch):
    monkeypatch.setattr("engine.pool.remote._GRACE_SECONDS", 0)
    pool, answered = Rig(1), []
    (worker,) = pool.workers
    pool.warm_up(BATCHABLE, fast)

    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.001)
                pool.scheduler.tick()

    async def scenario():
        ours, theirs = socket.socketpair()
        frontend = RemotePool(ours, lambda: None)
        Relay(theirs, pool.scheduler, lambda: None)
        first, *requests = (PendingRequest(BATCHABLE, {"x": np.full((1, 1), n)}, None, lambda _, n=n: answered.append(n)) for n in (1, 2, 3))  # fmt: skip
        frontend.submit(first)
        await until(worker.running)
        pool.finish(worker, seconds=fast)
        await until(lambda: answered)
        for request in requests:
            frontend.submit(request)
        await until(worker.running)
        for request in requests[: len(requests) - len(staying)]:
            frontend.cancel(request)
        await until(lambda: worker.cancelled == [[2, 3]])
        answer(pool, worker, STOPPED)
        await until(lambda: pool.drain(seconds=fast) == [] and answered == [1, *staying])

    asyncio.run(scenario())


def test_deleting_a_model_stops_the_runs_on_a_build_that_was_replaced(rig):
    pool, replaced, current, other = rig(), model("m/build-1"), model("m/build-2"), model("other/build-1")
    for number, each in enumerate((replaced, other, replaced), 1):
        pool.submit(number, model=each)
    pool.scheduler.unload(replaced, for_good=True)
    pool.scheduler.revoke(current)
    pool.now += 30
    pool.scheduler.tick()
    assert pool.codes() == dict.fromkeys((1, 3), Code.MODEL_NOT_FOUND)
    assert [worker.cancelled for worker in pool.workers] == [[[1]], []]
