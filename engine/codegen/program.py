"""The way in: from an ONNX model to everything that its header says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.codegen.expressions import Buffer, Role
from engine.codegen.kernels import Assignment, emit, loops_over, recording
from engine.codegen.ports import Parameter, input_parameters, is_supported
from engine.codegen.refusals import Refusals
from engine.codegen.schedule import Stage, schedule
from engine.codegen.tensors import Tensor
from engine.codegen.walk import Walk
from engine.lower.legalise.functions import inline_definitions
from engine.tensors.ports import Port

MOST_WEIGHT_BYTES = 16 << 20
"""A compiler needs some hundred bytes of memory for each number in an initialiser."""


@dataclass(frozen=True)
class Program:
    inputs: list[Parameter]
    outputs: list[Parameter]
    stages: list[Stage]


def program_of(
    model: ir.Model, inputs: Sequence[Port], outputs: Sequence[Port], usual: Mapping[str, Sequence[int | None]]
) -> Program:
    """`usual` holds the sizes that free axes may be fixed at, by input. `model` is changed."""
    passes.InlinePass()(model)
    inline_definitions(model, lambda node: node.op_type == "Attention")
    passes.RemoveUnusedNodesPass()(model)
    refusals = Refusals()
    weights = {value.name for value in model.graph.initializers.values()}
    parameters = input_parameters([port for port in inputs if port.name not in weights], usual, refusals)
    for port in outputs:
        is_supported(port, "output", refusals)
    given = {value: parameters[value.name].tensor() for value in model.graph.inputs if value.name in parameters}
    with recording() as recorded:
        walk = Walk(model, given, recorded, refusals)
        walk.graph(model.graph)
        values = {value.name: walk.tensors[value] for value in model.graph.outputs if value in walk.tensors}
        results = [_output(values[port.name]) for port in outputs if port.name in values]
    stages = schedule(recorded.kernels)
    used = {buffer for stage in stages for kernel in stage.kernels for buffer in kernel.sources}
    size = sum(buffer.array.nbytes for buffer in used if buffer.array is not None)
    refuse_weights(size if len(results) == len(outputs) else _stored_bytes(model), refusals)
    refusals.raise_any()
    return Program(list(parameters.values()), results, stages)


def refuse_weights(size: int, refusals: Refusals) -> None:
    if size > MOST_WEIGHT_BYTES:
        refusals.add("weights", f"take {size / 2**20:.1f} MiB, and the limit is {MOST_WEIGHT_BYTES >> 20} MiB")


def _stored_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)


def _output(x: Tensor) -> Parameter:
    parameter = Parameter(Buffer(Role.OUTPUT, x.dtype, x.size), x.shape, x.rows)
    if x.size:
        loops, index = loops_over(x.shape)
        emit([Assignment(loops, parameter.element(index), x.at(index))], [x], per_row=x.rows is not None)
    return parameter
