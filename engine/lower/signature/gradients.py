"""The edges of a gradient model: an upstream gradient comes in for each result, and one goes out for each input."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from engine.errors import Code
from engine.graph.builder import RANDOM_OPS
from engine.graph.dependencies import dependencies
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.importer.interface.gradient import Wanted, Wiring, chosen, gradient_name
from engine.importer.interface.interface import Interface
from engine.importer.interface.outputs import Output, free_name
from engine.importer.interpreter.builtins import SYMBOLIC
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.importer.unsupported import by_operator, finding
from engine.lower.autodiff.backward import Report, or_zeros, sweep
from engine.lower.control_flow.values import Choice, many_of
from engine.lower.interpreter import unsupported
from engine.lower.rules.helpers import is_static, op, wrap
from engine.lower.signature.inputs import Entries
from engine.lower.signature.outputs import describe_leaf, flatten
from engine.lower.tracing.tape import Tape
from engine.lower.tracing.tracer import current
from engine.torch_private import expression, tree_leaves, tree_map


class Backward:
    """Make it when the inputs are declared, and before they are read."""

    def __init__(self, interface: Interface, entries: Entries, wanted: Wanted) -> None:
        self._entries, self._wanted = entries, wanted
        self._tape = Tape(current())
        self._sources: dict[str, Any] = {}
        self._position = len(entries.values)
        """Of the first upstream gradient among the graph's inputs: state comes after them."""
        possible = [
            entry.name
            for position, entry in enumerate(interface.inputs)
            if entry.kind in ("tensor", "sequence")
            and interface.examples[0][position] is not None
            and tree_leaves(interface.sample(position))[0].is_floating_point()
        ]
        self.wiring = Wiring(chosen("inputs", wanted.inputs, possible), [])
        for name in self.wiring.inputs:
            self._watch(name)

    def _watch(self, name: str) -> None:
        entries = self._entries
        if entries.given[name] is not True or many_of(value := entries.readers[name]()):
            raise UnsupportedError(f"{name!r} may be left out, or have any length")
        self._sources[name] = tree_map(self._tape.watch, value)
        entries.readers[name] = lambda: value

    def run(self, forward: Callable[[], Any]) -> dict[Any, tuple[str, Any]]:
        """The label and the value of each of the original's outputs, by path."""
        with self._tape.recording():
            results = flatten(forward())
            self._tape.renew(results)
        return results

    def gradients(self, results: dict[Output, Any], report: Report) -> dict[str, Any]:
        floats = {output.name: output for output, result in results.items() if _may_be_float(result)}
        taken, seeds = set(self._entries.values), []
        for name in chosen("outputs", self._wanted.outputs, floats):
            if not isinstance(result := results[floats[name]], Tensor):
                raise UnsupportedError(f"whether there is an output {name!r}, or how many, depends on the inputs")
            self.wiring.upstream.append(Output(free_name(gradient_name(name), taken), floats[name].path))
            seeds.append((result, self._upstream(self.wiring.upstream[-1].name, result)))
        found = sweep(self._tape, self._tape.steps, seeds, report)

        _refuse_draws(found.values())

        def gradient(source: Tensor) -> Tensor:
            return or_zeros([found.get(self._tape.content(source))], [source])[0]

        return {gradient_name(name): tree_map(gradient, source) for name, source in self._sources.items()}

    def _upstream(self, name: str, result: Tensor) -> Tensor:
        tracer = current()
        value = self._entries.declare(name, describe_leaf(result)[0], None, optional=False)
        inputs = tracer.builder.graph.inputs
        inputs.insert(self._position + len(self.wiring.upstream) - 1, inputs.pop())
        tracer.shapes[value] = result.shape
        facts = tracer.shape_env
        if not all(is_static(size) or expression(size) in facts.example for size in result.shape):
            # No input has such an axis, so a shared name does not hold it to its size. It could be broadcast.
            differing = op.Cast(op.Not(op.Equal(op.Shape(value), list(result.shape))), to=torch.int64)
            message = f"input {name!r} must have the shape of the output that it is the gradient of"
            zero = tracer.checks.zero_if(op.Equal(op.ReduceSum(differing, keepdims=0), 0), message, Code.INVALID_INPUT)
            tracer.checks.passed.append(zero)
            value = tracer.checks.after([zero], value)
        return wrap(value, result.shape)


def _refuse_draws(gradients: Iterable[Tensor]) -> None:
    nodes = (value.producer() for value in dependencies(map(current().value, gradients)))
    places = {
        (n.metadata_props[SOURCE_OP], n.metadata_props[SOURCE_MODULE]) for n in nodes if n and n.op_type in RANDOM_OPS
    }
    reason = "its random draws would not be those of the original's call (for dropout, save the model after eval())"
    if places:
        raise unsupported(by_operator(finding(*place, reason=reason) for place in sorted(places)))


def _may_be_float(leaf: Any) -> bool:
    """Whether it can be a floating-point tensor. A Python number has no gradient."""
    if isinstance(leaf, Choice):
        return any(_may_be_float(option) for _, option in leaf.possible())
    if leaf is None or isinstance(leaf, (int, float, *SYMBOLIC)):
        return False
    dtype = describe_leaf(leaf)[0].dtype
    return dtype is not None and dtype.is_floating_point()
