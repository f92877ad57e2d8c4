"""Plans a header: turns an ONNX model into parameters, scheduled kernels, weights and a memory plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common as ir_passes

from engine.codegen.ir.expressions import Buffer, Role
from engine.codegen.ir.kernels import Assignment, emit, loops_over, recording
from engine.codegen.ir.tensors import LazyTensor
from engine.codegen.parameters import InferParameter, input_parameters, is_supported
from engine.codegen.refusals import Refusals
from engine.codegen.schedule import BatchPass, MemoryPlan, plan_memory, schedule
from engine.codegen.walk import GraphWalker
from engine.passes.legalise.functions import inline_definitions
from engine.tensors.ports import TensorSpec

MAX_WEIGHT_BYTES = 16 << 20
"""A C++ compiler needs a few hundred bytes of memory for each number in an initialiser."""
_MAX_SCRATCH_BYTES = 1 << 30


@dataclass(frozen=True)
class HeaderPlan:
    inputs: list[InferParameter]
    outputs: list[InferParameter]
    passes: list[BatchPass]
    weights: dict[Buffer, Buffer]
    """Maps each weight to the first one with the same data, so that it is written only once."""
    memory: MemoryPlan


def plan_header(
    model: ir.Model,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    example_sizes: Mapping[str, Sequence[int | None]],
) -> HeaderPlan:
    """Modifies `model`. `example_sizes` has, for each input, the sizes at which its dynamic axes may be fixed."""
    ir_passes.InlinePass()(model)
    inline_definitions(model, lambda node: node.op_type == "Attention")  # it has no rule
    ir_passes.RemoveUnusedNodesPass()(model)
    refusals = Refusals()
    parameters = input_parameters(inputs, example_sizes, refusals)
    for spec in outputs:
        is_supported(spec, "output", refusals)
    given = {value: parameters[value.name].tensor() for value in model.graph.inputs if value.name in parameters}
    with recording() as recorded:
        walker = GraphWalker(model, given, recorded, refusals)
        walker.graph(model.graph)
        values = {value.name: walker.tensors[value] for value in model.graph.outputs if value in walker.tensors}
        results = [_output(values[spec.name]) for spec in outputs if spec.name in values]
    passes = schedule(recorded.kernels)
    weights, memory = _distinct_weights(passes), plan_memory(passes)
    size = sum(buffer.array.nbytes for buffer in set(weights.values()) if buffer.array is not None)
    refuse_weights(size if len(results) == len(outputs) else _stored_bytes(model), refusals)
    if memory.size > _MAX_SCRATCH_BYTES:
        refusals.add(
            "one row", f"needs {memory.size >> 20} MiB to work in, and the limit is {_MAX_SCRATCH_BYTES >> 20} MiB"
        )
    refusals.raise_any()
    return HeaderPlan(list(parameters.values()), results, passes, weights, memory)


def _distinct_weights(passes: Sequence[BatchPass]) -> dict[Buffer, Buffer]:
    firsts: dict[object, Buffer] = {}
    return {
        buffer: firsts.setdefault((buffer.dtype, buffer.size, buffer.array.tobytes()), buffer)
        for buffer in dict.fromkeys(source for each in passes for kernel in each.kernels for source in kernel.sources)
        if buffer.array is not None
    }


def refuse_weights(size: int, refusals: Refusals) -> None:
    if size > MAX_WEIGHT_BYTES:
        refusals.add("weights", f"take {size / 2**20:.1f} MiB, and the limit is {MAX_WEIGHT_BYTES >> 20} MiB")


def _stored_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)


def _output(x: LazyTensor) -> InferParameter:
    parameter = InferParameter(Buffer(Role.OUTPUT, x.dtype, x.size), x.shape, x.rows)
    if x.size:
        loops, index = loops_over(x.shape)
        emit([Assignment(loops, parameter.element(index), x.at(index))], [x], per_row=x.rows is not None)
    return parameter
