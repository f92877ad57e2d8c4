"""One replay of a program with symbolic sizes, for one choice of free axes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir
import sympy

from engine.errors import Code, GraphferryError
from engine.graph.builder import Builder
from engine.graph.dependencies import dependencies
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.importer.interface.axes import FreeAxis
from engine.importer.interface.gradient import Wiring
from engine.importer.interface.interface import Interface
from engine.importer.interface.outputs import free_name, name_outputs
from engine.importer.interpreter.builtins import ModelRaisedError
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.importer.ir.script import Node
from engine.importer.unsupported import finding
from engine.lower.control_flow.lattice import Form, join
from engine.lower.control_flow_interpreter import ControlFlowInterpreter
from engine.lower.interpreter import unsupported
from engine.lower.options import LoweringOptions
from engine.lower.signature.arguments import Arguments
from engine.lower.signature.gradients import Backward
from engine.lower.signature.inputs import Entries
from engine.lower.signature.outputs import Shape, emit, flatten
from engine.lower.signature.state import State, changed_attributes, lasting_form
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import Tracer
from engine.torch_private import expression, untraced

_MOST_STATE_PASSES = 8


class LoweringError(GraphferryError):
    """A failure that taking the example's way at the `resolvable` nodes might avoid."""

    def __init__(self, error: GraphferryError, resolvable: Collection[Node]) -> None:
        super().__init__(error.code, error.detail, **error.extra)
        self.resolvable = frozenset(resolvable)


