"""The policy, with recordings that are plain Python."""

import numpy as np
import pytest

from engine.backends.cuda.cuda_graphs import GraphCache
from engine.errors import Code, DeviceLostError, GraphferryError, OutOfMemoryError

RANDOM = np.random.default_rng(0)


def model(feed):
    if (feed["x"] > 100).any():
        raise (
            OutOfMemoryError("full") if (feed["x"] > 1000).any() else GraphferryError(Code.MODEL_FAILED, "too large")
        )
    return {"y": feed["x"] * feed["k"]}


def inputs(rows=1, width=2, k=2.0):
    return {"x": RANDOM.normal(size=(rows, width)), "k": np.full((rows, 1), k)}


class Subject:
    def __init__(self, replay_of=lambda feed: model, pads=True):
        def record(feed, _results):
            self.recorded.append(feed["x"].shape)
            return replay_of(feed)

        self.recorded, self.graph_cache = [], GraphCache(model, record, pads=pads)

    def check(self, *feeds):
        for feed in feeds:
            np.testing.assert_array_equal(self.graph_cache.run(feed)["y"], model(feed)["y"], strict=True)
        return self


def test_rows_are_padded_to_a_few_sizes():
    subject = Subject().check(*(inputs(rows) for _ in range(5) for rows in range(20)))
    assert sorted(subject.recorded) == [(size, 2) for size in (1, 2, 4, 8, 16)] and subject.graph_cache.replayed > 50


def test_rows_are_not_padded_unless_they_are_independent_and_as_many_in_each_input():
    assert Subject(pads=False).check(*(inputs(3) for _ in range(5))).recorded == [(3, 2)]
    assert Subject().check(*(inputs(3) | {"k": np.ones((1, 1))} for _ in range(5))).recorded == [(3, 2)]


def test_a_value_that_the_recording_baked_in_is_noticed_when_it_first_changes():
    subject = Subject(lambda recorded: lambda feed: model(feed | {"k": recorded["k"]}))
    assert subject.check(*(inputs() for _ in range(8))).graph_cache.replayed == 4
    assert subject.check(*(inputs(k=3.0) for _ in range(8))).graph_cache.replayed == 4 and len(subject.recorded) == 1


def test_the_same_request_is_replayed_since_that_is_what_matched():
    assert Subject().check(*[inputs()] * 8).graph_cache.replayed == 5


def fails(_feed):
    raise GraphferryError(Code.MODEL_FAILED, "capture failed")


@pytest.mark.parametrize("replay_of", [fails, lambda _: fails, lambda _: lambda feed: {"y": feed["x"]}])
def test_failed_recordings_leave_plain_calls_and_are_soon_given_up(replay_of):
    subject = Subject(replay_of).check(*(inputs(width=width) for width in range(1, 9) for _ in range(5)))
    assert (len(subject.recorded), subject.graph_cache.replayed) == (3, 0)


def test_a_recording_that_is_put_off_is_tried_again_much_later():
    answers = iter([None, model])
    assert Subject(lambda _: next(answers)).check(*(inputs() for _ in range(109))).graph_cache.replayed == 2


def test_the_cache_is_bounded_and_only_idle_recordings_give_way():
    subject = Subject().check(*(inputs(width=width) for _ in range(10) for width in range(1, 31)))
    assert len(subject.recorded) == 8
    assert subject.check(*(inputs(width=99) for _ in range(1010))).recorded[8:] == [(1, 99)]


def test_a_bad_input_gets_the_plain_error_and_running_out_of_memory_drops_the_recordings():
    subject = Subject().check(*(inputs() for _ in range(5)))
    with pytest.raises(GraphferryError, match="too large"):
        subject.graph_cache.run(inputs() | {"x": np.full((1, 2), 200.0)})
    assert len(subject.check(*(inputs() for _ in range(5))).recorded) == 1
    with pytest.raises(OutOfMemoryError):
        subject.graph_cache.run(inputs() | {"x": np.full((1, 2), 2000.0)})
    assert len(subject.check(*(inputs() for _ in range(5))).recorded) == 2


def test_a_lost_device_is_never_hidden():
    def lost(_feed):
        raise DeviceLostError("gone")

    with pytest.raises(DeviceLostError):
        Subject(lost).check(*(inputs() for _ in range(3)))
