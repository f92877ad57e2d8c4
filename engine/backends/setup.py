"""How a worker is to run a model."""

from __future__ import annotations

from typing import NamedTuple


class Setup(NamedTuple):
    device: str = "cpu"
    """`cpu` or `cuda:N`."""
    threads: int = 0
    tf32: bool = False
    independent_rows: bool = False
    """Rows may be added along axis 0 of every input, and dropped from every output."""
    repeatable: bool = False
    """Every call takes the same kernels, so none is replayed from a CUDA graph."""
    memory: int | None = None
    """The most bytes of a GPU's memory that the worker may take."""
