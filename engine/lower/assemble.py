"""Builds the finished ONNX model from a `Lowering`, adding its size checks, outputs and shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir
import sympy
import torch

from engine.errors import Code, GraphferryError
from engine.graph.builder import RANDOM_OPS
from engine.graph.dependencies import dependencies
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.importer.interface.axes import DynamicAxis
from engine.importer.interface.outputs import Output, name_outputs, unique_name
from engine.importer.interface.pytree import InputTree
from engine.lower.assert_order import check_sizes_first, put_assertions_first
from engine.lower.loop_passes import make_loops_linear
from engine.lower.lowering import Lowering
from engine.lower.signature.outputs import Shape
from engine.lower.symbolic.runtime_asserts import show
from engine.lower.symbolic.sizes import maybe_static
from engine.lower.tracing.tracer import Tracer
from engine.options import OPSETS
from engine.passes.batch_norm import fold_batch_norm
from engine.passes.finalise import finalise
from engine.passes.rewriter import remove_unused
from engine.passes.tied_weights import share_tied_weights
from engine.torch_private import expression

_LAST_OPSET_WITH_RANDOM = 21


@dataclass
class Lowered:
    model: ir.Model
    outputs: list[Output]
    state: dict[str, InputTree]
    """By the attribute's path."""
    state_outputs: dict[str, str]
    """For each state input, the name of the output that gives its next value."""
    constraints: list[str]
    """The conditions on sizes that the graph checks, as text."""
    warnings: list[dict[str, str]]
    random_outputs: set[str]


def assemble(lowering: Lowering, names: dict[str, str], min_sizes: Mapping[DynamicAxis, int] | None = None) -> Lowered:
    """`names` gives the axis name for each symbol. A `Lowering` can be assembled only once."""
    tracer, symbols = lowering.tracer, lowering.arguments.symbols
    names = names | {str(s): f"len({e.name})" if e.is_list else e.name for s, e in symbols.items()}
    # The symbols are declared positive, so sympy would drop ">= 1" as always true.
    minimums = {
        sympy.Ge(lowering.size_of(axis), minimum, evaluate=False): "below that, ONNX Runtime and PyTorch disagree"
        for axis, minimum in (min_sizes or {}).items()
    }
    conditions = {term: (show(term, names), reason) for term, reason in (lowering.conditions | minimums).items()}
    size_checks = check_sizes_first(tracer, conditions, symbols.keys())

    taken = set(lowering.inputs.values)
    labels = {path: label for path, (label, *_) in lowering.results.items()}
    outputs = name_outputs(labels, lowering.example_result, taken)
    taken |= {output.name for output in outputs}
    state_outputs = {name: unique_name(name, taken) for name in lowering.state_results}
    results = {output.name: lowering.results[output.path][1:] for output in outputs}
    results |= {state_outputs[name]: result for name, result in lowering.state_results.items()}
    for name, (value, shape) in results.items():
        _add_output(tracer, name, value, shape, size_checks)
    random = {
        name
        for name, (value, _) in results.items()
        if any((node := source.producer()) and node.op_type in RANDOM_OPS for source in dependencies([value]))
    }
    if random and tracer.builder.opset > _LAST_OPSET_WITH_RANDOM:
        raise GraphferryError(
            Code.BAD_REQUEST,
            f"The model draws random numbers, for which ONNX Runtime has no kernels after opset "
            f"{_LAST_OPSET_WITH_RANDOM}. Choose an 'opset' from {OPSETS[0]} to {_LAST_OPSET_WITH_RANDOM}.",
        )
    put_assertions_first(tracer, dependencies(size_checks))
    _write_shapes(lowering, names)
    model, warnings = build_model(tracer)
    state = {state.path: state.tree for state in lowering.state if state.tree}
    constraints = [text for text, _ in conditions.values()]
    return Lowered(model, outputs, state, state_outputs, constraints, _fixed_arguments(lowering) + warnings, random)


def _fixed_arguments(lowering: Lowering) -> list[dict[str, str]]:
    fixed = dict(lowering.arguments.fixed)
    for term in lowering.conditions:
        if isinstance(term, sympy.Eq) and term.rhs.is_Number and (entry := lowering.arguments.symbols.get(term.lhs)):
            value = {"bool": bool, "float": float}.get(entry.kind, int)(term.rhs)
            fixed[entry.name] = f"{value} items" if entry.is_list else str(value)
    details = (f"Argument {name!r} is fixed at {value}, and anything else is refused." for name, value in fixed.items())
    return [{"code": "argument_fixed", "detail": detail} for detail in details]


def _add_output(tracer: Tracer, name: str, value: ir.Value, shape: Shape, size_checks: list[ir.Value]) -> None:
    build, source = tracer.builder, value.producer()
    build.metadata = dict(source.metadata_props) if source else {SOURCE_OP: "prim::Return", SOURCE_MODULE: ""}
    reached = dependencies([value]) if size_checks else set()
    output = tracer.checks.after([*tracer.checks.passed, *(z for z in size_checks if z not in reached)], value)
    if output.producer() is None or output in build.graph.outputs:
        output = build.fresh_copy(output)
    if shape is not None:
        tracer.shapes[output] = shape
    output.name = name
    build.graph.outputs.append(output)


def _write_shapes(lowering: Lowering, names: dict[str, str]) -> None:
    shapes, graph = lowering.tracer.shapes, lowering.tracer.builder.graph
    declared = {value for value in graph.inputs if value.shape is not None}
    for value, shape in shapes.items():
        if not value.is_initializer() and value not in declared:
            sizes = map(maybe_static, shape)
            value.shape = ir.Shape([show(expression(n), names) if isinstance(n, torch.SymInt) else n for n in sizes])
    # An expression in the graph's internal symbols means nothing to users, so such an axis gets a plain name.
    for value in (*(value for value in graph.inputs if value not in declared), *graph.outputs):
        for index, size in enumerate(shapes.get(value, ())):
            if value.shape and size is not None and lowering.shape_env.is_local(expression(size)):
                value.shape[index] = f"{value.name}_{index}"
    # An input's axis needs its own name, even if its size is derived from other axes.
    for axis in filter(lowering.is_derived, lowering.axes):
        for position, index in axis.members:
            input_shape = lowering.inputs.values[lowering.interface.inputs[position].name].shape
            assert input_shape is not None
            input_shape[index] = names[str(lowering.symbols[axis])]


def build_model(tracer: Tracer) -> tuple[ir.Model, list[dict[str, str]]]:
    """Finalises the graph, whose outputs must have been added. Returns the model and its warnings."""
    graph = tracer.builder.graph
    graph.extend(tracer.builder.nodes)
    if tracer.checks.reordered:
        graph.sort()
    model = ir.Model(graph, ir_version=10 if tracer.builder.opset < 23 else 11, producer_name="graphferry")
    make_loops_linear(tracer)
    remove_unused(model)
    fold_batch_norm(model)
    finalise(model, exact_halves=True)
    remove_unused(model)
    share_tied_weights(model)
    return model, [{"code": code, "detail": detail} for code, detail in tracer.warnings.items()]
