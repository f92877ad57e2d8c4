"""The values that probes substitute for the example's: NaN, ties, extremes and so on."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor

Change = Callable[[Tensor, torch.Generator], Tensor]
_TAIL = 18
"""The sigmoid of minus this is 1.5e-8, which is below float32's rounding error at 1."""
_TINY = {torch.float64: 1e-60, torch.float32: 1e-6}
"""The float64 scale underflows in float32, which exposes any step that is computed in float32."""
_NOW, _QUARTER = 1_760_000_000_000, 90 * 86_400_000
"""In milliseconds."""


class AppliesTo(Enum):
    """Which inputs a change applies to."""

    FLOATS = auto()
    NONLINEAR_FLOATS = auto()
    """float64, or float32 that reaches a nonlinear function. Half precision is never compared strictly."""
    UNBOUNDED_DOUBLES = auto()
    INTEGERS_AND_MASKS = auto()
    UNBOUNDED_INTEGERS = auto()
    """int32 or int64 inputs that are neither indices nor sizes."""


def fresh(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator).to(tensor.dtype)


def flat(tensor: Tensor, _: torch.Generator) -> Tensor:
    """0.1 is inexact in binary, and a running sum of it rounds the same way at each step, so the errors add up."""
    return torch.full_like(tensor, 0.1)


def sprinkle(*values: float) -> Change:
    """Puts `values` at random positions, except in the last row, which shows whether they leak into other rows."""

    def change(tensor: Tensor, generator: torch.Generator) -> Tensor:
        elements = tensor.flatten().clone()
        count = len(elements) - (tensor[-1].numel() if tensor.ndim > 1 and len(tensor) > 1 else 0)
        places = torch.randperm(count, generator=generator)[: min(max(len(values), count // 8), 64)]
        elements[places] = torch.tensor(values, dtype=tensor.dtype)[torch.arange(len(places)) % len(values)]
        return elements.reshape(tensor.shape)

    return change


def _shuffled(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].reshape(tensor.shape)


def _first_row(value: float) -> Change:
    def change(tensor: Tensor, _: torch.Generator) -> Tensor:
        rows = tensor.clone(memory_format=torch.contiguous_format)
        rows.view(-1)[: tensor.shape[-1] if tensor.ndim else 1] = value
        return rows

    return change


def _stuck_channel(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Makes one channel constant. Its standard deviation is exactly 0, so standardising it gives NaN."""
    values = fresh(tensor, generator)
    values[(slice(None), 0)[-tensor.ndim :] if tensor.ndim else ()] = 3
    return values


def _repeated(tensor: Tensor, _: torch.Generator) -> Tensor:
    return tensor.flatten()[torch.arange(tensor.numel()) // 2 * 2].reshape(tensor.shape)


def _mixed_signs(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if tensor.dtype == torch.bool:
        return tensor
    return tensor * (torch.randint(2, tensor.shape, generator=generator) * 2 - 1).to(tensor.dtype)


def _integers(low: int, high: int, *, signed: bool) -> Change:
    def change(tensor: Tensor, generator: torch.Generator) -> Tensor:
        bounds = (low, high) if tensor.dtype == torch.int64 else (2**24, 2**26)  # too many digits for float32
        values = torch.randint(*bounds, tensor.shape, generator=generator, dtype=tensor.dtype)
        return _mixed_signs(values, generator) if signed else values

    return change


VALUE_PROBES: tuple[tuple[AppliesTo, dict[str, Change]], ...] = (
    (AppliesTo.FLOATS, {"fresh values": fresh, "opposite signs": lambda tensor, _: -tensor}),
    (AppliesTo.FLOATS, {"large values": lambda tensor, generator: fresh(tensor, generator) * 30}),
    (AppliesTo.FLOATS, {"ties": lambda tensor, generator: (fresh(tensor, generator) * 2).round() / 2 + 0.0}),
    (AppliesTo.FLOATS, {"zeros": lambda tensor, _: torch.zeros_like(tensor)}),
    (AppliesTo.FLOATS, {"NaN": sprinkle(math.nan)}),
    (AppliesTo.FLOATS, {"infinities": sprinkle(math.inf, -math.inf), "a row of minus infinity": _first_row(-math.inf)}),
    (AppliesTo.FLOATS, {"flat values": flat, "a stuck channel": _stuck_channel}),
    (
        AppliesTo.NONLINEAR_FLOATS,
        {
            "the lower tail": lambda tensor, generator: fresh(tensor, generator) - _TAIL,
            "the upper tail": lambda tensor, generator: fresh(tensor, generator) + _TAIL,
        },
    ),
    (AppliesTo.NONLINEAR_FLOATS, {"tiny values": lambda tensor, g: fresh(tensor, g) * _TINY[tensor.dtype]}),
    (AppliesTo.UNBOUNDED_DOUBLES, {"timestamps in seconds": lambda tensor, g: fresh(tensor, g) + _NOW / 1000}),
    (AppliesTo.INTEGERS_AND_MASKS, {"shuffled integers and masks": _shuffled}),
    (AppliesTo.INTEGERS_AND_MASKS, {"repeated indices": _repeated}),
    (AppliesTo.INTEGERS_AND_MASKS, {"a closed mask row": _first_row(0)}),
    (
        AppliesTo.INTEGERS_AND_MASKS,
        {
            "negative integers and opposite masks": lambda t, _: ~t if t.dtype == torch.bool else 0 - t,
            "mixed signs": _mixed_signs,
        },
    ),
    (
        AppliesTo.UNBOUNDED_INTEGERS,
        {
            "large integers": _integers(2**31, 2**32, signed=True),
            "timestamps": _integers(_NOW - _QUARTER, _NOW, signed=False),
            "integers past 2^53": _integers(2**53, 2**55, signed=True),
        },
    ),
)
"""Groups of related changes. The first of each always runs. The rest are variants, which the budget may leave out."""
