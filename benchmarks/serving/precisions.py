"""The same models at lower precisions, in one server, beside float32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import httpx

from benchmarks.serving.bare import bare_runtime
from benchmarks.serving.entrants import BARE_OPENVINO, OURS
from benchmarks.serving.models import REDUCED_TOLERANCES, TOLERANCE, Model
from benchmarks.serving.results import Results, Row
from benchmarks.serving.servers import CORES, Server
from benchmarks.serving.speed import Endpoint, Measurement, new_client, take_turns
from engine.backends.openvino.machine import this_machine
from tests.support.protocols import V2_BINARY
from tests.support.service import serving, succeeded


def measure_precisions(results: Results, models: Sequence[Model], folder: Path, rounds: int, seconds: int) -> None:
    """Where the CPU cannot compute in bfloat16, its answers are checked and it is not timed."""
    has_bfloat16 = not this_machine().obstacle

    def measurements(client: httpx.Client, model: Model) -> Iterator[Measurement]:
        for precision, tolerance in {"float32": TOLERANCE, **REDUCED_TOLERANCES}.items():
            name, row = f"{model.name}-{precision}", Row(OURS, precision, V2_BINARY)
            examples = [model.example.read_bytes()] if precision != "float32" and model.example.exists() else []
            succeeded(service.convert(model.traced.read_bytes(), *examples, name=name, precision=precision))
            endpoint = Endpoint(client, Server(service.url, service.process.pid), row, model, name, tolerance)
            endpoint.check_together()
            if precision != "bfloat16" or has_bfloat16:
                yield results.precision, row, partial(endpoint.throughput, seconds)
        if has_bfloat16:
            bare.throughput(model, 0, bfloat16=True)  # compiles the model
            yield results.precision, Row(BARE_OPENVINO), partial(bare.throughput, model, seconds, bfloat16=True)

    with (
        (folder / "log").open("wb") as log,
        serving("--device", "cpu", stderr=log) as service,
        bare_runtime(CORES) as bare,
        new_client() as client,
    ):
        take_turns({model.name: list(measurements(client, model)) for model in models}, rounds)
