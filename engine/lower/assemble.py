"""One pass from a TorchScript model to a finished ONNX model, for one choice of free axes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes import common as passes

from engine.describe import SOURCE_MODULE, SOURCE_OP
from engine.errors import Code, GraphferryError
from engine.export.axes import FreeAxis
from engine.export.builtins import ModelRaisedError
from engine.export.interface import Interface
from engine.export.replay import UnsupportedError
from engine.export.results import Output, free_name, name_outputs
from engine.export.script import Node
from engine.export.slots import Slot
from engine.lower.bindings import binding_of
from engine.lower.builder import RANDOM_OPS, Builder
from engine.lower.checks import show
from engine.lower.edges.arguments import Arguments
from engine.lower.edges.entries import Entries
from engine.lower.edges.exits import Shape, emit, flatten
from engine.lower.edges.state import State, changed_attributes, lasting_form
from engine.lower.finish import finish
from engine.lower.flow.forms import Form, join
from engine.lower.flow.stacking import collect_by_scanning
from engine.lower.ordering import check_sizes_first, put_assertions_first
from engine.lower.program import Program
from engine.lower.reach import upstream
from engine.lower.sizes import settle
from engine.lower.target import Target
from engine.lower.tracer import Tracer
from engine.lower.translation import unsupported
from engine.torch_private import expression

_MOST_STATE_PASSES = 8


class TraceError(GraphferryError):
    """A failure that taking the example's way at the `resolvable` nodes might avoid."""

    def __init__(self, error: GraphferryError, resolvable: Collection[Node]) -> None:
        super().__init__(error.code, error.detail, **error.extra)
        self.resolvable = frozenset(resolvable)


@dataclass
class Lowered:
    model: ir.Model
    outputs: list[Output]
    state: dict[str, Slot]
    """By the attribute's path."""
    state_outputs: dict[str, str]
    """The output that gives the next value for each input of state."""
    constraints: list[str]
    """The conditions on sizes that the graph checks, as text."""
    warnings: list[dict[str, str]]
    random_outputs: set[str]


