"""The interleaved rounds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np

from benchmarks.serving.bare import Bare, levelled
from benchmarks.serving.entrants import BARE, FASTAPI, MLSERVER, OURS, TRITON, Entrant
from benchmarks.serving.load import CONNECTIONS, median_milliseconds, rate, reply_times
from benchmarks.serving.models import CASES, TITLES, Model
from benchmarks.serving.results import DOWNLOAD, EXPORTER, SERVED, Results, Row, Series
from benchmarks.serving.servers import Server
from engine.tensors.dtypes import Array
from tests.support.protocols import request

Measurement = tuple[Series, Row, Callable[[], float]]
_NEIGHBOURS = (MLSERVER, FASTAPI, OURS, BARE, TRITON)
_WANTED_ERROR, _MAX_ROUNDS_FACTOR = 0.007, 5


class Endpoint:
    """One model on one server, in one form."""

    def __init__(self, client: httpx.Client, server: Server, row: Row, model: Model) -> None:
        self._client, self._row, self._model = client, row, model
        self._requests = [request(row.form, server.url, model.name, model.inputs(case)) for case in range(CASES)]

    def check(self, case: int = 0) -> None:
        self._model.check(self._requests[case % CASES].send(self._client), case % CASES, str(self._row))

    def check_together(self) -> None:
        """Different requests at once, so that a server that batches must give each its own answer. It also warms up."""
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(self.check, range(CONNECTIONS)))

    def throughput(self, seconds: int) -> float:
        times = reply_times(self._requests[0], CONNECTIONS, seconds)
        self.check()  # it queues behind the requests that wrk left, which must not run into the next measurement
        return rate(times)

    def latency(self, seconds: int) -> float:
        times = reply_times(self._requests[0], 1, seconds)
        self.check()
        return median_milliseconds(times)


def measure_speed(
    results: Results, models: Sequence[Model], running: Sequence[tuple[Entrant, Server]], bare: Bare | None,
    rounds: int, seconds: int,
) -> None:  # fmt: skip
    alone = max(1, seconds // 3)

    def measurements(client: httpx.Client, model: Model) -> Iterator[Measurement]:
        for entrant, server in running:
            for form in dict.fromkeys([*entrant.loaded, *entrant.alone]):
                row = Row(entrant.server, entrant.setting, form)
                endpoint = Endpoint(client, server, row, model)
                endpoint.check_together()
                if form in entrant.loaded:
                    yield results.throughput, row, partial(endpoint.throughput, seconds)
                if form in entrant.alone:
                    yield results.latency, row, partial(endpoint.latency, alone)
        if bare:
            bare.throughput(model, 0)  # loads the sessions
            yield results.throughput, Row(BARE), partial(bare.throughput, model, seconds)
            yield results.latency, Row(BARE), partial(bare.latency, model, alone)

    # No connection is kept, since a server may close an idle one just as it is used.
    with httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)) as client:
        plan = {model.name: list(measurements(client, model)) for model in models}
        for series, row, _ in next(iter(plan.values())):  # the order of the tables' rows
            series.update({(row, name): [] for name in plan})
        for steps in plan.values():  # a machine's speed wanders, so the closest comparisons are made close in time
            steps.sort(key=lambda step: (step[0] is results.latency, _NEIGHBOURS.index(step[1].server)))
        for number in range(rounds):
            for name, steps in plan.items():
                print(f"Round {number + 1} of {rounds}: {TITLES[name]}", file=sys.stderr)
                for series, row, measure in steps[:: -1 if number % 2 else 1]:  # so that a drift favours no one
                    series[row, name].append(measure())


def measure_files(
    results: Results, files: Mapping[Model, tuple[Path, Path]], bare: Bare, rounds: int, seconds: int
) -> None:
    """Our conversions against PyTorch's exporter, in stock ONNX Runtime."""
    for model, ours in files.items():
        times = until_steady(partial(bare.cpu_milliseconds, model, [*ours, model.exported], seconds), rounds)
        for name, milliseconds in zip((DOWNLOAD, SERVED, EXPORTER), levelled(times).T, strict=True):
            results.cpu[Row(name), model.name] = milliseconds.tolist()


def until_steady(measure: Callable[[], list[float]], rounds: int) -> Array:
    """Adds rounds while the ratios to the last column are uncertain. Their size has no say in when it stops."""
    times = np.array([measure() for _ in range(rounds)])
    while len(times) < _MAX_ROUNDS_FACTOR * rounds:
        if np.log(times / times[:, -1:]).std(axis=0).max() <= _WANTED_ERROR * len(times) ** 0.5:
            break
        times = np.vstack([times, measure()])
    return times
