"""One server with two fronts and one worker, started on a store as the first release wrote it."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from onnx import helper

from tests.app.processes import FOREVER, eventually, is_gone, wait_until_busy
from tests.support.models import countdown_file, one_node, onnx_file, port
from tests.support.parity import refusal
from tests.support.service import children, decode, npz, serving, succeeded
from tests.support.stores import mark_unfinished, write_old_model

NEGATE = one_node("Neg", "float32", ["n"])
OTHER_OUTPUT = onnx_file(
    [helper.make_node("Neg", ["x"], ["z"])], [port("x", "float32", ["n"])], [port("z", "float32", ["n"])]
)


def write_format_1(root, source, name):
    return write_old_model(root, name, source, NEGATE, store_format=1)


@pytest.fixture(scope="module")
def old_store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    write_format_1(root, OTHER_OUTPUT, "renamed")
    return root, write_format_1(root, NEGATE, "rebuilt"), write_format_1(root, b"no longer converts", "kept")


@pytest.fixture(scope="module")
def server(old_store):
    flags = ["--device", "cpu", "--workers", "1", "--fronts", "2", "--memory-mb", "20", "--converter-idle", "600"]
    with serving(*flags, data_dir=old_store[0]) as running:
        yield running
        family = psutil.Process(running.process.pid).children(recursive=True)
    assert running.process.returncode == 0
    assert all(map(is_gone, family))


@contextmanager
def connections(server, count):
    """The fronts take new connections in turn."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=False))
            for _ in range(count)
        ]


def infer(client, model, inputs, **more):
    return client.post("/infer", json={"model": model, "inputs": inputs, **more})


def result(client, model, inputs):
    return succeeded(infer(client, model, inputs))["outputs"]["y"]["data"]


def statistics(server, model):
    return succeeded(server.client.get(f"/v2/models/{model}/stats"))["model_stats"][0]


def test_a_store_of_the_first_release_serves_under_the_same_ids(server, old_store):
    _, rebuilt, kept = old_store
    for reference in ("rebuilt", "kept:1", kept):
        assert result(server.client, reference, [1, 2]) == [-1, -2]
    assert succeeded(server.client.get("/models/kept"))["revision"] == "first"
    assert server.client.get("/models/kept/onnx").content == NEGATE
    assert [succeeded(server.convert(NEGATE, **fields))["id"] for fields in ({}, {"runtime": "auto", "method": "forward"})] == [rebuilt] * 2  # fmt: skip


def test_a_rebuild_never_takes_an_output_away(server):
    model = succeeded(server.convert(OTHER_OUTPUT))
    assert (model["names"], model["revision"], model["outputs"][0]["name"]) == (["renamed:1"], "first", "y")


def test_every_front_sees_a_change_at_once_and_passes_on_what_it_does_not_serve(server):
    (front,) = children(server, "app.frontends.process")
    with connections(server, 2) as clients:
        for number in (1, 2):
            succeeded(server.convert(one_node("Add", "float32", ["n"], np.float32(number)), name="moving"))
            assert [result(client, "moving", [n]) for client in clients for n in range(6)] == [
                [n + number] for n in range(6)
            ] * 2
        assert len(front.net_connections("tcp")) == 1
        for client in clients:
            assert result(client, "moving", [0]) == [2]
            assert succeeded(client.get("/models/moving"))["names"] == ["moving:2"]
        server.client.delete("/models/moving")
        for client in clients:
            refusal(infer(client, "moving", [0]), 404, "model_not_found")
    front.kill()
    eventually(
        lambda: (
            children(server, "app.frontends.process") not in ([], [front]) and server.client.get("/readyz").is_success
        )
    )
    with connections(server, 2) as clients:
        assert [result(client, "kept", [1]) for client in clients] == [[-1]] * 2


def test_merged_callers_get_their_own_answers_and_their_own_errors(server):
    lookup = helper.make_node("Gather", ["table", "x"], ["y"])
    file = onnx_file([lookup], [port("x", "int64", ["n"])], [port("y", "int64", ["n"])], table=np.arange(5000) * 3)
    model = succeeded(server.convert(file))["id"]
    (worker,) = children(server, "engine.worker.onnx_worker")

    def call(client, number):
        if number % 50 == 49:
            refusal(infer(client, model, [10**6]), 422, "model_failed")
        else:
            assert result(client, model, [number] * (1 + number % 3)) == [3 * number] * (1 + number % 3)

    def rounds(count):
        """Gives how many runs were saved. Each round queues while the worker is stopped."""
        before = statistics(server, model)
        with connections(server, 8) as clients, ThreadPoolExecutor(8) as threads:
            for first in range(0, 8 * count, 8):
                worker.suspend()
                calls = [threads.submit(call, client, first + n) for n, client in enumerate(clients)]
                eventually(lambda calls=calls: all(each.running() for each in calls))
                statistics(server, model)
                worker.resume()
                for each in calls:
                    each.result()
        after = statistics(server, model)
        requests = after["inference_stats"]["success"]["count"] - before["inference_stats"]["success"]["count"]
        assert requests == 8 * count - 8 * count // 50
        return requests - (after["execution_count"] - before["execution_count"])

    assert rounds(20) > 0
    assert succeeded(server.client.patch(f"/models/{model}", json={"batching": False}))["id"] == model
    assert rounds(5) == 0
    refusal(server.client.patch(f"/models/{model}", json={"batching": "no"}), 400, "bad_request")


