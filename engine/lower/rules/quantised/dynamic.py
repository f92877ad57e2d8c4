"""Dynamically quantised layers, which choose their input's scale on each call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.importer.interpreter.packed import PackedLinear, cell_layers, grid_of
from engine.lower.rules.helpers import INF, check, like, op, rule, same_size, warn, wrap
from engine.lower.rules.quantised.layers import integer_product
from engine.lower.rules.quantised.steps import fma, stored, weight
from engine.lower.rules.recurrent import Cell, Direction, packed_layers, padded_layers
from engine.lower.tracing.tracer import current
from engine.torch_private import untraced

_MIN_SCALE = float(np.float32(6.1e-5))
_ROUNDED_DIFFERENTLY = frozenset(("LayerNormalization", "Softmax", "MatMul", "Gemm", "Conv", "Gelu", "Erf", "Sigmoid"))
_SENSITIVE = (
    "The model quantises results of float operators, where a difference in the last bit can move a value by a whole "
    "step. Results can then differ from PyTorch's by about as much as quantisation changed them, as PyTorch's own do "
    "between processors."
)


def _choose_grid(x: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """PyTorch's float32 scale and zero point for levels from 0 to `top`. ONNX's DynamicQuantizeLinear has only 255."""
    # PyTorch raises, or gives numbers that depend on where in the tensor the NaN is.
    check(x.sum().abs() < INF, "a dynamically quantised layer takes no NaN or infinity")
    low = wrap(op.ReduceMin(x, keepdims=0), []).clamp(max=0).double()
    high = wrap(op.ReduceMax(x, keepdims=0), []).clamp(min=0).double()
    scale = (high - low) / top
    scale = torch.where(scale < 1 / torch.finfo(torch.float32).max, 0.1, scale)
    return scale.clamp(min=_MIN_SCALE).float(), (-low / scale).round().clamp(0, top)


def _apply(layer: PackedLinear, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else weight(layer.bias, "bias")
    with untraced():
        halves = None if layer.weight.is_quantized else layer.weight.t().half()
        scales = grid_of(layer.weight)[0] if halves is None else None
    if halves is not None:
        product = x @ stored(halves, "weight")
        return product if bias is None else product + bias
    assert scales is not None
    if any(node.op_type in _ROUNDED_DIFFERENTLY for node in current().builder.nodes):
        warn("int8_sensitive", _SENSITIVE)
    scale, zero_point = _choose_grid(x, 127 if layer.reduce_range else 255)
    # Dividing by 1, QuantizeLinear rounds, clips and narrows in one pass.
    levels = like(op.QuantizeLinear(fma(x, (1 / scale).double(), zero_point), 1.0, np.uint8(0)), x)
    # With a reduced range nothing saturates. Without, PyTorch's kernel saturates on the same pairs.
    sums = integer_product(levels, zero_point.byte(), layer.weight, signed=True)
    unit = scale * weight(scales, "scale")
    return sums.float() * unit if bias is None else fma(sums, unit.double(), bias.double())


def _linear(relu: bool, x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    with untraced():
        layer = PackedLinear.of(packed, reduce_range)
    result = _apply(layer, x)
    return F.relu(result) if relu else result


rule("quantized::linear_dynamic", "quantized::linear_dynamic_fp16")(partial(_linear, False))
rule("quantized::linear_relu_dynamic", "quantized::linear_relu_dynamic_fp16")(partial(_linear, True))


def _cell(cell: Cell, x: Tensor, state: Tensor | list[Tensor], on_input: Any, on_state: Any, *_biases: Tensor) -> Any:
    states = state if isinstance(state, list) else [state]
    same_size(x.shape[0], states[0].shape[0])
    new = cell.step(_linear(False, x, on_input, True), _linear(False, states[0], on_state, True), states)
    return tuple(new) if isinstance(state, list) else new[0]


def _directions(packed: Sequence[Any]) -> list[Direction]:
    with untraced():
        layers = [cell_layers(direction) for direction in packed]
    return [Direction(partial(_apply, on_input), partial(_apply, on_state)) for on_input, on_state in layers]


def _padded(cell: Cell, x: Tensor, initial: Any, packed: list[Any], _biased: bool, *params: Any) -> tuple[Tensor, ...]:
    return padded_layers(cell, x, initial, _directions(packed), *params[:5])


def _packed(
    cell: Cell, data: Tensor, batch_sizes: Tensor, initial: Any, packed: list[Any], _biased: bool, *params: Any
) -> tuple[Tensor, ...]:
    return packed_layers(cell, data, batch_sizes, initial, _directions(packed), *params[:4])


def _sigmoid(x: Tensor) -> Tensor:
    return (1 + (-x).double().exp().float()).reciprocal()


def _tanh(x: Tensor) -> Tensor:
    return x.double().tanh().float()


for _name in ("lstm", "gru"):
    # ONNX Runtime's float32 functions are inexact enough to change the next step's rounding, especially near 1.
    _kind = Cell(_name.upper(), sigmoid=_sigmoid, tanh=_tanh)
    rule(f"quantized_{_name}.input")(partial(_padded, _kind))
    rule(f"quantized_{_name}.data")(partial(_packed, _kind))
    rule(f"quantized::quantized_{_name}_cell_dynamic")(partial(_cell, _kind))
for _name in ("Tanh", "Relu"):
    rule(f"quantized::quantized_rnn_{_name.lower()}_cell_dynamic")(partial(_cell, Cell("RNN", _name, tanh=_tanh)))
