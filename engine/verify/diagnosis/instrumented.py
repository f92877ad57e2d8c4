"""Builds a graph that follows the execution path of one call, and outputs the result of every operator on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interface.axes import DynamicAxis
from engine.importer.interface.interface import InputSpec, Interface
from engine.importer.interpreter.interpreter import Interpreter
from engine.importer.ir.script import Script, ScriptNode
from engine.lower.assemble import build_model
from engine.lower.autograd_interpreter import AutogradInterpreter
from engine.lower.lowering import new_tracer
from engine.lower.options import LoweringOptions
from engine.lower.signature.outputs import emit, flatten
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import Tracer
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import Op, tree_leaves, tree_map, untraced


class _FixedPathInterpreter(AutogradInterpreter):
    def __init__(self, script: Script, tracer: Tracer, options: LoweringOptions, decisions: Sequence[bool]) -> None:
        super().__init__(script, tracer, replace(options, changed_constants=frozenset()))
        self._decisions = iter(decisions)
        self.steps: dict[int, list[Tensor]] = {}

    branch, loop = Interpreter.branch, Interpreter.loop

    def decide(self, node: ScriptNode, condition: Any) -> bool:
        return next(self._decisions)

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        result = super().apply(node, op, args)
        if not self.tracer.shape_env.nested:
            self.steps[self.step] = [self.tracer.copy(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        return result


class InstrumentedGraph:
    """Scalar arguments and state are constants in this graph, and all sizes except `axes` are fixed at the call's."""

    def __init__(
        self,
        interface: Interface,
        inputs: Sequence[Any],
        axes: Sequence[DynamicAxis],
        options: LoweringOptions,
        decisions: Sequence[bool],
    ) -> None:
        tracer = new_tracer(options)
        graph = tracer.builder.graph
        sizes = {axis: tracer.shape_env.input_number(axis.size, is_size=True) for axis in axes}
        free = {place: size for axis, size in sizes.items() for place in axis.members}
        interpreter = _FixedPathInterpreter(interface.script, tracer, options, decisions)
        self.intermediates: dict[tuple[int, int], str] = {}
        """The name of the output that holds each (step, result index)."""
        self.results: dict[Any, str] = {}
        """The name of the output that holds each of the model's own results, by path."""

        def add_input(position: int, tensor: Tensor) -> Tensor:
            graph.inputs.append(
                ir.Value(name=f"input_{len(graph.inputs)}", type=ir.TensorType(onnx_dtype(tensor.dtype)))
            )
            return tracer.wrap(graph.inputs[-1], [free.get((position, axis), n) for axis, n in enumerate(tensor.shape)])

        def add_output(leaf: Any) -> str:
            graph.outputs.append(output := tracer.builder.fresh_copy(emit(leaf)[0]))
            return str(output.name)

        with tracer.tracing():
            traced = [
                tree_map(lambda tensor, position=position: add_input(position, tensor), datum)
                if _is_fed(entry, datum)
                else datum
                for position, (entry, datum) in enumerate(zip(interface.inputs, inputs, strict=True))
            ]
            with untraced():
                arguments = interface.arguments(traced)
            result = interpreter.run(arguments)
            interpreter.raise_unsupported()
            self.results = {path: add_output(leaf) for path, (_, leaf) in flatten(result).items()}
            for step, tensors in interpreter.steps.items():
                for index, tensor in enumerate(tensors):
                    if binding_of(tensor).content.constant is None:
                        self.intermediates[step, index] = add_output(
                            torch.view_as_real(tensor) if tensor.is_complex() else tensor
                        )
        for value in graph.inputs:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in tracer.shapes[value]])
        self.model = build_model(tracer)[0]


def _is_fed(entry: InputSpec, datum: Any) -> bool:
    return entry.kind in ("tensor", "sequence") and datum is not None


def assumptions(interface: Interface, inputs: Sequence[Any]) -> list[Any]:
    """Everything that an instrumented graph without free axes assumes about its inputs."""
    return [
        [(tensor.shape, tensor.dtype) for tensor in tree_leaves(datum)]
        if _is_fed(entry, datum)
        else datum.tolist()
        if isinstance(datum, Tensor)
        else datum
        for entry, datum in zip(interface.inputs, inputs, strict=True)
    ]


def instrumented_feed(interface: Interface, inputs: Sequence[Any]) -> dict[str, Tensor]:
    fed = [datum for entry, datum in zip(interface.inputs, inputs, strict=True) if _is_fed(entry, datum)]
    return {f"input_{number}": tensor for number, tensor in enumerate(tree_leaves(fed))}
