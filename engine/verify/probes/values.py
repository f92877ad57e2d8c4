"""The values that probes put in place of the example's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

Change = Callable[[Tensor, torch.Generator], Tensor]
_TAIL = 18
"""A sigmoid of minus this is 1.5e-8, which is less than float32's rounding of 1."""
_TINY = {torch.float64: 1e-60, torch.float32: 1e-6}
"""For float64, too small for float32, so that a step in float32 shows."""
_NOW, _QUARTER = 1_760_000_000_000, 90 * 86_400_000
"""In milliseconds."""


class Inputs(Enum):
    """Those that a change applies to."""

    FLOATS = auto()
    CURVED_FLOATS = auto()
    """float64, or float32 that reaches a function with tails. Half precision is not judged relatively."""
    UNBOUNDED_DOUBLES = auto()
    INTEGERS_AND_MASKS = auto()
    UNBOUNDED_INTEGERS = auto()
    """int32 or int64, and neither indices nor sizes."""


@dataclass(frozen=True)
class Kind:
    """The first change is always tried. The others are variants, which the budget may cut."""

    inputs: Inputs
    changes: dict[str, Change]


def fresh(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator).to(tensor.dtype)


def flat(tensor: Tensor, _: torch.Generator) -> Tensor:
    """0.1 has no short binary form, so a running sum of it is rounded the same way at each step."""
    return torch.full_like(tensor, 0.1)


def sprinkle(*values: float) -> Change:
    """The last row is spared, since it must keep its answer."""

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
    """Its deviation is exactly 0, so that standardising it gives NaN."""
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


KINDS = (
    Kind(Inputs.FLOATS, {"fresh values": fresh, "opposite signs": lambda tensor, _: -tensor}),
    Kind(Inputs.FLOATS, {"large values": lambda tensor, generator: fresh(tensor, generator) * 30}),
    Kind(Inputs.FLOATS, {"ties": lambda tensor, generator: (fresh(tensor, generator) * 2).round() / 2 + 0.0}),
    Kind(Inputs.FLOATS, {"zeros": lambda tensor, _: torch.zeros_like(tensor)}),
    Kind(Inputs.FLOATS, {"NaN": sprinkle(math.nan)}),
    Kind(
        Inputs.FLOATS, {"infinities": sprinkle(math.inf, -math.inf), "a row of minus infinity": _first_row(-math.inf)}
    ),
    Kind(Inputs.FLOATS, {"flat values": flat, "a stuck channel": _stuck_channel}),
    Kind(
        Inputs.CURVED_FLOATS,
        {
            "the lower tail": lambda tensor, generator: fresh(tensor, generator) - _TAIL,
            "the upper tail": lambda tensor, generator: fresh(tensor, generator) + _TAIL,
        },
    ),
    Kind(Inputs.CURVED_FLOATS, {"tiny values": lambda tensor, g: fresh(tensor, g) * _TINY[tensor.dtype]}),
    Kind(Inputs.UNBOUNDED_DOUBLES, {"timestamps in seconds": lambda tensor, g: fresh(tensor, g) + _NOW / 1000}),
    Kind(Inputs.INTEGERS_AND_MASKS, {"shuffled integers and masks": _shuffled}),
    Kind(Inputs.INTEGERS_AND_MASKS, {"repeated indices": _repeated}),
    Kind(Inputs.INTEGERS_AND_MASKS, {"a closed mask row": _first_row(0)}),
    Kind(
        Inputs.INTEGERS_AND_MASKS,
        {
            "negative integers and opposite masks": lambda t, _: ~t if t.dtype == torch.bool else 0 - t,
            "mixed signs": _mixed_signs,
        },
    ),
    Kind(
        Inputs.UNBOUNDED_INTEGERS,
        {
            "large integers": _integers(2**31, 2**32, signed=True),
            "timestamps": _integers(_NOW - _QUARTER, _NOW, signed=False),
            "integers past 2^53": _integers(2**53, 2**55, signed=True),
        },
    ),
)
