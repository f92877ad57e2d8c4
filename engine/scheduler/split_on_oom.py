"""A request that is too large for the device's memory, run as two halves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from engine.errors import GraphferryError
from engine.scheduler.types import InferResult, Outcome, PendingRequest, check_size


def can_be_halved(job: PendingRequest) -> bool:
    return job.has_rows and job.rows > 1


def run_in_halves(whole: PendingRequest, submit: Callable[[PendingRequest], None], most_output_mb: int) -> None:
    """One after the other, so that a row that can never fit ends it early. A half may be halved again."""
    inputs: Any = whole.inputs
    middle = whole.rows // 2

    def run(rows: slice, then: Callable[[InferResult], None]) -> None:
        def done(outcome: Outcome) -> None:
            if isinstance(outcome, GraphferryError):
                whole.finish(outcome)
            elif whole.done:
                then(outcome)

        half = PendingRequest(whole.model, {name: value[rows] for name, value in inputs.items()}, whole.outputs, done)
        half.whole = whole
        submit(half)

    def join(first: InferResult, second: InferResult) -> None:
        halves: Any = first.outputs, second.outputs
        try:
            outputs: Any = {name: np.concatenate([half[name] for half in halves]) for name in first.outputs}
            check_size(outputs, most_output_mb)
        except GraphferryError as error:
            whole.finish(error)
        else:
            whole.finish(InferResult(outputs, second.device, first.waited + second.waited, first.ran + second.ran))

    run(slice(middle), lambda first: run(slice(middle, None), lambda second: join(first, second)))
