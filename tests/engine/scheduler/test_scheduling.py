"""The order of requests, batching, and what stays loaded."""

import numpy as np
import pytest

from engine.backends.base import BACKENDS
from engine.errors import Code, GraphferryError
from engine.scheduler.types import InferResult
from engine.scheduler.workers import RunResult
from tests.engine.scheduler.rig import BATCHABLE, CRASHED, KILLED, MB, PLAIN, Recorder, fast, model

PYTORCH_MB = BACKENDS["torch"].base_cpu_memory // MB


def test_a_slow_request_goes_to_an_idle_worker_and_never_waits_at_a_busy_one(rig):
    pool = rig()
    pool.submit(1, 2, 3)
    assert [worker.running() for worker in pool.workers] == [[[1]], [[2]]]
    pool.finish(pool.workers[1])
    assert (pool.workers[1].running(), list(pool.outcomes)) == ([[3]], [2])


def test_fast_requests_that_cannot_be_batched_travel_together(rig):
    pool = rig()
    pool.warm_up(PLAIN, fast)
    pool.submit(1, 2, 3, 4)
    assert [worker.running() for worker in pool.workers] == [[[1], [2]], [[3], [4]]]


def test_the_slower_a_model_is_the_fewer_runs_share_a_dispatch(rig):
    def dispatched(seconds):
        pool = rig(1)
        pool.warm_up(PLAIN, lambda rows: seconds)
        pool.submit(*range(1, 100))
        return len(pool.workers[0].running())

    assert 99 > dispatched(0.00001) > dispatched(0.01) > dispatched(1) == 1


def test_what_has_queued_is_batched_by_layout_and_a_lone_request_does_not_wait(rig):
    pool = rig(1)
    pool.warm_up(BATCHABLE, fast)
    (worker,) = pool.workers
    pool.submit(1, model=BATCHABLE)
    assert worker.running() == [[1]]
    for number, shape in ((2, (2, 1)), (3, (1, 5)), (4, (0, 1)), (5, (3, 1))):
        pool.submit(number, model=BATCHABLE, shape=shape)
    pool.finish(worker, seconds=fast)
    assert worker.running() == [[2, 2, 5, 5, 5]]
    assert pool.drain(seconds=fast) == [5, 1, 0]
    assert {n: outcome.outputs["y"].tolist() for n, outcome in pool.outcomes.items()} == {
        1: [[-1]], 2: [[-2]] * 2, 3: [[-3] * 5], 4: [], 5: [[-5]] * 3,
    }  # fmt: skip


def test_one_bad_request_fails_alone(rig):
    pool = rig(1)
    pool.warm_up(BATCHABLE, fast)
    pool.submit(1, 0, 2, model=BATCHABLE)
    assert pool.drain(seconds=fast) == [3, 1, 1, 1]
    assert (pool.codes(), sorted(pool.outcomes)) == ({0: Code.MODEL_FAILED}, [0, 1, 2])


def test_a_batched_result_with_other_rows_is_never_shared_out(rig):
    pool = rig(1)
    pool.warm_up(BATCHABLE, fast)
    (worker,) = pool.workers
    pool.submit(1, 2, model=BATCHABLE)
    worker.slots[0].clear()
    pool.scheduler.on_result(worker, 0, RunResult(InferResult({"y": np.ones((3, 1))}, "cpu")))
    assert (pool.outcomes, worker.running()) == ({}, [[1], [2]])


@pytest.mark.parametrize(
    ("seconds", "rows"), [(lambda n: 0.004 + 0.008 * n, [4, 4]), (lambda n: 0.01 * n**1.1, [1] * 8)]
)
def test_requests_are_batched_only_where_that_pays_and_then_shared_between_workers(rig, seconds, rows):
    pool = rig()
    pool.warm_up(BATCHABLE, seconds)
    pool.submit(*range(1, 9), model=BATCHABLE)
    assert pool.drain(seconds=seconds) == rows


def test_fast_requests_go_to_an_idle_worker_while_another_runs_their_model(rig):
    pool = rig()
    pool.warm_up(BATCHABLE, fast)
    for numbers in (range(1, 21), range(21, 41)):
        pool.submit(*numbers, model=BATCHABLE)
    assert [worker.running() for worker in pool.workers] == [[list(range(1, 21))], [list(range(21, 41))]]


def test_a_lone_slow_request_gets_every_core_and_many_one_each(rig):
    pool = rig()
    pool.warm_up(PLAIN, lambda rows: 0.05)
    for numbers, threads in (([1], [2]), ([2, 3], [1, 1])):
        pool.submit(*numbers)
        assert [session[1] for worker in pool.workers for session, _ in worker.slots[0]] == threads
        pool.drain()


def test_a_fast_model_overtakes_a_slow_one(rig):
    pool, slow = rig(1), model("slow")
    pool.warm_up(PLAIN, fast)
    pool.warm_up(slow, lambda rows: 2)
    pool.submit(1, 2, 3, model=slow)
    for number in (4, 5):
        pool.submit(number)
        pool.finish(pool.workers[0], 1, fast)
    assert list(pool.outcomes) == [4, 5]


