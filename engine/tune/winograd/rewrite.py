"""Gives each suitable convolution a choice, made as it runs, between tiles and its own kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx.external_data_helper import set_external_data, uses_external_data

from engine.runtimes.prepared import TILED_WEIGHTS
from engine.tune.winograd.layers import Layer
from engine.tune.winograd.tiles import Nodes, directly, finished, sums_in_tiles

_BYTES_A_FILTER = 16 * 4
_MOST_BYTES = 512 << 20
"""Of added weights."""
_LARGEST_INLINE = 1 << 16
"""Bytes. Each tensor in a file takes one of a worker's memory mappings, of which Linux allows 65,530."""
_MOST_ELEMENTS = 1 << 22
"""Of an input or result. The method's passes over a larger one leave the caches, and take much memory."""


def add_tiles(model: onnx.ModelProto, sides: Iterable[tuple[Layer, int]], folder: Path) -> None:
    """Each layer uses them from that height and width on. Their weights go in `folder`."""
    choices: dict[str, Nodes] = {}
    with (folder / TILED_WEIGHTS).open("wb") as file:
        for layer, side in sides:
            if file.tell() + _BYTES_A_FILTER * math.prod(layer.channels) <= _MOST_BYTES:
                choices[layer.node.output[0]] = _choice(layer, side, file)
    nodes = []
    for node in model.graph.node:
        nodes += next((choices[name].nodes for name in node.output if name in choices), [node])
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(each for choice in choices.values() for each in choice.constants)


def _choice(layer: Layer, side: int, file: BinaryIO) -> Nodes:
    x, result, (outputs, inputs) = layer.node.input[0], layer.node.output[0], layer.channels
    build, tiles, direct = (Nodes(f"{result} {part}") for part in ("choice", "tiles", "direct"))
    directly(direct, layer)
    _finish_safely(tiles, layer, sums_in_tiles(tiles, layer))
    # Only the main graph's weights load from a hard link, which is how a worker gets its files.
    large = [each for each in tiles.constants if len(each.raw_data) > _LARGEST_INLINE]
    build.constants += [_moved(each, file) for each in large]
    tiles.constants = [each for each in tiles.constants if not uses_external_data(each)]
    margins = build.add("Sub", build.add("Shape", x), [0, 0, side - 1, side - 1])
    is_large_enough = build.add("Greater", build.add("ReduceMin", margins), [0])
    is_small_enough = build.add("Less", build.add("Size", x), [_MOST_ELEMENTS * inputs // max(outputs, inputs)])
    pays = build.add("And", is_large_enough, is_small_enough)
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


def _moved(tensor: onnx.TensorProto, file: BinaryIO) -> onnx.TensorProto:
    set_external_data(tensor, TILED_WEIGHTS, file.tell(), len(tensor.raw_data))
    file.write(tensor.raw_data)
    tensor.ClearField("raw_data")
    return tensor
