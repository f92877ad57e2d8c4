"""What every front is started with."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class FrontConfig:
    max_body_mb: int = 128
    max_tensor_mb: int = 1024
    max_json_depth: int = 64
    max_header_kb: int = 64
    max_connections: int = 10000
    max_buffered_mb: int = 2048
    header_timeout: int = 10
    body_timeout: int = 30
    min_bytes_per_second: int = 100
    log_requests: int = 100
