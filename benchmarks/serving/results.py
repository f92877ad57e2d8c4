"""What a run has measured."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.serving.entrants import BARE, FASTAPI

DOWNLOAD, SERVED, EXPORTER = "our download", "as we serve it", "PyTorch's exporter"


class Row(NamedTuple):
    server: str
    setting: str = ""
    form: str = ""

    def __str__(self) -> str:
        name = {BARE: "bare ONNX Runtime", FASTAPI: "plain FastAPI"}.get(self.server, self.server)
        return ", ".join(filter(None, (name, self.setting, self.form)))


Series = dict[tuple[Row, str], list[float]]
"""For each row and model, a figure from each round."""


class Footprint(NamedTuple):
    """Megabytes in a process and its children. `resident` counts a shared page once for each process."""

    proportional: float
    resident: float


class Growth(NamedTuple):
    requests: int
    before: float
    after: float


class Turnover(NamedTuple):
    models: int
    stored: float
    budget: float
    growth: float


@dataclass
class Results:
    models: list[str]
    throughput: Series = field(default_factory=lambda: defaultdict(list))
    latency: Series = field(default_factory=lambda: defaultdict(list))
    precision: Series = field(default_factory=lambda: defaultdict(list))
    cpu: Series = field(default_factory=lambda: defaultdict(list))
    memory: dict[Row, Footprint] = field(default_factory=dict)
    growth: Growth | None = None
    turnover: Turnover | None = None
