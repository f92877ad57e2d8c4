"""Backpropagation through time, as a loop, so that the sequence length stays dynamic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from engine.lower.autodiff.backward import HAS_BODIES, Gradients, or_zeros, vjp
from engine.lower.rules.helpers import loop
from engine.lower.rules.recurrent import scan
from engine.lower.rules.views import take
from engine.lower.tracing.registry import derivative

HAS_BODIES.add(scan)


@derivative(scan)
def scan_backward(
    upstream: Gradients, _needs_grad: list[bool], step: Callable[..., list[Tensor]], _weights: Sequence[Tensor],
    backward: bool, rows: Tensor, *state: Tensor,
) -> list[Tensor | None]:  # fmt: skip
    count, last = rows.shape[0], rows.shape[0] - 1

    def remember(index: Tensor, *state: Tensor) -> list[Tensor]:
        time = last - index if backward else index
        return [*step(time, take(rows, 0, time), *state)[:-1], *state]

    history = loop(count, remember, *state)[len(state) :]

    def step_backward(index: Tensor, *later: Tensor) -> list[Tensor]:
        time = index if backward else last - index
        sources = [take(rows, 0, time), *(take(states, 0, last - index) for states in history)]
        direct = None if upstream[0] is None else take(upstream[0], 0, time)
        row, *earlier = or_zeros(vjp(partial(step, time), sources, sources, [*later, direct]), sources)
        return [*earlier, row]

    *first, gradients = loop(count, step_backward, *or_zeros(upstream[1:], state))
    return [None, None, None, gradients if backward else gradients.flip(0), *first]
