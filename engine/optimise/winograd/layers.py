"""The convolutions that the method suits, in a graph that ONNX Runtime has optimised.

There a tensor that is declared as [N, C, H, W] lies as [N, C / block, H, W, block], and a weight [O, I, H, W] as
[O / block, I / block, H, W, block of I, block of O].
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
_LEAST_OPSET = 12
_LEAST_CHANNELS = 128
"""With fewer, the passes over the image cost what the products save."""
_FORM = {"auto_pad": b"NOTSET", "dilations": [1, 1], "strides": [1, 1], "group": 1}
_LARGEST_WEIGHT = 1e9
_UNEVEN = 16
_MOST_LAYERS = 128
"""Each takes a session about 4 ms to load, and 0.7 MB."""
_MOST_ELEMENTS = 1 << 22
"""Of an input or result. The method's passes over a larger one leave the caches, and take much memory."""


@dataclass(frozen=True)
class Layer:
    node: onnx.NodeProto
    weight: onnx.TensorProto
    folder: Path

    @property
    def channels(self) -> tuple[int, int]:
        """Of its result, and of its input."""
        return self.weight.dims[0], self.weight.dims[1]

    @property
    def input_limit(self) -> int:
        """In elements."""
        return _MOST_ELEMENTS * self.channels[1] // max(self.channels)

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: helper.get_attribute_value(each) for each in self.node.attribute}

    def taps(self) -> Array:
        """[9, O / block, I / block, block of I, block of O]"""
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self.weight)  # reading it would move the data into the graph
        outputs, inputs = (count // block_size() for count in self.channels)
        blocks = numpy_helper.to_array(tensor, str(self.folder)).reshape(outputs, inputs, 9, block_size(), -1)
        return np.moveaxis(blocks, 2, 0)


def find_layers(model: onnx.ModelProto, folder: Path) -> list[Layer]:
    """`folder` has the model's weights."""
    return list(islice(_suitable(model, folder), _MOST_LAYERS))


def _suitable(model: onnx.ModelProto, folder: Path) -> Iterator[Layer]:
    if max((each.version for each in model.opset_import if not each.domain), default=0) < _LEAST_OPSET:
        return
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if (node.domain, node.op_type) != (BLOCKED, "Conv") or (weight := weights.get(node.input[1])) is None:
            continue
        layer = Layer(node, weight, folder)
        if (
            weight.dims[2:] == [3, 3]
            and min(weight.dims[:2]) >= _LEAST_CHANNELS
            and layer.attributes.get("pads") == [1] * 4
            and all(layer.attributes.get(name, usual) == usual for name, usual in _FORM.items())
            and _is_dense(layer.taps())
        ):
            yield layer


def _is_dense(taps: Array) -> bool:
    """The method multiplies each pixel of a window by every tap, and cancels the surplus only to rounding.

    So no channel on either side may be a mask or a shift, which must ignore a pixel however large it is.
    """
    sizes = np.abs(taps)
    for across in ((2, 3), (1, 4)):
        totals, counts = (each.sum(across[0]).sum(across[1] - 1) for each in (sizes, sizes > 0))
        is_full = 2 * counts.sum(0) > sizes.size / totals[0].size
        is_even = totals.max(0) < _UNEVEN * totals.min(0)
        if not ((is_full & is_even) | ~totals.any(0)).all():
            return False
    return bool(sizes.max() < _LARGEST_WEIGHT)


def blocked_model(graph: onnx.GraphProto) -> bytes:
    opsets = [helper.make_opsetid("", _LEAST_OPSET), helper.make_opsetid(BLOCKED, 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=7).SerializeToString())


@cache
def block_size() -> int:
    """It depends on the CPU, and ONNX Runtime shows it only by where it puts the second pixel."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([helper.make_node("ReorderInput", ["x"], ["y"], domain=BLOCKED)], "block", [x], [y])
    pixels = np.broadcast_to(np.arange(2, dtype=np.float32), (1, _LEAST_CHANNELS, 1, 2)).copy()
    (blocked,) = Session(blocked_model(graph), threads=1, optimise=False).native.run(None, {"x": pixels})
    return int(np.argmax(blocked))
