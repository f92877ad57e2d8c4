"""Whether batching pays, on a machine whose speed changes."""

from random import Random
from types import SimpleNamespace

import pytest

from engine.scheduler.batching import BatchPolicy, RaggedPolicy


def requests(*sizes):
    return [SimpleNamespace(rows=1, count=1, size=size) for size in sizes]


def batched_share(policy, batched_cost, speed, runs=1000):
    choices = []
    for number in range(runs):
        choices.append(batched := policy.should_batch())
        rows = 4 if batched else 1
        seconds = 0.03 * speed(number) * rows * (batched_cost if batched else 1)
        policy.record(requests(*[1] * rows), seconds, batched=batched, comparable=True)
    return sum(choices) / runs


def in_spells(number):
    return 1.4 if number // 50 % 2 else 1


@pytest.mark.parametrize("policy", [BatchPolicy, RaggedPolicy])
def test_a_slow_spell_does_not_turn_the_verdict(policy):
    assert batched_share(policy(), 0.9, in_spells) > 0.95
    assert batched_share(policy(), 1.1, in_spells) < 0.05


@pytest.mark.parametrize("batched_cost", [0.85, 1.15])
@pytest.mark.parametrize(
    "lone_seconds, long_share, long_runs_alone",
    [(lambda n: 0.01 + n / 1e4, 0.6, True), (lambda n: 0.01 + n / 1e4, 0.2, False), (lambda n: n / 1e4 + n**2 / 1e6, 0.2, False)],
)  # fmt: skip
def test_lengths_alone_do_not_decide_the_verdict(lone_seconds, long_share, long_runs_alone, batched_cost):
    policy, random, verdicts = RaggedPolicy(), Random(0), []
    for number in range(600):
        sizes = [random.randint(*(300, 500) if random.random() < long_share else (8, 40)) for _ in range(8)]
        if long_runs_alone:
            sizes = sizes[:1] if sizes[0] > 40 else [size for size in sizes if size <= 40]
        sizes = sizes if policy.should_batch() else sizes[:1]
        seconds = sum(map(lone_seconds, sizes)) * in_spells(number) * (batched_cost if sizes[1:] else 1)
        policy.record(requests(*sizes), seconds, batched=len(sizes) > 1, comparable=True)
        verdicts.append(policy.batching_pays)
    assert set(verdicts[200:]) == {batched_cost < 1}


def test_a_very_short_request_does_not_raise_the_estimate_for_long_ones():
    policy = RaggedPolicy()
    for size in [400, 1] * 5:
        policy.record(requests(size), 0.01 + size / 1e4, batched=False, comparable=True)
    assert 1000 * policy.unit_seconds == pytest.approx(0.11, rel=0.5)
    assert [*map(policy.expected_seconds, requests(1, 400))] == pytest.approx([0.01, 0.05], rel=0.02)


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
