"""Real servers that are started, stopped and crashed."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import httpx
import numpy as np
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.utils import InferenceServerException

from tests.app.processes import FOREVER, eventually, is_gone, wait_until_busy
from tests.app.triton_clients import GrpcClient
from tests.support.models import countdown_file, from_source, mlp_file, one_node
from tests.support.parity import refusal
from tests.support.service import COMMAND, children, free_port, serving, succeeded

ROWS = [np.ones((2, 4), np.float32)]


@pytest.fixture(scope="module")
def small():
    with serving("--device", "cpu", "--workers", "1", "--max-queue", "2", "--converter-idle", "600") as running:
        yield running


@pytest.mark.parametrize("module", ["engine.worker.onnx_worker", "engine.convert.service.forkserver"])
def test_a_killed_process_is_replaced(small, module):
    (victim,) = eventually(lambda: children(small, module))
    model = succeeded(small.convert(mlp_file()))
    before = small.outputs(model, ROWS)[0]
    victim.kill()
    eventually(lambda: is_gone(victim))
    succeeded(small.convert(one_node("Neg", "float32", [module])))
    eventually(lambda: small.client.get("/readyz").is_success)
    np.testing.assert_array_equal(small.outputs(model, ROWS)[0], before)
    assert len(children(small, module)) == 1


def test_a_full_queue_sheds_load_and_a_crash_fails_only_what_was_running(small):
    model = succeeded(small.convert(countdown_file()))
    (worker,) = children(small, "engine.worker.onnx_worker")
    with ThreadPoolExecutor(4) as threads:
        endless = threads.submit(small.infer, model, FOREVER)
        wait_until_busy(worker)
        waiting = [threads.submit(small.infer, model, [np.array(5)]) for _ in range(3)]
        (shed,) = eventually(lambda: [future for future in waiting if future.done()])
        assert "--max-queue" in refusal(shed.result(), 503, "overloaded")
        assert shed.result().headers["Retry-After"]
        assert small.client.get("/healthz").is_success
        worker.send_signal(signal.SIGSEGV)
        assert "SIGSEGV" in refusal(endless.result(), 422, "model_failed")
        assert [succeeded(future.result())["outputs"]["y"]["data"] for future in waiting if future is not shed] == [
            10,
            10,
        ]


def test_an_endless_conversion_does_not_block_inference(small):
    model = succeeded(small.convert(mlp_file()))
    with ThreadPoolExecutor() as threads:
        endless = threads.submit(
            small.convert, from_source("while bool(x.sum() > 0):\n    x = x + 0\nreturn x"), b"[1.0]"
        )
        (forkserver,) = eventually(
            lambda: [process for process in children(small, "engine.convert.service.forkserver") if process.children()]
        )
        assert small.infer(model, ROWS).status_code == 200
        assert not endless.done()
        forkserver.children()[0].kill()
        refusal(endless.result(), 503, "worker_crashed")


def test_time_limits_stop_endless_models_and_an_idle_converter_leaves():
    with serving("--workers", "1", "--run-timeout", "1", "--convert-timeout", "3", "--converter-idle", "2") as service:
        model = succeeded(service.convert(countdown_file()))
        reply = service.convert(from_source("while bool(x.sum() > 0):\n    x = x + 0\nreturn x"), b"[1.0]")
        assert "--convert-timeout" in refusal(reply, 422, "limit_exceeded")
        assert "--run-timeout" in refusal(service.infer(model, FOREVER), 422, "limit_exceeded")
        assert service.outputs(model, [np.array(5)])[0] == 10
        eventually(lambda: not children(service, "engine.convert.service.forkserver"))
        assert service.client.get("/readyz").is_success
        with ThreadPoolExecutor() as threads:
            upload = threads.submit(service.convert, mlp_file())
            eventually(lambda: children(service, "engine.convert.service.forkserver"))[0].kill()
            assert "could not start" in refusal(upload.result(), 503, "worker_crashed")
        assert "converter" in refusal(service.client.get("/readyz"), 503, "device_unavailable")
        eventually(lambda: service.client.get("/readyz").is_success)


def test_sigterm_drains_and_the_store_survives_restarts_and_upgrades(tmp_path):
    (tmp_path / "app.py").write_text("raise SystemExit('a file of the user shadowed a package')")
    (tmp_path / "engine.py").write_text("raise SystemExit('a file of the user shadowed a package')")
    data = tmp_path / "data"
    flags = "--workers", "1", "--grpc-port", str(free_port())
    with serving(*flags, data_dir=data, cwd=tmp_path) as service, ThreadPoolExecutor() as threads:
        rebuilt, broken = (succeeded(service.convert(mlp_file(seed), name="kept")) for seed in (1, 2))
        answer = service.outputs(broken, ROWS)[0]
        rebuilt = succeeded(service.client.patch("/models/kept:1", json={"batching": False}))
        assert (rebuilt["batching"]["possible"], rebuilt["batching"]["enabled"]) == (True, False)
        counter = succeeded(service.convert(countdown_file()))
        family = psutil.Process(service.process.pid).children(recursive=True)
        client, streamed = GrpcClient(service), SimpleQueue()
        health = HealthStub(grpc.insecure_channel(service.grpc_address)).Watch(HealthCheckRequest())
        assert HealthCheckResponse(status="SERVING") in health
        client.start_stream(lambda result, error: streamed.put(error or result))
        client.async_stream_infer(counter["id"], [client.input("n", np.array(5))])
        assert streamed.get().as_numpy("y") == 10
        running = threads.submit(service.outputs, counter, [np.array(1_500_000)])
        wait_until_busy(*children(service, "engine.worker.onnx_worker"))
        with socket.create_connection(("127.0.0.1", service.client.base_url.port)) as unfinished, client:
            unfinished.sendall(b"POST /infer HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
            assert b"100 Continue" in unfinished.recv(100)
            service.process.terminate()

            def get(path):
                return httpx.get(service.url + path, trust_env=False, timeout=60)

            eventually(lambda: get("/readyz").status_code == 503)
            assert "shutting down" in refusal(get("/models"), 503, "device_unavailable")
            assert get("/healthz").is_success
            assert next(health) == HealthCheckResponse(status="NOT_SERVING")
            assert str(streamed.get()) == "[StatusCode.UNAVAILABLE] The server is shutting down."
            assert (client.is_server_live(), client.is_server_ready()) == (True, False)
            with pytest.raises(InferenceServerException, match="shutting down"):
                client.get_model_metadata("kept")
        assert running.result()[0] == sum(range(1_500_000))
        assert service.process.wait() == 0
        assert all(map(is_gone, family))

    assert (data / "models" / rebuilt["id"] / "source").read_bytes() == mlp_file(1)
    for model in (rebuilt, broken):
        description = data / "models" / model["id"] / "build-1" / "model.json"
        description.write_text(json.dumps(json.loads(description.read_text()) | {"revision": "older"}))
    (data / "models" / broken["id"] / "source").write_bytes(b"no longer converts")
    (data / "staging" / "leftover").mkdir()

    with serving("--workers", "1", data_dir=data) as service:
        assert not (data / "staging" / "leftover").exists()
        assert not any("cygrpc" in region.path for region in psutil.Process(service.process.pid).memory_maps())
        eventually(lambda: succeeded(service.client.get("/models/kept:1")) == rebuilt)
        assert succeeded(service.convert(mlp_file(2)))["revision"] == "older"
        np.testing.assert_array_equal(service.outputs(broken, ROWS)[0], answer)
        family = psutil.Process(service.process.pid).children(recursive=True)
        service.process.kill()
        eventually(lambda: all(map(is_gone, family)))


def test_the_main_process_loads_no_framework(service, mlp):
    mapped = " ".join(region.path for region in psutil.Process(service.process.pid).memory_maps())
    assert "libtorch" not in mapped
    assert "onnxruntime" not in mapped
    for worker in children(service, "engine.worker.onnx_worker"):
        assert not any("libtorch" in region.path for region in worker.memory_maps())
        assert worker.environ()["ORT_DISABLE_TELEMETRY"] == "1"


def failed_start(*flags, **variables):
    environment = os.environ | {"GRAPHFERRY_PORT": str(free_port())} | variables
    finished = subprocess.run([COMMAND, "serve", *flags], env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode != 0
    assert "Traceback" not in finished.stderr
    return finished.stderr


def test_asking_for_a_gpu_that_is_not_there_stops_with_the_reason(tmp_path):
    assert "no usable GPU" in failed_start(
        "--device", "cuda", GRAPHFERRY_DATA_DIR=str(tmp_path), CUDA_VISIBLE_DEVICES=""
    )


def test_other_reasons_not_to_start(service, tmp_path):
    assert "got 'tpu'" in failed_start(GRAPHFERRY_DEVICE="tpu")
    assert "cannot listen" in failed_start("--port", service.url.rpartition(":")[2])
    taken = service.grpc_address.rpartition(":")[2]
    assert "another --grpc-port" in failed_start("--grpc-port", taken, "--data-dir", str(tmp_path))
    (tmp_path / "format").write_text("99\n")
    assert "format 99" in failed_start("--data-dir", str(tmp_path))
