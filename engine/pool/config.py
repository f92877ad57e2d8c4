"""What the pool is started with."""

from __future__ import annotations

from dataclasses import dataclass

from engine.confine.policy import DEFAULT_POLICY, Policy


@dataclass(frozen=True)
class PoolConfig:
    device: str = "auto"
    workers: int | None = None
    max_queue: int = 1024
    max_queue_mb: int = 1024
    max_queue_seconds: int = 5
    queue_timeout: int = 600
    run_timeout: int = 300
    memory_mb: int | None = None
    gpu_memory_mb: int | None = None
    cache_mb: int | None = None
    max_output_mb: int = 1024
    quarantine_after: int = 3
    quarantine_seconds: int = 300
    torch_workers: int | None = None
    torch_idle: int = 300
    policy: Policy = DEFAULT_POLICY
