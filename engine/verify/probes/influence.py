"""Data-flow analysis of which operators each input reaches. It decides which probes are useful and safe to run."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from engine.lower.lowering import Lowering
from engine.passes.nodes import subgraphs

_DROPS_MAGNITUDE = frozenset((
    "Shape", "Size", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "ArgMax", "ArgMin",
    "NonZero", "Sign",
))  # fmt: skip
"""Operators whose results do not grow with the magnitude of their operands."""
_NORMALISES = frozenset(("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization"))
_BOUNDS = frozenset(("Mod", "Clip", "Min", "Div", "BitwiseAnd", "BitShift"))
_PIECEWISE_LINEAR = frozenset((
    "Add", "Sub", "Neg", "Abs", "Relu", "LeakyRelu", "PRelu", "Clip", "Max", "Min", "Where", "Cast", "Identity", "Conv",
    "ConvTranspose", "MatMul", "Gemm", "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize",
    "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "CumSum", "Reshape", "Flatten", "Squeeze", "Unsqueeze",
    "Expand", "Transpose", "Concat", "Split", "Slice", "Pad", "Tile", "Trilu", "Gather", "GatherElements",
    "ScatterElements", "ScatterND", "Compress", "TopK", "If", "Loop",
))  # fmt: skip
_SIZES = {
    "Range": (0, 1, 2), "ConstantOfShape": (0,), "Expand": (1,), "Tile": (1,), "Pad": (1,), "Resize": (2, 3),
    "OneHot": (1,), "Loop": (0,), "DFT": (1,),
}  # fmt: skip
"""The positions of the operands that set a result's size or a loop's trip count."""
_INDEXED = frozenset(("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"))
_MAX_ITERATIONS = 10_000


class Influence:
    """Classifies the inputs, by position. Create it before `assemble` rewrites the nodes."""

    def __init__(self, lowering: Lowering) -> None:
        self._owners: dict[ir.Graph | None, ir.Node] = {}
        waiting = list(lowering.tracer.builder.nodes)
        while waiting:
            for body in subgraphs(node := waiting.pop()):
                self._owners[body] = node
                waiting += body
        has_loops = any(node.op_type == "Loop" for node in self._owners.values())
        self.nonlinear: set[int] = set()
        """Inputs that reach a function which is not piecewise linear, with no normalisation before it."""
        self.bounded: set[int] = set()
        """Inputs used as indices, sizes or trip counts, where a huge value is rejected or exhausts the machine."""
        for position, entry in enumerate(lowering.interface.inputs):
            if (value := lowering.inputs.values.get(entry.name)) is None:
                continue
            if any(_is_nonlinear(node) for node, _ in self._uses(value, _DROPS_MAGNITUDE | _NORMALISES)):
                self.nonlinear.add(position)
            if (
                any(at in _SIZES.get(node.op_type, ()) for node, at in self._uses(value, _DROPS_MAGNITUDE))
                or any(_is_index(*use) for use in self._uses(value, _DROPS_MAGNITUDE | _BOUNDS))
                or (has_loops and any(_may_not_end(*use) for use in self._uses(value, {"Shape", "Size"})))
            ):
                self.bounded.add(position)

    def _uses(self, start: ir.Value, stops: Collection[str]) -> Iterator[tuple[ir.Node, int]]:
        """Yields each node that `start` reaches, with the operand's position, without passing the operators in `stops`.

        A loop body's condition output counts as the loop's condition operand.
        """
        seen, waiting = {start}, [start]
        while waiting:
            value, holders = waiting.pop(), []
            if value.is_graph_output() and (body := value.graph) in self._owners and body is not None:
                holders.append(owner := self._owners[body])
                if owner.op_type == "Loop" and value is body.outputs[0]:
                    yield owner, 1
            for node, position in value.uses():
                if node.op_type not in stops:
                    yield node, position
                    holders += [] if _is_index(node, position) else [node]
            for node in holders:
                following = {*node.outputs, *(inner for body in subgraphs(node) for inner in body.inputs[2:])}
                waiting += following - seen
                seen |= following


def _may_not_end(node: ir.Node, position: int) -> bool:
    if node.op_type != "Loop" or position != 1:
        return False
    count = node.inputs[0]
    return count is None or (count.const_value is not None and count.const_value.numpy().item() > _MAX_ITERATIONS)


def _is_index(node: ir.Node, position: int) -> bool:
    return node.op_type in _INDEXED and position == 1


def _is_nonlinear(node: ir.Node) -> bool:
    if node.op_type in ("Mul", "Div"):
        return node.inputs[1] is None or node.inputs[1].const_value is None
    return node.op_type not in _PIECEWISE_LINEAR
