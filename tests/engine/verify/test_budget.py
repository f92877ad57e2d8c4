"""Verification is bounded by work and memory, and never by the clock."""

import math
import os
import time

import pytest
import torch
from torch import nn

from engine.verify import verifier
from engine.verify.probes import sizes
from engine.verify.probes.budget import work_limit
from engine.verify.verifier import Verifier
from tests.support.models import Apply, one_node, traced
from tests.support.parity import Local, converts


@pytest.fixture
def calls(monkeypatch):
    """Records the name and the input shapes of each probe that runs."""
    seen, compare = [], Verifier._compare

    def recording(self, call):
        seen.append((call.probe.name, *(tuple(tensor.shape) for tensor in call.inputs)))
        compare(self, call)

    monkeypatch.setattr(Verifier, "_compare", recording)
    return seen


def report_with_limit(limit, file):
    token = work_limit.set(limit)
    try:
        return Local(file).model["verification"]
    finally:
        work_limit.reset(token)


def test_a_spent_budget_cuts_only_further_variants(calls):
    file = traced(lambda x, i: (x.tanh().sum(0), i + 1), torch.randn(2, 3), torch.tensor([1, 2]))
    denied = report_with_limit(0, file)
    assert (denied["status"], denied["unfinished"]) == ("partial", True)
    kinds = {"NaN", "the lower tail", "flat values", "a long axis of flat values", "large integers", "size 1"}
    assert kinds <= {name for name, *_ in calls}
    whole = report_with_limit(math.inf, file)
    assert (whole["status"], "unfinished" in whole, whole["runs"] > denied["runs"]) == ("passed", False, True)


def test_every_free_axis_is_tried(calls):
    shape = (2, 3, 4, 2, 3, 4)
    Local(traced(torch.neg, torch.randn(shape)))
    for probe in ("another size", "size 1"):
        changed = [
            [a != b for a, b in zip(shape, other, strict=True)].index(True) for name, other in calls if name == probe
        ]
        assert changed == list(range(6))


def test_axes_do_not_all_grow_at_once_where_that_takes_much_memory(calls):
    """The view rules out the small steps, and one of 32 on every axis would make 10^9 elements."""
    cache = torch.randn(2, 2, 2, 4, 8, 32)
    Local(traced(lambda past: past.view(*past.shape[:5], past.size(5) // 32, 32).neg(), cache))
    assert "other sizes" in {name for name, _ in calls}
    assert max(math.prod(shape) for _, shape in calls) < 1e7


def test_a_heavy_model_is_probed_at_smaller_sizes(calls, monkeypatch):
    monkeypatch.setattr(sizes, "_MAX_WORK", 1e7)
    Local(traced(nn.Conv1d(8, 8, 33), torch.randn(8, 8, 1000)))
    assert dict(calls)["NaN"][0] < 8


def test_a_probe_that_can_show_nothing_is_left_out(calls):
    converts(
        Apply(lambda table, x, ids: table(ids) + x.relu(), nn.Embedding(5, 3)),
        (torch.randn(2, 3), torch.tensor([1, 4])),
    )
    assert not {"the lower tail", "large integers", "a long axis of flat values"} & {name for name, *_ in calls}


def test_an_integer_that_sets_a_size_is_never_made_large(calls):
    Local(traced(torch.repeat_interleave, torch.randn(3), counts := torch.tensor([1, 2, 3])), [torch.randn(3), counts])
    assert "large integers" not in {name for name, *_ in calls}


def test_a_deadlock_changes_no_result_and_a_crash_fails_only_its_own_check(monkeypatch):
    monkeypatch.setattr(verifier, "_DEADLOCK_SECONDS", 1)
    stuck = object()
    checks = [lambda session: session is not stuck or time.sleep(60), lambda _: 1 / 0, lambda _: os.abort(), lambda _: True]  # fmt: skip
    assert verifier.run_isolated(checks, stuck, one_node("Abs", "float32", [1])) == [True, False, False, True]
