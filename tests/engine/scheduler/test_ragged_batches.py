"""Which requests of different lengths share a run or a message."""

import numpy as np
import pytest

from engine.errors import Code
from tests.engine.scheduler.rig import BATCHABLE, PLAIN, Recorder, fast

RAGGED, SMALL = BATCHABLE._replace(ragged=True, has_stages=True), BATCHABLE._replace(ragged=True)


def slow(count):
    return 0.01 + 0.001 * count


def warmed(rig, model=RAGGED, workers=1, seconds=slow):
    made = rig(workers)
    for _ in range(4):
        made.warm_up(model, seconds)
    return made


def queue_up(made, lengths, model=RAGGED, first=1):
    """Queues a request of each length behind a running one. Returns the shapes in each run of the next dispatch."""
    made.submit(99, model=model)
    for number, length in enumerate(lengths, first):
        made.submit(number, model=model, shape=(1, length))
    made.finish(made.workers[0], seconds=fast)
    return [[part.shape for part in x] if isinstance(x, list) else x.shape for _, x in made.workers[0].slots[0]]


def assert_answered(made, lengths):
    made.drain(seconds=slow)
    for number, length in enumerate(lengths, 1):
        np.testing.assert_array_equal(made.outcomes[number].outputs["y"], np.full((1, length), -number), strict=True)


@pytest.mark.parametrize(
    "model, lengths, run",
    [
        (RAGGED, [2, 3, 2, 1], [(2, 2), (1, 3), (1, 1)]),
        (RAGGED, [2, 2, 2], (3, 2)),
        (PLAIN._replace(ragged=True, has_stages=True), [2, 3, 2], [(1, 2), (1, 3), (1, 2)]),
    ],
)
def test_new_lengths_share_a_run_and_equal_ones_are_concatenated_if_rows_are_independent(rig, model, lengths, run):
    made = warmed(rig, model)
    assert queue_up(made, lengths, model) == [run]
    assert_answered(made, lengths)


def test_a_long_request_does_not_join_short_ones(rig):
    made = warmed(rig)
    assert queue_up(made, [2, 5000, 3]) == [[(1, 2), (1, 3)]]
    assert_answered(made, [2, 5000, 3])


def test_a_bad_request_fails_alone(rig):
    made = warmed(rig)
    assert queue_up(made, [1, 2, 3], first=0) == [[(1, 1), (1, 2), (1, 3)]]
    assert_answered(made, [2, 3])
    assert made.codes() == {0: Code.MODEL_FAILED}


def test_a_batch_that_runs_out_of_memory_is_halved(rig):
    made = warmed(rig)
    queue_up(made, [1, 2, 3, 4])
    assert made.drain(seconds=slow, fits=lambda _, count: count < 4) == [-4, 2, 1, 1]
    assert_answered(made, [1, 2, 3, 4])


def test_lengths_are_not_joined_where_that_is_slower_or_on_a_gpu(rig):
    for made in (warmed(rig, seconds=lambda count: 0.002 * count**2), warmed(rig, workers=[Recorder(device="cuda:0")])):
        assert not any(isinstance(run, list) for run in queue_up(made, [1, 2, 3]))
        assert_answered(made, [1, 2, 3])


def timed(rig, model=SMALL, workers=1):
    """It has seen lengths 1 to 3 run fast, and 4 slowly."""
    made = rig(workers)
    for length in [1, 2, 3, 4] * 32:
        made.submit(*range(100, 108), model=model, shape=(1, length))
        made.drain(seconds=slow if length == 4 else fast)
    made.outcomes.clear()
    return made


@pytest.mark.parametrize(
    "model, lengths, runs",
    [
        (SMALL, [2, 3, 2, 1, 3], [[(2, 2), (2, 3), (1, 1)]]),
        (SMALL, [2, 4, 5, 3], [[(1, 2), (1, 3)]]),
        (PLAIN._replace(ragged=True), [2, 2, 3], [[(1, 2), (1, 2), (1, 3)]]),
        (PLAIN._replace(ragged=True, repeatable=True), [2, 2], [[(1, 2), (1, 2)]]),
        (PLAIN._replace(ragged=True, unbounded=True), [2, 3], [(1, 2)]),
        (PLAIN, [2, 3], [(1, 2)]),
    ],
)
def test_requests_that_are_known_to_be_fast_share_a_message(rig, model, lengths, runs):
    made = timed(rig, model)
    assert queue_up(made, lengths, model) == runs
    assert_answered(made, lengths)


def test_requests_that_only_shared_a_message_are_not_counted_as_a_batch(rig):
    made = timed(rig, model := PLAIN._replace(ragged=True))
    assert made.scheduler.snapshot().batches == {1: made.scheduler.stats(model).succeeded.count} == {1: 4 * 32 * 8}


def test_a_shared_message_that_fails_is_sent_again_one_request_at_a_time(rig):
    made = timed(rig)
    queue_up(made, [1, 2, 3], SMALL, first=0)
    assert_answered(made, [2, 3])
    assert made.codes() == {0: Code.MODEL_FAILED}
    queue_up(made := timed(rig), [1, 2, 3], SMALL)
    assert made.drain(seconds=fast, fits=lambda _, count: count < 2) == [-3, 1, 1, 1]
    assert_answered(made, [1, 2, 3])


def test_requests_that_have_become_slow_stop_sharing_messages(rig):
    made = timed(rig)
    queue_up(made, [1, 2, 3], SMALL)
    assert_answered(made, [1, 2, 3])
    assert queue_up(made, [2, 3], SMALL) == [(1, 2)]


@pytest.mark.parametrize("before", [RAGGED, SMALL])
def test_a_request_sent_after_batching_is_turned_off_does_not_join_earlier_ones(rig, before):
    made = timed(rig, before)
    made.submit(99, model=before)
    made.submit(1, model=before, shape=(1, 2))
    made.submit(2, model=before._replace(batchable=False, repeatable=True, has_stages=False), shape=(1, 3))
    assert made.drain(seconds=fast) == [1, 1, 1]


def test_a_gpu_gets_no_ragged_message(rig):
    made = timed(rig, workers=[Recorder(device="cuda:0")])
    assert not any(isinstance(run, list) for run in queue_up(made, [1, 2, 3], SMALL))
