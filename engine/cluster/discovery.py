"""The nodes that Ray lists, and how each one's resources are divided among actors."""

from __future__ import annotations

from typing import NamedTuple

from engine.pool.pool import cpu_specs
from engine.settings import EngineSettings

POLL_SECONDS = 1.0


class NodeInfo(NamedTuple):
    id: str
    address: str
    cpus: int
    gpus: int

    @property
    def name(self) -> str:
        """Several nodes may have one address."""
        return f"{self.address}/{self.id[:8]}"


class ResourceRequest(NamedTuple):
    """What one actor reserves, and the workers that it supervises."""

    resources: dict[str, int]
    threads: int
    workers: int = 1


def resource_requests(info: NodeInfo, settings: EngineSettings) -> list[ResourceRequest]:
    """As on one machine: `--workers` counts for each node, and `auto` takes the GPUs where there are any."""
    if info.gpus and settings.device != "cpu":
        count = settings.workers or info.gpus
        used = min(count, info.gpus)
        resources = {"GPU": 1, "CPU": info.cpus // used}
        return [ResourceRequest(resources, max(1, info.cpus // count), len(range(n, count, used))) for n in range(used)]
    if not info.cpus or settings.device.startswith("cuda"):
        return []
    specs = cpu_specs(settings.workers, info.cpus)
    used, threads = min(len(specs), info.cpus), specs[0].threads
    return [ResourceRequest({"CPU": threads}, threads, len(specs[n::used])) for n in range(used)]
