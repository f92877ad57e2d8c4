"""Whether batching pays, on a machine whose speed changes."""

import pytest

from engine.scheduler.batching import BatchPolicy


def batched_share(policy, batched_cost, speed, runs=1000):
    choices = []
    for number in range(runs):
        choices.append(batched := policy.should_batch())
        rows = 4 if batched else 1
        policy.record(
            0.03 * speed(number) * rows * (batched_cost if batched else 1), rows, batched=batched, comparable=True
        )
    return sum(choices) / runs


def in_spells(number):
    return 1.4 if number // 50 % 2 else 1


def test_a_slow_spell_does_not_turn_the_verdict():
    assert batched_share(BatchPolicy(), 0.9, in_spells) > 0.95
    assert batched_share(BatchPolicy(), 1.1, in_spells) < 0.05


@pytest.mark.parametrize("before, after", [(0.9, 1.1), (1.1, 0.9)])
def test_a_lasting_change_does(before, after):
    batched_share(policy := BatchPolicy(), before, in_spells)
    batched_share(policy, after, in_spells)
    assert policy.batching_pays == (after < 1)


@pytest.mark.parametrize("cost", [1 / 4, 4])
def test_the_choice_that_lost_by_far_is_seldom_tried_and_can_still_win(cost):
    batched_share(policy := BatchPolicy(), cost, in_spells)
    share = batched_share(policy, cost, in_spells, 10_000)
    assert 0 < min(share, 1 - share) < 0.01
    batched_share(policy, 1 / cost, in_spells, 10_000)
    assert policy.batching_pays == (cost > 1)


def test_a_verdict_from_cold_runs_is_soon_put_right():
    batched_share(policy := BatchPolicy(), 1.02, in_spells, 10)
    assert not policy.batching_pays
    batched_share(policy, 0.94, in_spells, 60)
    assert policy.batching_pays
