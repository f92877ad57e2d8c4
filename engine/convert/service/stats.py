"""Counts and times conversions, for the metrics."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import Code, GraphferryError
from engine.scheduler.stats import Total


class ConversionStats:
    def __init__(self) -> None:
        self.under_way = 0
        """Includes those that are queued."""
        self.ended: defaultdict[str, Total] = defaultdict(Total, succeeded=Total())
        """By outcome: `succeeded`, `cancelled`, or an error code."""

    @contextmanager
    def counting(self) -> Iterator[None]:
        start, outcome = time.monotonic(), Code.INTERNAL_ERROR.value
        self.under_way += 1
        try:
            yield
            outcome = "succeeded"
        except GraphferryError as error:
            outcome = error.code.value
            raise
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            self.under_way -= 1
            self.ended[outcome].add(1, time.monotonic() - start)
