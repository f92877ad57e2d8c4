"""Ordinary operators in place of those that `torch.jit.optimize_for_inference` puts into a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

STAND_INS: dict[str, Callable[..., Any]] = {}
"""By the node's kind. Each takes PyTorch's own node, and then the arguments."""
