"""The server's settings, as a node gets them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from engine.confine.policy import Policy
from engine.pool.config import PoolConfig


class Terms(NamedTuple):
    """What the cluster needs beyond the pool's own settings. Each field is the setting of the same name."""

    ray: str
    ray_cache_mb: int
    ray_idle: int
    conversions: int
    convert_timeout: int
    converter_idle: int
    max_conversion_queue: int


def config_to_json(config: PoolConfig) -> dict[str, Any]:
    return vars(config) | {"policy": config.policy.to_text()}


def config_from_json(fields: dict[str, Any], node_folder: Path) -> PoolConfig:
    """The node's folder is hidden from its workers and converters, as the store is from the server's."""
    fields["policy"] = replace(Policy.from_text(fields["policy"]), data_dir=node_folder)
    return PoolConfig(**fields)
