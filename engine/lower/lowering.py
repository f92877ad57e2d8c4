"""Interprets a program once with symbolic sizes, for one choice of dynamic axes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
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
from engine.importer.interface.axes import DynamicAxis
from engine.importer.interface.caches import find_caches
from engine.importer.interface.gradient import GradientSignature
from engine.importer.interface.interface import Interface
from engine.importer.interface.outputs import load_fields, name_outputs, unique_name
from engine.importer.interpreter.builtins import ModelRaisedError
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.importer.ir.script import ScriptNode
from engine.importer.unsupported import finding
from engine.lower.autograd_interpreter import AutogradInterpreter
from engine.lower.control_flow.lattice import AbstractValue, join
from engine.lower.control_flow.values import Unknown
from engine.lower.interpreter import unsupported_error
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
State = Mapping[str, AbstractValue]


class LoweringError(GraphferryError):
    """A failure that might be avoided by specialising the given nodes to the example."""

    def __init__(self, error: GraphferryError, specialisable: Collection[ScriptNode], state: State) -> None:
        super().__init__(error.code, error.detail, **error.extra)
        self.specialisable, self.next_state = frozenset(specialisable), state


class Lowering:
    """The result of tracing a program with symbolic sizes. Query it about the axes, then `assemble` the model."""

    def __init__(self, interface: Interface, axes: Sequence[DynamicAxis], options: LoweringOptions) -> None:
        self.interface, self.axes, self.options = interface, list(axes), options
        self.tracer = tracer = new_tracer(options)
        self.shape_env = tracer.shape_env
        self._sizes = {axis: self.shape_env.input_number(axis.size, is_size=True) for axis in axes}
        self.symbols = {axis: expression(size) for axis, size in self._sizes.items()}
        self.interpreter = AutogradInterpreter(interface.script, tracer, options)
        self.inputs = GraphInputs()
        self.arguments = Arguments(self.inputs, options.dynamism)
        self.fixed_at, self.matched = self.interpreter.fixed_at, tracer.checks.matched
        self.fixed_by_model: set[DynamicAxis] = set()
        """Set by `lower_with_dynamic_axes`. PyTorch is not run at other sizes of these: it may read out of bounds."""
        self.state: list[StateAttribute] = []
        self.gradient_signature: GradientSignature | None = None
        """Set only for a gradient model."""
        self.example_result = interface.example_result
        """Determines the order of the outputs."""
        self.next_state = dict(options.state)
        """The attributes that the call changes, with their abstract values after it."""
        try:
            with tracer.tracing():
                self._run()
        except GraphferryError as error:
            specialisable = self.interpreter.suspects or self.interpreter.specialisable
            raise LoweringError(error, specialisable, self.next_state) from None

    def _run(self) -> None:
        interface, interpreter, inputs = self.interface, self.interpreter, self.inputs
        self.tracer.builder.metadata = {SOURCE_OP: "prim::Param", SOURCE_MODULE: ""}
        with self._refusing("an argument"):
            sizes = {member: size for axis, size in self._sizes.items() for member in axis.members}
            self.arguments.declare(interface, sizes)
            backward = self.options.gradient and GradientBuilder(interface, inputs, self.options.gradient)
            pairs = zip(interface.input_trees, interface.script.arguments, strict=True)
            arguments = [
                inputs.read(tree, interpreter.adopt(argument.default, argument.name)) for tree, argument in pairs
            ]
            taken = {entry.name for entry in interface.inputs}
            for path, abstract in self.options.state.items():
                owner, name = interpreter.locate(path)
                initial = interpreter.get_attribute(owner, name)
                self.state.append(StateAttribute(path, unique_name(path, taken), abstract, initial))
                owner.attributes[name] = self.state[-1].enter(inputs)
        self.tracer.mutations.register(arguments)
        with self._refusing("its course"):
            result = self._differentiate(backward, arguments) if backward else interpreter.run(arguments)
        self.tracer.origin = None
        self.tracer.builder.metadata = {SOURCE_OP: "prim::Return", SOURCE_MODULE: ""}
        with self._refusing("state"):
            self._note_changes()
        with self._refusing("a result"):
            load_fields(interpreter, result)
            leaves = flatten(result)
            for _, leaf in leaves.values():
                if isinstance(leaf, Unknown) and leaf.reason:
                    raise UnsupportedError(leaf.reason)
            self.results = {path: (label, *emit(leaf)) for path, (label, leaf) in leaves.items()}
        interpreter.raise_unsupported()
        if not self.results:
            raise GraphferryError(Code.INVALID_MODEL, "The model returns nothing. Make it return a tensor.")
        with self._refusing("state"):
            self._leave_state()

    def _differentiate(self, backward: GradientBuilder, arguments: list[Any]) -> dict[str, Any]:
        interpreter, self.gradient_signature = self.interpreter, backward.gradient_signature
        results = backward.run(lambda: interpreter.run(arguments))
        interpreter.raise_unsupported()
        labels = {path: label for path, (label, _) in results.items()}
        with untraced():
            outputs = name_outputs(labels, self.example_result, self.inputs.values)
        self.example_result = None
        return backward.gradients({o: results[o.path][1] for o in outputs}, interpreter.note_unsupported)

    @contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (UnsupportedError, ModelRaisedError) as error:
            found = self.interpreter.findings()
            is_new = not found or (isinstance(error, UnsupportedError) and str(error))
            raise unsupported_error([*found, finding(what, reason=str(error))] if is_new else found) from None
        except Exception:
            self.interpreter.raise_unsupported()
            raise

    def _note_changes(self) -> None:
        known, mutations = self.options.state, self.tracer.mutations
        finals = changed_attributes(self.interpreter.saved)
        for path, value in finals.items():
            abstract = portable_abstract(value)
            self.next_state[path] = join(known[path], abstract, growing=True) if path in known else abstract
        self.changed_constants = self.options.changed_constants | {
            label
            for label, tensor in self.interpreter.constants.items()
            if binding_of(tensor) in mutations.frame.written
        }

    def _leave_state(self) -> None:
        is_stable = all(self.next_state[path] == abstract for path, abstract in self.options.state.items())
        self.state_results: dict[str, tuple[ir.Value, Shape]] = {}
        for state in self.state if is_stable else ():
            owner, name, _ = self.interpreter.saved[state.path]
            self.state_results |= zip(state.names, map(emit, state.leave(owner.attributes[name])), strict=True)

    def needed_state(self) -> dict[str, AbstractValue]:
        """The state that can affect a result, in this call or a later one."""
        roots = [*(value for _, value, _ in self.results.values()), *self.tracer.checks.passed]
        needed: list[StateAttribute] = []
        while True:
            reached = dependencies([*roots, *(self.state_results[name][0] for state in needed for name in state.names)])
            found = [s for s in self.state if any(self.inputs.values[name] in reached for name in s.names)]
            if len(found) == len(needed):
                break
            needed = found
        if names := [name for value, name in self.interpreter.unknown_constants.items() if value in reached]:
            what = "it changes a constant that tracing recorded, so each call depends on the last. Make that a buffer"
            raise unsupported_error([finding(f"state {name}", reason=what) for name in names])
        return {state.path: self.options.state[state.path] for state in needed}

    def size_of(self, axis: DynamicAxis) -> sympy.Expr:
        """An axis's size after tracing: a number, its own symbol, or an expression in other symbols."""
        return expression(self._sizes[axis])

    def is_derived(self, axis: DynamicAxis) -> bool:
        return not self.size_of(axis).is_Atom or self.size_of(axis) in self.arguments.symbols

    @cached_property
    def conditions(self) -> dict[Any, str]:
        """The conditions that the inputs' symbols must satisfy, each with its reason where one is known."""
        derived = [self.symbols[axis] for axis in self.axes if self.is_derived(axis)]
        derived += [symbol for symbol in self.arguments.symbols if self.shape_env.replace(symbol) != symbol]
        return {sympy.Eq(s, self.shape_env.replace(s)): "" for s in derived} | self.tracer.checks.restrictions()

    def reads(self, axis: DynamicAxis) -> bool:
        """Whether the graph computes anything from this axis's size."""
        return self.symbols[axis] in self.tracer.sizes.used


