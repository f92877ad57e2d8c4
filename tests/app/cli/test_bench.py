import numpy as np
import onnx
import pytest

from app.cli.bench.load import Round
from app.cli.bench.report import summary
from tests.support.models import one_node, onnx_file, port
from tests.support.onnx_models import parsed
from tests.support.service import npz, succeeded

QUICK = ("--rounds", 2, "--seconds", 0.01, "-c", 1, "-c", 3)


def stored(service):
    return {model["id"]: model["names"] for model in succeeded(service.client.get("/models"))["models"]}


def test_a_stored_model_is_timed_on_the_requests_that_it_really_answered(graphferry, service, mlp):
    def answered():
        stats = succeeded(service.client.get(f"/v2/models/{mlp['id']}/stats"))
        return stats["model_stats"][0]["inference_stats"]["success"]["count"]

    before = answered()
    report = graphferry("bench", "mlp", "[[1, 2, 3, 4], [5, 6, 7, 8]]", *QUICK, "--json").json
    (result,) = report["results"]
    assert [*report["inputs"][0].values()] == [[2, 4]] and not report["synthetic"]
    assert result["precision"] == "float32" and [load["connections"] for load in result["loads"]] == [1, 3]
    for load in result["loads"]:
        assert len(load["rounds"]) == 2 and not load["failed"] and load["requests"] >= 2 * load["connections"]
        assert 0 < load["latency_ms"]["p50"] <= load["latency_ms"]["p90"] <= load["latency_ms"]["p99"]
    assert sum(load["requests"] for load in result["loads"]) < answered() - before


def test_all_precisions_of_a_stored_model_give_a_table_and_leave_the_store_as_it_was(graphferry, service, tmp_path):
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["t"]), onnx.helper.make_node("Sin", ["t"], ["y"])]
    weight = 50 * np.random.default_rng(0).standard_normal((8, 8), np.float32)  # too sensitive for int8
    file = onnx_file(nodes, [port("x", "float32", ["n", 8])], [port("y", "float32", ["n", 8])], w=weight)
    model = succeeded(service.convert(file))
    before = stored(service)
    ran = graphferry("bench", model["id"], "--precision", "all", *QUICK)
    rows = [line.split() for line in ran.out.splitlines() if line.startswith("  ")]
    assert ran.code == 0 and "synthetic x [1, 8]" in ran.out
    assert {row[0] for row in rows[1:]} == {"float32", "tf32", "float16", "bfloat16", "int8"}
    assert rows[1][-1] == "1.00x" and rows[-1] == ["int8", "refused"] and "cannot be used in int8" in ran.out
    assert stored(service) == before


def test_a_file_with_a_list_input_needs_an_example_and_is_not_kept(graphferry, service, tmp_path):
    graph = "(seq(float[n]) xs) => (float[m] y) { y = ConcatFromSequence<axis = 0>(xs) }"
    (tmp_path / "join.onnx").write_bytes(parsed(graph))
    before = stored(service)
    assert "Pass --example" in graphferry("bench", "join.onnx", *QUICK).err
    (result,) = graphferry("bench", "join.onnx", '{"xs": [[1, 2], [3]]}', *QUICK, "--json").json["results"]
    assert all(load["requests"] and not load["failed"] for load in result["loads"])
    assert stored(service) == before


def test_inputs_that_the_model_refuses_are_an_error_and_not_a_rate(graphferry, service, tmp_path):
    model = succeeded(service.convert(one_node("Reshape", "float32", ["n"], np.array([2, -1]))))
    (tmp_path / "odd.npz").write_bytes(npz([np.ones(3, np.float32)]))
    ran = graphferry("bench", model["id"], "-e", "odd.npz", *QUICK, "--json")
    assert (ran.code, ran.json["code"]) == (1, "model_failed")


@pytest.mark.parametrize(
    "flags",
    [
        ("--name", "n"),
        ("--batching", "false"),
        ("--rounds", 0),
        ("--seconds", "nan"),
        ("-c", -1),
        ("--precision", "float32,int4"),
    ],
)
def test_a_flag_that_would_change_the_store_or_measure_nothing_is_refused(graphferry, flags):
    ran = graphferry("bench", "mlp", *flags)
    assert ran.code == 2 and flags[0] in ran.err


def test_the_rate_is_the_median_round_and_a_busy_client_is_flagged():
    rounds = [Round([0.01] * count, seconds=1, client_seconds=0.9) for count in (10, 500, 20)]
    found = summary(4, rounds)
    assert (found["requests_per_second"], found["latency_ms"]["p99"], found["client_limited"]) == (20, 10, True)
