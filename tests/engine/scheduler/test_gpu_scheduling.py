"""Placement and recovery on several GPUs, which the scheduler knows only by their names and free memory."""

import numpy as np

from engine.errors import Code, GraphferryError
from engine.scheduler.types import PendingRequest
from tests.engine.scheduler.rig import BATCHABLE, MB, PLAIN, Recorder, model


def gpus(*free_mb):
    return [Recorder(device=f"cuda:{n}", free_memory=free * MB) for n, free in enumerate(free_mb)]


def keys(worker):
    return sorted(key for key, _ in worker.sessions.values())


def run(pool, key, size_mb, **how):
    """The GPU has that much less free afterwards."""
    pool.submit(1, model=model(key, size_mb * MB))
    (worker,) = (each for each in pool.workers if each.slots[0])
    worker.free_memory -= size_mb * MB
    pool.drain(**how)


def milliseconds(rows):
    return 0.005


def test_a_model_goes_to_the_gpu_with_most_room_and_its_requests_follow(rig):
    pool = rig(gpus(500, 1000))
    for key in "abc":
        run(pool, key, 300)
    assert [keys(worker) for worker in pool.workers] == [["c"], ["a", "b"]]
    pool.submit(2, model=model("c", 300 * MB))
    pool.submit(3, model=model("b", 300 * MB))
    assert [worker.running() for worker in pool.workers] == [[[2]], [[3]]]
    state = pool.scheduler.snapshot().devices["cuda:1"]
    assert (state.sessions, state.busy_workers, state.memory // MB, state.usage.runs) == (2, 1, 600, 2)


def test_memory_that_another_program_takes_is_noticed(rig):
    pool = rig(gpus(1000))
    run(pool, "a", 300)
    pool.workers[0].free_memory -= 350 * MB
    run(pool, "b", 300)
    assert pool.held() == ["b"]


def test_a_worker_keeps_within_its_own_limit(rig):
    pool = rig(gpus(80_000), gpu_memory_mb=12_000)
    for key in "abc":
        run(pool, key, 5000)
    assert pool.held() == ["b", "c"]


def test_a_model_is_copied_to_another_gpu_only_once_it_is_busy(rig):
    pool, large = rig(gpus(8000, 8000)), model("large", 100 * MB)
    for _ in range(5):
        pool.submit(1, 2, model=large)
        pool.drain(seconds=milliseconds)
    assert pool.held() == ["large"]
    for _ in range(100):
        pool.submit(1, 2, model=large)
        pool.drain(seconds=milliseconds)
    pool.submit(1, 2, model=large)
    assert [worker.running() for worker in pool.workers] == [[[1]], [[2]]]


def test_the_next_run_travels_while_a_gpu_computes(rig):
    pool = rig(gpus(1000))
    pool.warm_up(PLAIN, milliseconds)
    pool.submit(1, 2, 3)
    (worker,) = pool.workers
    assert (worker.running(0), worker.running(1)) == ([[1]], [[2]])
    pool.scheduler.unload(PLAIN, for_good=False)
    pool.finish(worker, 0, milliseconds)
    assert pool.held() == ["model"]  # the second slot still needs it
    pool.drain(seconds=milliseconds)
    assert (sorted(pool.outcomes), pool.codes()) == ([1, 2, 3], {})


def test_out_of_memory_first_evicts_other_models_on_that_gpu_alone(rig):
    pool = rig(gpus(1000, 900))
    for key in "abc":
        run(pool, key, 200)
    pool.submit(2, model=model("c", 200 * MB))
    assert pool.drain(fits=lambda worker, rows: len(worker.sessions) == 1) == [-1, 1]
    assert ([keys(worker) for worker in pool.workers], pool.codes()) == ([["c"], ["b"]], {})
    assert pool.scheduler.snapshot().devices["cuda:0"].usage.out_of_memory == 1


def test_a_batched_run_that_does_not_fit_is_split_and_later_ones_stay_smaller(rig):
    pool = rig(gpus(1000))
    pool.warm_up(BATCHABLE, milliseconds)
    for runs in ([-8, 4, 4], [4, 4]):
        pool.submit(*range(1, 9), model=BATCHABLE)
        assert pool.drain(seconds=milliseconds, fits=lambda worker, rows: rows <= 4) == runs
        assert {n: outcome.outputs["y"].item() for n, outcome in pool.outcomes.items()} == {n: -n for n in range(1, 9)}


def test_one_request_that_does_not_fit_runs_in_parts_if_its_rows_are_independent(rig):
    pool, answers, x = rig(gpus(1000)), [], np.arange(1, 12).reshape(11, 1)
    pool.scheduler.submit(PendingRequest(BATCHABLE, {"x": x}, None, answers.append))
    pool.submit()
    assert pool.drain(fits=lambda worker, rows: rows <= 3) == [-11, -5, 2, 3, -6, 3, 3]
    np.testing.assert_array_equal(answers[0].outputs["y"], -x)
    pool.submit(1, model=PLAIN, shape=(11, 1))
    assert pool.drain(fits=lambda worker, rows: rows <= 3) == [-11, -11]
    assert pool.codes() == {1: Code.LIMIT_EXCEEDED}


def test_a_row_that_can_never_fit_ends_its_request_early(rig):
    pool = rig(gpus(1000))
    pool.submit(1, model=BATCHABLE, shape=(16, 1))
    assert pool.drain(fits=lambda worker, rows: False) == [-16, -8, -4, -2, -1]
    assert pool.codes() == {1: Code.LIMIT_EXCEEDED}


def test_a_lost_machine_is_no_request_s_fault(rig):
    pool = rig([Recorder(host=name) for name in "abcde"], quarantine_after=1)
    pool.submit(1)
    for _ in range(4):
        (worker,) = (each for each in pool.workers if each.slots[0])
        worker.slots[0].clear()
        pool.scheduler.remove_worker(worker, GraphferryError(Code.DEVICE_UNAVAILABLE, "gone"))
    assert (pool.drain(), pool.codes(), len(pool.scheduler.snapshot().devices)) == ([1], {}, 1)