def test_behind_an_endless_run_a_quick_model_is_served_and_the_late_and_the_gone_leave(server):
    model = succeeded(server.convert(countdown_file()))
    (worker,) = children(server, "engine.worker.onnx_worker")
    body = json.dumps({"model": model["id"], "inputs": 2**62})
    with ThreadPoolExecutor() as threads, connections(server, 2) as clients:
        endless = threads.submit(server.infer, model, FOREVER)
        wait_until_busy(worker)
        for header in ("", "", "Connection: te\r\n"):  # to each front, and through ASGI
            with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as leaving:
                leaving.sendall(f"POST /infer HTTP/1.1\r\n{header}Content-Length: {len(body)}\r\n\r\n{body}".encode())
                assert result(server.client, "kept", [1]) == [-1]
        for client in clients:
            assert result(client, "kept", [1]) == [-1]
            assert "deadline" in refusal(infer(client, model["id"], 5, timeout=0.05), 504, "timeout")
        request = {
            "inputs": [{"name": "n", "datatype": "INT64", "shape": [], "data": [5]}],
            "parameters": {"timeout": 1000},
        }
        assert server.client.post(f"/v2/models/{model['id']}/infer", json=request).status_code == 504
        worker.send_signal(signal.SIGSEGV)
        refusal(endless.result(), 422, "model_failed")
        assert result(server.client, model["id"], 5) == 10  # which it could not be, behind the three endless ones


def test_a_run_stops_when_its_client_leaves_any_front(server):
    model = succeeded(server.convert(countdown_file()))
    (worker,) = eventually(lambda: children(server, "engine.worker.onnx_worker"))
    body = json.dumps({"model": model["id"], "inputs": 2**62})
    for header, pipelined in (("", 0), ("", 0), ("", 1), ("Connection: te\r\n", 0)):
        endless = f"POST /infer HTTP/1.1\r\n{header}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as leaving:
            leaving.sendall(endless)
            wait_until_busy(worker)
            leaving.sendall(endless * pipelined)
        assert result(server.client, model["id"], 5) == 10
    assert not is_gone(worker)


def test_a_request_that_waits_for_a_replaced_build_can_still_leave(server, old_store):
    model = succeeded(server.convert(countdown_file()))["id"]
    (worker,) = children(server, "engine.worker.onnx_worker")
    body = json.dumps({"model": model, "inputs": 2**62})

    def queued(count):
        eventually(lambda: f"graphferry_queue_requests {count}.0" in server.client.get("/metrics").text)

    with ExitStack() as stack:
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        callers = [stack.enter_context(socket.create_connection(address)) for _ in range(2)]
        for caller in callers:
            caller.sendall(f"POST /infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            wait_until_busy(worker)
        queued(1)
        mark_unfinished(old_store[0], model)
        succeeded(server.convert(countdown_file()))
        assert (old_store[0] / "models" / model / "build-2").exists()
        callers[1].close()
        queued(0)
    assert result(server.client, model, 5) == 10


def test_large_bodies_are_read_and_written_by_another_process(server):
    x = np.arange(700_000, dtype=np.float32) + 0.5
    for send in (
        lambda: infer(server.client, "kept", x.tolist()),
        lambda: server.client.post("/infer", files={"inputs": npz([x])}, data={"model": "kept"}),
        lambda: server.client.post("/infer", files={"model": NEGATE, "inputs": json.dumps(x.tolist()).encode()}),
    ):
        np.testing.assert_array_equal(decode(succeeded(send())["outputs"]["y"]), -x)
        assert children(server, "app.dataplane.offload")
    assert "null" in refusal(infer(server.client, "kept", [*x.tolist(), None]), 422, "invalid_input")


def test_prepared_weights_are_mapped_and_leave_with_their_model(server, old_store):
    weights = [np.random.default_rng(seed).normal(size=(1024, 2048)).astype(np.float32) for seed in range(3)]
    models = [succeeded(server.convert(one_node("MatMul", "float32", ["n", 1024], each))) for each in weights]
    (worker,) = children(server, "engine.worker.onnx_worker")

    def mapped():
        """By inode, since a worker opens a hard link."""
        inodes = {int(line.split()[4]) for line in Path(f"/proc/{worker.pid}/maps").read_text().splitlines()}
        files = [next((old_store[0] / "models" / model["id"]).glob("build-1/cpu-*/weights")) for model in models]
        return [file.stat().st_ino in inodes for file in files]

    def check(number):
        (y,) = server.outputs(models[number], [np.eye(1, 1024, 7, np.float32)])
        np.testing.assert_array_equal(y[0], weights[number][7])

    for number in range(3):
        check(number)
    assert (mapped()[0], mapped()[2]) == (False, True)
    (damaged,) = (old_store[0] / "models" / models[0]["id"]).glob("build-1/cpu-*/model.onnx")
    damaged.write_bytes(b"damaged")
    check(0)
