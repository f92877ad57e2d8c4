"""How much verification may do. It is counted in work, not in seconds, so the machine's load changes no verdict."""

from __future__ import annotations

from contextvars import ContextVar

work_limit: ContextVar[float] = ContextVar("work_limit", default=1e12)
"""Multiply-adds, or their equivalent, for the probes that may be left out. With `math.inf`, none is.

A verification that this cut short has the status `partial`, and `"unfinished": true` in its report.
"""
