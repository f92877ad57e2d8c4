"""Whether merging pays, on a machine whose speed changes."""

import pytest

from engine.pool.pace import Pace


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
    assert merged_share(Pace(), 0.9, in_spells) > 0.95
    assert merged_share(Pace(), 1.1, in_spells) < 0.05


@pytest.mark.parametrize("before, after", [(0.9, 1.1), (1.1, 0.9)])
def test_a_lasting_change_does(before, after):
    merged_share(pace := Pace(), before, in_spells)
    merged_share(pace, after, in_spells)
    assert pace.merging_pays == (after < 1)


def test_lone_runs_are_rarer_where_they_cost_more_and_still_turn_the_verdict():
    merged_share(pace := Pace(), 1 / 8, in_spells)
    assert 1 / 600 < 1 - merged_share(pace, 1 / 8, in_spells, 10_000) < 1 / 400
    merged_share(pace, 1.1, in_spells, 5000)
    assert not pace.merging_pays
