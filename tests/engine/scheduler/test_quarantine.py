import pytest

from engine.errors import Code, GraphferryError
from tests.engine.scheduler.rig import CRASHED, KILLED, PLAIN, Recorder, model


def end_worker(pool, error):
    pool.scheduler.remove_worker(pool.workers.pop(), error)
    pool.workers.append(Recorder())
    pool.scheduler.add_worker(pool.workers[-1])


def test_a_model_that_keeps_crashing_is_quarantined_for_a_while_with_the_reason(rig):
    pool = rig(1, quarantine_seconds=60)
    pool.submit(1, 2, 3, 4, 5)
    end_worker(pool, CRASHED)
    pool.finish(pool.workers[0])
    end_worker(pool, CRASHED)
    end_worker(pool, CRASHED)
    assert pool.codes() == dict.fromkeys((1, 3, 4), Code.MODEL_FAILED) | {5: Code.MODEL_QUARANTINED}
    with pytest.raises(GraphferryError, match=r"60 s more.*The last time: gone"):
        pool.submit(6)
    pool.submit(7, model=model("other"))
    snapshot = pool.scheduler.snapshot()
    assert (pool.drain(), snapshot.quarantined, snapshot.devices["cpu"].usage.restarts) == ([1], 1, 3)
    pool.now += 60
    pool.scheduler.tick()
    pool.submit(8)
    assert pool.drain() == [1]


def test_kills_from_outside_count_only_while_the_model_never_answers(rig):
    pool = rig(1)
    for answers in (True, True, True, False, False, False):
        pool.submit(1)
        end_worker(pool, KILLED)
        end_worker(pool, KILLED)
        if answers:
            pool.submit(2)
            pool.drain()
    with pytest.raises(GraphferryError, match="set aside"):
        pool.submit(3)
    pool.scheduler.unload(PLAIN, for_good=False)
    pool.submit(4)
    assert pool.drain() == [1]


def test_crashes_that_are_far_apart_do_not_add_up(rig):
    pool = rig(1, quarantine_seconds=60)
    for number in range(1, 6):
        pool.submit(number)
        end_worker(pool, CRASHED)
        pool.now += 31
    assert set(pool.codes().values()) == {Code.MODEL_FAILED}
