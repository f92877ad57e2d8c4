"""The former name of `make_loops_linear`."""

from engine.lower.loop_passes import make_loops_linear as collect_by_scanning

__all__ = ["collect_by_scanning"]