class Lowering:
    """A replay with symbolic sizes. Ask it about the axes, then `assemble` the model."""

    def __init__(self, interface: Interface, axes: Sequence[FreeAxis], target: LoweringOptions) -> None:
        self.interface, self.axes, self.target = interface, list(axes), target
        self.tracer = tracer = new_tracer(target)
        self.facts = tracer.shape_env
        self._sizes = {axis: self.facts.input_number(axis.size, is_size=True) for axis in axes}
        self.symbols = {axis: expression(size) for axis, size in self._sizes.items()}
        self.program = ControlFlowInterpreter(interface.script, tracer, target)
        self.entries = Entries()
        self.arguments = Arguments(self.entries, target.freedom)
        self.fixed_at, self.matched = self.program.fixed_at, tracer.checks.matched
        self.fixed_by_model: set[FreeAxis] = set()
        """Filled in by `trace_freely`. PyTorch is not asked about these: some kernels would read out of bounds."""
        self.state: list[State] = []
        self.wiring: Wiring | None = None
        """Of a gradient model."""
        self.example_result = interface.example_result
        """It decides the order of the outputs."""
        try:
            with tracer.tracing():
                self._run()
        except GraphferryError as error:
            raise LoweringError(error, self.program.suspects or self.program.resolvable) from None

    def _run(self) -> None:
        interface, program, entries = self.interface, self.program, self.entries
        self.tracer.builder.metadata = {SOURCE_OP: "prim::Param", SOURCE_MODULE: ""}
        with self._refusing("an argument"):
            free = {place: size for axis, size in self._sizes.items() for place in axis.places}
            self.arguments.declare(interface, free)
            backward = self.target.gradient and Backward(interface, entries, self.target.gradient)
            pairs = zip(interface.slots, interface.script.arguments, strict=True)
            arguments = [entries.read(slot, program.adopt(argument.default, argument.name)) for slot, argument in pairs]
            taken = {entry.name for entry in interface.inputs}
            for path, form in self.target.state.items():
                owner, name = program.locate(path)
                self.state.append(State(path, free_name(path, taken), form, program.get_attribute(owner, name)))
                owner.attributes[name] = self.state[-1].enter(entries)
        self.tracer.memory.stamp(arguments)
        with self._refusing("its course"):
            result = self._differentiate(backward, arguments) if backward else program.run(arguments)
        program.raise_unsupported()
        self.tracer.origin = None
        self.tracer.builder.metadata = {SOURCE_OP: "prim::Return", SOURCE_MODULE: ""}
        with self._refusing("a result"):
            self.results = {path: (label, *emit(leaf)) for path, (label, leaf) in flatten(result).items()}
        if not self.results:
            raise GraphferryError(Code.INVALID_MODEL, "The model returns nothing. Make it return a tensor.")
        with self._refusing("state"):
            self._leave_state()

    def _differentiate(self, backward: Backward, arguments: list[Any]) -> dict[str, Any]:
        program, self.wiring = self.program, backward.wiring
        results = backward.run(lambda: program.run(arguments))
        program.raise_unsupported()
        labels = {path: label for path, (label, _) in results.items()}
        with untraced():
            outputs = name_outputs(labels, self.example_result, self.entries.values)
        self.example_result = None
        return backward.gradients({o: results[o.path][1] for o in outputs}, program.note_unsupported)

    @contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (UnsupportedError, ModelRaisedError) as error:
            self.program.raise_unsupported()
            raise unsupported([finding(what, reason=str(error))]) from None

    def _leave_state(self) -> None:
        known, memory = self.target.state, self.tracer.memory
        finals = changed_attributes(self.program.saved)
        self.next_state: dict[str, Form] = {
            path: join(known[path], form, growing=True) if path in known else form
            for path in {**known, **finals}
            for form in [lasting_form(finals[path]) if path in finals else known[path]]
        }
        self.changed_constants = self.target.changed_constants | {
            label for label, tensor in self.program.constants.items() if binding_of(tensor) in memory.frame.written
        }
        self.state_results: dict[str, tuple[ir.Value, Shape]] = {}
        for state in self.state if self.next_state == known else ():
            owner, name, _ = self.program.saved[state.path]
            self.state_results |= zip(state.names, map(emit, state.leave(owner.attributes[name])), strict=True)

    def needed_state(self) -> dict[str, Form]:
        """The state that can reach a result, now or in a later call."""
        roots = [*(value for _, value, _ in self.results.values()), *self.tracer.checks.passed]
        needed: list[State] = []
        while True:
            reached = dependencies([*roots, *(self.state_results[name][0] for state in needed for name in state.names)])
            found = [s for s in self.state if any(self.entries.values[name] in reached for name in s.names)]
            if len(found) == len(needed):
                break
            needed = found
        if names := [name for value, name in self.program.unknown_constants.items() if value in reached]:
            what = "it changes a constant that tracing recorded, so each call depends on the last. Make that a buffer"
            raise unsupported([finding(f"state {name}", reason=what) for name in names])
        return {state.path: self.target.state[state.path] for state in needed}

    def size_of(self, axis: FreeAxis) -> sympy.Expr:
        """What the model makes of an axis: a number, its own symbol, or an expression of others."""
        return expression(self._sizes[axis])

    def is_derived(self, axis: FreeAxis) -> bool:
        return not self.size_of(axis).is_Atom or self.size_of(axis) in self.arguments.symbols

    @cached_property
    def conditions(self) -> dict[Any, str]:
        """All that must hold among the inputs' symbols, with the reason where one is known."""
        derived = [self.symbols[axis] for axis in self.axes if self.is_derived(axis)]
        derived += [symbol for symbol in self.arguments.symbols if self.facts.replace(symbol) != symbol]
        return {sympy.Eq(s, self.facts.replace(s)): "" for s in derived} | self.tracer.checks.restrictions()

    def reads(self, axis: FreeAxis) -> bool:
        """Whether the graph computes anything from this axis's size."""
        return self.symbols[axis] in self.tracer.sizes.used


def trace_with_state(interface: Interface, axes: Sequence[FreeAxis], target: LoweringOptions) -> Lowering:
    """Calls follow each other like the rounds of a loop, so the model is traced until its state's forms are stable."""
    first = trace = Lowering(interface, axes, target)
    for _ in range(_MOST_STATE_PASSES):
        wider = replace(target, state=trace.next_state, changed_constants=trace.changed_constants)
        if wider == trace.target:
            needed = replace(target, state=trace.needed_state() if trace is not first else {})
            return trace if needed == trace.target else Lowering(interface, axes, needed) if needed.state else first
        trace = Lowering(interface, axes, wider)
    raise unsupported([finding("state", reason="it has another rank or kind after each call")])


def new_tracer(target: LoweringOptions) -> Tracer:
    graph = ir.Graph([], [], nodes=[], opset_imports={"": target.opset}, name="main")
    tracer = Tracer(Builder(graph, target.opset), target.exact_sigmoid)
    tracer.checks.locate = tracer.locate
    return tracer