def test_a_fast_model_overtakes_where_it_is_loaded_if_there_is_no_room_for_a_copy(rig):
    pool = rig(memory_mb=100)
    slow, between, rapid = (model(key, 30 * MB) for key in ("slow", "between", "rapid"))
    for each in (slow, between, rapid):
        pool.submit(1, model=each)
        pool.drain(seconds=fast)
    pool.submit(2, model=slow)
    pool.now += 1
    pool.submit(3, model=rapid)
    assert (pool.workers[0].running(0), pool.workers[0].running(1)) == ([[2]], [[3]])


def test_models_of_like_speed_take_turns(rig):
    pool, other = rig(1), model("other")
    for each in (PLAIN, other):
        pool.warm_up(each, lambda rows: 0.5)
    pool.submit(*range(1, 20))
    pool.submit(21, 22, model=other)
    pool.drain()
    assert {21, 22} <= set(list(pool.outcomes)[:6])


def test_a_request_that_was_expected_to_be_slow_costs_other_models_no_turn(rig):
    pool, other = rig(), model("other")
    for each in (PLAIN, other):
        pool.warm_up(each, lambda rows: 0.5)
    pool.submit(1, shape=(1000, 1))
    pool.submit(*range(2, 20))
    for worker in pool.workers:
        pool.finish(worker)
    pool.submit(21, model=other)
    pool.drain()
    assert 21 in list(pool.outcomes)[:8]


def test_the_queue_is_bounded_and_one_model_cannot_fill_it_against_the_others(rig):
    pool = rig(1, max_queue=3, max_queue_mb=1)
    pool.submit(1, 2)
    with pytest.raises(GraphferryError, match="--max-queue-mb"):
        pool.submit(3, shape=(MB, 1))
    with pytest.raises(GraphferryError, match="3 requests"):
        pool.submit(4, 5, 6)
    pool.submit(7, model=model("other"))
    pool.drain()
    assert (pool.codes(), sorted(pool.outcomes)) == ({5: Code.OVERLOADED}, [1, 2, 4, 5, 7])


def test_a_queue_is_bounded_by_its_expected_wait_and_a_burst_may_be_longer(rig):
    def longest(seconds, pause, flag="--max-queue-seconds"):
        pool = rig(max_queue=1000, max_queue_seconds=5)
        pool.warm_up(PLAIN, lambda rows: seconds)
        pool.submit(1, 2, 3)
        pool.now += pause
        with pytest.raises(GraphferryError, match=flag):
            pool.submit(*range(4, 1100))
        backlog = pool.scheduler.backlog
        pool.submit(1100, model=model("other"))
        return backlog

    assert longest(0.002, 60, "--max-queue ") == 1000
    assert longest(0.02, 60) * 0.02 / 2 == pytest.approx(5, abs=0.02)  # two workers
    assert longest(0.2, 0) > longest(0.2, 60)
    assert longest(9, 60) == longest(90, 60) > 32  # a few dozen clients are never refused


def test_the_expected_wait_is_that_of_the_whole_queue_and_not_of_its_first_request(rig):
    def queue_behind(first_rows, rows):
        pool = rig(1)
        pool.warm_up(PLAIN, lambda rows: 0.002 * rows)
        pool.submit(1)
        pool.submit(2, shape=(first_rows, 1))
        pool.submit(*range(3, 300), shape=(rows, 1))

    queue_behind(500, 1)
    with pytest.raises(GraphferryError, match="--max-queue-seconds"):
        queue_behind(1, 500)


def test_requests_that_are_cancelled_or_late_leave_the_queue(rig):
    pool = rig(1, queue_timeout=10)
    _, gone, _ = pool.submit(1, 2, 3)
    pool.submit(4, timeout=1)
    pool.scheduler.cancel(gone)
    for pool.now, late in ((0.9, []), (1.1, [4]), (10.1, [4, 3])):
        pool.scheduler.tick()
        assert pool.codes() == dict.fromkeys(late, Code.TIMEOUT)
    assert pool.drain() == [1]


def test_a_request_on_a_killed_worker_gets_one_more_try(rig):
    pool = rig()
    first, second = pool.workers
    pool.submit(1)
    pool.scheduler.remove_worker(first, KILLED)
    assert (second.running(), pool.outcomes) == ([[1]], {})
    pool.scheduler.remove_worker(second, KILLED)
    assert pool.codes() == {1: Code.WORKER_CRASHED}


def test_a_crash_among_several_requests_blames_none_until_each_has_run_alone(rig):
    pool = rig()
    pool.warm_up(BATCHABLE, fast)
    first, second = pool.workers
    pool.submit(1, 2, 3, model=BATCHABLE)
    pool.scheduler.remove_worker(first, CRASHED)
    assert (second.running(), pool.outcomes) == ([[1]], {})
    pool.finish(second)
    pool.scheduler.remove_worker(second, CRASHED)
    assert (pool.codes(), list(pool.outcomes)) == ({2: Code.MODEL_FAILED}, [1, 2])


