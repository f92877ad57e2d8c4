"""Replaces each suitable convolution with an `If` that chooses Winograd or the direct kernel by the input's size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx

from engine.backends.onnxruntime.optimised_cache import WINOGRAD_WEIGHTS
from engine.optimise.winograd.convolution import ProtoBuilder, direct_conv, epilogue, transformed_weights, winograd_conv
from engine.optimise.winograd.layers import Layer

_BYTES_PER_FILTER = 16 * 4
_MAX_BYTES = 512 << 20

Weights = dict[str, list[onnx.TensorProto]]
"""The 16 transformed weights of each layer, by the name of its original weight."""


def save_weights(layers: Iterable[Layer], folder: Path) -> Weights:
    """Writes the layers' transformed weights to a data file, until that reaches its size limit."""
    saved: Weights = {}
    with (folder / WINOGRAD_WEIGHTS).open("wb") as file:
        for layer in layers:
            if (name := layer.weight.name) in saved:
                continue
            if file.tell() + _BYTES_PER_FILTER * math.prod(layer.channels) > _MAX_BYTES:
                break
            for number, data in enumerate(transformed_weights(layer)):
                tensor = onnx.TensorProto(
                    name=f"{name} mix {number}", dims=data.shape, data_type=onnx.TensorProto.FLOAT
                )
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in (("location", WINOGRAD_WEIGHTS), ("offset", file.tell()), ("length", data.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
                file.write(data.data)
                saved.setdefault(name, []).append(tensor)
    return saved


def with_winograd(model: onnx.ModelProto, sides: Iterable[tuple[Layer, int]], weights: Weights) -> bytes:
    """Rewrites each layer that is in `weights`, to use Winograd when height and width are at least its `side`."""
    choices = {
        layer.node.output[0]: _choice(layer, side, [each.name for each in weights[layer.weight.name]])
        for layer, side in sides
        if layer.weight.name in weights
    }
    rewritten = onnx.ModelProto()
    rewritten.CopyFrom(model)
    graph = rewritten.graph
    del graph.node[:]
    for node in model.graph.node:
        graph.node.extend(next((choices[name].nodes for name in node.output if name in choices), [node]))
    # A worker gets its files as hard links, and ONNX Runtime loads only the main graph's weights from those.
    for tensors in (*weights.values(), *(choice.constants for choice in choices.values())):
        graph.initializer.extend(tensors)
    return bytes(rewritten.SerializeToString())


def _choice(layer: Layer, side: int, weights: Sequence[str]) -> ProtoBuilder:
    x, result = layer.node.input[0], layer.node.output[0]
    build, winograd, direct = (ProtoBuilder(f"{result} {part}") for part in ("choice", "tiles", "direct"))
    direct_conv(direct, layer)
    _finish_safely(winograd, layer, winograd_conv(winograd, layer, weights))
    margins = build.add("Sub", build.add("Shape", x), [0, 0, side - 1, side - 1])
    is_large_enough = build.add("Greater", build.add("ReduceMin", margins), [0])
    pays = build.add("And", is_large_enough, build.add("Less", build.add("Size", x), [layer.input_limit]))
    build.add("If", pays, then_branch=winograd.graph(), else_branch=direct.graph())
    build.nodes[-1].name, build.nodes[-1].output[0] = layer.node.name, result
    return build


def _finish_safely(build: ProtoBuilder, layer: Layer, sums: str) -> None:
    """Recomputes with the direct kernel each image whose squares overflow.

    Winograd turns an infinity into NaN, and overflows sooner. The other images of the batch, which may belong to other
    callers, keep exactly the results that they would have had alone.
    """
    x, infinity = layer.node.input[0], np.array(np.inf, np.float32)
    usual, rare = (ProtoBuilder(f"{sums} {part}") for part in ("usual", "rare"))
    epilogue(usual, layer, sums)
    squares = rare.add("GlobalAveragePool", rare.add("Reshape", rare.add("Mul", x, x), [0, 1, 1, -1]))
    rare.add("Where", rare.add("Less", squares, infinity), epilogue(rare, layer, sums), direct_conv(rare, layer))
    is_usual = build.add("Less", build.add("ReduceSumSquare", x), infinity)
    build.add("If", is_usual, then_branch=usual.graph(), else_branch=rare.graph())
