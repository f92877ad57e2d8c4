"""The pool in figures, for metrics."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Usage:
    """Of one device since the start."""

    runs: int = 0
    seconds: float = 0.0
    restarts: int = 0
    shortages: int = 0
    """Runs that found too little memory."""


@dataclass(frozen=True)
class DeviceState:
    workers: int
    busy_workers: int
    sessions: int
    memory: int
    """What its loaded models count as, in bytes."""
    budget: int
    usage: Usage


@dataclass(frozen=True)
class Snapshot:
    queued: int
    queued_bytes: int
    quarantined: int
    batches: dict[int, int]
    """Runs since the start, by the number of requests that they served, which is bounded."""
    devices: dict[str, DeviceState]
    """By `Share.place`."""
