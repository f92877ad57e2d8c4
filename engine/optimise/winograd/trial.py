"""Times each layer with Winograd and with the direct kernel, since the gain depends on the CPU."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper

from engine.backends.onnxruntime.session import Session
from engine.optimise.winograd.convolution import ProtoBuilder, epilogue, transformed_weights, winograd_conv
from engine.optimise.winograd.layers import Layer, blocked_model
from engine.tensors.compare import agree
from engine.tensors.dtypes import Array

_MIN_WORK, _MIN_SIDE = 11e6, 6
"""Work is pixels x input channels x output channels. With less, the extra nodes cost more than they save."""
_GAIN = 0.92
_ROUNDS = 4


def min_sides(layers: Iterable[Layer], shapes: Mapping[str, Array]) -> list[tuple[Layer, int]]:
    """Each layer that gains, with the height and width from which it does. `shapes` has the static input shapes."""
    tried: dict[tuple[int, int], int | None] = {}
    sides = []
    for layer in layers:
        if (shape := shapes.get(layer.node.input[0])) is not None and shape.prod() >= layer.input_limit:
            continue
        if layer.channels not in tried:
            tried[layer.channels] = _min_side(layer)
        if (side := tried[layer.channels]) and (shape is None or side <= min(shape[2:])):
            sides.append((layer, side))
    return sides


def _min_side(layer: Layer) -> int | None:
    """The smaller of two image sizes at which Winograd is faster. None if it is at neither, or gives another result."""
    sessions = _sessions(layer)
    side = max(_MIN_SIDE, math.ceil(math.sqrt(_MIN_WORK / math.prod(layer.channels))))
    random = np.random.default_rng(0)
    for each in (side, 2 * side):
        sample = {"x": random.standard_normal((1, layer.channels[1], each, each + 1), np.float32)}
        got, expected = (session.run(sample)[session.outputs[0]] for session in sessions)
        if not agree(got, expected):
            return None
        # Noise only ever adds time, so the best runs are compared.
        winograd, direct = np.min([[_seconds(session, sample) for session in sessions] for _ in range(_ROUNDS)], 0)
        if winograd < _GAIN * direct:
            return each
    return None


def _sessions(layer: Layer) -> tuple[Session, Session]:
    """A Winograd session and a direct one for the layer without its bias, residual and activation. The input is `x`."""
    winograd, direct = ProtoBuilder("tiles"), ProtoBuilder("direct")
    direct.add("Conv", "x", np.moveaxis(layer.taps(), 0, 2).reshape(*layer.channels, 3, 3), pads=[1] * 4)
    bare = Layer(direct.nodes[0], layer.weight, layer.folder)
    epilogue(winograd, bare, winograd_conv(winograd, bare, transformed_weights(bare)))
    return _session(winograd.graph()), _session(direct.graph())


def _session(graph: onnx.GraphProto) -> Session:
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None))
    return Session(blocked_model(graph), threads=1, optimise=False)


def _seconds(session: Session, sample: dict[str, Array]) -> float:
    started = time.thread_time()
    session.run(sample)
    return time.thread_time() - started