def test_an_overdue_run_fails_and_the_one_beside_it_is_tried_again(rig):
    pool = rig(1, run_timeout=10)
    (worker,) = pool.workers
    pool.submit(1)
    pool.now = 9
    pool.submit(2, model=model("beside"))
    assert worker.running(1) == [[2]]
    pool.now = 11
    pool.scheduler.tick()
    assert (worker.killed, pool.codes()) == (True, {1: Code.LIMIT_EXCEEDED})
    pool.scheduler.remove_worker(worker, KILLED)
    pool.scheduler.add_worker(replacement := Recorder())
    assert replacement.running() == [[2]]


def test_the_least_recently_used_model_makes_room(rig):
    pool = rig(1, memory_mb=100)
    for key in "abacad":
        pool.submit(1, model=model(key, 30 * MB))
        pool.drain()
    assert pool.held() == ["a", "c", "d"]
    pool.submit(1, model=model("small on disk", MB))
    pool.drain(load_bytes=60 * MB)
    assert pool.held() == ["d", "small on disk"]
    pool.submit(2, model=model("past the budget", 500 * MB))
    pool.drain()
    assert (pool.held(), pool.codes()) == (["past the budget"], {})


def test_winograd_weights_count_against_the_budget(rig):
    pool = rig(1, memory_mb=100)
    for key in "abc":
        pool.submit(1, model=model(key, 20 * MB)._replace(winograd_size=20 * MB))
        pool.drain()
    assert pool.held() == ["b", "c"]


def test_a_worker_makes_room_before_it_reaches_its_own_limit(rig):
    pool = rig(1, process_memory_mb=150)
    for key in "abcdefgh":
        pool.submit(1, model=model(key, 30 * MB))
        pool.drain()
        assert key in pool.held() and 30 * len(pool.held()) < 150
    assert len(pool.held()) > 1


def test_a_huge_model_is_loaded_once_with_every_core(rig):
    pool = rig(memory_mb=100_000)
    pool.submit(1, 2, 3, model=model("huge", 2500 * MB))
    assert pool.drain() == [1, 1, 1]
    assert [list(worker.sessions.values()) for worker in pool.workers] == [[("huge", 2)], []]


@pytest.mark.parametrize("megabytes, seconds", [(800, 0.1), (1024, 0.02), (1024, 0.25), (8000, 2)])
def test_a_large_model_is_batched(rig, megabytes, seconds):
    pool, large = rig(memory_mb=100_000), model("large", megabytes * MB, batchable=True)
    for _ in range(3):
        pool.warm_up(large, lambda rows: seconds * (1 + rows / 100))
    pool.submit(*range(1, 9), model=large)
    assert len(pool.drain(seconds=lambda rows: seconds)) <= 3


def test_with_batching_off_a_model_has_the_same_threads_under_any_load(rig):
    pool = rig(memory_mb=100)
    pool.submit(1, model=(slow := model("slow", 60 * MB)))
    pool.drain()
    for numbers in ([2], [3, 4, 5]):
        pool.submit(*numbers, model=slow._replace(repeatable=True))
        assert {threads for worker in pool.workers for _, threads in worker.sessions.values()} == {1}
        pool.drain()


def test_the_queue_of_a_replaced_build_is_served_and_can_be_cancelled_and_then_it_goes(rig):
    pool = rig(1)
    _, gone, _ = pool.submit(1, 2, 3)
    pool.scheduler.unload(PLAIN, for_good=True)
    pool.scheduler.tick()
    pool.scheduler.cancel(gone)
    assert (pool.drain(), list(pool.outcomes)) == ([1, 1], [1, 3])
    pool.scheduler.tick()
    assert (pool.held(), pool.scheduler.stats(PLAIN).rows) == ([], 0)


def test_pytorch_workers_are_as_many_as_fit_in_memory_even_when_all_are_wanted_at_once(rig):
    pool, fitting = rig(1, memory_mb=2000), 2000 // (200 + PYTORCH_MB)
    for number in range(1, fitting + 4):
        pool.submit(number, model=model(str(number), 200 * MB, runtime="torch"))
    assert len(pool.held()) == fitting
    pool.now += 30
    pool.scheduler.tick()
    assert len(pool.held()) == fitting + 1  # so that none starves
    pool.drain()
    assert (len(pool.held()), len(pool.outcomes), pool.codes()) == (fitting, fitting + 3, {})
    pool.submit(99, model=model("past the budget", 3000 * MB, runtime="torch"))
    assert pool.held() == ["past the budget"]


@pytest.mark.parametrize("limit", [{"torch_workers": 2}, {"memory_mb": 2 * PYTORCH_MB + 1}])
def test_pytorch_workers_are_bounded_and_leave_when_idle(rig, limit):
    pool = rig(1, torch_idle=60, **limit)
    for key in "abac":
        pool.submit(1, 2, model=model(key, runtime="torch"))
        pool.drain()
    assert (pool.held(), len(pool.workers)) == (["a", "c"], 4)
    pool.now += 61
    pool.scheduler.tick()
    assert pool.held() == []
