"""What the pool does for a client. Here its two workers are local; tests/engine/cluster repeats it on two Ray nodes."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from engine.convert.cpu_cache import write_cpu_cache
from engine.optimise.winograd import trial
from engine.optimise.winograd.layers import BLOCKED
from engine.sandbox.platform import unconfined_reason
from engine.settings import EngineSettings
from tests.app.processes import eventually, is_gone, wait_until_busy
from tests.engine.pool.servers import CONVERTER_FORKSERVER, TORCH_WORKER, TRIPLE, WORKER, PoolServer, named, server
from tests.support.cluster.nodes import suspended
from tests.support.models import countdown_file, from_source, mlp_file, one_node, onnx_file, port, traced
from tests.support.parity import refusal
from tests.support.protocols import V2_BINARY, request
from tests.support.service import succeeded


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with server(store := tmp_path_factory.mktemp("store"), "--device", "cpu", "--workers", "2") as service:
        succeeded(service.convert(TRIPLE, name="triple"))
        yield (made := PoolServer(service, store))
        made.stop_cleanly()


def statistics(pool, model):
    return succeeded(pool.service.client.get(f"/v2/models/{model}/stats"))["model_stats"][0]


def busy_worker(pool):
    workers = pool.workers(2)
    start = {worker: worker.cpu_times().user for worker in workers}
    return eventually(lambda: next((each for each in workers if each.cpu_times().user > start[each] + 0.2), None))


class TestPool:
    def test_every_kind_of_value_arrives_and_returns_unchanged(self, pool):
        kinds = {"text": "string", "big": "int64", "flag": "bool", "half": "float16"}
        nodes = [helper.make_node("Identity", [name], [f"same_{name}"]) for name in kinds]
        inputs, outputs = (
            [port(prefix + name, dtype, ["n"]) for name, dtype in kinds.items()] for prefix in ("", "same_")
        )
        nodes.append(helper.make_node("SequenceConstruct", ["big", "big"], ["pair"]))
        outputs.append(helper.make_tensor_sequence_value_info("pair", 7, None))
        model = succeeded(pool.service.convert(onnx_file(nodes, inputs, outputs)))["id"]
        sent = {"text": ["né\n", ""], "big": [2**63 - 1, -1], "flag": [True, False], "half": [0.5, "NaN"]}
        got = succeeded(pool.post(model, sent))["outputs"]
        assert {name: got[f"same_{name}"]["data"] for name in sent} == sent
        assert [each["data"] for each in got["pair"]] == [sent["big"]] * 2
        assert list(succeeded(pool.post(model, sent, outputs=["same_flag"]))["outputs"]) == ["same_flag"]

    def test_tensors_of_any_size_travel_up_to_the_limit(self, pool):
        model = succeeded(pool.service.convert(one_node("Neg", "float32", ["n"])))["id"]
        arrays = [np.arange(size, dtype=np.float32) for size in (0, 1, 30_000, 150_528, 3_000_001, 7)]
        with ThreadPoolExecutor(6) as threads:
            answers = threads.map(lambda x: request(V2_BINARY, pool.service.url, model, {"x": x}).send(pool.service.client), arrays)  # fmt: skip
            for x, y in zip(arrays, answers, strict=True):
                np.testing.assert_array_equal(y, -x)
        with pytest.raises(RuntimeError, match="--max-output-mb"):
            request(V2_BINARY, pool.service.url, model, {"x": np.zeros(5_000_000, np.float32)}).send(
                pool.service.client
            )

    def test_callers_are_batched_and_each_gets_its_own_answer_or_error(self, pool):
        def merged():
            now = statistics(pool, "triple")
            return now["inference_stats"]["success"]["count"] - now["execution_count"]

        before = merged()
        with pool.load("triple"):
            for _ in range(10):
                refusal(pool.post("triple", [10**6]), 422, "model_failed")
            eventually(lambda: merged() > before)

    def test_small_requests_that_cannot_be_concatenated_get_their_own_answers_or_errors(self, pool):
        nodes = [
            helper.make_node("Gather", ["table", "x"], ["rows"]),
            helper.make_node("CumSum", ["rows", "axis"], ["y"]),
            helper.make_node("SequenceConstruct", ["x", "y"], ["pair"]),
        ]
        outputs = [port("y", "int64", ["n"]), helper.make_tensor_sequence_value_info("pair", 7, None)]
        file = onnx_file(nodes, [port("x", "int64", ["n"])], outputs, table=np.arange(100) * 3, axis=np.array(0))
        model = succeeded(pool.service.convert(file))["id"]

        def call(number):
            x = [number, 7, 1][: number % 4]
            if x and number >= 100:
                refusal(pool.post(model, {"x": x}), 422, "model_failed")
                return
            got = succeeded(pool.post(model, {"x": x}, outputs=["pair"] if number % 5 else ["y", "pair"]))["outputs"]
            assert [each["data"] for each in got["pair"]] == [x, (3 * np.cumsum(x)).tolist()]
            assert ("y" in got) == (not number % 5)

        for number in range(40):  # only requests that have been timed share a message
            call(number)
        with ThreadPoolExecutor(12) as threads:
            for numbers in (range(1, 13), range(90, 102)):
                with suspended(pool.workers(2)):
                    calls = [threads.submit(call, number) for number in numbers]
                    time.sleep(0.3)  # lets them pile up; the answers must be right however they are grouped
                for each in calls:
                    each.result()
        counts = statistics(pool, model)
        assert counts["execution_count"] == counts["inference_stats"]["success"]["count"]

    def test_a_killed_worker_costs_no_request_and_is_replaced(self, pool):
        victim = pool.workers(2)[0]
        with pool.load("triple") as answered:
            eventually(lambda: len(answered) > 20)
            victim.kill()
            eventually(lambda: len(answered) > 60)
        assert victim not in pool.workers(2)

    def test_a_model_that_crashes_workers_fails_alone_and_is_quarantined(self, pool):
        model = succeeded(pool.service.convert(countdown_file()))["id"]
        with ThreadPoolExecutor() as threads:
            for _ in range(2):
                pool.workers(2)
                endless = threads.submit(pool.post, model, 2**62)
                worker = busy_worker(pool)
                assert pool.result("triple", [2]) == [6]
                worker.send_signal(signal.SIGSEGV)
                assert "SIGSEGV" in refusal(endless.result(), 422, "model_failed")
        refusal(pool.post(model, 5), 422, "model_quarantined")
        assert pool.result("triple", [3]) == [9]

    def test_abandoned_runs_stop_without_ending_a_worker_and_so_does_a_deleted_model_s(self, pool):
        succeeded(pool.service.convert(countdown_file(), name="countdown", batching="false"))
        pool.service.client.post("/v2/repository/models/countdown/unload")
        workers = pool.workers(2)
        with pool.load("triple", 2), pool.caller("countdown", 2**62), pool.caller("countdown", 2**62):
            busy_worker(pool)
        eventually(lambda: not pool.gauge("workers_busy"))
        assert pool.result("countdown", 5) == 10
        with ThreadPoolExecutor() as threads:
            endless = [threads.submit(pool.post, "countdown", 2**62) for _ in range(3)]
            eventually(lambda: pool.gauge("workers_busy") == 2)
            model = succeeded(pool.service.client.get("/models/countdown"))["id"]
            assert pool.service.client.delete(f"/models/{model}").is_success
            for call in endless:
                refusal(call.result(), 404, "model_not_found")
        eventually(lambda: not pool.gauge("workers_busy"))
        assert set(pool.workers(2)) == set(workers)

    def test_behind_stuck_workers_the_queue_sheds_load(self, pool):
        with pool.flood(pool.workers(2)) as calls:
            assert "--max-queue" in refusal(next(as_completed(calls)).result(), 503, "overloaded")

    def test_an_overdue_run_is_stopped(self, pool):
        with suspended(workers := pool.workers(2)):
            assert "--run-timeout" in refusal(pool.post("triple", [1]), 422, "limit_exceeded")
        assert len(set(pool.workers(2)) - set(workers)) == 1
        assert pool.result("triple", [1]) == [3]

    def test_cached_weights_are_mapped_once_and_leave_with_their_model(self, pool):
        weights = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)
        model = succeeded(pool.service.convert(one_node("MatMul", "float32", ["n", 1024], weights)))

        def holders():
            return [each for each in pool.workers(2) if any(region.path.endswith("/weights") for region in each.memory_maps())]  # fmt: skip

        for row in range(6):
            np.testing.assert_array_equal(pool.service.outputs(model, [np.eye(1, 1024, row, np.float32)])[0][0], weights[row])  # fmt: skip
        assert len(holders()) == 1
        assert pool.service.client.post(f"/v2/repository/models/{model['id']}/unload").is_success
        eventually(lambda: not holders())
        assert pool.service.client.post(f"/v2/repository/models/{model['id']}/load").is_success
        assert len(holders()) == 1

    def test_sessions_of_one_thread_use_winograd_convolutions(self, pool, monkeypatch):
        weights, x = torch.randn(256, 256, 3, 3) / 48, torch.randn(1, 256, 9, 8)
        file = one_node("Conv", "float32", ["n", 256, "h", "w"], weights.numpy(), pads=[1] * 4)
        model = succeeded(pool.service.convert(file))["id"]
        (folder,) = pool.store.glob(f"models/{model}/build-1/cpu-*")
        if BLOCKED not in {node.domain for node in onnx.load(folder / "model.onnx").graph.node}:
            pytest.skip("ONNX Runtime has no blocked convolutions for this CPU")
        shutil.rmtree(folder)
        monkeypatch.setattr(trial, "_min_side", lambda layer: 6)  # so that no timing decides
        write_cpu_cache(folder.parent)
        call, expected = request(V2_BINARY, pool.service.url, model, {"x": x.numpy()}), torch.conv2d(x, weights, padding=1)  # fmt: skip

        def is_mapped():
            with ThreadPoolExecutor(4) as threads:
                for y in threads.map(call.send, [pool.service.client] * 8):
                    np.testing.assert_allclose(y, expected, atol=2e-5)
            return any(region.path.endswith("/tiles") for each in pool.workers(2) for region in each.memory_maps())

        eventually(is_mapped)

        assert pool.service.client.patch(f"/models/{model}", json={"batching": False}).is_success
        answers = [call.send(pool.service.client) for _ in range(3)]
        with ThreadPoolExecutor(4) as threads:
            answers += threads.map(call.send, [pool.service.client] * 16)
        assert len({y.tobytes() for y in answers}) == 1

    def test_requests_of_different_lengths_share_a_run(self, pool):
        table, weights = (np.random.default_rng(0).standard_normal((n, 512), np.float32) / 8 for n in (50, 512))
        nodes = [
            helper.make_node("Gather", ["table", "x"], ["tokens"]),
            helper.make_node("MatMul", ["tokens", "weights"], ["features"]),
            helper.make_node("ReduceLogSumExp", ["features", "axes"], ["y"], keepdims=0),
        ]
        ports = [port("x", "int64", ["n", "length"])], [port("y", "float32", ["n", 512])]
        model = succeeded(pool.service.convert(onnx_file(nodes, *ports, table=table, weights=weights, axes=np.array([1]))))  # fmt: skip
        assert model["batching"]["across_lengths"]

        def ask(length):
            ids = np.arange(length)[None]
            reply = pool.post(model["id"], ids.tolist())
            if length > len(table):
                assert "Gather" in reply.json()["detail"]
            else:
                expected = np.log(np.exp(table[ids] @ weights).sum(1))
                np.testing.assert_allclose(succeeded(reply)["outputs"]["y"]["data"], expected, atol=1e-4)

        def has_batched():
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(ask, range(20, 52)))
            return any(each["batch_size"] > 1 for each in statistics(pool, model["id"])["batch_stats"])

        eventually(has_batched)
        batching = succeeded(pool.service.client.patch(f"/models/{model['id']}", json={"batching": False}))["batching"]
        assert not batching["across_lengths"] and not batching["enabled"]
        ask(3)

    def test_a_model_whose_file_has_gone_is_made_again(self, pool):
        model = succeeded(pool.service.convert(one_node("Abs", "float32", ["n"])))["id"]
        for file in pool.store.glob(f"models/{model}/build-1/*.onnx"):
            file.unlink()
        eventually(lambda: pool.post(model, [-1]).is_success)
        assert pool.result(model, [-1]) == [1]
        assert pool.result("triple", [1]) == [3]

    def test_a_conversion_s_errors_and_stage_come_back_and_it_can_be_cancelled(self, pool):
        refusal(pool.service.convert(b"<html>no model</html>"), 422, "not_a_model")
        reply = pool.service.convert(traced(torch.detach_copy, torch.ones(2)))
        refusal(reply, 422, "unsupported_op")
        assert "detach_copy" in reply.json()["unsupported"][0]["op"]
        job = pool.start_endless_conversion()
        eventually(lambda: pool.job(job)["stage"] == "export")
        (converter,) = pool.converters()
        assert pool.service.client.delete(job).is_success
        eventually(lambda: is_gone(converter) and pool.job(job)["status"] == "cancelled")

    def test_pytorch_runs_a_model_in_a_worker_of_its_own(self, pool):
        converted, original = (succeeded(pool.service.convert(mlp_file(), runtime=each)) for each in ("onnxruntime", "torch"))  # fmt: skip
        x = [np.arange(8, dtype=np.float32).reshape(2, 4)]
        np.testing.assert_allclose(
            pool.service.outputs(original, x)[0], pool.service.outputs(converted, x)[0], rtol=1e-5
        )
        (worker,) = pool.processes(TORCH_WORKER)
        assert not [name for name in worker.environ() if name.startswith("RAY_")]
        assert unconfined_reason(EngineSettings()) or "Seccomp:\t2" in Path(f"/proc/{worker.pid}/status").read_text()
        assert pool.service.client.delete(f"/models/{original['id']}").is_success
        eventually(lambda: is_gone(worker))

    def test_an_abandoned_pytorch_run_ends_its_worker_and_the_next_caller_is_answered(self, pool):
        file = from_source("while bool(x.sum() < 0):\n    x = x + 0\nreturn x")
        model = succeeded(pool.service.convert(file, b"[1.0]", runtime="torch"))["id"]
        with ThreadPoolExecutor() as threads:
            for _ in range(2):  # as many as would quarantine it
                with pool.caller(model, [-1]):
                    (worker,) = eventually(lambda: pool.processes(TORCH_WORKER))
                    wait_until_busy(worker)
                    waiting = threads.submit(pool.post, model, [2])
                assert succeeded(waiting.result())["outputs"]["output"]["data"] == [2]
                assert is_gone(worker)
        assert pool.service.client.delete(f"/models/{model}").is_success
        eventually(lambda: not pool.processes(TORCH_WORKER))

    def test_models_run_without_the_rights_of_the_server_or_the_cluster(self, pool):
        for process in pool.workers(2) + pool.processes(CONVERTER_FORKSERVER):
            assert not [name for name in process.environ() if name.startswith("RAY_")]
        if not unconfined_reason(EngineSettings()):
            for worker in pool.workers(2):
                assert "Seccomp:\t2" in Path(f"/proc/{worker.pid}/status").read_text()

    def test_ray_is_loaded_only_by_the_driver_of_a_server_that_was_given_a_cluster(self, pool):
        family = [pool.own()[0].parent(), *pool.own()]
        with_ray = [each for each in family if any("_raylet" in region.path for region in each.memory_maps())]
        assert with_ray == named(family, "engine.cluster.driver")
        assert len(with_ray) == bool(pool.cluster)
        assert bool(named(family, WORKER) or named(family, CONVERTER_FORKSERVER)) != bool(pool.cluster)
