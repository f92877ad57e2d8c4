import torch

from engine.verify.diagnosis.rounding import within_spread


def test_one_unstable_label_excuses_a_few_others_but_not_all():
    expected = torch.zeros(1000, dtype=torch.int64)
    trials = [{"y": expected.index_fill(0, torch.tensor([3]), 1)}]
    assert within_spread({"y": expected.index_fill(0, torch.tensor([7]), 1)}, {"y": expected}, trials, strict=False)
    assert not within_spread({"y": expected + 1}, {"y": expected}, trials, strict=False)
