"""`GET /metrics`. No label holds a model's name or any other text from a user, so there are few series."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

import psutil
from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from starlette.responses import PlainTextResponse, Response

from app.routes.core import registry_of
from app.telemetry.access_log import LATENCY_BOUNDS, FrontendStats
from engine.backends.base import BACKENDS
from engine.convert.service.stats import ConversionStats
from engine.scheduler.stats import PoolStats

router = APIRouter()
_BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_ROLES = {
    "app.frontends.process": "front",
    "app.dataplane.offload": "codec",
    "engine.processing.process": "processor",
    **{name: "worker" for each in BACKENDS.values() for name in (each.worker_module, each.forkserver_module) if name},
    "engine.convert.service.forkserver": "converter",
}


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


@router.get("/metrics", tags=["service"], response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics, summed over the server's processes."""
    registry, frontends = registry_of(request), request.app.state.frontends
    reports = [*await frontends.stats(), request.state.middleware.stats()]
    families = [
        *_frontend_metrics(reports),
        _counter("front_restarts", "Extra frontends that ended and were replaced.", frontends.restarts),
        *_pool_metrics(registry.pool.scheduler.snapshot()),
        _gauge("gpus_unused", "GPUs that cannot be used.", dict.fromkeys(registry.pool.unused_gpus, 1), "device"),
        *_conversion_metrics(registry.conversions),
    ]
    return Response(await asyncio.to_thread(_render, families), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _render(families: list[Metric]) -> bytes:
    memory = _gauge("memory_bytes", "Resident memory. Shared pages count for each process.", _memory_by_role(), "role")
    return generate_latest(_Collected([*families, memory, *ProcessCollector(registry=None).collect()]))


def _frontend_metrics(reports: Sequence[FrontendStats]) -> Iterator[Metric]:
    sums: dict[tuple[str, str, str], list[float]] = {}
    for method, route, status, counts in (row for report in reports for row in report.latencies):
        key = method, route, str(status)
        sums[key] = list(map(sum, zip(counts, sums[key], strict=True))) if key in sums else counts
    labels = ["method", "route", "status"]
    requests = CounterMetricFamily("graphferry_requests", "Requests that have ended.", labels=labels)
    latency = HistogramMetricFamily("graphferry_request_duration_seconds", "From the head to the reply.", labels=labels)
    for key, (*counts, seconds) in sorted(sums.items()):
        requests.add_metric(key, sum(counts))
        latency.add_metric(key, _buckets(LATENCY_BOUNDS, counts), seconds)
    yield from (requests, latency)
    yield _gauge("connections", "Open connections.", sum(report.connections for report in reports))
    yield _gauge("buffered_bytes", "Bodies held before the queue.", sum(report.buffered for report in reports))


def _pool_metrics(pool: PoolStats) -> Iterator[Metric]:
    yield _gauge("queue_requests", "Requests that wait for a worker.", pool.queued)
    yield _gauge("queue_bytes", "The size of the waiting requests' tensors.", pool.queued_bytes)
    yield _gauge("models_quarantined", "Models that are set aside.", pool.quarantined)
    yield _gauge("sequences", "Open sequences.", pool.sequences.open)
    yield _gauge("sequence_state_bytes", "The size of the open sequences' state.", pool.sequences.bytes)
    yield _counter("sequences_lost", "Sequences whose state was lost before their end.", pool.sequences.lost, "cause")
    counts = [0] * (len(_BATCH_BOUNDS) + 1)
    for size, runs in pool.batches.items():
        counts[sum(bound < size for bound in _BATCH_BOUNDS)] += runs
    served = sum(size * runs for size, runs in pool.batches.items())
    yield HistogramMetricFamily("graphferry_batch_size", "Requests in a run.", _buckets(_BATCH_BOUNDS, counts), served)
    for make, name, help_text, field in (
        (_gauge, "workers", "Workers that are up.", "workers"),
        (_gauge, "workers_busy", "Workers that are running a model.", "busy_workers"),
        (_gauge, "sessions", "Loaded copies of models.", "sessions"),
        (_gauge, "model_memory_bytes", "Memory accounted to the loaded models.", "memory"),
        (_gauge, "model_memory_budget_bytes", "Memory that the loaded models may take.", "budget"),
        (_counter, "runs", "Runs of a model, each for one request or several.", "usage.runs"),
        (_counter, "run_seconds", "Time spent in runs.", "usage.seconds"),
        (_counter, "out_of_memory", "Runs that found too little memory.", "usage.out_of_memory"),
        (_counter, "worker_restarts", "Workers that ended unexpectedly.", "usage.restarts"),
    ):
        yield make(name, help_text, {key: attrgetter(field)(stats) for key, stats in pool.devices.items()}, "device")


def _conversion_metrics(stats: ConversionStats) -> Iterator[Metric]:
    counts = {outcome: total.count for outcome, total in stats.ended.items()}
    seconds = {outcome: total.seconds for outcome, total in stats.ended.items()}
    yield _gauge("conversions_under_way", "Conversions that run or wait for their turn.", stats.under_way)
    yield _counter("conversions", "Conversions that have ended.", counts, "outcome")
    yield _counter("conversion_seconds", "Time spent in conversions, waiting included.", seconds, "outcome")


def _memory_by_role() -> Counter[str]:
    main = psutil.Process()
    sizes = Counter({"main": main.memory_info().rss})
    for child in main.children(recursive=True):
        with suppress(psutil.Error):
            sizes[next(filter(None, map(_ROLES.get, child.cmdline())), "other")] += child.memory_info().rss
    return sizes


def _buckets(bounds: Sequence[float], counts: Sequence[float]) -> list[tuple[str, float]]:
    return list(zip([*(str(float(bound)) for bound in bounds), "+Inf"], accumulate(counts), strict=True))


def _family(kind: Any, name: str, help_text: str, values: float | Mapping[str, float], label: str = "") -> Any:
    """A metric with one value, or with one for each value of `label`."""
    if not isinstance(values, Mapping):
        return kind(f"graphferry_{name}", help_text, values)
    family = kind(f"graphferry_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)
