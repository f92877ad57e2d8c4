"""Whether merging pays, on a machine whose speed changes."""

import pytest

from engine.scheduler.batch_policy import BatchPolicy


def merged_share(pace, merged_cost, speed, runs=1000):
    choices = []
    for number in range(runs):
        choices.append(merged := pace.should_merge())
        rows = 4 if merged else 1
        pace.record(0.03 * speed(number) * rows * (merged_cost if merged else 1), rows, merged=merged, comparable=True)
    return sum(choices) / runs


def in_spells(number):
    return 1.4 if number // 50 % 2 else 1


def test_a_slow_spell_does_not_turn_the_verdict():
    assert merged_share(BatchPolicy(), 0.9, in_spells) > 0.95
    assert merged_share(BatchPolicy(), 1.1, in_spells) < 0.05


@pytest.mark.parametrize("before, after", [(0.9, 1.1), (1.1, 0.9)])
def test_a_lasting_change_does(before, after):
    merged_share(pace := BatchPolicy(), before, in_spells)
    merged_share(pace, after, in_spells)
    assert pace.merging_pays == (after < 1)


@pytest.mark.parametrize("cost", [1 / 4, 4])
def test_the_way_that_lost_by_far_is_seldom_tried_and_can_still_win(cost):
    merged_share(pace := BatchPolicy(), cost, in_spells)
    share = merged_share(pace, cost, in_spells, 10_000)
    assert 1 / 1000 < min(share, 1 - share) < 1 / 500
    merged_share(pace, 1 / cost, in_spells, 10_000)
    assert pace.merging_pays == (cost > 1)


def test_a_verdict_from_cold_runs_is_soon_put_right():
    merged_share(pace := BatchPolicy(), 1.02, in_spells, 10)
    assert not pace.merging_pays
    merged_share(pace, 0.94, in_spells, 60)
    assert pace.merging_pays
