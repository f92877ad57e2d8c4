"""Memory with the models loaded, over many requests, and over many models."""

from __future__ import annotations

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks.serving.load import CONNECTIONS, reply_times
from benchmarks.serving.models import Model
from benchmarks.serving.results import Footprint, Growth, Turnover
from benchmarks.serving.servers import Server
from engine.tensors.dtypes import Array
from tests.support.protocols import NATIVE, V2_BINARY, V2_JSON, request
from tests.support.service import Service, serving, succeeded

_MEGABYTE = 2**20
_BUDGET_MB = 128
_WEIGHTS = (512, 1024)
"""2 MB, so that 200 models are three times the budget."""
_CONVERTER_LEAVES_WITHIN = 60


def family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def footprint(pid: int) -> Footprint:
    figures = []
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            figures.append(process.memory_full_info())
    return Footprint(sum(each.pss for each in figures) / _MEGABYTE, sum(each.rss for each in figures) / _MEGABYTE)


def await_idle_converter(pid: int) -> None:
    """It leaves by itself a little after the last conversion. If it stays, it is counted."""
    deadline = time.monotonic() + _CONVERTER_LEAVES_WITHIN
    while time.monotonic() < deadline:
        with suppress(psutil.NoSuchProcess):
            if not any("engine.convert.service.forkserver" in process.cmdline() for process in family(pid)):
                return
        time.sleep(0.5)


def measure_growth(server: Server, model: Model, requests: int) -> Growth:
    forms = [request(form, server.url, model.name, model.inputs()) for form in (NATIVE, V2_JSON, V2_BINARY)]

    def burst() -> int:
        return sum(len(reply_times(form, CONNECTIONS, 1)) for form in forms)

    burst()
    before, sent = footprint(server.pid).proportional, 0
    while sent < requests:
        sent += burst()
    return Growth(sent, before, footprint(server.pid).proportional)


def _weights(number: int) -> Array:
    return np.random.default_rng(number).standard_normal(_WEIGHTS, np.float32)


def _layer(number: int) -> bytes:
    rows, columns = _WEIGHTS
    graph = f"layer (float[n, {rows}] x) => (float[n, {columns}] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(_weights(number), "w"))
    return bytes(model.SerializeToString())


def _ask(service: Service, number: int) -> None:
    x = np.ones((1, _WEIGHTS[0]), np.float32)
    answer = request(V2_BINARY, service.url, f"layer{number}", {"x": x}).send(service.client)
    np.testing.assert_allclose(answer, x @ _weights(number), atol=1e-3)


def measure_turnover(count: int, folder: Path) -> Turnover:
    """Stores `count` models, serves each in turn twice, and gives the most that memory grew from having served one."""
    print(f"Storing and serving {count} models", file=sys.stderr)
    flags = ("--device", "cpu", "--memory-mb", str(_BUDGET_MB), "--converter-idle", "3")
    with (folder / "log").open("wb") as log, serving(*flags, data_dir=folder / "store", stderr=log) as service:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda n: succeeded(service.convert(_layer(n), name=f"layer{n}")), range(count)))
        await_idle_converter(service.process.pid)
        _ask(service, 0)
        start = peak = footprint(service.process.pid).proportional
        for number in [*range(count)] * 2:
            _ask(service, number)
            peak = max(peak, footprint(service.process.pid).proportional)
    return Turnover(count, count * _weights(0).nbytes / _MEGABYTE, _BUDGET_MB, peak - start)
