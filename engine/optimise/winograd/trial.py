"""Runs a layer both ways, since the gain depends on the CPU."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper

from engine.backends.onnxruntime.session import Session
from engine.optimise.winograd.layers import Layer, blocked_model
from engine.optimise.winograd.tiles import Nodes, finished, mixed_weights, sums_in_tiles
from engine.tensors.compare import agree
from engine.tensors.dtypes import Array

_LEAST_WORK, _LEAST_SIDE = 11e6, 6
"""Pixels times both counts of channels. With less, the further nodes and weights cost what the products save."""
_GAIN = 0.92
_ROUNDS = 4


def min_sides(layers: Iterable[Layer], shapes: Mapping[str, Array]) -> list[tuple[Layer, int]]:
    """The layers that gain, and from which height and width. `shapes` has those inputs that never change in size."""
    tried: dict[tuple[int, int], int | None] = {}
    sides = []
    for layer in layers:
        if (shape := shapes.get(layer.node.input[0])) is not None and shape.prod() >= layer.input_limit:
            continue
        if layer.channels not in tried:
            tried[layer.channels] = _least_side(layer)
        if (side := tried[layer.channels]) and (shape is None or side <= min(shape[2:])):
            sides.append((layer, side))
    return sides


def _least_side(layer: Layer) -> int | None:
    """None if tiles are no quicker, or give another answer."""
    sessions = _both_ways(layer)
    side = max(_LEAST_SIDE, math.ceil(math.sqrt(_LEAST_WORK / math.prod(layer.channels))))
    random = np.random.default_rng(0)
    for each in (side, 2 * side):
        feed = {"x": random.standard_normal((1, layer.channels[1], each, each + 1), np.float32)}
        got, expected = (session.run(feed)[session.outputs[0]] for session in sessions)
        if not agree(got, expected):
            return None
        # Noise only ever adds time, so the best runs are compared.
        in_tiles, direct = np.min([[_seconds(session, feed) for session in sessions] for _ in range(_ROUNDS)], 0)
        if in_tiles < _GAIN * direct:
            return each
    return None


def _both_ways(layer: Layer) -> tuple[Session, Session]:
    """In tiles and directly, without its bias, residual and activation. The input is `x`."""
    tiles, direct = Nodes("tiles"), Nodes("direct")
    direct.add("Conv", "x", np.moveaxis(layer.taps(), 0, 2).reshape(*layer.channels, 3, 3), pads=[1] * 4)
    bare = Layer(direct.nodes[0], layer.weight, layer.folder)
    finished(tiles, bare, sums_in_tiles(tiles, bare, mixed_weights(bare)))
    return _session(tiles.graph()), _session(direct.graph())


def _session(graph: onnx.GraphProto) -> Session:
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None))
    return Session(blocked_model(graph), threads=1, optimise=False)


def _seconds(session: Session, feed: dict[str, Array]) -> float:
    started = time.thread_time()
    session.run(feed)
    return time.thread_time() - started
