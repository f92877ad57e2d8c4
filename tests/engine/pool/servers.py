"""A server whose workers are local or on Ray, and what the tests of both need."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import orjson
import psutil
from onnx import helper

from engine.convert.revision import revision
from tests.app.processes import eventually, is_gone
from tests.support.cluster.nodes import Cluster, suspended
from tests.support.models import from_source, onnx_file, port
from tests.support.service import Service, serving, succeeded

WORKER, TORCH_WORKER, CONVERTER_FORKSERVER = (
    "engine.worker.onnx_worker",
    "engine.worker.torch_worker",
    "engine.convert.service.forkserver",
)
FLAGS = ["--max-queue", "12", "--run-timeout", "10", "--quarantine-after", "2", "--converter-idle", "600", "--max-output-mb", "16"]  # fmt: skip
TRIPLE = onnx_file(
    [helper.make_node("Gather", ["table", "x"], ["y"])],
    [port("x", "int64", ["n"])], [port("y", "int64", ["n"])], table=np.arange(50_000) * 3,
)  # fmt: skip
"""Looks up three times its input, and fails past the end of its table."""


def named(processes, word):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] if any(part.startswith(word) for part in process.cmdline()) else []
    return found


@contextmanager
def server(store, *flags, **how):
    # Spares it the converter that it would start only to list the operators.
    (store / "operators.json").write_bytes(orjson.dumps({revision(): [{"op": "aten::add"}]}))
    with serving(*FLAGS, *flags, data_dir=store, **how) as service:
        service.client.timeout = 120
        try:
            yield service
        finally:
            service.process.kill()


@dataclass
class PoolServer:
    service: Service
    store: Path
    cluster: Cluster | None = None

    def own(self):
        return psutil.Process(self.service.process.pid).children(recursive=True)

    def processes(self, word):
        """On Ray, only those of the nodes."""
        family = [each for node in self.cluster.nodes for each in node.family()] if self.cluster else self.own()
        return named(family, word)

    def workers(self, count):
        """Waits until the server has that many, and gives their processes."""

        def found():
            up = self.gauge("workers")
            if up < count:
                time.sleep(0.2)  # a node takes seconds to come, and each look costs the server milliseconds
                return None
            workers = named(family := self.processes("engine."), WORKER)
            return up == count + len(named(family, TORCH_WORKER)) and len(workers) == count and workers

        return eventually(found)

    def converters(self):
        return [
            child
            for forkserver in self.processes(CONVERTER_FORKSERVER)
            for child in named(forkserver.children(), CONVERTER_FORKSERVER)
        ]

    def post(self, model, inputs, **more):
        return self.service.client.post("/infer", json={"model": model, "inputs": inputs, **more})

    def result(self, model, inputs):
        return succeeded(self.post(model, inputs))["outputs"]["y"]["data"]

    @contextmanager
    def caller(self, model, inputs):
        """Sends a request, and disconnects at the end of the block."""
        connection = HTTPConnection(self.service.url.removeprefix("http://"))
        with closing(connection):
            connection.request("POST", "/infer", orjson.dumps({"model": model, "inputs": inputs}))
            yield

    def gauge(self, name):
        lines = self.service.client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"graphferry_{name}{{"))

    def start_endless_conversion(self, number=0):
        """Gives the path of its job."""
        file = from_source(f"while bool(x.sum() > 0):\n    x = x + {number}\nreturn x")
        files, headers = {"model": file, "example": b"[1.0]"}, {"Prefer": "respond-async"}
        return self.service.client.post("/convert", files=files, headers=headers).headers["Location"]

    def job(self, path):
        return succeeded(self.service.client.get(path))

    def stop_cleanly(self):
        family = self.own() + self.processes("engine.") + self.processes("ray::Actor")
        self.service.process.terminate()
        assert self.service.process.wait(120) == 0
        eventually(lambda: all(map(is_gone, family)))

    @contextmanager
    def flood(self, workers):
        """More requests than stuck workers and the queue can hold, however they are merged. Each is shed or right."""
        with ThreadPoolExecutor(64) as threads:
            with suspended(workers):
                calls = [threads.submit(self.post, "triple", [n]) for n in range(64)]
                yield calls
            for n, reply in enumerate(call.result() for call in calls):
                assert reply.status_code == 503 or succeeded(reply)["outputs"]["y"]["data"] == [3 * n]

    @contextmanager
    def load(self, model, callers=8):
        """Callers that check every answer from TRIPLE, and count them in the list that is given."""
        answered, stop = [], []

        def call(number):
            while not stop:
                x = [number % 50_000] * (1 + number % 3)
                assert self.result(model, x) == [3 * each for each in x]
                answered.append(number := number + callers)

        with ThreadPoolExecutor(callers) as threads:
            calls = [threads.submit(call, number) for number in range(callers)]
            try:
                yield answered
            finally:
                stop.append(True)
            for each in calls:
                each.result()
