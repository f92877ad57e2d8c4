"""Quantising and dequantising, and the helpers that the quantised rules share."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.importer.interpreter.builtins import OVERRIDES
from engine.importer.interpreter.operators import DTYPES
from engine.lower.rules.helpers import UnsupportedError, constant_of, like, op, rule, static
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.quantised import Grid, Quantised, is_quantised
from engine.lower.tracing.registry import quantised_rule
from engine.lower.tracing.tracer import current
from engine.torch_private import untraced


def quantised_of(x: Tensor) -> Quantised:
    """The steps and quantisation parameters of a quantised tensor."""
    content = binding_of(x).content
    if isinstance(content, Quantised):
        return content
    if content.constant is None or not is_quantised(x):
        raise UnsupportedError("on a mix of quantised and ordinary tensors")
    with untraced():
        grid, integers = Grid.of(content.constant), content.constant.int_repr()
    return Quantised(steps=stored(integers, content.name) - grid.zero_point, grid=grid)


def on_grid(steps: Tensor, grid: Grid, channels_last: bool = False) -> Tensor:
    return current().make(steps.shape, torch.float32, Quantised(steps=steps, grid=grid, channels_last=channels_last))


def weight(real: Tensor, name: str | None = None) -> Tensor:
    """A real tensor as a constant, named after the module that is being converted."""
    tracer = current()
    module = tracer.origin.module if tracer.origin else ""
    return tracer.lift(real, name and f"{module}.{name}".lstrip("."))


def stored(integers: Tensor, name: str | None = None) -> Tensor:
    """A real tensor as float32. It keeps its own dtype in the file, and ONNX Runtime widens it on loading."""
    constant = weight(integers, name)
    return like(op.Cast(constant, to=torch.float32), constant)


def known_value(tensor: Tensor, what: str) -> Tensor:
    constant = constant_of(tensor)
    if constant is None:
        raise UnsupportedError(f"its {what} must be constant")
    return constant


def fma(x: Tensor, factor: Tensor | float, term: Tensor | float) -> Tensor:
    """`x * factor + term` in float32, rounded once, as the processor's fused multiply-add gives it."""
    return (x.double() * factor + term).float()


def round_to(grid: Grid, x: Tensor, factor: Tensor | float) -> Tensor:
    """Rounds `x * factor` to steps. PyTorch adds the zero point first, which affects how ties round."""
    if grid.zero_point == 0:
        return (x * factor).round()
    return fma(x, factor, grid.zero_point).round() - grid.zero_point


def quantise(x: Tensor, grid: Grid, channels_last: bool = False) -> Tensor:
    steps = round_to(grid, x, float(1 / np.float32(grid.scale)))
    steps = torch.where(steps < grid.highest, steps, grid.highest)  # NaN becomes the highest value
    return on_grid(steps.clamp(min=grid.lowest), grid, channels_last)


@rule("quantize_per_tensor", "quantize_per_tensor.tensor_qparams")
def quantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(scale, Tensor):
        scale, zero_point = (known_value(t, "scale and zero point") for t in (scale, zero_point))
        with untraced():
            scale, zero_point = float(scale), int(zero_point)
    layout = binding_of(x).example_layout()
    with untraced():
        channels_last = layout.is_contiguous(memory_format=torch.channels_last)
    return quantise(x, Grid(static(scale), static(zero_point), dtype), channels_last)


@quantised_rule("dequantize.self")
def dequantize(x: Tensor) -> Tensor:
    if (constant := constant_of(x)) is not None:
        with untraced():
            return current().lift(constant.dequantize())
    return quantised_of(x).steps * quantised_of(x).grid.scale


@rule("dequantize.self")
def dequantize_floats(x: Tensor) -> Tensor:
    return x.float()


@quantised_rule("dequantize.tensors")
def dequantize_each(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.dequantize() for tensor in tensors]


@quantised_rule("int_repr")
def int_repr(x: Tensor) -> Tensor:
    grid = quantised_of(x).grid
    return (quantised_of(x).steps + grid.zero_point).to(grid.integers)


@quantised_rule("q_scale")
def q_scale(x: Tensor) -> float:
    return quantised_of(x).grid.scale


@quantised_rule("q_zero_point")
def q_zero_point(x: Tensor) -> int:
    return quantised_of(x).grid.zero_point


def _dtype(x: Tensor) -> torch.dtype:
    content = binding_of(x).content if hasattr(x, "binding") else None
    if isinstance(content, Quantised):
        return content.grid.dtype
    return x.dtype if content is None or content.constant is None else content.constant.dtype


# A traced quantised tensor has dtype float32, so a script's queries about it need other answers.
OVERRIDES["prim::is_quantized"] = is_quantised
OVERRIDES["prim::dtype"] = lambda x: DTYPES.index(_dtype(x))
