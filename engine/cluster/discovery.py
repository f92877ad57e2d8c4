"""The nodes that Ray lists, and how each is shared out among workers."""

from __future__ import annotations

from typing import NamedTuple

from engine.devices import cpu_shares
from engine.settings import EngineSettings

CENSUS_SECONDS = 1.0


class Member(NamedTuple):
    id: str
    address: str
    cpus: int
    gpus: int

    @property
    def name(self) -> str:
        """Several nodes may have one address."""
        return f"{self.address}/{self.id[:8]}"


class Claim(NamedTuple):
    """What one actor reserves, and the workers that it supervises."""

    resources: dict[str, int]
    threads: int
    workers: int = 1


def claims(member: Member, config: EngineSettings) -> list[Claim]:
    """As on one machine: `--workers` counts for each node, and `auto` takes the GPUs where there are any."""
    if member.gpus and config.device != "cpu":
        count = config.workers or member.gpus
        used = min(count, member.gpus)
        resources = {"GPU": 1, "CPU": member.cpus // used}
        return [Claim(resources, max(1, member.cpus // count), len(range(n, count, used))) for n in range(used)]
    if not member.cpus or config.device.startswith("cuda"):
        return []
    shares = cpu_shares(config.workers, member.cpus)
    used, threads = min(len(shares), member.cpus), shares[0].threads
    return [Claim({"CPU": threads}, threads, len(shares[n::used])) for n in range(used)]