class Trace:
    """A replay with symbolic sizes. Ask it about the axes, then `build` the model."""

    def __init__(self, interface: Interface, axes: Sequence[FreeAxis], target: Target) -> None:
        self.interface, self.axes, self.target = interface, list(axes), target
        self._tracer = tracer = new_tracer(target)
        self.facts = tracer.shape_env
        self._sizes = {axis: self.facts.input_number(axis.size, is_size=True) for axis in axes}
        self.symbols = {axis: expression(size) for axis, size in self._sizes.items()}
        self.program = Program(interface.script, tracer, target)
        self._entries = Entries()
        self.arguments = Arguments(self._entries, target.freedom)
        self.fixed_at, self.matched = self.program.fixed_at, tracer.checks.matched
        self.fixed_by_model: set[FreeAxis] = set()
        """Filled in by `trace_freely`. PyTorch is not asked about these: some kernels would read out of bounds."""
        self._state: list[State] = []
        try:
            with tracer.tracing():
                self._run()
        except GraphferryError as error:
            raise TraceError(error, self.program.suspects or self.program.resolvable) from None

    def _run(self) -> None:
        interface, program, entries = self.interface, self.program, self._entries
        self._tracer.builder.metadata = {SOURCE_OP: "prim::Param", SOURCE_MODULE: ""}
        with self._refusing("an argument"):
            free = {place: size for axis, size in self._sizes.items() for place in axis.places}
            self.arguments.declare(interface, free)
            pairs = zip(interface.slots, interface.script.arguments, strict=True)
            arguments = [entries.read(slot, program.adopt(argument.default, argument.name)) for slot, argument in pairs]
            taken = {entry.name for entry in interface.inputs}
            for path, form in self.target.state.items():
                owner, name = program.locate(path)
                self._state.append(State(path, free_name(path, taken), form, program.get_attribute(owner, name)))
                owner.attributes[name] = self._state[-1].enter(entries)
        self._tracer.memory.stamp(arguments)
        with self._refusing("its course"):
            result = program.run(arguments)
        program.raise_unsupported()
        self._tracer.origin = None
        self._tracer.builder.metadata = {SOURCE_OP: "prim::Return", SOURCE_MODULE: ""}
        with self._refusing("a result"):
            self._results = {path: (label, *emit(leaf)) for path, (label, leaf) in flatten(result).items()}
        if not self._results:
            raise GraphferryError(Code.INVALID_MODEL, "The model returns nothing. Make it return a tensor.")
        with self._refusing("state"):
            self._leave_state()

    @contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (UnsupportedError, ModelRaisedError) as error:
            self.program.raise_unsupported()
            entry = {"op": what, "count": 1, "module": "", "source": "", "reason": str(error)}
            raise unsupported(f"{what}: {error}", [entry]) from None

    def _leave_state(self) -> None:
        known, memory = self.target.state, self._tracer.memory
        finals = changed_attributes(self.program.saved)
        self.next_state: dict[str, Form] = {
            path: join(known[path], form, growing=True) if path in known else form
            for path in {**known, **finals}
            for form in [lasting_form(finals[path]) if path in finals else known[path]]
        }
        self.changed_constants = self.target.changed_constants | {
            label for label, tensor in self.program.constants.items() if binding_of(tensor) in memory.frame.written
        }
        self._state_results: dict[str, tuple[ir.Value, Shape]] = {}
        for state in self._state if self.next_state == known else ():
            owner, name, _ = self.program.saved[state.path]
            self._state_results |= zip(state.names, map(emit, state.leave(owner.attributes[name])), strict=True)

    def needed_state(self) -> dict[str, Form]:
        """The state that can reach a result, now or in a later call."""
        roots = [*(value for _, value, _ in self._results.values()), *self._tracer.checks.passed]
        needed: list[State] = []
        while True:
            reached = upstream([*roots, *(self._state_results[name][0] for state in needed for name in state.names)])
            found = [s for s in self._state if any(self._entries.values[name] in reached for name in s.names)]
            if len(found) == len(needed):
                break
            needed = found
        if names := [name for value, name in self.program.unknown_constants.items() if value in reached]:
            what = "it changes a constant that tracing recorded, so each call depends on the last. Make that a buffer"
            raise unsupported(what, [{"op": f"state {n}", "count": 1, "module": "", "source": ""} for n in names])
        return {state.path: self.target.state[state.path] for state in needed}

    def size_of(self, axis: FreeAxis) -> sympy.Expr:
        """What the model makes of an axis: a number, its own symbol, or an expression of others."""
        return expression(self._sizes[axis])

    def _is_derived(self, axis: FreeAxis) -> bool:
        return not self.size_of(axis).is_Atom or self.size_of(axis) in self.arguments.symbols

    @cached_property
    def conditions(self) -> dict[Any, str]:
        """All that must hold among the inputs' symbols, with the reason where one is known."""
        derived = [self.symbols[axis] for axis in self.axes if self._is_derived(axis)]
        derived += [symbol for symbol in self.arguments.symbols if self.facts.replace(symbol) != symbol]
        return {sympy.Eq(s, self.facts.replace(s)): "" for s in derived} | self._tracer.checks.restrictions()

    def reads(self, axis: FreeAxis) -> bool:
        """Whether the graph computes anything from this axis's size."""
        return self.symbols[axis] in self._tracer.sizes.used

    def build(self, names: dict[str, str], least_sizes: Mapping[FreeAxis, int] | None = None) -> Lowered:
        """`names` gives the name of each free axis's symbol."""
        tracer = self._tracer
        lengths = ("numbers", "sequence")
        names = names | {
            str(s): f"len({e.name})" if e.kind in lengths else e.name for s, e in self.arguments.symbols.items()
        }
        # The symbols are declared positive, so sympy would drop ">= 1" as always true.
        minimums = {
            sympy.Ge(self.size_of(axis), least, evaluate=False): "below that, ONNX Runtime and PyTorch disagree"
            for axis, least in (least_sizes or {}).items()
        }
        conditions = {term: (show(term, names), reason) for term, reason in (self.conditions | minimums).items()}
        size_checks = check_sizes_first(tracer, conditions, self.arguments.symbols.keys())

        taken = set(self._entries.values)
        labels = {path: label for path, (label, *_) in self._results.items()}
        outputs = name_outputs(labels, self.interface.example_result, taken)
        taken |= {output.name for output in outputs}
        state_outputs = {name: free_name(name, taken) for name in self._state_results}
        results = {output.name: self._results[output.path][1:] for output in outputs}
        results |= {state_outputs[name]: result for name, result in self._state_results.items()}
        for name, (value, shape) in results.items():
            self._add_output(name, value, shape, size_checks)
        random = {
            name
            for name, (value, _) in results.items()
            if any((node := source.producer()) and node.op_type in RANDOM_OPS for source in upstream([value]))
        }
        put_assertions_first(tracer)
        self._write_shapes(names)
        model, warnings = complete(tracer)
        state = {state.path: state.slot for state in self._state if state.slot}
        constraints = [text for text, _ in conditions.values()]
        return Lowered(model, outputs, state, state_outputs, constraints, self._fixed_arguments() + warnings, random)

    def _fixed_arguments(self) -> list[dict[str, str]]:
        fixed = dict(self.arguments.fixed)
        for term in self.conditions:
            if isinstance(term, sympy.Eq) and term.rhs.is_Number and (entry := self.arguments.symbols.get(term.lhs)):
                value = {"bool": bool, "float": float}.get(entry.kind, int)(term.rhs)
                fixed[entry.name] = f"{value} items" if entry.kind in ("numbers", "sequence") else str(value)
        return [
            {
                "code": "argument_fixed",
                "detail": f"Argument {name!r} is fixed at {value}, and anything else is refused.",
            }
            for name, value in fixed.items()
        ]

    def _add_output(self, name: str, value: ir.Value, shape: Shape, size_checks: list[ir.Value]) -> None:
        tracer, graph = self._tracer, self._tracer.builder.graph
        source = value.producer()
        tracer.builder.metadata = (
            dict(source.metadata_props) if source else {SOURCE_OP: "prim::Return", SOURCE_MODULE: ""}
        )
        reached = upstream([value]) if size_checks else set()
        output = tracer.checks.after([*tracer.checks.passed, *(z for z in size_checks if z not in reached)], value)
        if output.producer() is None or output in graph.outputs:
            output = tracer.builder.fresh_copy(output)
        if shape is not None:
            tracer.shapes[output] = shape
        output.name = name
        graph.outputs.append(output)

    def _write_shapes(self, names: dict[str, str]) -> None:
        for value, shape in self._tracer.shapes.items():
            if not value.is_initializer() and not (
                value.is_graph_input() and value.name in self._entries.values and value.shape
            ):
                sizes = map(settle, shape)
                value.shape = ir.Shape(
                    [show(expression(n), names) if isinstance(n, torch.SymInt) else n for n in sizes]
                )
        for (
            output
        ) in self._tracer.builder.graph.outputs:  # a formula that holds inner symbols would tell nobody anything
            for index, size in enumerate(self._tracer.shapes.get(output, ())):
                if output.shape and size is not None and self.facts.is_local(expression(size)):
                    output.shape[index] = f"{output.name}_{index}"
        for axis in filter(self._is_derived, self.axes):  # an input's axis needs a name of its own
            for position, index in axis.places:
                input_shape = self._entries.values[self.interface.inputs[position].name].shape
                assert input_shape is not None
                input_shape[index] = names[str(self.symbols[axis])]


