"""Builds the nodes of one Winograd convolution, on output tiles of 2 by 2, in ONNX Runtime's blocked layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engine.optimise.winograd.layers import BLOCKED, Layer, block_size
from engine.tensors.dtypes import Array


class _Pair(NamedTuple):
    """A row of the input transform: a signed sum of two of a tile's four pixels on one axis, with stride 2."""

    signs: tuple[int, int]
    distance: int
    pad_before: int
    pad_after: int


_PAIRS = (_Pair((1, -1), 2, 1, 1), _Pair((1, 1), 1, 0, 1), _Pair((-1, 1), 1, 0, 1), _Pair((-1, 1), 2, 0, 2))
_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
"""The weight transform G, with a row for each pair. From the products p, the outputs are p0+p1+p2 and p1-p2+p3."""


class ProtoBuilder:
    """Builds a graph of plain protos, since onnx-ir would drop the prepacked weights of an optimised model."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._prefix = prefix

    def add(self, op_type: str, *inputs: str | Array | list[int], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name, domain = f"{self._prefix} node {len(self.nodes)}", BLOCKED if op_type == "Conv" else ""
        self.nodes.append(helper.make_node(op_type, names, [name], name, domain=domain, **attributes))
        return name

    def _constant(self, data: Array | list[int]) -> str:
        name = f"{self._prefix} constant {len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(data), name))
        return name

    def graph(self) -> onnx.GraphProto:
        """The nodes as a subgraph with no inputs, whose output is the last node's."""
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        return helper.make_graph(self.nodes, self._prefix, [], [result], self.constants)


def direct_conv(build: ProtoBuilder, layer: Layer) -> str:
    return build.add("Conv", *layer.node.input, **layer.attributes)


def transformed_weights(layer: Layer) -> list[Array]:
    """The transformed weights: one 1x1 convolution for each of the 16 products."""
    return list(np.tensordot(np.kron(_G, _G), layer.taps(), 1).reshape(16, *layer.channels, 1, 1))


def winograd_conv(build: ProtoBuilder, layer: Layer, weights: Sequence[str | Array]) -> str:
    """The convolution without bias, residual or activation. The input must be finite and not empty."""
    x, (outputs, inputs), block = layer.node.input[0], layer.channels, block_size()

    def product(row: int, column: int, *plus: str) -> str:
        down, across = _PAIRS[row], _PAIRS[column]
        pads = [down.pad_before, across.pad_before, down.pad_after, across.pad_after]
        form = {"group": inputs, "strides": [2, 2], "dilations": [down.distance, across.distance], "pads": pads}
        pixels = build.add("Conv", x, _for_each_channel(np.outer(down.signs, across.signs), inputs), **form)
        return build.add("Conv", pixels, weights[4 * row + column], *(("", *plus) if plus else ()))

    def sum_and_difference(first: str, second: str) -> Sequence[str]:
        return build.add("Add", first, second), build.add("Sub", first, second)

    def inner_row(row: int) -> Sequence[str]:
        left, right = sum_and_difference(product(row, 1), product(row, 2))
        return product(row, 0, left), product(row, 3, right)

    def outer_row(row: int, inner: Sequence[str]) -> str:
        middle = sum_and_difference(product(row, 1), product(row, 2))
        results = (product(row, at, build.add("Add", *terms)) for at, *terms in zip((0, 3), middle, inner, strict=True))
        as_blocks = [build.add("Reshape", each, [0, outputs // block, 0, 0, block]) for each in results]
        return build.add("Concat", *as_blocks, axis=4)

    upper, lower = zip(*map(sum_and_difference, inner_row(1), inner_row(2)), strict=True)
    whole = build.add("Concat", outer_row(0, upper), outer_row(3, lower), axis=3)
    whole = build.add("Reshape", whole, [0, 0, -1, 0, block])
    sides = build.add("Slice", build.add("Shape", x), [2], [4])  # an odd side has one result too many
    return build.add("Reshape", build.add("Slice", whole, [0, 0], sides, [2, 3]), [0, outputs, 0, 0])


def epilogue(build: ProtoBuilder, layer: Layer, sums: str) -> str:
    """Applies the bias, the residual and the activation in one pass, with a depthwise convolution whose weight is 1."""
    activation = {name: value for name, value in layer.attributes.items() if name.startswith("activation")}
    ones = _for_each_channel(np.ones((1, 1)), layer.channels[0])
    return build.add("Conv", sums, ones, *layer.node.input[2:], group=layer.channels[0], **activation)


def _for_each_channel(kernel: Array, channels: int) -> Array:
    """The weight of a depthwise convolution that applies `kernel` to each channel, as [C / block, H, W, block]."""
    blocks = np.broadcast_to(kernel[..., None], (channels // block_size(), *kernel.shape, block_size()))
    return blocks.astype(np.float32).reshape(channels, 1, *kernel.shape)
