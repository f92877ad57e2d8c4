"""Padding."""

from __future__ import annotations

import torch
from torch import Tensor

from engine.lower.rules.helpers import (
    Scalar,
    Size,
    Value,
    as_tensor,
    aten,
    expect_not_negative,
    is_static,
    is_taped,
    known,
    op,
    require,
    rule,
    wrap,
)
from engine.lower.rules.views import take, take_range
from engine.lower.tracing.tracer import current


def _pad(mode: str, x: Tensor, pads: list[Size], value: Scalar | None = None) -> Tensor:
    """One `Pad`, then a `Slice` for negative pads: PyTorch pads before it crops, and ONNX Runtime after."""
    if is_taped():
        return aten.constant_pad_nd(x, pads, value) if mode == "constant" else _repeat_edges(mode, x, pads)
    outer = [0] * (x.ndim - len(pads) // 2)
    before, after = [*outer, *pads[-2::-2]], [*outer, *pads[::-2]]
    grow = [size if known(size >= 0) else torch.sym_max(size, 0) for size in (*before, *after)]
    crop = [size - pad for size, pad in zip(grow, (*before, *after), strict=True)]
    shape = [size + a + b for size, a, b in zip(x.shape, before, after, strict=True)]
    result: Tensor | Value = x
    if not all(known(size == 0) for size in grow):
        result = op.Pad(x, grow, None if value is None else as_tensor(value, x.dtype), mode=mode)
    if axes := [axis for axis in range(x.ndim) if not (known(crop[axis] == 0) and known(crop[x.ndim + axis] == 0))]:
        for axis in axes:
            expect_not_negative(shape[axis], "a negative pad is longer than its axis")
        ends = [_end(crop[axis], shape[axis], crop[x.ndim + axis]) for axis in axes]
        result = op.Slice(result, [crop[axis] for axis in axes], ends, axes)
    return wrap(result, shape) if isinstance(result, Value) else result


def _repeat_edges(mode: str, x: Tensor, pads: list[Size]) -> Tensor:
    for position, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        last = x.shape[-1 - position] - 1
        source = torch.arange(last + 1 + before + after) - before
        x = take(x, -1 - position, last - (last - source.abs()).abs() if mode == "reflect" else source.clamp(0, last))
    return x


def _end(start: Size, length: Size, dropped: Size) -> Size:
    return (-dropped or 2**63 - 1) if is_static(dropped) else start + length


@rule("constant_pad_nd")
def constant_pad(x: Tensor, pads: list[Size], value: Scalar) -> Tensor:
    return _pad("constant", x, pads, value)


@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Tensor, pads: list[Size]) -> Tensor:
    return _pad("reflect", x, pads)


@rule("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Tensor, pads: list[Size]) -> Tensor:
    return _pad("edge", x, pads)


@rule("_pad_circular")
def circular_pad(x: Tensor, pads: list[Size]) -> Tensor:
    for position, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        dim, size = -1 - position, x.shape[-1 - position]
        require(torch.sym_max(before, after) <= size, current().locate("circular padding may wrap only once"))
        start = torch.sym_max(-before, 0)  # here PyTorch crops first
        x = take_range(x, dim, start, size - start - torch.sym_max(-after, 0))
        x = take(x, dim, (torch.arange(size + before + after) - torch.sym_max(before, 0)) % x.shape[dim])
    return x


@rule("pad")
def pad(x: Tensor, pads: list[Size], mode: str, value: float | None) -> Tensor:
    if mode == "constant":
        return constant_pad(x, pads, 0 if value is None else value)
    return {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}[mode](x, pads)
