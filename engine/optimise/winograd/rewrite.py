"""Gives each suitable convolution a choice, made as it runs, between tiles and its own kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx

from engine.backends.onnxruntime.optimised_cache import WINOGRAD_WEIGHTS
from engine.optimise.winograd.layers import Layer
from engine.optimise.winograd.tiles import Nodes, directly, finished, mixed_weights, sums_in_tiles

_BYTES_A_FILTER = 16 * 4
_MOST_BYTES = 512 << 20

Weights = dict[str, list[onnx.TensorProto]]
"""By the name of the weight that they were mixed from."""


def save_weights(layers: Iterable[Layer], folder: Path) -> Weights:
    """Of as many layers as fit the limit."""
    saved: Weights = {}
    with (folder / WINOGRAD_WEIGHTS).open("wb") as file:
        for layer in layers:
            if (name := layer.weight.name) in saved:
                continue
            if file.tell() + _BYTES_A_FILTER * math.prod(layer.channels) > _MOST_BYTES:
                break
            for number, data in enumerate(mixed_weights(layer)):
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
    """Each layer that has weights uses them from that height and width on."""
    choices = {
        layer.node.output[0]: _choice(layer, side, [each.name for each in weights[layer.weight.name]])
        for layer, side in sides
        if layer.weight.name in weights
    }
    tiled = onnx.ModelProto()
    tiled.CopyFrom(model)
    del tiled.graph.node[:]
    for node in model.graph.node:
        tiled.graph.node.extend(next((choices[name].nodes for name in node.output if name in choices), [node]))
    # Only the main graph's weights load from a hard link, which is how a worker gets its files.
    for tensors in (*weights.values(), *(choice.constants for choice in choices.values())):
        tiled.graph.initializer.extend(tensors)
    return bytes(tiled.SerializeToString())


def _choice(layer: Layer, side: int, weights: Sequence[str]) -> Nodes:
    x, result = layer.node.input[0], layer.node.output[0]
    build, tiles, direct = (Nodes(f"{result} {part}") for part in ("choice", "tiles", "direct"))
    directly(direct, layer)
    _finish_safely(tiles, layer, sums_in_tiles(tiles, layer, weights))
    margins = build.add("Sub", build.add("Shape", x), [0, 0, side - 1, side - 1])
    is_large_enough = build.add("Greater", build.add("ReduceMin", margins), [0])
    pays = build.add("And", is_large_enough, build.add("Less", build.add("Size", x), [layer.input_limit]))
    build.add("If", pays, then_branch=tiles.graph(), else_branch=direct.graph())
    build.nodes[-1].name, build.nodes[-1].output[0] = layer.node.name, result
    return build


def _finish_safely(build: Nodes, layer: Layer, sums: str) -> None:
    """Tiles turn an infinity into NaN, and overflow sooner. So an image whose squares overflow is done again.

    The others in its batch, which may be other callers', keep every bit of their results.
    """
    x, infinity = layer.node.input[0], np.array(np.inf, np.float32)
    usual, rare = (Nodes(f"{sums} {part}") for part in ("usual", "rare"))
    finished(usual, layer, sums)
    squares = rare.add("GlobalAveragePool", rare.add("Reshape", rare.add("Mul", x, x), [0, 1, 1, -1]))
    rare.add("Where", rare.add("Less", squares, infinity), finished(rare, layer, sums), directly(rare, layer))
    is_usual = build.add("Less", build.add("ReduceSumSquare", x), infinity)
    build.add("If", is_usual, then_branch=usual.graph(), else_branch=rare.graph())
