"""The way in: from an ONNX model to everything that its header says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from engine.codegen.ir.expressions import Buffer, Role
from engine.codegen.ir.kernels import Assignment, emit, loops_over, recording
from engine.codegen.ir.tensors import Tensor
from engine.codegen.ports import Parameter, input_parameters, is_supported
from engine.codegen.refusals import Refusals
from engine.codegen.schedule import Memory, Stage, plan_memory, schedule
from engine.codegen.simplify import simplify
from engine.codegen.walk import Walk
from engine.tensors.ports import TensorSpec

MOST_WEIGHT_BYTES = 16 << 20
"""A compiler needs some hundred bytes of memory for each number in an initialiser."""
_MOST_SCRATCH_BYTES = 1 << 30


@dataclass(frozen=True)
class Program:
    inputs: list[Parameter]
    outputs: list[Parameter]
    stages: list[Stage]
    weights: dict[Buffer, Buffer]
    """For each, the first with the same numbers."""
    memory: Memory


def program_of(
    model: ir.Model,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    usual: Mapping[str, Sequence[int | None]],
) -> Program:
    """`usual` holds the sizes that free axes may be fixed at, by input. `model` is changed."""
    simplify(model)
    refusals = Refusals()
    parameters = input_parameters(inputs, usual, refusals)
    for port in outputs:
        is_supported(port, "output", refusals)
    given = {value: parameters[value.name].tensor() for value in model.graph.inputs if value.name in parameters}
    with recording() as recorded:
        walk = Walk(model, given, recorded, refusals)
        walk.graph(model.graph)
        values = {value.name: walk.tensors[value] for value in model.graph.outputs if value in walk.tensors}
        results = [_output(values[port.name]) for port in outputs if port.name in values]
    stages = schedule(recorded.kernels)
    weights, memory = _distinct_weights(stages), plan_memory(stages)
    size = sum(buffer.array.nbytes for buffer in set(weights.values()) if buffer.array is not None)
    refuse_weights(size if len(results) == len(outputs) else _stored_bytes(model), refusals)
    if memory.size > _MOST_SCRATCH_BYTES:
        refusals.add(
            "one row", f"needs {memory.size >> 20} MiB to work in, and the limit is {_MOST_SCRATCH_BYTES >> 20} MiB"
        )
    refusals.raise_any()
    return Program(list(parameters.values()), results, stages, weights, memory)


def _distinct_weights(stages: Sequence[Stage]) -> dict[Buffer, Buffer]:
    firsts: dict[object, Buffer] = {}
    return {
        buffer: firsts.setdefault((buffer.dtype, buffer.size, buffer.array.tobytes()), buffer)
        for buffer in dict.fromkeys(each for stage in stages for kernel in stage.kernels for each in kernel.sources)
        if buffer.array is not None
    }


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
