"""Ordinary operators in place of nodes that only TorchScript's own interpreter can run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def _interpolate(
    _node: Any, x: Tensor, size: Any, scale: Any, mode: str, corners: bool | None, recompute: bool | None, *_: Any
) -> Tensor:
    """A scripted `F.interpolate` up to PyTorch 1.5, which by default worked its scale out again from the sizes."""
    recompute = None if scale is None else recompute is not False
    return F.interpolate(x, size, scale, mode, corners, recompute)


STAND_INS: dict[str, Callable[..., Any]] = {"aten::__interpolate": _interpolate}
"""By the node's kind. Each takes PyTorch's own node, and then the arguments."""
