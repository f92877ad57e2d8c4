"""Static analysis of an uploaded graph: its random outputs, the inputs that control sizes, and the cost of a run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from engine.graph.builder import RANDOM_OPS
from engine.passes.nodes import subgraphs
from engine.passes.optimiser_guards.patterns import scalar

_SIZES_FROM = {
    "ConstantOfShape": 0, "Range": 0, "Expand": 1, "Tile": 1, "Pad": 1, "Resize": 1, "Upsample": 1, "OneHot": 1,
    "Col2Im": 1, "MaxUnpool": 2, "DFT": 1, "STFT": 1, "CenterCropPad": 1, "AffineGrid": 1, "MelWeightMatrix": 0,
    "HannWindow": 0, "HammingWindow": 0, "BlackmanWindow": 0, "Loop": 0,
}  # fmt: skip
"""The position of the first input whose values decide how much memory or time the node takes."""
_UNKNOWN_SIZE = 8


def _with_inner(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]


def _read_by(node: ir.Node) -> Iterator[ir.Value]:
    return (value for inner in _with_inner(node) for value in inner.inputs if value is not None)


def _is_random(node: ir.Node) -> bool:
    if node.op_type.endswith("Dropout"):
        return len(node.inputs) > 2 and node.inputs[-1] is not None and scalar(node.inputs[-1]) != 0
    return node.op_type in RANDOM_OPS or node.op_type == "Sampling"


def random_outputs(graph: ir.Graph) -> set[str]:
    random: set[ir.Value] = set()
    for node in graph:
        if any(map(_is_random, _with_inner(node))) or not random.isdisjoint(_read_by(node)):
            random.update(node.outputs)
    return {str(value.name) for value in graph.outputs if value in random}


def sizing_inputs(graph: ir.Graph) -> set[str]:
    """The inputs whose values may become a size or a trip count, and so must not be made large."""
    sizing: set[ir.Value | None] = set()
    for node in reversed(graph):
        if any(inner.op_type in _SIZES_FROM for inner in _with_inner(node)):
            sizing.update(_read_by(node) if subgraphs(node) else node.inputs[_SIZES_FROM[node.op_type] :])
        if node.op_type not in ("Shape", "Size") and not sizing.isdisjoint(node.outputs):
            sizing.update(_read_by(node))
    return {str(value.name) for value in graph.inputs if value in sizing}


def cost(graph: ir.Graph, sizes: Mapping[str, int]) -> tuple[int, int]:
    """Estimates a run's multiply-adds and its largest tensor's elements, with the free axes at `sizes`."""

    def axes(value: ir.Value | None) -> list[int]:
        shape = (value and value.shape) or ()
        return [axis if isinstance(axis, int) else sizes.get(axis.value or "", _UNKNOWN_SIZE) for axis in shape]

    work = largest = 0
    for node in graph.all_nodes():
        made, terms = max((math.prod(axes(value)) for value in node.outputs), default=0), 1
        if node.op_type.startswith(("MatMul", "Gemm")):
            terms = math.prod(axes(node.inputs[0])[-1:])
        elif node.op_type.startswith("Conv"):
            terms = math.prod(axes(node.inputs[1])[1:])
        work, largest = work + made * terms, max(largest, made)
    return work, largest
