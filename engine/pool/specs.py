"""Divides a machine's GPUs or cores among workers."""

from __future__ import annotations

import math
import re

from engine.devices import no_gpu_error
from engine.scheduler.workers import WorkerSpec

_MAX_CPU_WORKERS = 16
"""Each worker holds its own copy of a model, so further cores become threads."""


def cpu_specs(workers: int | None, cores: int) -> list[WorkerSpec]:
    count = workers or cores // math.ceil(cores / _MAX_CPU_WORKERS)
    return [WorkerSpec("cpu", max(1, cores // count))] * count


def gpu_specs(device: str, workers: int | None, cores: int, gpus: int) -> list[WorkerSpec]:
    chosen = list(dict.fromkeys(map(int, re.findall(r"\d+", device)))) or list(range(gpus))
    if max(chosen) >= gpus:
        raise no_gpu_error(f"cuda:{max(chosen)} was asked for, but the driver finds {gpus}, counted from 0")
    count = workers or len(chosen)
    return [WorkerSpec(f"cuda:{chosen[i % len(chosen)]}", max(1, cores // count)) for i in range(count)]
