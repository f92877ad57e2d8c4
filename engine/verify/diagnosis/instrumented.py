"""A graph that takes the course of one real call, and gives the result of every operator on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interface.axes import FreeAxis
from engine.importer.interface.interface import Input, Interface
from engine.importer.interpreter.interpreter import Interpreter
from engine.importer.ir.script import Node, Script
from engine.lower.assemble import complete
from engine.lower.control_flow_interpreter import ControlFlowInterpreter
from engine.lower.lowering import new_tracer
from engine.lower.options import LoweringOptions
from engine.lower.signature.outputs import emit, flatten
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import Tracer
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import Op, tree_leaves, tree_map, untraced


class _Guided(ControlFlowInterpreter):
    def __init__(self, script: Script, tracer: Tracer, target: LoweringOptions, decisions: Sequence[bool]) -> None:
        super().__init__(script, tracer, replace(target, changed_constants=frozenset()))
        self._decisions = iter(decisions)
        self.steps: dict[int, list[Tensor]] = {}

    branch, loop = Interpreter.branch, Interpreter.loop

    def decide(self, node: Node, condition: Any) -> bool:
        return next(self._decisions)

    def apply(self, node: Node, op: Op, args: list[Any]) -> Any:
        result = super().apply(node, op, args)
        if not self.tracer.shape_env.nested:
            self.steps[self.step] = [self.tracer.copy(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        return result


class Tapped:
    """Numbers and state are constants in it, and all sizes but those of `axes` are the call's own."""

    def __init__(
        self,
        interface: Interface,
        given: Sequence[Any],
        axes: Sequence[FreeAxis],
        target: LoweringOptions,
        decisions: Sequence[bool],
    ) -> None:
        tracer = new_tracer(target)
        graph = tracer.builder.graph
        sizes = {axis: tracer.shape_env.input_number(axis.size, is_size=True) for axis in axes}
        free = {place: size for axis, size in sizes.items() for place in axis.places}
        replay = _Guided(interface.script, tracer, target, decisions)
        self.taps: dict[tuple[int, int], str] = {}
        """The output that holds each result of each step."""
        self.results: dict[Any, str] = {}
        """The output for each of the model's own results, by its path."""

        def enter(position: int, tensor: Tensor) -> Tensor:
            graph.inputs.append(
                ir.Value(name=f"input_{len(graph.inputs)}", type=ir.TensorType(onnx_dtype(tensor.dtype)))
            )
            return tracer.wrap(graph.inputs[-1], [free.get((position, axis), n) for axis, n in enumerate(tensor.shape)])

        def leave(leaf: Any) -> str:
            graph.outputs.append(output := tracer.builder.fresh_copy(emit(leaf)[0]))
            return str(output.name)

        with tracer.tracing():
            traced = [
                tree_map(lambda tensor, position=position: enter(position, tensor), datum)
                if _is_fed(entry, datum)
                else datum
                for position, (entry, datum) in enumerate(zip(interface.inputs, given, strict=True))
            ]
            with untraced():
                arguments = interface.arguments(traced)
            result = replay.run(arguments)
            replay.raise_unsupported()
            self.results = {path: leave(leaf) for path, (_, leaf) in flatten(result).items()}
            for step, tensors in replay.steps.items():
                for index, tensor in enumerate(tensors):
                    if binding_of(tensor).content.constant is None:
                        self.taps[step, index] = leave(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        for value in graph.inputs:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in tracer.shapes[value]])
        self.model = complete(tracer)[0]


def _is_fed(entry: Input, datum: Any) -> bool:
    return entry.kind in ("tensor", "sequence") and datum is not None


def tapped_for(interface: Interface, given: Sequence[Any]) -> list[Any]:
    """All that a graph without free axes assumes of its inputs."""
    return [
        [(tensor.shape, tensor.dtype) for tensor in tree_leaves(datum)]
        if _is_fed(entry, datum)
        else datum.tolist()
        if isinstance(datum, Tensor)
        else datum
        for entry, datum in zip(interface.inputs, given, strict=True)
    ]


def tapped_feed(interface: Interface, given: Sequence[Any]) -> dict[str, Tensor]:
    fed = [datum for entry, datum in zip(interface.inputs, given, strict=True) if _is_fed(entry, datum)]
    return {f"input_{number}": tensor for number, tensor in enumerate(tree_leaves(fed))}
