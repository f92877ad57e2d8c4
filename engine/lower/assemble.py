"""One pass from a TorchScript model to a finished ONNX model, for one choice of free axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from engine.describe import SOURCE_MODULE, SOURCE_OP
from engine.errors import Code, GraphferryError
from engine.export.axes import FreeAxis
from engine.export.builtins import BUILTINS, SYMBOLIC
from engine.export.inputs import Interface
from engine.export.replay import flatten_results
from engine.lower.bindings import binding_of
from engine.lower.builder import RANDOM_OPS, Builder
from engine.lower.checks import show
from engine.lower.finish import finish
from engine.lower.sizes import settle
from engine.lower.tracer import Tracer
from engine.lower.translation import UNKNOWN, Translation
from engine.tensors.torch_arrays import onnx_dtype
from engine.torch_private import expression, new_size


@dataclass(frozen=True)
class Target:
    opset: int
    careful: bool = False
    """Whether to avoid ONNX Runtime's fast Sigmoid, which is exact to 1e-7 but not relative to a tiny result."""


@dataclass
class Lowered:
    model: ir.Model
    constraints: list[str]
    """The conditions on sizes that the graph checks, as text."""
    warnings: list[dict[str, str]]
    random_outputs: set[str]
    taps: dict[tuple[int, int], str]
    """Where taps were asked for: the output that holds each result of each operator call."""