def lower_with_state(interface: Interface, axes: Sequence[DynamicAxis], options: LoweringOptions) -> Lowering:
    """Treats successive calls as loop iterations: retraces until the state's abstract values reach a fixed point."""
    try:
        first = lowering = Lowering(interface, axes, options)
    except LoweringError as error:
        state = _without_caches(interface, error.next_state)
        if not all(StateAttribute(path, path, abstract, None).tree for path, abstract in state.items()):
            Lowering(interface, axes, replace(options, state=state))  # also reports the state that no input carries
        raise
    for _ in range(_MAX_STATE_PASSES):
        state = _without_caches(interface, lowering.next_state)
        wider = replace(options, state=state, changed_constants=lowering.changed_constants)
        if wider == lowering.options:
            needed = replace(options, state=lowering.needed_state() if lowering is not first else {})
            if needed == lowering.options:
                return lowering
            return Lowering(interface, axes, needed) if needed.state else first
        lowering = Lowering(interface, axes, wider)
    raise unsupported_error([finding("state", reason="it has another rank or kind after each call")])


def _without_caches(interface: Interface, state: State) -> State:
    return {path: abstract for path, abstract in state.items() if path not in find_caches(interface)}


def new_tracer(options: LoweringOptions) -> Tracer:
    graph = ir.Graph([], [], nodes=[], opset_imports={"": options.opset}, name="main")
    tracer = Tracer(Builder(graph, options.opset), options.exact_sigmoid)
    tracer.checks.locate = tracer.locate
    return tracer
