"""Element-wise 8-bit operators, as lookup tables made by running PyTorch's kernel on every possible input."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.lower.rules.helpers import along, like, op, static
from engine.lower.rules.quantised.steps import known_value, on_grid, quantised_of, stored
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.in_place import write
from engine.lower.tracing.quantised import Grid, is_quantised
from engine.lower.tracing.registry import quantised_rule
from engine.lower.tracing.tracer import current
from engine.torch_private import untraced

_LEVELS = 256
_WITH_A_NUMBER = (
    *(f"{name}{relu}.Scalar{side}" for name in ("add", "mul") for relu in ("", "_relu") for side in ("", "2")),
    *(f"{name}_scalar{relu}{kind}" for name in ("add", "mul") for relu in ("", "_relu") for kind in ("", ".Tensor")),
)
_UNARY = (
    "relu", "relu6", "hardtanh", "clamp", "threshold", "leaky_relu", "sigmoid", "hardsigmoid", "tanh", "gelu",
    *(
        f"quantized::{name}"
        for name in ("clamp", "threshold", "leaky_relu", "sigmoid", "hardswish", "elu", "celu", *_WITH_A_NUMBER)
    ),
)  # fmt: skip
_PER_CHANNEL = (
    "quantized_batch_norm", "quantized::prelu",
    *(f"quantized::batch_norm{rank}{relu}" for rank in ("", "1d", "2d", "3d") for relu in ("", "_relu")),
)  # fmt: skip


def _kernel(name: str, args: tuple[Any, ...]) -> Callable[..., Tensor]:
    """PyTorch's operator as a function of real quantised operands, with its other arguments bound."""
    operator = operators.find(name)
    assert operator is not None
    fixed = {
        position: known_value(arg, "parameters") if isinstance(arg, Tensor) else static(arg)
        for position, arg in enumerate(args)
        if not is_quantised(arg) or (position > 0 and name in _PER_CHANNEL)
    }

    def call(*operands: Tensor) -> Tensor:
        rest = iter(operands)
        return operators.invoke(operator, [fixed[i] if i in fixed else next(rest) for i in range(len(args))])  # type: ignore[no-any-return]

    return call


def _look_up(results: Tensor, positions: Tensor, channels_last: bool) -> Tensor:
    with untraced():
        grid, table = Grid.of(results), results.int_repr().flatten()
    flat = positions.int().flatten()
    steps = like(op.GatherElements(stored(table) - grid.zero_point, flat), flat)
    return on_grid(steps.reshape(positions.shape), grid, channels_last)


def _mapped(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    content = quantised_of(x)
    with untraced():
        results = function(content.grid.every_value())
        grid = Grid.of(results)
        steps = results.int_repr().long() - grid.zero_point
        low, high = int(steps[0]), int(steps[-1])
        only_clips = steps.equal(torch.arange(content.grid.lowest, content.grid.highest + 1).clamp(low, high))
    if not only_clips:
        return _look_up(results, content.steps - content.grid.lowest, content.channels_last)
    unchanged = (low, high) == (content.grid.lowest, content.grid.highest)
    return on_grid(content.steps if unchanged else content.steps.clamp(low, high), grid, content.channels_last)


def _unary(name: str, *args: Any) -> Tensor:
    return _mapped(_kernel(name, args), next(filter(is_quantised, args)))


def _per_channel(name: str, x: Tensor, *rest: Any) -> Tensor:
    content, function = quantised_of(x), _kernel(name, (x, *rest))
    channels = next(arg for arg in rest if isinstance(arg, Tensor)).numel()
    shape = [_LEVELS, channels, *[1] * (x.ndim - 2)]
    with untraced():
        results = function(content.grid.every_value().reshape(-1, *[1] * (len(shape) - 1)).expand(shape).contiguous())
        results = results.reshape(_LEVELS, channels).t().contiguous()
    starts = torch.arange(channels) * float(_LEVELS) - content.grid.lowest
    channels_last = content.channels_last or "batch_norm" in name
    return _look_up(results, content.steps + along(starts, 1, x.ndim), channels_last)


def _binary(name: str, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    first, second, function = quantised_of(a), quantised_of(b), _kernel(name, (a, b, *rest))
    with untraced():
        rows, columns = (content.grid.every_value().expand(_LEVELS, _LEVELS) for content in (first, second))
        results = function(rows.t().contiguous(), columns.contiguous())
    start = -first.grid.lowest * _LEVELS - second.grid.lowest
    return _look_up(results, first.steps * _LEVELS + (second.steps + start), first.channels_last)


for _name in _UNARY:
    quantised_rule(_name)(partial(_unary, _name))
for _name in _PER_CHANNEL:
    quantised_rule(_name)(partial(_per_channel, _name))
for _name in ("quantized::add", "quantized::add_relu", "quantized::mul", "quantized::mul_relu"):
    quantised_rule(_name)(partial(_binary, _name))


@quantised_rule("quantized::relu6")
def relu6(x: Tensor, in_place: bool) -> Tensor:
    result = _unary("quantized::relu6", x, False)
    if in_place:  # the schema does not declare this write
        write(current(), binding_of(x), result)
    return result


def _cat(name: str, tensors: list[Tensor], dim: int, scale: float | None = None, zero_point: int | None = None) -> Any:
    first = quantised_of(tensors[0]).grid
    scale = first.scale if scale is None else static(scale)
    zero_point = first.zero_point if zero_point is None else static(zero_point)
    channels_last = all(quantised_of(tensor).channels_last for tensor in tensors)
    # PyTorch has a kernel of its own for channels-last images, which rounds in another order.
    shape = [1, _LEVELS, 1, 1] if channels_last and dim == 1 and tensors[0].ndim == 4 else [_LEVELS]

    def requantised(values: Tensor) -> Tensor:
        return getattr(torch.ops.quantized, name)([values.reshape(shape)], 0, scale, zero_point).flatten()  # type: ignore[no-any-return]

    parts = [quantised_of(_mapped(requantised, tensor)) for tensor in tensors]
    return on_grid(torch.cat([part.steps for part in parts], dim), parts[0].grid, channels_last)


quantised_rule("cat", "quantized::cat")(partial(_cat, "cat"))
quantised_rule("quantized::cat_relu")(partial(_cat, "cat_relu"))