class Trace:
    """A replay with symbolic sizes. Ask it about the axes, then `build` the model."""

    def __init__(
        self,
        interface: Interface,
        axes: Sequence[FreeAxis],
        target: Target,
        *,
        taps: bool = False,
        state: frozenset[str] = frozenset(),
    ) -> None:
        self.interface, self.axes, self.target = interface, list(axes), target
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": target.opset}, name="main")
        self._tracer = tracer = Tracer(Builder(self._graph, target.opset), target.careful)
        self._sizes = {axis: new_size(tracer.shape_env, f"axis{i}", axis.size) for i, axis in enumerate(axes)}
        self.symbols = {axis: expression(size) for axis, size in self._sizes.items()}
        self._replay = Translation(interface.script, tracer, state)
        self._replay.steps = [] if taps else None
        self.fixed_at, self.matched = self._replay.fixed_at, tracer.checks.matched
        self.fixed_by_model: set[FreeAxis] = set()
        """Filled in by `trace_freely`. PyTorch is not asked about these: some kernels would read out of bounds."""
        free = {place: size for axis, size in self._sizes.items() for place in axis.places}
        with tracer.tracing():
            tensors = []
            for position, (entry, example) in enumerate(zip(interface.inputs, interface.examples[0], strict=True)):
                self._graph.inputs.append(
                    value := ir.Value(name=entry.name, type=ir.TensorType(onnx_dtype(example.dtype)))
                )
                tensors.append(
                    tracer.wrap(value, [free.get((position, axis), n) for axis, n in enumerate(example.shape)])
                )
            self._results = flatten_results(self._replay.run(interface.arguments(tensors)))
            if state:
                self._refuse_state(state)
                return
            self._replay.raise_unsupported()
            self._outputs = [self._output(name, result) for name, result in self._results]
            if not self._outputs:
                raise GraphferryError(Code.INVALID_MODEL, "The model returns nothing. Make forward return a tensor.")
            self._taps = {
                (step, index): self._output("", torch.view_as_real(tensor) if tensor.is_complex() else tensor)
                for step, results in enumerate(self._replay.steps or ())
                for index, tensor in enumerate(results)
                if binding_of(tensor).content.constant is None
            }
        if changed := self._replay.changed_state():
            Trace(interface, axes, target, state=changed)

    def _output(self, name: str, result: Any) -> ir.Value:
        if isinstance(result, (bool, int, float, *SYMBOLIC)):
            result = BUILTINS["prim::NumToTensor"](result)
        if not isinstance(result, Tensor) or result.is_complex():
            kind = "complex tensor" if isinstance(result, Tensor) else type(result).__name__
            raise GraphferryError(
                Code.UNSUPPORTED_OP,
                f"Result {name!r} is a {kind}, which ONNX cannot return. "
                "Return real tensors and numbers only (torch.view_as_real gives one for a complex tensor).",
                unsupported=[{"op": f"result of type {kind}", "count": 1, "module": "", "source": ""}],
            )
        value = self._tracer.value(result)
        self._tracer.shapes.setdefault(value, result.shape)
        return value

    def _refuse_state(self, state: frozenset[str]) -> None:
        """Raises if what one call writes could change the next call's result."""
        results = [result for _, result in self._results]
        names = set(state) if self._replay.unknown_had_effect or any(result is UNKNOWN for result in results) else set()
        if not names:
            roots = [*(self._output("", result) for result in results), *self._tracer.checks.passed]
            names = {self._replay.state_values[value] for value in _upstream(roots) & self._replay.state_values.keys()}
        if names:
            raise GraphferryError(
                Code.UNSUPPORTED_OP,
                f"The model keeps state between calls, in {', '.join(map(repr, sorted(names)))}, and state is not "
                "converted. Make forward take the state as an argument and return the new one.",
                unsupported=[
                    {"op": f"state {name}", "count": 1, "module": name.rpartition(".")[0], "source": ""}
                    for name in sorted(names)
                ],
            )

    def size_of(self, axis: FreeAxis) -> sympy.Expr:
        """What the model makes of an axis: a number, its own symbol, or an expression of others."""
        return expression(self._sizes[axis])

    @cached_property
    def conditions(self) -> dict[Any, str]:
        """All that must hold among the axes' symbols, with the reason where one is known."""
        derived = {
            sympy.Eq(self.symbols[axis], size): "" for axis in self.axes if not (size := self.size_of(axis)).is_Atom
        }
        return derived | self._tracer.checks.restrictions()

    def reads(self, axis: FreeAxis) -> bool:
        """Whether the graph computes anything from this axis's size."""
        return self.symbols[axis] in self._tracer.sizes.used

    def build(self, names: dict[str, str], least_sizes: Mapping[FreeAxis, int] | None = None) -> Lowered:
        """`names` gives the name of each free symbol."""
        tracer, graph = self._tracer, self._graph
        # The symbols are declared positive, so sympy would drop ">= 1" as always true.
        minimums = {
            sympy.Ge(self.size_of(axis), least, evaluate=False): "below that, ONNX Runtime and PyTorch disagree"
            for axis, least in (least_sizes or {}).items()
        }
        conditions = {
            condition: (show(condition, names), reason) for condition, reason in (self.conditions | minimums).items()
        }
        size_checks = self._check_sizes_first(conditions)
        outputs = self._name_outputs(size_checks)
        random = {
            name
            for name, value in zip(outputs, self._outputs, strict=False)
            if any((node := source.producer()) and node.op_type in RANDOM_OPS for source in _upstream([value]))
        }
        self._write_shapes(names)
        graph.extend(tracer.builder.nodes)
        if size_checks:
            graph.sort()
        model = ir.Model(graph, ir_version=10 if self.target.opset < 23 else 11, producer_name="graphferry")
        passes.RemoveUnusedNodesPass()(model)
        warnings = [{"code": code, "detail": detail} for code, detail in tracer.warnings.items()] + finish(
            model, exact_halves=True
        )
        taps = dict(zip(self._taps, outputs[len(self._outputs) :], strict=True))
        return Lowered(model, [text for text, _ in conditions.values()], warnings, random, taps)

    def _check_sizes_first(self, conditions: dict[Any, tuple[str, str]]) -> list[ir.Value]:
        """No kernel sees an input before its sizes have passed: some would give a cryptic error, or crash."""
        tracer = self._tracer
        tracer.builder.metadata = {SOURCE_OP: "size check", SOURCE_MODULE: ""}
        zeros = [
            tracer.checks.zero_if(
                tracer.sizes.compute(condition),
                f"its sizes must satisfy {text}" + (reason and f" ({reason})"),
                Code.INVALID_INPUT,
            )
            for condition, (text, reason) in conditions.items()
        ]
        for value in self._graph.inputs if zeros else ():
            uses = [use for use in value.uses() if use.node.op_type != "Shape"]
            checked = tracer.checks.after(zeros, value)
            tracer.shapes[checked] = tracer.shapes[value]
            for node, position in uses:
                node.replace_input_with(position, checked)
        return zeros

    def _name_outputs(self, size_checks: list[ir.Value]) -> list[str]:
        tracer, graph = self._tracer, self._graph
        wanted = [(name, value) for (name, _), value in zip(self._results, self._outputs, strict=True)]
        taps = [(f"tap_{step}_{index}", value) for (step, index), value in self._taps.items()]
        taken = {value.name for value in graph.inputs}
        for position, (name, value) in enumerate([*wanted, *taps]):
            source = value.producer()
            tracer.builder.metadata = (
                dict(source.metadata_props) if source else {SOURCE_OP: "prim::Return", SOURCE_MODULE: ""}
            )
            output = value
            if position < len(wanted):
                reached = _upstream([value]) if size_checks else set()
                output = tracer.checks.after(
                    [*tracer.checks.passed, *(z for z in size_checks if z not in reached)], value
                )
            if output.producer() is None or output in graph.outputs:
                output = tracer.builder.fresh_copy(output)
            tracer.shapes[output] = tracer.shapes[value]
            output.name = next(candidate for n in itertools.count() if (candidate := name + "_out" * n) not in taken)
            taken.add(output.name)
            graph.outputs.append(output)
        return [str(output.name) for output in graph.outputs]

    def _write_shapes(self, names: dict[str, str]) -> None:
        for value, shape in self._tracer.shapes.items():
            if not value.is_initializer():
                value.shape = ir.Shape(
                    [n if isinstance(n, int) else show(expression(n), names) for n in map(settle, shape)]
                )
        for axis in self.axes:
            if not self.size_of(
                axis
            ).is_Atom:  # it follows from other axes, but an input's axis needs a name of its own
                for position, index in axis.places:
                    input_shape = self._graph.inputs[position].shape
                    assert input_shape is not None
                    input_shape[index] = names[str(self.symbols[axis])]


def _upstream(values: Iterable[ir.Value]) -> set[ir.Value]:
    """These values, and all that they are computed from."""
    found: set[ir.Value] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value not in found:
            found.add(value)
            if node := value.producer():
                waiting += [source for source in node.inputs if source is not None]
                bodies = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
                waiting += [output for body in bodies for output in body.outputs]
    return found
