"""RNN, GRU and LSTM layers, and packed sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.lower.rules.helpers import (
    Scalar,
    Size,
    check,
    is_taped,
    known,
    like,
    loop,
    new_size,
    op,
    primitive,
    require,
    rule,
    same_size,
    static,
    wrap,
)
from engine.lower.rules.indexing import keep_rows, unpack_rows
from engine.lower.rules.views import take
from engine.lower.tracing.tracer import current

_GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}
"""For each gate in ONNX's order, its position in PyTorch's order."""


@dataclass(frozen=True)
class Cell:
    op_type: str
    activation: str | None = None
    sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid
    tanh: Callable[[Tensor], Tensor] = torch.tanh

    def step(self, from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        if self.op_type == "LSTM":
            input_gate, forget_gate, candidate, output_gate = (from_input + from_state).chunk(4, -1)
            cell_state = self.sigmoid(forget_gate) * state[1] + self.sigmoid(input_gate) * self.tanh(candidate)
            return [self.sigmoid(output_gate) * self.tanh(cell_state), cell_state]
        if self.op_type == "GRU":
            (r_in, z_in, n_in), (r, z, n) = from_input.chunk(3, -1), from_state.chunk(3, -1)
            candidate = self.tanh(n_in + self.sigmoid(r_in + r) * n)
            return [candidate + self.sigmoid(z_in + z) * (state[0] - candidate)]
        return [(torch.relu if self.activation == "Relu" else self.tanh)(from_input + from_state)]


@dataclass(frozen=True)
class Direction:
    """The linear maps of one layer, in one direction of time."""

    on_input: Callable[[Tensor], Tensor]
    on_state: Callable[[Tensor], Tensor]
    projection: Tensor | None = None
    weights: Sequence[Tensor] = ()
    """The matrices and biases behind those maps, where they are ordinary tensors."""


def _native_layer(
    cell: Cell, x: Tensor, lengths: Tensor | None, state: list[Tensor], directions: list[Sequence[Tensor]]
) -> tuple[Tensor, list[Tensor]]:
    order = _GATE_ORDERS[cell.op_type]

    def stacked(position: int) -> Tensor:
        gates = [weights[position].chunk(len(order)) for weights in directions]
        return torch.stack([torch.cat([parts[gate] for gate in order]) for parts in gates])

    size, count = static(state[0].shape[2]), len(directions)
    steps, *last = op.node(
        cell.op_type,
        1 + len(state),
        x,
        stacked(0),
        stacked(1),
        torch.cat([stacked(2), stacked(3)], 1) if len(directions[0]) == 4 else None,
        None if lengths is None else lengths.int(),
        *state,
        hidden_size=size,
        direction="bidirectional" if count == 2 else "forward",
        activations=cell.activation and [cell.activation] * count,
        linear_before_reset=1 if cell.op_type == "GRU" else None,
    )
    return wrap(steps, [x.shape[0], count, x.shape[1], size]).transpose(1, 2).flatten(2), list(map(like, last, state))


def _looped_direction(
    cell: Cell, x: Tensor, lengths: Tensor | None, state: list[Tensor], direction: Direction, backward: bool
) -> list[Tensor]:
    """One direction as a loop, for what ONNX's nodes lack: projections, float64, int8. Returns outputs, then state."""

    def step(time: Tensor, from_input: Tensor, *state: Tensor) -> list[Tensor]:
        def where_running(value: Tensor, otherwise: Tensor | float) -> Tensor:
            return value if lengths is None else torch.where((time < lengths)[:, None], value, otherwise)

        # Rows past the end of their sequence stay zero, so that they cannot widen a dynamic quantisation scale.
        new = cell.step(from_input, direction.on_state(where_running(state[0], 0)), state)
        if direction.projection is not None:
            new[0] = F.linear(new[0], direction.projection)
        return [*map(where_running, new, state), where_running(new[0], 0)]

    return scan(step, direction.weights, backward, direction.on_input(x), *state)


@primitive
def scan(
    step: Callable[..., list[Tensor]], _weights: Sequence[Tensor], backward: bool, rows: Tensor, *state: Tensor
) -> list[Tensor]:
    """`step(time, row, *state)` returns the next state and an output. `_weights` shows the tape what `step` uses."""

    def body(index: Tensor, *state: Tensor) -> list[Tensor]:
        time = rows.shape[0] - 1 - index if backward else index
        return step(time, take(rows, 0, time), *state)

    *last, steps = loop(rows.shape[0], body, *state)
    return [steps.flip(0) if backward else steps, *last]