def trace_with_state(interface: Interface, axes: Sequence[FreeAxis], target: Target) -> Trace:
    """Calls follow each other like the rounds of a loop, so the model is traced until its state's forms are stable."""
    first = trace = Trace(interface, axes, target)
    for _ in range(_MOST_STATE_PASSES):
        wider = replace(target, state=trace.next_state, changed_constants=trace.changed_constants)
        if wider == trace.target:
            needed = replace(target, state=trace.needed_state() if trace is not first else {})
            return trace if needed == trace.target else Trace(interface, axes, needed) if needed.state else first
        trace = Trace(interface, axes, wider)
    entry = {"op": "state", "count": 1, "module": "", "source": ""}
    raise unsupported("state that has another rank or kind after each call", [entry])


def new_tracer(target: Target) -> Tracer:
    graph = ir.Graph([], [], nodes=[], opset_imports={"": target.opset}, name="main")
    tracer = Tracer(Builder(graph, target.opset), target.careful)
    tracer.checks.locate = tracer.locate
    return tracer


def complete(tracer: Tracer) -> tuple[ir.Model, list[dict[str, str]]]:
    """The model, once its outputs have been added, and its warnings."""
    graph = tracer.builder.graph
    graph.extend(tracer.builder.nodes)
    if tracer.checks.reordered:
        graph.sort()
    model = ir.Model(graph, ir_version=10 if tracer.builder.opset < 23 else 11, producer_name="graphferry")
    collect_by_scanning(tracer)
    passes.RemoveUnusedNodesPass()(model)
    warnings = [{"code": code, "detail": detail} for code, detail in tracer.warnings.items()]
    return model, warnings + finish(model, exact_halves=True)
