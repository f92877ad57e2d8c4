"""Joins requests along axis 0, and gives each its own rows of the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.scheduler.types import InferResult, Outcome, PendingRequest

MAX_BATCH_ROWS = 256
MOST_BYTES = 16 << 20


def merge(jobs: Sequence[PendingRequest]) -> Any:
    """The inputs of jobs that have one layout."""
    if len(jobs) == 1:
        return jobs[0].inputs
    inputs: list[Any] = [job.inputs for job in jobs]
    return {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]}


def split(jobs: Sequence[PendingRequest], outcome: Outcome, sent: float, ran: float) -> Sequence[Outcome] | None:
    """None if each must run again alone: one of them may be at fault, or the result has other rows than theirs."""
    if not isinstance(outcome, InferResult):
        return (outcome,) if len(jobs) == 1 else None
    device = outcome.device
    if len(jobs) == 1:
        return (InferResult(outcome.outputs, device, sent - jobs[0].arrived, ran),)
    outputs: Any = outcome.outputs.items()
    rows = (sum([job.rows for job in jobs]),)
    if any(not isinstance(value, np.ndarray) or value.shape[:1] != rows for _, value in outputs):
        return None
    answers, start = [], 0
    for job in jobs:
        end, own = start + job.rows, {}
        for name, value in outputs:
            own[name] = value[start:end]
        answers.append(InferResult(own, device, sent - job.arrived, ran))
        start = end
    return answers
