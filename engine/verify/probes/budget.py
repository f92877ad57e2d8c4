"""Limits verification by estimated work and not by time, so that the machine's load never changes a verdict."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import onnx_ir as ir
import sympy

from engine.importer.interface.axes import DynamicAxis
from engine.importer.interpreter.execution_path import ExecutionPath
from engine.lower.lowering import Lowering
from engine.passes.nodes import subgraphs
from engine.torch_private import expression

work_limit: ContextVar[float] = ContextVar("work_limit", default=1e12)
"""The multiply-adds (or equivalent work) that optional probes may use. With `math.inf`, no probe is left out.

If this limit leaves a probe out, the report has the status `partial` and `"unfinished": true`.
"""
_PER_ELEMENT, _PER_NODE = 30, 100_000
"""Writing an element, and starting a node, take about as long as this many multiply-adds."""
_PER_LOWERED_STEP, _PER_COMPARED_ELEMENT = 3e7, 2000
"""The same for converting one step of a call again, and for keeping an element to compare it with PyTorch's."""
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_SUMS_OVER_AXES = ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")
_MAX_LITERAL_TRIP_COUNT, _ITERATIONS_TO_CONVERGE = 1_000_000, 100
"""A higher trip count is only an upper bound on a loop that stops when its result converges."""
_UNKNOWN_COUNT = sympy.Symbol("rounds")

Factors = tuple[Any, ...]
"""Numbers and symbolic sizes, to be multiplied."""
Sizes = Mapping[DynamicAxis, int]


class Budget:
    def __init__(self) -> None:
        self._left = work_limit.get()
        self.denied = 0
        """How many requests for work it has denied."""

    def allows(self, work: float) -> bool:
        """Deducts `work` and returns True if that much is left."""
        if work > self._left:
            self.denied += 1
            return False
        self._left -= work
        return True


def work_of(call: ExecutionPath) -> float:
    """The work of a recorded call. Unlike `CostModel`, this knows the sizes and trip counts that depend on data."""
    return call.multiply_adds + call.elements * _PER_ELEMENT


def lockstep_work(call: ExecutionPath) -> float:
    """The work of comparing a call operator by operator."""
    return call.steps * _PER_LOWERED_STEP + call.elements * _PER_COMPARED_ELEMENT


class Cost(NamedTuple):
    work: float
    largest: float
    """The number of elements in the largest tensor, other than the weights."""


class CostModel:
    """Estimates the cost of one run from the symbolic shapes. Create it before `assemble` rewrites the nodes."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self._work: Counter[Factors] = Counter()
        self._shapes: dict[ir.Value, Factors] = {}
        self.sums: dict[Factors, None] = {}
        """The number of terms in each sum of floats."""
        for value in lowering.tracer.builder.graph.inputs:
            self._shape(value)
        self._count(lowering.tracer.builder.nodes, ())
        self._tensors = set(self._shapes.values())
        self._factors = {factor for factors in (*self._work, *self._tensors) for factor in factors}

    def at(self, sizes: Sizes) -> Cost:
        """A size or trip count that is known only at run time is assumed to equal the longest axis."""
        shape_env, longest = self._lowering.shape_env, sympy.Integer(max([*sizes.values(), 1]))
        inputs = {self._lowering.symbols[axis]: sympy.Integer(size) for axis, size in sizes.items()}

        def number(factor: Any) -> float:
            if isinstance(factor, int):
                return factor
            unknown = dict.fromkeys(factor.free_symbols - shape_env.example.keys(), longest)
            return max(float(shape_env.likely(factor, inputs | unknown) or 0), 0)

        numbers = {factor: number(factor) for factor in self._factors}
        return Cost(
            sum(count * math.prod(map(numbers.__getitem__, factors)) for factors, count in self._work.items()),
            max((math.prod(map(numbers.__getitem__, shape)) for shape in self._tensors), default=1),
        )

    def _shape(self, value: ir.Value | None) -> Factors:
        """Empty if the shape is unknown."""
        if value is None:
            return ()
        if value.const_value is not None:
            return tuple(value.const_value.shape)
        if value not in self._shapes and (shape := self._lowering.tracer.shapes.get(value)) is not None:
            self._shapes[value] = tuple(n if isinstance(n, int) else expression(n) for n in shape if n is not None)
        return self._shapes.get(value, ())

    def _count(self, nodes: Iterable[ir.Node], trip_counts: Factors) -> None:
        for node in nodes:
            self._work[trip_counts] += _PER_NODE
            results = [self._shape(value) for value in node.outputs]
            for shape in results if node.op_type not in _VIEWS else ():
                self._work[(*trip_counts, *shape)] += _PER_ELEMENT
            if products := self._multiply_adds(node, results[0] if results else ()):
                self._work[(*trip_counts, *products)] += 1
            if (terms := self._terms(node)) and (dtype := node.outputs[0].dtype) and dtype.is_floating_point():
                self.sums[terms] = None
            for body in subgraphs(node):
                self._count(body, (*trip_counts, self._trip_count(node)) if node.op_type == "Loop" else trip_counts)

    def _trip_count(self, loop: ir.Node) -> Any:
        count = loop.inputs[0]
        if count is not None and count.const_value is not None:
            limit = int(count.const_value.numpy().item())
            return limit if limit < _MAX_LITERAL_TRIP_COUNT else _ITERATIONS_TO_CONVERGE
        return _UNKNOWN_COUNT if count is None else self._lowering.tracer.sizes.terms.get(count, _UNKNOWN_COUNT)

    def _multiply_adds(self, node: ir.Node, result: Factors) -> Factors:
        match node.op_type:
            case "MatMul" | "MatMulInteger" | "Gemm":
                return (*result, *self._terms(node))
            case "Conv" | "ConvInteger":
                return (*result, *self._shape(node.inputs[1])[1:])
            case "ConvTranspose":
                return (*self._shape(node.inputs[0]), *self._shape(node.inputs[1])[1:])
            case "LSTM" | "GRU" | "RNN":
                return (*self._shape(node.inputs[0])[:2], *self._shape(node.inputs[2]), 2)
            case "AveragePool" | "MaxPool" | "LpPool":
                return (*result, *node.attributes.get_ints("kernel_shape", ()))
        return ()

    def _terms(self, node: ir.Node) -> Factors:
        """How many values the node adds up for one result."""
        kind, attributes = node.op_type, node.attributes
        if not (shape := self._shape(node.inputs[0]) if node.inputs else ()):
            return ()
        if kind in _SUMS_OVER_AXES or kind == "CumSum":
            axes = node.inputs[1].const_value if node.inputs[1:] and node.inputs[1] else None
            return _along(shape, axes.numpy().ravel().tolist()) if axes is not None and axes.size else shape
        match kind:
            case "MatMul" | "MatMulInteger" | "Gemm":
                return shape[:1] if attributes.get_int("transA") else shape[-1:]
            case "Softmax" | "LogSoftmax" | "LpNormalization":
                return _along(shape, [attributes.get_int("axis", -1)])
            case "LayerNormalization" | "RMSNormalization":
                return shape[attributes.get_int("axis", -1) :]
            case "InstanceNormalization" | "GroupNormalization" | "GlobalAveragePool":
                return shape[2:]
            case "ScatterElements" | "ScatterND" if attributes.get_string("reduction") == "add":
                return _along(self._shape(node.inputs[2]), [attributes.get_int("axis", 0)])
        return ()


def _along(shape: Factors, axes: Sequence[int]) -> Factors:
    return tuple(shape[axis] for axis in axes if -len(shape) <= axis < len(shape))
