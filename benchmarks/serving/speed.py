"""The interleaved rounds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np

from benchmarks.serving import grpc_load
from benchmarks.serving.bare import Bare, levelled
from benchmarks.serving.entrants import BARE, FASTAPI, MLSERVER, OURS, TRITON, Entrant
from benchmarks.serving.load import CONNECTIONS, median_milliseconds, rate, reply_times
from benchmarks.serving.models import TITLES, TOLERANCE, UNIFORM, Model
from benchmarks.serving.results import DOWNLOAD, EXPORTER, SERVED, Results, Row, Series
from benchmarks.serving.servers import Server
from engine.tensors.dtypes import Array
from tests.support.grpc_requests import GRPC, grpc_request
from tests.support.protocols import request

Measurement = tuple[Series, Row, Callable[[], float]]
_NEIGHBOURS = (MLSERVER, FASTAPI, OURS, BARE, TRITON)
_WANTED_ERROR, _MAX_ROUNDS_FACTOR = 0.007, 5


class Endpoint:
    """One model on one server, in one form."""

    def __init__(
        self, client: httpx.Client, server: Server, row: Row, model: Model, name: str, tolerance: float = TOLERANCE
    ) -> None:
        self._row, self._model, self._tolerance = row, model, tolerance
        cases = [model.inputs(case) for case in range(model.case_count)]
        self._sends: Sequence[Callable[[], Array]]
        if row.form == GRPC:
            calls = [grpc_request(server.grpc_address, name, inputs) for inputs in cases]
            self._sends, self._reply_times = [each.send for each in calls], partial(grpc_load.reply_times, calls)
        else:
            posts = [request(row.form, server.url, name, inputs) for inputs in cases]
            self._sends, self._reply_times = [partial(each.send, client) for each in posts], partial(reply_times, posts)

    def check(self, case: int = 0) -> None:
        case %= len(self._sends)
        self._model.check(self._sends[case](), case, str(self._row), self._tolerance)

    def check_together(self) -> None:
        """Different requests at once, so that a server that batches must give each its own answer. It also warms up."""
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(self.check, range(max(CONNECTIONS, len(self._sends)))))

    def throughput(self, seconds: int) -> float:
        times = self._reply_times(CONNECTIONS, seconds)
        self.check()  # it queues behind the requests that wrk left, which must not run into the next measurement
        return rate(times)

    def latency(self, seconds: int) -> float:
        times = self._reply_times(1, seconds)
        self.check()
        return median_milliseconds(times)


def new_client() -> httpx.Client:
    """It keeps no connection, since a server may close an idle one just as it is used."""
    return httpx.Client(timeout=120, trust_env=False, headers={"Connection": "close"})


def take_turns(plan: Mapping[str, Sequence[Measurement]], rounds: int) -> None:
    """Makes each model's measurements once a round."""
    for number in range(rounds):
        for name, steps in plan.items():
            print(f"Round {number + 1} of {rounds}: {TITLES[name]}", file=sys.stderr)
            for series, row, measure in steps[:: -1 if number % 2 else 1]:  # so that a drift favours no one
                series[row, name].append(measure())


def measure_speed(
    results: Results, models: Sequence[Model], running: Sequence[tuple[Entrant, Server]], bare: Bare | None,
    rounds: int, seconds: int,
) -> None:  # fmt: skip
    alone = max(1, seconds // 3)

    def measurements(client: httpx.Client, model: Model) -> Iterator[Measurement]:
        for entrant, server in running:
            for form in dict.fromkeys([*entrant.loaded, *entrant.alone] if model.name in entrant.models else ()):
                if form == GRPC and model.name not in UNIFORM:
                    continue
                row = Row(entrant.server, entrant.setting, form)
                endpoint = Endpoint(client, server, row, model, model.name)
                endpoint.check_together()
                if form in entrant.loaded:
                    yield results.throughput, row, partial(endpoint.throughput, seconds)
                if form in entrant.alone:
                    yield results.latency, row, partial(endpoint.latency, alone)
        if bare and model.name in UNIFORM:
            bare.throughput(model, 0)  # loads the sessions
            yield results.throughput, Row(BARE), partial(bare.throughput, model, seconds)
            yield results.latency, Row(BARE), partial(bare.latency, model, alone)

    with new_client() as client:
        plan = {model.name: list(measurements(client, model)) for model in models}
        for name, steps in plan.items():
            for series, row, _ in steps:  # the order of the tables' rows
                series[row, name] = []
            # A machine's speed wanders, so the closest comparisons are made close in time.
            steps.sort(key=lambda step: (step[0] is results.latency, _NEIGHBOURS.index(step[1].server)))
        take_turns(plan, rounds)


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
