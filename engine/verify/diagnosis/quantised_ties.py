"""Checks quantised operators, whose results PyTorch leaves partly unspecified.

Its kernels differ by processor, memory layout and element position in two ways: how they round a value halfway between
two quantisation steps, and whether a sum of products saturates at 16 bits. The exact result, rounded to a nearest step,
is accepted in both cases.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.packed import PackedConvolution, PackedLinear, cell_layers, grid_of
from engine.lower.tracing.quantised import Grid, is_quantised
from engine.tensors.torch_arrays import dequantised
from engine.torch_private import tree_leaves, tree_map
from engine.verify.compare import difference, largest_error

_TIE = 1e-3
"""Within this distance of a half step, float32 rounding decides which way a value goes. In steps."""
_PERTURBATIONS = (1e-6, 4e-6)
"""Perturbations of a gate's input. They exceed the error of ONNX Runtime's Sigmoid and Tanh."""
_MARGIN = 4
_SCALES = ("output_scale", "Y_scale_i", "scale")
_ZERO_POINTS = ("output_zero_point", "Y_zero_point_i", "zero_point")
aten = torch.ops.aten


def _exact(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor) or not (leaf.is_quantized or leaf.is_floating_point()):
        return leaf
    if not leaf.is_quantized:
        return leaf.double()
    shape = [1] * leaf.ndim
    if leaf.qscheme() == torch.per_channel_affine:
        shape[leaf.q_per_channel_axis()] = -1
    scale, zero_point = (part.double().reshape(shape) for part in grid_of(leaf))
    return (leaf.int_repr() - zero_point) * scale


def _linear(x: Tensor, packed: Any) -> Tensor:
    layer = PackedLinear.of(packed)
    return F.linear(x, _exact(layer.weight), _exact(layer.bias))


def _convolution(x: Tensor, packed: Any, *_: Any) -> Tensor:
    layer = PackedConvolution.of(packed, x.ndim - 2)
    return layer.apply(x, _exact(layer.weight), _exact(layer.bias))


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _with_relu(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return function(*args).relu()


_RANKS = ("1d", "2d", "3d")
_FUSE_RELU: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "add": torch.add,
    "mul": torch.mul,
    "cat": torch.cat,
    **{f"conv{rank}": _convolution for rank in _RANKS},
    **{f"batch_norm{rank}": _batch_norm for rank in ("", *_RANKS)},
}
_FLOAT_VERSIONS: dict[str, Callable[..., Tensor]] = {
    **_FUSE_RELU,
    **{f"{name}_relu": partial(_with_relu, function) for name, function in _FUSE_RELU.items()},
    **{f"conv_transpose{rank}": _convolution for rank in _RANKS},
    **{
        name: getattr(aten, name)
        for name in (
            "matmul", "softmax", "layer_norm", "group_norm", "hardswish", "hardsigmoid", "sigmoid", "tanh", "celu",
            "prelu", "stack", "upsample_bilinear2d",
            *(f"{kind}avg_pool{rank}" for kind in ("", "adaptive_") for rank in _RANKS),
        )
    },
    "quantize_per_tensor": lambda x, _: x,
    "quantized_batch_norm": _batch_norm,
    "instance_norm": lambda x, *rest: F.group_norm(x, x.shape[1], *rest),
    "leaky_relu": lambda x, slope, *_: F.leaky_relu(x, slope),
    "elu": aten.elu,
    "gelu": lambda x, approximate: F.gelu(x, approximate=approximate),
    "mean": lambda x, *how: x.mean(*how[:2]) if len(how) > 1 else x.mean(),
}  # fmt: skip
"""Float versions of the operators. Each takes float64 arguments, without the result's scale and zero point."""


def _result_grid(name: str, args: dict[str, Any]) -> tuple[Grid, list[str]]:
    """Returns the result's quantisation grid, and the names of the arguments that set it."""
    names = [next((key for key in keys if key in args), "") for keys in (_SCALES, _ZERO_POINTS)]
    scale, zero_point = (args.get(key) for key in names)
    source = next(filter(is_quantised, tree_leaves(list(args.values()))), None)
    if source is not None and (scale is None or zero_point is None):
        if name in ("sigmoid", "hardsigmoid", "tanh"):  # these have a fixed output grid
            source = getattr(aten, name)(source)
        return Grid.of(source), names
    return Grid(float(scale), int(zero_point), args["dtype"] if source is None else source.dtype), names  # type: ignore[arg-type]


def _nearest_step(name: str, args: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    if name != "quantize_per_tensor" and not any(map(is_quantised, tree_leaves(list(args.values())))):
        return False
    grid, grid_names = _result_grid(name, args)
    exact = _FLOAT_VERSIONS[name](*(tree_map(_exact, value) for key, value in args.items() if key not in grid_names))
    got, expected = dequantised(ours[0]), dequantised(theirs[0])
    if not got.shape == expected.shape == exact.shape:
        return False
    steps = got.double() / grid.scale
    nearest = (steps - (exact / grid.scale).clamp(grid.lowest, grid.highest)).abs() <= 0.5 + _TIE
    return bool(((got == expected) | exact.isnan() | (nearest & ((steps - steps.round()).abs() <= _TIE))).all())


def _perturbed(packed: Any, size: float, generator: torch.Generator) -> Any:
    layers = cell_layers(packed)
    biases = [size * torch.randn(len(layer.weight), generator=generator) for layer in layers]
    biases = [noise if layer.bias is None else layer.bias + noise for layer, noise in zip(layers, biases, strict=True)]
    repacked = map(torch.ops.quantized.linear_prepack, (layer.weight for layer in layers), biases)
    return torch.ops.quantized.make_quantized_cell_params_dynamic(*repacked, *biases, layers[0].reduce_range)


def _tie_in_the_state(name: str, args: dict[str, Any], ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """A recurrent layer quantises its own state, so one tie changes all the later steps.

    Our error may be as large as PyTorch's change when its gates are perturbed, which is 0 if no state is near a tie.
    """
    operator = operators.find(f"{name}.{'data' if 'data' in args else 'input'}")
    if operator is None or not cell_layers(args["params"][0])[0].weight.is_quantized:
        return False
    spread = 0.0
    for seed, size in enumerate(_PERTURBATIONS):
        for sign in (1, -1):
            generator = torch.Generator().manual_seed(seed)
            perturbed = args | {"params": [_perturbed(packed, sign * size, generator) for packed in args["params"]]}
            spread = max(spread, *map(largest_error, operators.invoke(operator, list(perturbed.values())), theirs))
    return not any(difference(a, b, slack=_MARGIN * spread) for a, b in zip(ours, theirs, strict=True))


QUANTISED_CHECKS = {name: partial(_nearest_step, name) for name in _FLOAT_VERSIONS} | {
    name: partial(_tie_in_the_state, name) for name in ("quantized_lstm", "quantized_gru")
}
