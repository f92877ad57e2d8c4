"""Joins requests along axis 0, and gives each its own rows of the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.pool.job import Answer, Job, Outcome

MOST_ROWS = 256
MOST_BYTES = 16 << 20


def merge(jobs: Sequence[Job]) -> Any:
    """The inputs of jobs that have one layout."""
    if len(jobs) == 1:
        return jobs[0].inputs
    inputs: list[Any] = [job.inputs for job in jobs]
    return {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]}


def split(jobs: Sequence[Job], outcome: Outcome) -> Sequence[Outcome] | None:
    """None if each must run again alone: one of them may be at fault, or the result has other rows than theirs."""
    if len(jobs) == 1:
        return (outcome,)
    if not isinstance(outcome, Answer):
        return None
    outputs: Any = outcome.outputs.items()
    rows = (sum([job.rows for job in jobs]),)
    if any(not isinstance(value, np.ndarray) or value.shape[:1] != rows for _, value in outputs):
        return None
    answers, start, device = [], 0, outcome.device
    for job in jobs:
        end, own = start + job.rows, {}
        for name, value in outputs:
            own[name] = value[start:end]
        answers.append(Answer(own, device))
        start = end
    return answers
