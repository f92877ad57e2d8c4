from itertools import cycle

import numpy as np
import pytest

from benchmarks.serving.bare import levelled
from benchmarks.serving.load import rate
from benchmarks.serving.report import markdown, targets_report, write_page
from benchmarks.serving.results import Results, Row
from benchmarks.serving.speed import until_steady
from benchmarks.serving.targets import outcomes
from tests.support.protocols import V2_BINARY, V2_JSON


def test_replies_in_batches_give_the_true_rate():
    assert rate(np.repeat(np.arange(1, 9) * 0.4, 8)) == pytest.approx(20, rel=0.02)


def test_levelling_takes_out_the_machines_speed_and_keeps_each_ratio():
    assert levelled(np.array([[10, 11], [20, 22], [45, 39]])).tolist() == [[20, 22], [20, 22], [22.5, 19.5]]


def test_a_ratio_is_against_the_peers_best_setting_and_the_page_keeps_its_text(tmp_path):
    results = Results(["mlp"])
    results.latency[Row("graphferry", "", V2_BINARY), "mlp"] = [2, 3, 4]
    results.latency[Row("Triton", "unbatched", V2_JSON), "mlp"] = [6, 6, 6]
    results.latency[Row("Triton", "one worker", V2_BINARY), "mlp"] = [2, 2, 2]
    (outcome,) = outcomes(results)
    assert (outcome.value, outcome.rounds, outcome.verdict) == (1.5, (1, 2), "MISSED")
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- results -->\nstale\n<!-- end of results -->\nafter\n")
    write_page(page, results, markdown(results, [outcome], 3, 1))
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("after\n") and "stale" not in text and "| 3 |" in text
    assert "| 1.50 |" in targets_report(results, [outcome])


@pytest.mark.parametrize("ratio", [0.8, 1, 1.3])
@pytest.mark.parametrize("noise, rounds", [(0.01, 8), (0.03, 19), (0.2, 40)])
def test_noise_alone_decides_how_many_rounds_are_added(ratio, noise, rounds):
    assert len(until_steady(cycle([[ratio * (1 + noise), 1], [ratio * (1 - noise), 1]]).__next__, 8)) == rounds
