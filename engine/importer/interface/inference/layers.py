"""What each kind of layer requires of the tensors that it is given."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from engine.importer.interpreter.packed import cell_layers

CONVOLUTION = re.compile(r"_?conv(olution|(_transpose)?([123])d)")
RECURRENT = re.compile(r"(quantized_)?(lstm|gru|rnn_tanh|rnn_relu)(_cell)?")
_LAYER = re.compile(
    r"conv|linear|_norm|lstm|gru|rnn_|embedding|attention|transformer|matmul|einsum|(mm|mv|^index(_select)?)$"
)
_PRODUCTS = ("matmul", "mm", "bmm", "mv", "addmm", "baddbmm")


class Requirement(NamedTuple):
    tensor: Tensor
    sizes: Mapping[int, int]
    """By axis, which may count from the end."""
    rank: int | None = None


def is_layer(name: str) -> bool:
    """Whether the operator, if it is given weights, restricts the shape or the dtype of its other operands."""
    return bool(_LAYER.search(name))


def requirements(name: str, named: Mapping[str, Any]) -> Iterator[Requirement]:
    """`name` is an operator's without its namespace, and `named` has its arguments by their names in the schema."""
    args = list(named.values())
    if convolution := CONVOLUTION.match(name):
        yield _convolution(name, args[0], args[1], named, convolution[3])
    elif recurrent := RECURRENT.match(name):
        yield from _cell(*args[:4]) if recurrent[3] else _recurrent(args[0], named)
    elif name.startswith("linear"):
        yield Requirement(args[0], {-1: _shape(args[1])[-1]})
    elif name == "bilinear":
        yield from (Requirement(args[side], {-1: args[2].shape[side + 1]}) for side in (0, 1))
    elif name in _PRODUCTS:
        left, right = [arg for arg in args if isinstance(arg, Tensor)][-2:]
        if right.ndim:
            yield Requirement(left, {-1: right.shape[max(right.ndim - 2, 0)]})
    elif name.startswith(("batch_norm", "instance_norm", "group_norm")):
        vectors = [arg for arg in args[1:] if isinstance(arg, Tensor) and arg.ndim]
        yield Requirement(args[0], {1: len(vectors[0])} if vectors else {})
    elif "normalized_shape" in named:
        yield Requirement(args[0], dict(enumerate(named["normalized_shape"], -len(named["normalized_shape"]))))
    elif "embed_dim" in named:  # the fused forms of attention and of an encoder layer
        yield Requirement(args[0], {-1: named["embed_dim"]}, 3)


def _shape(weight: Any) -> Sequence[int]:
    """Of a tensor, or of the one that a quantised layer has packed."""
    tensor: Tensor = weight if isinstance(weight, Tensor) else weight.unpack()[0]
    return tensor.shape


def _convolution(name: str, x: Tensor, weight: Any, named: Mapping[str, Any], dimensions: str | None) -> Requirement:
    shape, groups = _shape(weight), named["groups"] if isinstance(weight, Tensor) else weight.groups()
    channels = shape[0] if "transpose" in name or named.get("transposed") else shape[1] * groups
    spatial = int(dimensions or len(shape) - 2)
    return Requirement(x, {-spatial - 1: channels}, spatial + 2)


def _cell(x: Tensor, state: Any, input_weight: Any, hidden_weight: Any) -> Iterator[Requirement]:
    yield Requirement(x, {-1: _shape(input_weight)[1]}, 2)
    for part in state if isinstance(state, list) else [state]:
        yield Requirement(part, {0: len(x), 1: _shape(hidden_weight)[1]}, 2)


def _recurrent(x: Tensor, named: Mapping[str, Any]) -> Iterator[Requirement]:
    """PyTorch's kernels check none of these, and may read out of bounds."""
    weights, state = named["params"], named["hx"]
    if not isinstance(weights[0], Tensor):
        weights = [layer.weight for layer in cell_layers(weights[0])]
    is_packed = "batch_sizes" in named
    yield Requirement(x, {-1: weights[0].shape[1]}, 2 if is_packed else 3)
    layers = named["num_layers"] * (1 + named["bidirectional"])
    batch = int(named["batch_sizes"][0]) if is_packed else x.shape[0 if named["batch_first"] else 1]
    widths = weights[1].shape[1], weights[1].shape[0] // 4  # they differ in an LSTM with a projection
    for part, width in zip(state if isinstance(state, list) else [state], widths, strict=False):
        yield Requirement(part, {0: layers, 1: batch, 2: width}, 3)
