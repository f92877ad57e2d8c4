"""Interprets a program once with symbolic sizes, for one choice of dynamic axes."""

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
from engine.lower.control_flow.lattice import AbstractValue, join
from engine.lower.control_flow_interpreter import ControlFlowInterpreter
from engine.lower.interpreter import unsupported
from engine.lower.options import LoweringOptions
from engine.lower.signature.arguments import Arguments
from engine.lower.signature.gradients import GradientBuilder
from engine.lower.signature.inputs import GraphInputs
from engine.lower.signature.outputs import Shape, emit, flatten
from engine.lower.signature.state import StateAttribute, changed_attributes, portable_abstract
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import Tracer
from engine.torch_private import expression, untraced

_MAX_STATE_PASSES = 8


class LoweringError(GraphferryError):
    """A failure that might be avoided by specialising the given nodes to the example."""

    def __init__(self, error: GraphferryError, resolvable: Collection[Node]) -> None:
        super().__init__(error.code, error.detail, **error.extra)
        self.resolvable = frozenset(resolvable)


class Lowering:
    """The result of tracing a program with symbolic sizes. Query it about the axes, then `assemble` the model."""

    def __init__(self, interface: Interface, axes: Sequence[FreeAxis], target: LoweringOptions) -> None:
        self.interface, self.axes, self.target = interface, list(axes), target
        self.tracer = tracer = new_tracer(target)
        self.facts = tracer.shape_env
        self._sizes = {axis: self.facts.input_number(axis.size, is_size=True) for axis in axes}
        self.symbols = {axis: expression(size) for axis, size in self._sizes.items()}
        self.program = ControlFlowInterpreter(interface.script, tracer, target)
        self.entries = GraphInputs()
        self.arguments = Arguments(self.entries, target.freedom)
        self.fixed_at, self.matched = self.program.fixed_at, tracer.checks.matched
        self.fixed_by_model: set[FreeAxis] = set()
        """Set by `lower_with_dynamic_axes`. PyTorch is not run at other sizes of these: it may read out of bounds."""
        self.state: list[StateAttribute] = []
        self.wiring: Wiring | None = None
        """Set only for a gradient model."""
        self.example_result = interface.example_result
        """Determines the order of the outputs."""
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
            backward = self.target.gradient and GradientBuilder(interface, entries, self.target.gradient)
            pairs = zip(interface.slots, interface.script.arguments, strict=True)
            arguments = [entries.read(slot, program.adopt(argument.default, argument.name)) for slot, argument in pairs]
            taken = {entry.name for entry in interface.inputs}
            for path, abstract in self.target.state.items():
                owner, name = program.locate(path)
                initial = program.get_attribute(owner, name)
                self.state.append(StateAttribute(path, free_name(path, taken), abstract, initial))
                owner.attributes[name] = self.state[-1].enter(entries)
        self.tracer.mutations.register(arguments)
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

    def _differentiate(self, backward: GradientBuilder, arguments: list[Any]) -> dict[str, Any]:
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
        known, mutations = self.target.state, self.tracer.mutations
        finals = changed_attributes(self.program.saved)
        self.next_state = dict(known)
        for path, value in finals.items():
            abstract = portable_abstract(value)
            self.next_state[path] = join(known[path], abstract, growing=True) if path in known else abstract
        self.changed_constants = self.target.changed_constants | {
            label for label, tensor in self.program.constants.items() if binding_of(tensor) in mutations.frame.written
        }
        self.state_results: dict[str, tuple[ir.Value, Shape]] = {}
        for state in self.state if self.next_state == known else ():
            owner, name, _ = self.program.saved[state.path]
            self.state_results |= zip(state.names, map(emit, state.leave(owner.attributes[name])), strict=True)

    def needed_state(self) -> dict[str, AbstractValue]:
        """The state that can affect a result, in this call or a later one."""
        roots = [*(value for _, value, _ in self.results.values()), *self.tracer.checks.passed]
        needed: list[StateAttribute] = []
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
        """An axis's size after tracing: a number, its own symbol, or an expression in other symbols."""
        return expression(self._sizes[axis])

    def is_derived(self, axis: FreeAxis) -> bool:
        return not self.size_of(axis).is_Atom or self.size_of(axis) in self.arguments.symbols

    @cached_property
    def conditions(self) -> dict[Any, str]:
        """The conditions that the inputs' symbols must satisfy, each with its reason where one is known."""
        derived = [self.symbols[axis] for axis in self.axes if self.is_derived(axis)]
        derived += [symbol for symbol in self.arguments.symbols if self.facts.replace(symbol) != symbol]
        return {sympy.Eq(s, self.facts.replace(s)): "" for s in derived} | self.tracer.checks.restrictions()

    def reads(self, axis: FreeAxis) -> bool:
        """Whether the graph computes anything from this axis's size."""
        return self.symbols[axis] in self.tracer.sizes.used


def lower_with_state(interface: Interface, axes: Sequence[FreeAxis], target: LoweringOptions) -> Lowering:
    """Treats successive calls as loop iterations: retraces until the state's abstract values reach a fixed point."""
    first = lowering = Lowering(interface, axes, target)
    for _ in range(_MAX_STATE_PASSES):
        wider = replace(target, state=lowering.next_state, changed_constants=lowering.changed_constants)
        if wider == lowering.target:
            needed = replace(target, state=lowering.needed_state() if lowering is not first else {})
            if needed == lowering.target:
                return lowering
            return Lowering(interface, axes, needed) if needed.state else first
        lowering = Lowering(interface, axes, wider)
    raise unsupported([finding("state", reason="it has another rank or kind after each call")])


def new_tracer(target: LoweringOptions) -> Tracer:
    graph = ir.Graph([], [], nodes=[], opset_imports={"": target.opset}, name="main")
    tracer = Tracer(Builder(graph, target.opset), target.exact_sigmoid)
    tracer.checks.locate = tracer.locate
    return tracer
