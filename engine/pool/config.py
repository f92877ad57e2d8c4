"""What the pool is started with."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PoolConfig:
    device: str = "auto"
    workers: int | None = None
    max_queue: int = 1024
    max_queue_mb: int = 1024
    run_timeout: int = 300
    cache_mb: int = 4096
