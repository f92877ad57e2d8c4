"""Finds the convolutions that suit Winograd, in a graph that ONNX Runtime has optimised.

Such a graph uses a blocked layout. A tensor declared as [N, C, H, W] is stored as [N, C / block, H, W, block], and a
weight [O, I, H, W] as [O / block, I / block, H, W, block of I, block of O].
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engine.backends.onnxruntime.session import Session
from engine.tensors.dtypes import Array

BLOCKED = "com.microsoft.nchwc"
_MIN_OPSET = 12
_MIN_CHANNELS = 128
"""With fewer channels, the extra passes over the image cost as much as the fewer products save."""
_REQUIRED_ATTRIBUTES = {"auto_pad": b"NOTSET", "dilations": [1, 1], "strides": [1, 1], "group": 1}
_MAX_WEIGHT = 1e9
_MAX_TAP_RATIO = 16
_MAX_LAYERS = 128
"""Each rewritten layer adds about 4 ms to loading a session, and 0.7 MB."""
_MAX_ELEMENTS = 1 << 22
"""The limit for a layer's input or output. Above it, Winograd's passes miss the CPU caches and take much memory."""


@dataclass(frozen=True)
class Layer:
    node: onnx.NodeProto
    weight: onnx.TensorProto
    folder: Path

    @property
    def channels(self) -> tuple[int, int]:
        """The numbers of output and input channels."""
        return self.weight.dims[0], self.weight.dims[1]

    @property
    def input_limit(self) -> int:
        """The number of input elements from which Winograd is not used."""
        return _MAX_ELEMENTS * self.channels[1] // max(self.channels)

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: helper.get_attribute_value(each) for each in self.node.attribute}

    def taps(self) -> Array:
        """The weight, as [9, O / block, I / block, block of I, block of O]."""
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self.weight)  # reading it would move the data into the graph
        outputs, inputs = (count // block_size() for count in self.channels)
        blocks = numpy_helper.to_array(tensor, str(self.folder)).reshape(outputs, inputs, 9, block_size(), -1)
        return np.moveaxis(blocks, 2, 0)


def find_layers(model: onnx.ModelProto, folder: Path) -> list[Layer]:
    """The suitable layers. `folder` holds the model's external weights."""
    return list(islice(_suitable(model, folder), _MAX_LAYERS))


def _suitable(model: onnx.ModelProto, folder: Path) -> Iterator[Layer]:
    if max((each.version for each in model.opset_import if not each.domain), default=0) < _MIN_OPSET:
        return
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if (node.domain, node.op_type) != (BLOCKED, "Conv") or (weight := weights.get(node.input[1])) is None:
            continue
        layer = Layer(node, weight, folder)
        if (
            weight.dims[2:] == [3, 3]
            and min(weight.dims[:2]) >= _MIN_CHANNELS
            and layer.attributes.get("pads") == [1] * 4
            and all(layer.attributes.get(name, usual) == usual for name, usual in _REQUIRED_ATTRIBUTES.items())
            and _is_dense(layer.taps())
        ):
            yield layer


def _is_dense(taps: Array) -> bool:
    """Whether no input or output channel has sparse or very uneven weights.

    Winograd multiplies each pixel of a window by every tap, and the unwanted terms cancel only up to rounding. A filter
    that masks or shifts must ignore a pixel however large it is, so it needs the direct kernel.
    """
    sizes = np.abs(taps)
    for across in ((2, 3), (1, 4)):
        totals, counts = (each.sum(across[0]).sum(across[1] - 1) for each in (sizes, sizes > 0))
        is_full = 2 * counts.sum(0) > sizes.size / totals[0].size
        is_even = totals.max(0) < _MAX_TAP_RATIO * totals.min(0)
        if not ((is_full & is_even) | ~totals.any(0)).all():
            return False
    return bool(sizes.max() < _MAX_WEIGHT)


def blocked_model(graph: onnx.GraphProto) -> bytes:
    opsets = [helper.make_opsetid("", _MIN_OPSET), helper.make_opsetid(BLOCKED, 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=7).SerializeToString())


@cache
def block_size() -> int:
    """The channels in a block. That depends on the CPU, and shows only in where ReorderInput puts the second pixel."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([helper.make_node("ReorderInput", ["x"], ["y"], domain=BLOCKED)], "block", [x], [y])
    pixels = np.broadcast_to(np.arange(2, dtype=np.float32), (1, _MIN_CHANNELS, 1, 2)).copy()
    (blocked,) = Session(blocked_model(graph), threads=1, optimise=False).native.run(None, {"x": pixels})
    return int(np.argmax(blocked))