def _layers(
    cell: Cell, x: Tensor, lengths: Tensor | None, initial: Tensor | list[Tensor], directions: list[Direction],
    layers: int, dropout: float, training: bool, bidirectional: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    initial = initial if isinstance(initial, list) else [initial]
    count = 2 if bidirectional else 1
    for tensor in initial:
        same_size(tensor.shape[0], layers * count)
        same_size(tensor.shape[1], x.shape[1])
    if weights := directions[0].weights:
        same_size(x.shape[2], weights[0].shape[1])
        same_size(initial[0].shape[2], weights[1].shape[1])
    finals = []
    for layer in range(layers):
        x = F.dropout(x, dropout, training) if layer else x
        state = [tensor[layer * count : (layer + 1) * count] for tensor in initial]
        own = directions[layer * count : (layer + 1) * count]
        has_no_kernel = x.dtype == torch.float64 or not weights or own[0].projection is not None
        if has_no_kernel or is_taped() or current().exact_sigmoid:
            runs = [_looped_direction(cell, x, lengths, [s[d] for s in state], own[d], d == 1) for d in range(count)]
            steps, *ends = zip(*runs, strict=True)
            x, last = torch.cat(steps, 2), [torch.stack(end) for end in ends]
        else:
            x, last = _native_layer(cell, x, lengths, state, [direction.weights for direction in own])
        finals.append(last)
    return x, *map(torch.cat, zip(*finals, strict=True))


def padded_layers(cell: Cell, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *params, batch_first = rest
    steps, *state = _layers(cell, x.transpose(0, 1) if batch_first else x, None, *params)
    return steps.transpose(0, 1) if batch_first else steps, *state


def packed_layers(
    cell: Cell, data: Tensor, batch_sizes: Tensor, initial: Tensor | list[Tensor], *params: Any
) -> tuple[Tensor, ...]:
    batch = (initial[0] if isinstance(initial, list) else initial).shape[1]
    x, present = _unpack(data, batch_sizes, batch, 0)
    steps, *state = _layers(cell, x, present.sum(0), initial, *params)
    return keep_rows(steps, present, data.shape[0]), *state


def _directions(weights: list[Tensor], biased: bool, layers: int, bidirectional: bool) -> list[Direction]:
    each = len(weights) // (layers * (1 + bidirectional))
    return [
        Direction(
            partial(F.linear, weight=own[0], bias=own[2] if biased else None),
            partial(F.linear, weight=own[1], bias=own[3] if biased else None),
            own[-1] if each % 2 else None,
            own,
        )
        for own in (weights[start : start + each] for start in range(0, len(weights), each))
    ]


def _padded(
    cell: Cell, x: Tensor, initial: Any, weights: list[Tensor], biased: bool, *params: Any
) -> tuple[Tensor, ...]:
    return padded_layers(cell, x, initial, _directions(weights, biased, params[0], params[3]), *params)


def _packed(
    cell: Cell, data: Tensor, batch_sizes: Tensor, initial: Any, weights: list[Tensor], biased: bool, *params: Any
) -> tuple[Tensor, ...]:
    return packed_layers(cell, data, batch_sizes, initial, _directions(weights, biased, params[0], params[3]), *params)


_CELLS = {"lstm": Cell("LSTM"), "gru": Cell("GRU"), "rnn_tanh": Cell("RNN", "Tanh"), "rnn_relu": Cell("RNN", "Relu")}
for _name, _cell in _CELLS.items():
    rule(f"{_name}.input")(partial(_padded, _cell))
    rule(f"{_name}.data")(partial(_packed, _cell))


def _unpack(data: Tensor, batch_sizes: Tensor, batch: Size, filler: Scalar) -> tuple[Tensor, Tensor]:
    """The padded sequences, time first, and a mask that is false for padding."""
    present = torch.arange(batch) < batch_sizes[:, None]
    return unpack_rows(data, present, filler), present


@rule("_pack_padded_sequence")
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    same_size(x.shape[1], lengths.shape[0])
    check((lengths > 0) & (lengths <= x.shape[0]), "each length must be at least 1 and at most the padded length")
    check(lengths[1:] <= lengths[:-1], "lengths must be sorted in decreasing order")
    present = torch.arange(x.shape[0])[:, None] < lengths
    data = keep_rows(x, present, new_size())
    return data, wrap(op.Compress(present.sum(1), present[:, 0], axis=0), [new_size()])


@rule("_pad_packed_sequence")
def pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, filler: Scalar, total: Size
) -> tuple[Tensor, Tensor]:
    batch = wrap(op.Range(0, batch_sizes[0], 1), [new_size()]).shape[0]
    if not known(total <= 0):
        require(total >= batch_sizes.shape[0], "total_length is shorter than the longest sequence")
        batch_sizes = wrap(op.Pad(batch_sizes, [0, total - batch_sizes.shape[0]]), [total])
    x, present = _unpack(data, batch_sizes, batch, filler)
    return x.transpose(0, 1) if batch_first else x, present.sum(0)
